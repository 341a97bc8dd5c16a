"""What every attention kernel must compute, and inputs built to catch one that does not."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float64, Int, Int32

from pallas_kernels.accuracy import relative_error
from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import RECORD, PagedCache, PageLayout, append
from pallas_kernels.attention.kept import Kept
from pallas_kernels.attention.select import Attention
from pallas_kernels.formats import Codec

REFERENCE_TOLERANCE = 1e-5
KERNEL_TOLERANCE = 5e-3  # rounding the weights and the output to bfloat16 costs about 2.4e-3
POISON = 0xFFFF  # NaN as a float32, bfloat16, float16 or e4m3 code, and as a scale
_PIECE = 256  # tokens appended at once, so that what XLA must compile and tune stays small
_WILD_PAGES = (-1, 2**30)


def exact_attention(
    q: Float[np.ndarray, "rows heads dim"],
    keys: Float[np.ndarray, "kv_heads tokens dim"],
    values: Float[np.ndarray, "kv_heads tokens value_dim"],
    *,
    scale: float,
    window: int | None = None,
    causal: bool = True,
) -> Float64[np.ndarray, "rows heads value_dim"]:
    """Attention of a sequence's last rows, in float64."""
    return _attention(q, keys, values, _visible(_behind(len(q), keys.shape[1]), window, causal), scale)


def _behind(rows: int, tokens: int) -> Int[np.ndarray, "rows tokens"]:
    """How far each token lies behind each of the last rows."""
    return np.arange(tokens - rows, tokens)[:, None] - np.arange(tokens)


def _visible(
    behind: Int[np.ndarray, "rows tokens"], window: int | None, causal: bool
) -> Bool[np.ndarray, "rows tokens"]:
    return ((behind >= 0) | (not causal)) & (abs(behind) < (window or behind.shape[1]))


