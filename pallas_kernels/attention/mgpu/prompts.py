"""What the prefill kernels of both routes share: their mask, how their rows end, and the merge with 16-bit tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels.attention.batch import Batch, Rows, at_width
from pallas_kernels.attention.cache import PagedCache, PageLayout
from pallas_kernels.attention.mgpu.kept import KeptPart, packed_part
from pallas_kernels.attention.mgpu.merge import merge
from pallas_kernels.attention.mgpu.partials import Partials
from pallas_kernels.attention.mgpu.plan import Unit
from pallas_kernels.attention.mgpu.shape import Shape
from pallas_kernels.mosaic import memory
from pallas_kernels.mosaic.accumulators import LAYOUT, iota, spread
from pallas_kernels.mosaic.target import Target


def attend(
    kernel: Callable[..., Any],
    width: int,
    target: Target,
    q: Rows,
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
) -> Rows:
    """Runs a prefill kernel on spans of its `width`."""
    if cache.kept is None:
        return at_width(width, lambda q, batch: kernel(q, cache, batch, scale=scale, window=window), q, batch)
    (cells, batch), format = cache.kept.readable(batch, q.shape[1]), cache.layout.format

    def piece(q: Rows, batch: Batch) -> Rows:
        packed, reach = packed_part(format, batch, window)
        parts = kernel(q, cache, packed, scale=scale, window=reach)
        # To the merge, each span and query head is a unit with one partial result, and there are no workers.
        rows = jnp.append(jnp.repeat(packed.rows, q.shape[2]), 0)
        slots, unused = jnp.arange(len(rows)), jnp.zeros_like(rows)
        units = jnp.stack(Unit(unused, unused, unused, unused, rows, slots, slots + 1), 1)
        shape = Shape(cache.layout, 1, width, block=0, stages=0, warpgroups=0, ctas=0, target=target)
        own = KeptPart.of(q, cells, batch, format, scale, window)
        return merge(parts, units, jax.ShapeDtypeStruct(q.shape, q.dtype), shape=shape, kept=own)

    return at_width(width, piece, q, batch)


def result_type(layout: PageLayout, q: Rows) -> Any:
    """Rows of all heads side by side or, with 16-bit tokens to come, a partial result for each span and head."""
    spans, width, heads, dim = q.shape
    if not layout.slot_bytes:
        return jax.ShapeDtypeStruct((spans, width, heads * dim), q.dtype)
    shape = spans * heads, width, dim
    return [jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:2], jnp.float32)]


def visible_scores(
    scores: Float32[Array, "rows block"], top: Array, at: Array, window: int | None, sink: int
) -> Float32[Array, "rows block"]:
    """Of the rows from position `top` on, for the keys from `at` on."""
    height, block = scores.shape

    def masked() -> Array:
        """By runs of 8 columns, or the compiler would keep an index for every score."""
        behind, runs = top - at + iota((height, 8), 0) - iota((height, 8), 1), []
        for i in range(0, block, 8):
            visible = (behind >= i) & (behind < i + window) if window else behind >= i
            if i < sink:
                visible &= iota((height, 8), 1) >= sink - i - at
            runs.append(jnp.where(visible, scores[:, i : i + 8], -jnp.inf))
        return jnp.concatenate(runs, axis=1)

    inner = at + block <= top + 1
    if window:
        inner &= at >= top + height - window
    return lax.cond(inner & (at >= sink) if sink else inner, lambda: scores, masked)


@dataclasses.dataclass(frozen=True)
class Sums:
    """A prefill kernel's rows after their last block, in base 2."""

    out: Float32[Array, "rows dim"]
    peak: Float32[Array, " rows"]
    total: Float32[Array, "rows 8"]
    gain: float

    def normalized(self) -> Float32[Array, "rows dim"]:
        return self.out * spread(1 / (self.total.sum(axis=1) * self.gain), 0, self.out.shape)

    def store_partial(self, partials: Partials, slot: Array, top: Array | int) -> None:
        """From row `top` of the slot on. A row that has seen no key gives weight 0."""
        total, rows = jnp.maximum(self.total.sum(axis=1), 1e-30), pl.ds(top, len(self.peak))
        out = self.out * spread(1 / (total * self.gain), 0, self.out.shape)
        memory.store_rows(partials.out.at[slot, rows], out, LAYOUT)
        log_total = spread(self.peak + jnp.log2(total), 0, self.total.shape)
        row, column = iota(log_total.shape, 0), iota(log_total.shape, 1)
        memory.scatter(partials.log_total.at[slot, rows], row, log_total, column == 0, LAYOUT)
