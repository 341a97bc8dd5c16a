"""Prefill attention by `mma`: a thread block of one warpgroup takes 128 rows of one query head through their pages.

The queries are the left operand. Records reach shared memory as the pool holds them, and each warp widens them in its
registers for its own 32 rows. So there is no producer and no scratch, and every card runs the same code.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.attention.cache import RECORD, PagedCache, PageLayout, Side
from pallas_kernels.attention.mgpu.partials import Partials
from pallas_kernels.attention.mgpu.prompts import Sums, result_type, visible_scores
from pallas_kernels.attention.mgpu.queries import prepared_queries
from pallas_kernels.attention.mgpu.sliced import Slice
from pallas_kernels.attention.mgpu.stream import Scalar, Stream, copies
from pallas_kernels.attention.mgpu.widen import Widener, safe_gain, safe_levels, widener
from pallas_kernels.formats import Hadamard
from pallas_kernels.mosaic import accumulators, memory, mma, sync
from pallas_kernels.mosaic.accumulators import LAYOUT, iota, spread, zeros
from pallas_kernels.mosaic.inline import Ref, unsigned_divmod
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.target import AMPERE

_STAGES, _SLICE = 2, 32


def serves(layout: PageLayout, width: int) -> bool:
    return width > VERIFY_WIDTH and not layout.latent


def piece_width(layout: PageLayout) -> int:
    """Rows whose outputs take 128 of a thread's registers, at most."""
    return 128 if layout.head_dim <= 128 else 64


@dataclasses.dataclass(frozen=True)
class _InEveryWarp(Slice):
    """Channels of all a block's tokens, times `safe_gain` and their scales, as the right operand of each warp."""

    @property
    def widener(self) -> Widener:
        codec, form = self.side.codec, super().widener
        if form.finish or codec.bits > 8:
            return form
        return Widener(lambda words, plane: safe_levels(codec, words[0], plane, self.target), safe_gain(codec))

    @property
    def grouped(self) -> bool:
        return self.side.codec.scaled

    @functools.cached_property
    def _channels(self) -> Int[np.ndarray, "runs 4"]:
        return np.arange(self.first, self.first + self.size, 8)[:, None].repeat(4, axis=1)

    @property
    def _tokens(self) -> Int[np.ndarray, "4 runs"]:
        return np.tile(np.arange(0, self.block, 8), (4, 1))