def _attention(
    q: Float[np.ndarray, "rows heads dim"],
    keys: Float[np.ndarray, "kv_heads tokens dim"],
    values: Float[np.ndarray, "kv_heads tokens value_dim"],
    visible: Bool[np.ndarray, "rows tokens"],
    scale: float,
) -> Float64[np.ndarray, "rows heads value_dim"]:
    (rows, heads, dim), kv_heads = q.shape, len(keys)
    q = q.astype(np.float64).reshape(rows, kv_heads, -1, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    scores = scale * q @ keys.astype(np.float64).swapaxes(1, 2)
    scores = np.where(np.repeat(visible, heads // kv_heads, axis=0), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    out = weights @ values.astype(np.float64) / weights.sum(-1, keepdims=True)
    return out.reshape(kv_heads, rows, heads // kv_heads, -1).swapaxes(0, 1).reshape(rows, heads, -1)


def shuffled_tables(lengths: tuple[int, ...], page_size: int, seed: int = 0) -> Int32[np.ndarray, "spans pages"]:
    """Scatters the sequences over as many pages as they need. Unused entries point far outside the pool."""
    counts = -(-np.array(lengths) // page_size)
    tables = np.resize(np.array(_WILD_PAGES, np.int32), (len(counts), counts.max() + 1))
    tables[np.arange(tables.shape[1]) < counts[:, None]] = np.random.default_rng(seed).permutation(counts.sum())
    return tables


@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of one attention call."""

    q: Float[Array, "spans width heads dim"]
    cache: PagedCache
    batch: Batch
    scale: float
    window: int | None = None
    causal: bool = True

    @classmethod
    def poisoned(
        cls,
        layout: PageLayout,
        q: Float[Array, "spans width heads dim"],
        keys: Float[Array, "spans tokens kv_heads dim"],
        values: Float[Array, "spans tokens kv_heads dim"] | None,
        lengths: tuple[int, ...],
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
        first_page: int = 1,
    ) -> "Problem":
        """Appends each sequence's first `lengths` tokens to shuffled pages of NaN; `q` is for the last of them."""
        tables = shuffled_tables(lengths, layout.page_size)
        tables = np.where(np.isin(tables, _WILD_PAGES), tables, tables + first_page)
        pages = first_page + sum(-(-n // layout.page_size) for n in lengths)
        ends, rows = np.array(lengths, np.int32), np.minimum(lengths, q.shape[1], dtype=np.int32)
        cache = PagedCache(jnp.full(layout.pool_shape(pages), POISON, jnp.uint16), layout)
        slots, early = None, ends
        if layout.slot_bytes:  # Slot 0 stays unused, and the rows of `q` come last, in an append of their own.
            slots, early = np.arange(len(ends), 0, -1, dtype=np.int32), ends - rows
            own = Kept(jnp.full(layout.kept_shape(len(ends) + 1), POISON, jnp.uint16), layout.format)
            cache = dataclasses.replace(cache, kept=own)
        padding = [(0, 0), (0, -keys.shape[1] % _PIECE), (0, 0), (0, 0)]
        padded = jax.tree.map(lambda x: np.pad(x, padding), (keys, values))
        for at in range(0, keys.shape[1], _PIECE):
            piece = jax.tree.map(operator.itemgetter(np.s_[:, at : at + _PIECE]), padded)
            spans = Batch(*jax.device_put((tables, np.full_like(ends, at), np.clip(early - at, 0, _PIECE), slots)))
            cache = _append_in_place(cache, *piece, spans).settled()
        batch = Batch(*jax.device_put((tables, ends - rows, rows, slots)))
        if layout.slot_bytes:
            last = np.arange(len(ends))[:, None], np.minimum(early[:, None] + np.arange(q.shape[1]), keys.shape[1] - 1)
            cache = _append_in_place(cache, *jax.tree.map(operator.itemgetter(last), padded), batch)
        return cls(q, cache, batch, scale, window, causal)

    def run(self, attention: Attention) -> Float[Array, "spans width heads value_dim"]:
        return attention(self.q, self.cache, self.batch, scale=self.scale, window=self.window, causal=self.causal)

    def expected(self, span: int) -> Float64[np.ndarray, "width heads value_dim"]:
        """Exact attention over what the cache holds, so that a format's own loss is left out."""
        start, rows = int(np.asarray(self.batch.starts)[span]), int(np.asarray(self.batch.rows)[span])
        out = np.zeros((*self.q.shape[1:3], self.cache.layout.value_dim))
        if rows:
            table, layout = np.asarray(self.batch.tables)[span], self.cache.layout
            # A power of two of records, so that few shapes are compiled.
            records = np.arange(max(64, 1 << ((start + rows - 1) // RECORD).bit_length()))
            keys, values = _read(self.cache, table, np.minimum(records, (start + rows - 1) // RECORD))
            keys, values = (np.asarray(x)[:, : start + rows] for x in (keys, values))
            parts = layout.key_parts(np.asarray(self.q)[span, :rows].astype(np.float64))
            q = np.concatenate([x @ _inverse(side.codec, side.dim).T for side, x in parts], -1)
            visible = _visible(_behind(rows, start + rows), self.window, self.causal)
            if self.cache.kept:
                keys, values, visible = self._with_kept(self.cache.kept, span, keys, values, visible)
            mixed = _attention(q, keys, values, visible, self.scale)
            out[:rows] = mixed @ _inverse(layout.format.value, out.shape[-1])
        return out

    def _with_kept(
        self, own: Kept, span: int, keys: np.ndarray, values: np.ndarray, visible: Bool[np.ndarray, "rows tokens"]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The 16-bit tokens after the packed ones. Each row sees a position in one of its two forms."""
        (cells, batch), sink = own.readable(self.batch, self.q.shape[1]), own.format.sink
        exact = (np.arange(visible.shape[1]) < sink) | (_behind(*visible.shape) < own.format.recent)
        packed, [positions] = visible & ~exact, (visible & exact).any(0).nonzero()
        words = np.asarray(cells)[np.asarray(batch.slots)[span]]
        words = words[np.where(positions < sink, positions, sink + positions % (len(words) - sink))]
        tokens = words.view(jnp.bfloat16).astype(np.float32).transpose(1, 2, 0, 3)
        unread = ~packed.any(0)[:, None]  # Those may not be written yet.
        keys, values = (
            np.hstack([np.where(unread, 0, x), more]) for x, more in zip((keys, values), tokens, strict=True)
        )
        return keys, values, np.hstack([packed, (visible & exact)[:, positions]])

    def error(self, out: Float[Array, "spans width heads value_dim"]) -> float:
        """The relative error of the worst span."""
        return max(relative_error(rows, self.expected(span)) for span, rows in enumerate(np.asarray(out)))


def _inverse(codec: Codec, dim: int) -> Float64[np.ndarray, "dim dim"]:
    return np.linalg.inv(codec.transform.matrix(dim)) if codec.transform else np.eye(dim)


_append_in_place = jax.jit(append, donate_argnums=0)
_read = jax.jit(PagedCache.read)
