"""Prefill attention: a thread block takes 128 rows of one query head through their sequence's pages.

One warpgroup brings each block of 128 keys and values into shared memory (`feed`). Two others multiply, 64 rows each,
and take turns: while one is in its softmax the other has the matrix units.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.attention.cache import RECORD, PagedCache, PageLayout
from pallas_kernels.attention.hopper.ahead import ROOM, Room, widen_ahead
from pallas_kernels.attention.hopper.feed import Queue, Span, feed_packed, feed_plain
from pallas_kernels.attention.hopper.source import BLOCK, Source, plain
from pallas_kernels.attention.mgpu.partials import Partials
from pallas_kernels.attention.mgpu.prompts import Sums, result_type, visible_scores
from pallas_kernels.attention.mgpu.queries import prepared_queries
from pallas_kernels.attention.mgpu.widen import safe_gain, widener
from pallas_kernels.formats import Hadamard
from pallas_kernels.formats.packing import STRIP
from pallas_kernels.mosaic import accumulators, memory, sync, unswizzled
from pallas_kernels.mosaic.accumulators import LAYOUT, iota, spread, zeros
from pallas_kernels.mosaic.inline import Ref

WIDTH = 128
_REGISTERS = {"feed": 104, "multiply": 200}
_L2_BYTES = 16 * 2**20  # what the keys and values of the heads that run together may take


def serves(layout: PageLayout, width: int) -> bool:
    """Wider heads, 32-bit codes and a `widen` with no hand-tuned form would overflow the registers."""
    return width > VERIFY_WIDTH and _narrow(layout) and not any(widener(side.codec).finish for side in layout.sides)


def scratch_bytes(layout: PageLayout) -> int:
    """The most that one call takes, whatever the batch and the context. Unlike `serves`, it does not start JAX."""
    return ROOM.bytes if _narrow(layout) and not plain(layout) else 0


def _narrow(layout: PageLayout) -> bool:
    return layout.head_dim <= 128 and not layout.latent and all(side.codec.bits <= 16 for side in layout.sides)


def prefill(
    q: Float[Array, "spans 128 heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    room: Room = ROOM,
) -> Float[Array, "spans 128 heads dim"] | Partials:
    (spans, _, heads, dim), layout = q.shape, cache.layout
    group = heads // layout.kv_heads
    together = group * _kv_heads_together(layout, batch.tables.shape[1])

    def paged_prefill(q: Ref, pool: Ref, copied: Ref, batch: Batch, *rest: Ref) -> None:
        *outs, q_smem, keys, values = rest
        out, queues = outs[0], [keys, values]
        index = spans - 1 - lax.axis_index("span")  # a prompt's longest spans first
        head = lax.axis_index("section") * together + lax.axis_index("head")
        warpgroup = lax.axis_index("warpgroup")
        sync.follow_previous_launch()
        start, live = batch.starts[index], batch.rows[index]
        oldest = jnp.maximum(start - window + 1, 0) if window else jnp.int32(0)
        first_block = lax.div(oldest, BLOCK)
        span = Span(start, first_block, pl.cdiv(start + live, BLOCK) - first_block)
        mine = (index, pl.ds(64 * warpgroup, 64), pl.ds(head * dim, dim))

        @pl.when((live > 0) & (warpgroup == 2))
        def _() -> None:
            plgpu.set_max_registers(_REGISTERS["feed"], action="decrease")
            tables: Ref = batch.tables
            source = Source(layout, pool, tables.at[index], lax.div(head, group), oldest, start + live)
            if plain(layout):
                feed_plain(source, copied, span, queues)
            else:
                feed_packed(source, copied, index, span, queues)

        @pl.when((live > 0) & (warpgroup < 2))
        def _() -> None:
            plgpu.set_max_registers(_REGISTERS["multiply"], action="increase")
            queries = q_smem.at[warpgroup]
            loaded = plgpu.load(q.at[mine], layout=LAYOUT, optimized=False)
            unswizzled.store(queries, prepared_queries(layout.sides[0], loaded))
            plgpu.commit_smem()
            sums = _multiply_blocks(layout, queries, span, warpgroup, queues, scale, window)
            if cache.kept:
                return sums.store_partial(Partials(*outs), index * heads + head, 64 * warpgroup)
            result = sums.normalized()
            if isinstance(layout.format.value.transform, Hadamard):
                result = accumulators.hadamard(result)
            result = jnp.where(64 * warpgroup + iota(result.shape, 0) < live, result, 0.0)
            memory.store_rows(out.at[mine], result.astype(out.dtype), LAYOUT)

        if not cache.kept:

            @pl.when((live == 0) & (warpgroup < 2))
            def _() -> None:
                memory.store_rows(out.at[mine], zeros(64, dim).astype(out.dtype), LAYOUT)

    if plain(layout):
        copied = cache.words.reshape(-1, 2 * dim // STRIP, RECORD * STRIP)
    else:
        copied = widen_ahead(cache, batch, group=group, window=window, room=room)
    flat = q.reshape(spans, WIDTH, heads * dim)
    result = plgpu.kernel(
        paged_prefill,
        out_type=result_type(layout, q),
        scratch_types=(unswizzled.matrices(2, dim, widener(layout.format.key).dtype), *[Queue.scratch(layout)] * 2),
        grid=(heads // together, spans, together),
        grid_names=("section", "span", "head"),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=sync.PARAMS,
    )(flat, cache.words, copied, batch)
    return Partials(*result) if cache.kept else result.reshape(q.shape)


def _kv_heads_together(layout: PageLayout, pages: int) -> int:
    """All spans of these go before any other head's, so that they find each other's keys and values in L2."""
    fitting = _L2_BYTES // (pages * layout.page_size * 4 * layout.head_dim)
    return max(count for count in range(1, max(fitting, 1) + 1) if layout.kv_heads % count == 0)


def _multiply_blocks(
    layout: PageLayout,
    queries: Ref,
    span: Span,
    warpgroup: Array,
    queues: list[Queue],
    scale: float,
    window: int | None,
) -> Sums:
    """A turn on the matrix units is one block's scores and the sum over the values of the block before."""
    (keys, values), top, sink = queues, span.start + 64 * warpgroup, layout.format.sink
    factor, dtype = scale * math.log2(math.e) / safe_gain(layout.format.key), widener(layout.format.value).dtype

    def softmax(step: Array, scores: Array, peak: Array, total: Array) -> tuple[Array, Array, Array, Array]:
        """The block's weights, the factor on all earlier ones, and the new peak and total."""
        at = (span.first_block + step) * BLOCK

        seen = visible_scores(scores, top, at, window, sink)
        new_peak = jnp.maximum(peak, seen.max(axis=1) * factor)
        decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(seen * factor - spread(new_peak, 0, seen.shape))
        total = sum((weights[:, i : i + 8] for i in range(0, BLOCK, 8)), start=total * spread(decay, 0, total.shape))
        return weights, decay, new_peak, total

    def block(step: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        out, weights, peak, total = carry
        keys.wait(step)
        sync.await_turn(warpgroup)
        scores = unswizzled.start_scores(queries, keys.slot(step))
        out = unswizzled.start_sum(out, weights, values.slot(step - 1))
        sync.pass_turn(warpgroup)
        scores = unswizzled.finish(scores, later=1)
        keys.release(step, span)
        weights, decay, peak, total = softmax(step, scores, peak, total)
        values.wait(step)  # Here, it keeps the compiler from waiting for the sum before the softmax.
        out = unswizzled.finish(out)
        values.release(step - 1, span)
        return out * spread(decay, 0, out.shape), weights.astype(dtype), peak, total

    first, peak = jnp.int32(0), plgpu.layout_cast(jnp.full((64,), -1e30, jnp.float32), LAYOUT.reduce(1))
    pl.when(warpgroup == 1)(lambda: sync.pass_turn(warpgroup))
    keys.wait(first)
    scores = unswizzled.finish(unswizzled.start_scores(queries, keys.slot(first)))
    keys.release(first, span)
    weights, _, peak, total = softmax(first, scores, peak, zeros(64, 8))
    values.wait(first)
    out, weights, peak, total = lax.fori_loop(
        1, span.blocks, block, (zeros(64, layout.head_dim), weights.astype(dtype), peak, total)
    )
    pl.when(warpgroup == 0)(lambda: sync.await_turn(warpgroup))  # the last one passed
    out = unswizzled.finish(unswizzled.start_sum(out, weights, values.slot(span.blocks - 1)))
    return Sums(out, peak, total, safe_gain(layout.format.value))
