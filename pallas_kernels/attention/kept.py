"""The tokens that a format keeps in 16 bits beside its pages: each sequence's first and most recent.

A sequence's slot has a cell for each of its first `sink` tokens, and then a ring in which position decides the cell.
The ring has room for a span of verify beyond the recent tokens. So rejected rows overwrite nothing that a later row
reads, and need no rollback.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt16

from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat
from pallas_kernels.formats.floats import Plain

type Cells = UInt16[Array, "slots cells 2 kv_heads dim"]
"""Keys and values in bfloat16, transformed as the format's codecs transform them."""

_BF16 = Plain(dtype="bfloat16")


def cell_count(format: CacheFormat, width: int = VERIFY_WIDTH) -> int:
    """Of a slot that serves spans of this width. A format that keeps no tokens has none."""
    return format.sink + max(format.recent, 1) + width - 1 if format.sink or format.recent else 0


def cell_of(position: Int32[Array, "*shape"], sink: int, cells: int) -> Int32[Array, "*shape"]:
    in_ring = lax.rem(position.astype(jnp.uint32), jnp.uint32(cells - sink)).astype(jnp.int32)
    return jnp.where(position < sink, position, sink + in_ring)


def seen_by(
    row: Int32[Array, "..."], number: Int32[Array, "*shape"], format: CacheFormat, window: int | None
) -> tuple[Int32[Array, "*shape"], Bool[Array, "*shape"]]:
    """The positions of a row's 16-bit tokens with these numbers, and whether it sees them.

    The sinks come first. In place of a token that the row does not see stands its own, whose cell is never stale.
    """
    first = number < format.sink
    position = jnp.where(first, number, number + (row + 1 - format.sink - format.recent))
    visible = (position <= row) & (first | (position >= format.sink))
    if window:
        visible &= position > row - window
    return jnp.where(visible, position, row), visible


def to_words(x: Float32[Array, "..."]) -> UInt16[Array, "..."]:
    return _BF16.encode(x)[0]


def from_words(words: UInt16[Array, "..."]) -> Float32[Array, "..."]:
    return lax.bitcast_convert_type(words.astype(jnp.uint32) << 16, jnp.float32)


def encode(
    format: CacheFormat, keys: Float[Array, "... kv_heads dim"], values: Float[Array, "... kv_heads dim"]
) -> UInt16[Array, "... 2 kv_heads dim"]:
    sides = (format.key.transform, keys), (format.value.transform, values)
    return to_words(jnp.stack([turn.apply(x) if turn else x.astype(jnp.float32) for turn, x in sides], axis=-3))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kept:
    """One layer's slots."""

    words: Cells
    format: CacheFormat = dataclasses.field(metadata={"static": True})
    staged: Cells | None = None
    """After more rows than a ring has room for, a wider slot for each of their spans, until the next append."""

    def fits(self, batch: Batch, width: int) -> bool:
        """Whether the rings hold all that these rows read. A span of one row must be its sequence's only span."""
        return width == 1 or len(batch.rows) * width <= VERIFY_WIDTH

    def places(self, batch: Batch, width: int) -> tuple[Int32[Array, " spans"], Int32[Array, "spans width"]]:
        """Each span's slot, and each row's cell. That is past the last for a dead row, or one that a later replaces."""
        slots, cells, sink = self._slots(batch), self.words.shape[1], self.format.sink
        position = batch.starts[:, None] + jnp.arange(width)
        stays = (jnp.arange(width) < batch.rows[:, None]) & ((slots >= 0) & (slots < len(self.words)))[:, None]
        if not self.fits(batch, width):
            ends = jnp.where(_same_sequence(batch), batch.starts + batch.rows, 0).max(1, keepdims=True)
            stays &= (position < sink) | (position >= ends - (cells - sink))
        return slots, jnp.where(stays, cell_of(position, sink, cells), cells)

    def append(self, rows: UInt16[Array, "spans width 2 kv_heads dim"], batch: Batch) -> Self:
        (slots, cells), words, staged = self.places(batch, rows.shape[1]), self.words, None
        if not self.fits(batch, rows.shape[1]):  # The barrier has the old cells read first, so that they need no copy.
            staged, words = lax.optimization_barrier((self._stage(rows, batch), words))
        return type(self)(words.at[slots[:, None], cells].set(rows, mode="drop"), self.format, staged)

    def readable(self, batch: Batch, width: int, causal: bool = True) -> tuple[Cells, Batch]:
        """The cells that these spans read, and the batch with their slots among those."""
        name, slots = self.format.name, self._slots(batch)
        if not causal:
            raise InputError(f"{name} keeps tokens in 16 bits, which needs causal attention; give sink=0 and recent=0")
        words = self.words if self.staged is None else self.staged
        if words.shape[1] < cell_count(self.format, width) or (self.staged is not None and len(words) != len(slots)):
            raise InputError(f"with {name}, {len(slots)} spans of {width} rows must be those that were appended last")
        return words, batch if self.staged is None else batch._replace(slots=jnp.arange(len(slots)))

    def _slots(self, batch: Batch) -> Int32[Array, " spans"]:
        if batch.slots is None:
            raise InputError(f"{self.format.name} keeps tokens in 16 bits for each sequence; give the batch `slots`")
        return batch.slots

    def _stage(self, rows: UInt16[Array, "spans width 2 kv_heads dim"], batch: Batch) -> Cells:
        """A cell's token comes from the span of its sequence that has it, or else from the sequence's slot."""
        sink, cells = self.format.sink, cell_count(self.format, rows.shape[1])
        cell, last = jnp.arange(cells), batch.starts[:, None] + rows.shape[1] - 1
        position = jnp.maximum(jnp.where(cell < sink, cell, last - (last - (cell - sink)) % (cells - sink)), 0)
        row = position[..., None] - batch.starts
        has = _same_sequence(batch)[:, None] & (row >= 0) & (row < batch.rows)
        span = has.argmax(-1)
        fresh = rows.at[span, position - batch.starts[span]].get(mode="clip")
        old = self.words.at[self._slots(batch)[:, None], cell_of(position, sink, self.words.shape[1])].get(mode="clip")
        return jnp.where(has.any(-1)[..., None, None, None], fresh, old)


def _same_sequence(batch: Batch) -> Bool[Array, "spans spans"]:
    """Whether the second span has rows, and is of the first one's sequence."""
    assert batch.slots is not None
    return (batch.slots[:, None] == batch.slots) & (batch.rows > 0)
