"""One layer's pool of pages: its layout in memory, appending, and reading back.

A page holds, for each KV head, records of 16 tokens. A record is one run of 16-bit words:

    key codes     [strips, 16 tokens, 8 words]
    value codes   [strips, 16 tokens, 8 words]
    key scales    [groups, 16 tokens]
    value scales  [groups, 16 tokens]

So one linear copy fetches all that a kernel needs of a page, however small the page, and every 8 x 8 tile of codes
is 128 contiguous bytes, which shared memory serves without a bank conflict or a swizzle.

A latent layout has the same records. Its value side is the latent, and its key side only the rest of the key.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray, UInt16

from pallas_kernels.attention import kept
from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.attention.kept import Kept
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, Codec, packing
from pallas_kernels.formats.kivi import PerChannel
from pallas_kernels.formats.packing import STRIP

RECORD = 16


class Side(NamedTuple):
    """The keys or the values of a record. Offsets are in words from the record's start."""

    codec: Codec
    dim: int
    codes_at: int
    scales_at: int

    def offsets(self) -> Int32[np.ndarray, "16 words"]:
        """Where each token's words go: its codes, then its scales."""
        token = np.arange(RECORD)[:, None]
        word, group = np.arange(self.codec.word_count(self.dim)), np.arange(self.codec.scale_words(self.dim))
        codes = self.codes_at + (word // STRIP * RECORD + token) * STRIP + word % STRIP
        return np.concatenate([codes, self.scales_at + group * RECORD + token], axis=1, dtype=np.int32)

    def encode(self, x: Float[Array, "... dim"]) -> UInt16[Array, "... words"]:
        codes, scales = self.codec.quantize(x)
        return jnp.concatenate([packing.pack(codes, self.codec.bits), packing.pack_scales(scales)], -1)

    def decode(self, records: UInt16[Array, "... words"]) -> Float32[Array, "... 16 dim"]:
        lead, words, groups = records.shape[:-1], self.codec.word_count(self.dim), self.codec.scale_words(self.dim)
        strips = records[..., self.codes_at :][..., : RECORD * words].reshape(*lead, -1, RECORD, STRIP)
        codes = packing.unpack(strips.swapaxes(-2, -3).reshape(*lead, RECORD, words), self.codec.bits, self.dim)
        scales = records[..., self.scales_at :][..., : RECORD * groups].reshape(*lead, groups, RECORD)
        scales = lax.bitcast_convert_type(scales, self.codec.scale_dtype).swapaxes(len(lead), len(lead) + 1)
        if scales.dtype.itemsize == 1:
            scales = scales.reshape(*lead, RECORD, 2 * groups)[..., : self.codec.scale_count(self.dim)]
        return self.codec.decode(codes, scales)


@dataclasses.dataclass(frozen=True)
class PageLayout:
    """The pages of one layer.

    With `latent`, the cache is that of absorbed multi-head latent attention (MLA). There is one KV head. A key is
    `[latent | rotary]`, `head_dim` channels in all, and its value is its own first `latent` channels. They are stored
    once, by the format's value codec, and the rotary channels by its key codec, each part with its own transform.
    GLM-4.7-Flash has `PageLayout(format, 1, 576, page_size, latent=512)`.
    """

    format: CacheFormat
    kv_heads: int
    head_dim: int
    page_size: int
    latent: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.page_size, int) or self.page_size < RECORD or self.page_size % RECORD:
            raise InputError(
                f"no route serves a page size of {self.page_size!r}; choose a multiple of 16: 16, 32, 64, 128, 256"
            )
        if self.kv_heads < 1 or self.head_dim < 1:
            raise InputError(f"KV heads and head dim must be at least 1, not {self.kv_heads} and {self.head_dim}")
        if self.latent is not None and self.latent not in range(1, self.head_dim):
            raise InputError(f"a key of {self.head_dim} has no latent of {self.latent}; give 1 to {self.head_dim - 1}")
        if self.latent and self.kv_heads != 1:
            raise InputError(f"a latent cache has 1 KV head, not {self.kv_heads}")
        if self.latent and self.slot_bytes:
            raise InputError(
                f"a latent (MLA) cache keeps no tokens in 16 bits, as {self.format.name} asks; give sink=0 and recent=0"
            )
        self._check_token_groups()

    def _check_token_groups(self) -> None:
        name, key = self.format.name, self.format.key
        if isinstance(self.format.value, PerChannel):
            raise InputError(f"{name} cannot group values by channel; give them MinMax, and PerChannel only to keys")
        if not isinstance(key, PerChannel):
            return
        if self.format.recent < (size := key.group_size(self.head_dim)):
            raise InputError(f"{name} quantizes {size} keys at a time, so it needs recent={size} or more")
        if self.page_size % size:
            raise InputError(f"{name} quantizes {size} keys at a time; choose a page size that is a multiple of that")

    @property
    def value_dim(self) -> int:
        """Channels of a value, and so of attention's result."""
        return self.latent or self.head_dim

    @property
    def record_words(self) -> int:
        return RECORD * sum(side.codec.word_count(side.dim) + side.codec.scale_words(side.dim) for side in self.sides)

    @property
    def token_bytes(self) -> int:
        """Codes, padding and scales of one token in all of this layer's KV heads."""
        return self.kv_heads * 2 * self.record_words // RECORD

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.token_bytes

    @property
    def slot_bytes(self) -> int:
        """The 16-bit tokens that a sequence has beside its pages."""
        return 2 * math.prod(self.kept_shape(1))

    def bytes_read(self, length: int, rows: int = 1, window: int | None = None) -> int:
        """By a sequence's last rows. A token that some see packed and some in 16 bits counts in both forms."""
        sink, recent = min(self.format.sink, length), self.format.recent
        oldest = max(length - rows + 1 - (window or length), 0)
        packed = max(length - recent - max(oldest, sink), 0) if not window or window > recent else 0
        newest = length - max(length - rows + 1 - recent, oldest, sink) if recent else 0
        return packed * self.token_bytes + (max(sink - oldest, 0) + newest) * 4 * self.kv_heads * self.head_dim

    @property
    def sides(self) -> tuple[Side, Side]:
        key, value, key_dim = self.format.key, self.format.value, self.head_dim - (self.latent or 0)
        values_at = RECORD * key.word_count(key_dim)
        scales_at = values_at + RECORD * value.word_count(self.value_dim)
        value_scales_at = scales_at + RECORD * key.scale_words(key_dim)
        return Side(key, key_dim, 0, scales_at), Side(value, self.value_dim, values_at, value_scales_at)

    @property
    def key_sides(self) -> tuple[Side, ...]:
        """The sides that store a key's channels, in order."""
        return self.sides[::-1] if self.latent else self.sides[:1]

    def key_parts[T: (Array, np.ndarray)](self, x: T) -> list[tuple[Side, T]]:
        """Each of `key_sides`, with its channels of these keys or queries."""
        parts = [x[..., : self.latent], x[..., self.latent :]] if self.latent else [x]
        return list(zip(self.key_sides, parts, strict=True))

    def pool_shape(self, pages: int) -> tuple[int, int, int, int]:
        return pages, self.kv_heads, self.page_size // RECORD, self.record_words

    def kept_shape(self, slots: int, width: int = VERIFY_WIDTH) -> tuple[int, int, int, int, int]:
        return slots, kept.cell_count(self.format, width), 2, self.kv_heads, self.head_dim

    def offsets(self) -> Int32[np.ndarray, "16 words"]:
        return np.concatenate([side.offsets() for side in self.sides], axis=1)

    def encode(
        self, keys: Float[Array, "... dim"], values: Float[Array, "... dim"] | None
    ) -> UInt16[Array, "... words"]:
        """Each token's words, in the order of `offsets`."""
        if values is None:
            values, keys = keys[..., : self.latent], keys[..., self.latent :]
        return jnp.concatenate([side.encode(x) for side, x in zip(self.sides, (keys, values), strict=True)], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedCache:
    words: UInt16[Array, "pages kv_heads records record_words"]
    layout: PageLayout = dataclasses.field(metadata={"static": True})
    kept: Kept | None = None
    """For a format with `sink` or `recent` tokens."""

    @classmethod
    def empty(cls, layout: PageLayout, pages: int, slots: int = 1) -> Self:
        """`slots` is how many sequences can keep tokens in 16 bits."""
        own = Kept(jnp.zeros(layout.kept_shape(slots), jnp.uint16), layout.format) if layout.slot_bytes else None
        return cls(jnp.zeros(layout.pool_shape(pages), jnp.uint16), layout, own)

    @classmethod
    def random(cls, layout: PageLayout, pages: int, key: PRNGKeyArray, slots: int = 1, width: int = 1) -> Self:
        """Every place holds an encoded standard normal key and value, for spans of up to `width` rows to read."""
        shape, own = layout.kept_shape(slots, max(width, VERIFY_WIDTH)), None
        if layout.slot_bytes:
            own = Kept(kept.to_words(jax.random.normal(jax.random.fold_in(key, 1), shape)), layout.format)
        return cls(_random_words(layout, pages, key), layout, own)

    def settled(self) -> Self:
        """Without what only the last append's own rows read. So it has the shapes that it had before."""
        return dataclasses.replace(self, kept=self.kept and Kept(self.kept.words, self.kept.format))

    def slots(self, batch: Batch, width: int) -> tuple[Int32[Array, "spans width"], ...]:
        """Each row's page, record in it and token in that. A dead row's page is past the pool's end."""
        row = jnp.arange(width)
        index, slot = jnp.divmod(batch.starts[:, None] + row, self.layout.page_size)
        page = jnp.take_along_axis(batch.tables, index, axis=1, mode="fill", fill_value=-1)
        return jnp.where((row < batch.rows[:, None]) & (page >= 0), page, len(self.words)), *jnp.divmod(slot, RECORD)

    def read(self, table: Int32[Array, " pages"], records: Int32[Array, " n"]) -> tuple[Array, Array]:
        """Keys and values `[kv_heads, 16 n, dim]`, still transformed, of the sequence's records with these numbers."""
        page, record = jnp.divmod(records, self.layout.page_size // RECORD)
        words = self.words[table[page], :, record].swapaxes(0, 1)
        keys, values = (side.decode(words).reshape(len(words), -1, side.dim) for side in self.layout.sides)
        if isinstance(codec := self.layout.format.key, PerChannel):
            keys = self._grouped_keys(codec, table[page], record)
        return jnp.concatenate([values, keys], -1) if self.layout.latent else keys, values

    def _grouped_keys(self, codec: PerChannel, page: Int32[Array, " n"], record: Int32[Array, " n"]) -> Array:
        """A record's keys are spread over all the records of their group of tokens."""
        side, heads = self.layout.sides[0], self.layout.kv_heads
        count = math.lcm(codec.group_size(side.dim), RECORD) // RECORD
        words = self.words[page[:, None], :, (record - record % count)[:, None] + jnp.arange(count)]
        keys = codec.by_token(side.decode(jnp.moveaxis(words, 2, 0)))
        return keys[:, jnp.arange(len(record)), record % count].reshape(heads, -1, side.dim)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_words(layout: PageLayout, pages: int, key: PRNGKeyArray) -> UInt16[Array, "pages heads records words"]:
    # A rotated normal vector is a normal vector, so the transforms are left out.
    bare = [dataclasses.replace(side.codec, transform=None) for side in layout.sides]
    layout = dataclasses.replace(layout, format=dataclasses.replace(layout.format, key=bare[0], value=bare[1]))
    order = np.argsort(layout.offsets().ravel())

    def page(key: PRNGKeyArray) -> UInt16[Array, "heads records words"]:
        _, *lead, _ = layout.pool_shape(1)
        keys, values = jax.random.normal(key, (2, *lead, RECORD, layout.head_dim))
        return layout.encode(keys, None if layout.latent else values).reshape(*lead, -1)[..., order]

    # In equal batches, to bound the float32 temporaries.
    batches = -(-pages * layout.page_size // 16384)
    keys = jax.random.split(key, (batches, -(-pages // batches)))
    return lax.map(jax.vmap(page), keys).reshape(-1, *layout.pool_shape(1)[1:])[:pages]


@jax.jit
def append(
    cache: PagedCache,
    keys: Float[Array, "spans width kv_heads dim"],
    values: Float[Array, "spans width kv_heads dim"] | None,
    batch: Batch,
) -> PagedCache:
    """Transforms, quantizes and stores the live rows. Under a `jit` that donates the cache, this is in place.

    Keys come already turned by RoPE. A latent cache takes whole keys, `[latent | rotary]`, and None for the values.
    """
    layout = cache.layout
    wanted = (len(batch.rows), keys.shape[1], layout.kv_heads, layout.head_dim)
    if layout.latent:
        if keys.shape != wanted or values is not None:
            raise InputError(f"a latent cache takes keys of shape {wanted}, given {keys.shape}, and None for values")
    elif values is None:
        raise InputError("only a latent cache takes its values from its keys; give values")
    elif keys.shape != wanted or values.shape != wanted:
        raise InputError(f"keys {keys.shape} and values {values.shape} must both have the shape {wanted}")
    cache = _put(cache, _places(cache, batch, keys.shape[1], layout.offsets()), layout.encode(keys, values))
    if cache.kept is None or values is None:
        return cache
    cache = dataclasses.replace(cache, kept=cache.kept.append(kept.encode(layout.format, keys, values), batch))
    codec = layout.format.key
    return _put_key_groups(cache, codec, batch, keys.shape[1]) if isinstance(codec, PerChannel) else cache


def _places(cache: PagedCache, batch: Batch, width: int, offsets: Int32[np.ndarray, "16 words"]) -> tuple[Array, ...]:
    """Indexes the pool by span, row, head and word."""
    page, record, token = cache.slots(batch, width)
    within = jnp.asarray(offsets)[token][:, :, None]
    return page[..., None, None], jnp.arange(cache.layout.kv_heads)[:, None], record[..., None, None], within


def _put(cache: PagedCache, where: tuple[Array, ...], words: UInt16[Array, "spans width heads words"]) -> PagedCache:
    return dataclasses.replace(cache, words=cache.words.at[where].set(words, mode="drop"))


def _put_key_groups(cache: PagedCache, codec: PerChannel, batch: Batch, width: int) -> PagedCache:
    """Stores each group of tokens whose last is among these rows, from its 16-bit keys. No row reads it before that."""
    assert cache.kept is not None
    side, (cells, batch) = cache.layout.sides[0], cache.kept.readable(batch, width)
    size = codec.group_size(side.dim)
    first, end = batch.starts // size * size, (batch.starts + batch.rows) // size * size
    position = first[:, None] + jnp.arange(-(-width // size) * size)
    words = cells[
        jnp.asarray(batch.slots)[:, None], kept.cell_of(position, cache.layout.format.sink, cells.shape[1]), 0
    ]
    keys = codec.by_channel(kept.from_words(words).swapaxes(1, 2)).swapaxes(1, 2)
    where = _places(cache, Batch(batch.tables, first, end - first), keys.shape[1], side.offsets())
    return _put(cache, where, side.encode(keys))