def prefill(
    q: Float[Array, "spans width heads dim"], cache: PagedCache, batch: Batch, *, scale: float, window: int | None
) -> Float[Array, "spans width heads dim"] | Partials:
    """Spans are `piece_width` wide."""
    (spans, width, heads, dim), layout = q.shape, cache.layout
    block = 32 if layout.format.bytes_per_token(dim) <= 1024 else 16  # two of them in 64 KB
    count, tops = copies(layout, block, AMPERE), range(0, width, 64)

    def paged_prefill(q: Ref, pool: Ref, batch: Ref, *rest: Ref) -> None:
        *outs, q_smem, slots, barriers = rest
        out = outs[0]
        index, head = spans - 1 - lax.axis_index("span"), lax.axis_index("head")  # a prompt's longest spans first
        start, live, zero = batch.starts[index], batch.rows[index], jnp.int32(0)

        def own(ref: Ref, top: int) -> Ref:
            return ref.at[index, pl.ds(top, 64), pl.ds(head * dim, dim)]

        def attend() -> None:
            ring = Ring(slots, barriers, zero, _STAGES, count, AMPERE)
            oldest, end = jnp.maximum(start - window + 1, 0) if window else zero, start + live
            first, kv_head = unsigned_divmod(oldest, block)[0], unsigned_divmod(head, heads // layout.kv_heads)[0]
            blocks = pl.cdiv(end, block) - first
            stream = Stream(layout, ring, pool, batch.tables.at[index], kv_head, oldest, end, first, blocks, zero)
            ring.open()
            for step in range(_STAGES):
                stream.fetch(step, *stream.look_up(step))
            for top in tops:
                loaded = plgpu.load(own(q, top), layout=LAYOUT, optimized=False)
                mma.store(q_smem.at[0, pl.ds(top, 64)], prepared_queries(layout.sides[0], loaded))
            AMPERE.commit()
            sums = _attend_blocks(stream, q_smem.at[0], start, block, scale, window)
            if cache.kept:
                return sums.store_partial(Partials(*outs), index * heads + head, 0)
            whole = sums.normalized()
            for top in tops:
                result = whole[top : top + 64]
                if isinstance(layout.format.value.transform, Hadamard):
                    result = accumulators.hadamard(result)
                result = jnp.where(top + iota(result.shape, 0) < live, result, 0.0)
                memory.store_rows(own(out, top), result.astype(out.dtype), LAYOUT)

        def clear() -> None:
            for top in tops:
                memory.store_rows(own(out, top), zeros(64, dim).astype(out.dtype), LAYOUT)

        lax.cond(live > 0, attend, (lambda: None) if cache.kept else clear)

    flat = q.reshape(spans, width, heads * dim)
    result = plgpu.kernel(
        paged_prefill,
        out_type=result_type(layout, q),
        scratch_types=(
            mma.matrices(1, width, dim, widener(layout.format.key, AMPERE).dtype),
            *Ring.scratch(1, _STAGES, block // RECORD, layout.record_words, count),
        ),
        grid=(spans, heads),
        grid_names=("span", "head"),
        compiler_params=sync.PARAMS.replace(reduction_scratch_bytes=0),  # No sum crosses warps.
    )(flat, cache.words, batch)
    return Partials(*result) if cache.kept else result.reshape(q.shape)


def _attend_blocks(stream: Stream, queries: Ref, start: Scalar, block: int, scale: float, window: int | None) -> Sums:
    def slices(side: Side, transposed: bool) -> list[_InEveryWarp]:
        fields = side, stream.layout.record_words, block, transposed, AMPERE
        return [_InEveryWarp(*fields, first, _SLICE) for first in range(0, side.dim, _SLICE)]

    keys, values, width = slices(stream.layout.sides[0], False), slices(stream.layout.sides[1], True), queries.shape[0]
    factor = scale * math.log2(math.e) / keys[0].widener.gain

    def add_block(step: Scalar, carry: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
        outs, peak, total = carry
        upcoming, at = stream.look_up(step + _STAGES), (stream.first + step) * block
        records, scores = stream.wait(step), zeros(width, block)
        for part in keys:
            left = mma.load(queries.at[:, pl.ds(part.first, part.size)])
            scores = mma.multiply_add_own(scores, left, part.widen(part.load(records)))

        seen = visible_scores(scores, start, at, window, stream.layout.format.sink)
        new_peak = jnp.maximum(peak, seen.max(axis=1) * factor)
        decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(seen * factor - spread(new_peak, 0, seen.shape))
        total = sum((weights[:, i : i + 8] for i in range(0, block, 8)), start=total * spread(decay, 0, total.shape))

        weights, visible = weights.astype(values[0].widener.dtype), (stream.oldest - at, stream.end - at)
        outs = [
            mma.multiply_add_own(
                out * spread(decay, 0, out.shape), weights, part.widen(part.load(records).only(*visible))
            )
            for out, part in zip(outs, values, strict=True)
        ]
        AMPERE.commit()  # every warp has read the records
        stream.fetch(step + _STAGES, *upcoming)
        return outs, new_peak, total

    peak = plgpu.layout_cast(jnp.full((width,), -1e30, jnp.float32), LAYOUT.reduce(1))
    outs, peak, total = lax.fori_loop(
        0, stream.blocks, add_block, ([zeros(width, _SLICE) for _ in values], peak, zeros(width, 8))
    )
    return Sums(jnp.concatenate(outs, axis=1), peak, total, values[0].widener.gain)
