"""The kernels with a format that keeps tokens in 16 bits.

The pages are read by rows that lag `recent` positions behind their own, with the sinks masked. The merge then takes
each of a row's 16-bit tokens as one more partial result: its value, with its score as the logarithm of its total.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention import kept
from pallas_kernels.attention.batch import Batch
from pallas_kernels.formats import CacheFormat, Hadamard
from pallas_kernels.mosaic import memory, rows
from pallas_kernels.mosaic.inline import Ref

_CHUNK_VALUES = 40 * 128  # whose keys and values take 80 of a thread's registers


def packed_part(format: CacheFormat, batch: Batch, window: int | None) -> tuple[Batch, int | None]:
    """The spans and the sliding window with which to read the pages. A span that sees nothing there has no rows."""
    if not (format.sink or format.recent):
        return batch, window
    starts, reaches = batch.starts - format.recent, window is None or window > format.recent
    rows = jnp.where((starts + batch.rows > format.sink) & reaches, batch.rows, 0)
    return Batch(batch.tables, starts, rows), window and max(window - format.recent, 1)


class KeptPart(NamedTuple):
    """What the merge needs to attend to the 16-bit tokens. In the kernel, `arrays` are references."""

    arrays: tuple[Float[Array, "spans width heads dim"], kept.Cells, Int32[Array, "spans 3"]]
    """The queries, the cells, and each span's start, rows and slot."""
    format: CacheFormat
    scale: float
    window: int | None

    @classmethod
    def of(
        cls, q: Array, cells: kept.Cells, batch: Batch, format: CacheFormat, scale: float, window: int | None
    ) -> "KeptPart":
        assert batch.slots is not None
        return cls((q, cells, jnp.column_stack([batch.starts, batch.rows, batch.slots])), format, scale, window)

    def row(self, span: Array, row: Array, head: Array) -> "_Row":
        q, cells, spans = self.arrays
        heads, dim, count = *q.shape[2:], self.format.sink + self.format.recent
        chunks = -(-count * dim // _CHUNK_VALUES)
        start, live, slot = (spans[span, i] for i in range(3))
        query = memory.gather(q.at[span, row, head], rows.iota((4, dim), 1), rows.LAYOUT).astype(jnp.float32)
        if isinstance(self.format.key.transform, Hadamard):
            query = rows.hadamard(query)
        query *= self.scale * math.log2(math.e)
        kv_head, size = lax.div(head, heads // cells.shape[3]), 4 * -(-count // (4 * chunks))
        return _Row(self, query, cells.at[slot], kv_head, start + row, jnp.where(row < live, chunks, 0), size)


class _Row(NamedTuple):
    """One query, and its tokens in `chunks` of `size`. A dead row has no chunks."""

    part: KeptPart
    query: Float32[Array, "4 dim"]
    cells: Ref
    kv_head: Int32[Array, ""]
    position: Int32[Array, ""]
    chunks: Int32[Array, ""]
    size: int

    def chunk(self, step: Array) -> tuple[Float32[Array, " size"], Float32[Array, "size dim"]]:
        """Base-2 scores, and values."""
        format, (cells, _, kv_heads, dim) = self.part.format, self.cells.shape
        number = step * self.size + rows.row_numbers(self.size)
        position, visible = kept.seen_by(self.position, number, format, self.part.window)
        vector = kept.cell_of(position, format.sink, cells) * (2 * kv_heads) + self.kv_head
        index = rows.spread(vector * dim, dim) + rows.iota((self.size, dim), 1)
        keys, values = (
            kept.from_words(memory.gather(self.cells, index + side * kv_heads * dim, rows.LAYOUT)) for side in range(2)
        )
        scores = (keys * jnp.concatenate([self.query] * (self.size // 4))).sum(axis=1)
        return jnp.where(visible, scores, -jnp.inf), values
