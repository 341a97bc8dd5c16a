"""Prefill attention: a thread block takes 128 rows of one query head through their sequence's pages.

One warpgroup widens each block of 128 keys and values into shared memory. Two others multiply, 64 rows each, and take
turns: while one is in its softmax the other has the matrix units.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.attention.cache import RECORD, PagedCache, PageLayout, Side
from pallas_kernels.attention.hopper.widen import safe_gain, widener
from pallas_kernels.formats import Hadamard
from pallas_kernels.formats.packing import STRIP, planes
from pallas_kernels.mosaic import accumulators, memory, pairs, sync, tokens
from pallas_kernels.mosaic.accumulators import LAYOUT, iota, spread, zeros
from pallas_kernels.mosaic.inline import Ref, unsigned_divmod
from pallas_kernels.mosaic.pairs import Pairs

WIDTH = 128
_BLOCK, _STAGES = tokens.COUNT, 2
_REGISTERS = {"widen": 104, "multiply": 200}


def serves(layout: PageLayout, width: int) -> bool:
    """Wider heads, 32-bit codes and a `widen` with no hand-tuned form would overflow the registers."""
    codecs = layout.format.key, layout.format.value
    plain = all(codec.bits <= 16 and not widener(codec).finish for codec in codecs)
    return width > VERIFY_WIDTH and layout.head_dim <= 128 and plain and not layout.latent


class _Queue(NamedTuple):
    """Widened keys or values on their way from one warpgroup to the other two."""

    slots: Ref
    full: Ref
    free: Ref


class _Span(NamedTuple):
    start: Int32[Array, ""]
    rows: Int32[Array, ""]
    oldest: Int32[Array, ""]
    first_block: Int32[Array, ""]
    blocks: Int32[Array, ""]


def prefill(
    q: Float[Array, "spans 128 heads dim"], cache: PagedCache, batch: Batch, *, scale: float, window: int | None
) -> Float[Array, "spans 128 heads dim"]:
    (spans, _, heads, dim), layout = q.shape, cache.layout
    dtypes = [widener(side.codec).dtype for side in layout.sides]

    def paged_prefill(q: Ref, pool: Ref, tables: Ref, starts: Ref, rows: Ref, out: Ref, *smem: Ref) -> None:
        q_smem, *queues = smem
        index, head = spans - 1 - lax.axis_index("span"), lax.axis_index("head")  # a prompt's longest spans first
        warpgroup = lax.axis_index("warpgroup")
        sync.follow_previous_launch()
        start, live = starts[index], rows[index]
        oldest = jnp.maximum(start - window + 1, 0) if window else jnp.int32(0)
        first_block = lax.div(oldest, _BLOCK)
        span = _Span(
            start, live, oldest, first_block, jnp.where(live > 0, pl.cdiv(start + live, _BLOCK) - first_block, 0)
        )

        @pl.when(warpgroup == 2)
        def _() -> None:
            plgpu.set_max_registers(_REGISTERS["widen"], action="decrease")
            kv_head = lax.div(head, heads // layout.kv_heads)
            pl.when(live > 0)(lambda: _widen_blocks(layout, pool, tables.at[index], kv_head, span, queues))

        @pl.when(warpgroup < 2)
        def _() -> None:
            plgpu.set_max_registers(_REGISTERS["multiply"], action="increase")
            mine, queries = (index, pl.ds(64 * warpgroup, 64), pl.ds(head * dim, dim)), q_smem.at[warpgroup]
            queries[...] = _prepared(layout.sides[0], plgpu.load(q.at[mine], layout=LAYOUT, optimized=False))
            plgpu.commit_smem()
            result = _multiply_blocks(layout, queries, span, warpgroup, queues, scale, window)
            if isinstance(layout.format.value.transform, Hadamard):
                result = accumulators.hadamard(result)
            result = jnp.where(64 * warpgroup + iota(result.shape, 0) < live, result, 0.0)
            memory.store_rows(out.at[mine], result.astype(out.dtype), LAYOUT)

    def operand(count: int, rows: int, dtype: jax.typing.DTypeLike) -> pl.MemoryRef:
        return plgpu.SMEM((count, rows, dim), dtype, transforms=memory.operand_transforms(dim))

    def queue(dtype: jax.typing.DTypeLike) -> _Queue:
        return _Queue(
            operand(_STAGES, _BLOCK, dtype), *(plgpu.Barrier(num_arrivals=n, num_barriers=_STAGES) for n in (1, 2))
        )

    flat = q.reshape(spans, WIDTH, heads * dim)
    return plgpu.kernel(
        paged_prefill,
        out_type=jax.ShapeDtypeStruct(flat.shape, q.dtype),
        scratch_types=(operand(2, 64, dtypes[0]), *map(queue, dtypes)),
        grid=(spans, heads),
        grid_names=("span", "head"),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=sync.PARAMS,
    )(flat, cache.words, *batch).reshape(q.shape)


def _widen_blocks(layout: PageLayout, pool: Ref, table: Ref, head: Array, span: _Span, queues: list[_Queue]) -> None:
    def locate(step: Array | int) -> tuple[Array, Array]:
        """Each thread's record and token in it. A thread outside the visible tokens repeats a visible one."""
        position = (span.first_block + step) * _BLOCK + tokens.token()
        position = jnp.minimum(jnp.maximum(position, span.oldest), span.start + span.rows - 1)
        entry, slot = unsigned_divmod(position, layout.page_size)
        record, token = unsigned_divmod(slot, RECORD)
        page = memory.gather(table, entry, pairs.LAYOUT)
        return (page * layout.kv_heads + head) * (layout.page_size // RECORD) + record, token

    def offsets(side: Side) -> tuple[list[int], list[int]]:
        row, words = side.offsets()[0].tolist(), side.codec.word_count(side.dim)
        return row[:words:STRIP], row[words:]

    def load(side: Side, record: Array, token: Array) -> tuple[list[Pairs], list[Pairs]]:
        codes, scales = offsets(side)
        if side.codec.bits == 16:
            return [], []
        return tokens.load_strips(pool, record, token * STRIP, codes), tokens.load_halves(pool, record, token, scales)

    def put(
        side: Side, queue: _Queue, step: Array, place: tuple[Array, Array], loaded: tuple[list[Pairs], list[Pairs]]
    ) -> None:
        stage = lax.rem(step, _STAGES)
        pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(queue.free.at[stage]))
        if side.codec.bits == 16:
            tokens.copy_strips(queue.slots.at[stage], pool, place[0], place[1] * STRIP, offsets(side)[0])
        else:
            tokens.store_strips(queue.slots.at[stage], _widened(side, *loaded))
        plgpu.commit_smem()
        plgpu.barrier_arrive(queue.full.at[stage])

    def block(step: Array, carry: tuple) -> tuple:
        """Each side's loads are in flight while the other is widened."""
        (keys, values), (place, loaded_keys) = layout.sides, carry
        loaded_values, following = load(values, *place), locate(step + 1)
        put(keys, queues[0], step, place, loaded_keys)
        loaded_keys = load(keys, *following)
        put(values, queues[1], step, place, loaded_values)
        return following, loaded_keys

    place = locate(0)
    lax.fori_loop(0, span.blocks, block, (place, load(layout.sides[0], *place)))


def _widened(side: Side, strips: list[Pairs], scales: list[Pairs]) -> list[Pairs]:
    """Each run of 8 channels, times `safe_gain`."""
    codec, form, runs = side.codec, widener(side.codec), []
    for run in range(side.dim // 8):
        strip, plane = divmod(run, planes(codec.bits))
        levels = form.extract((strips[strip],), plane)
        if form.gain != safe_gain(codec):
            levels = pairs.multiply_add(levels, safe_gain(codec) / form.gain, 0.0)
        if scales:
            levels = pairs.multiply_by_low(
                levels, jnp.concatenate([scales[8 * run // codec.group_size(side.dim)]] * 4, 2)
            )
        runs.append(levels)
    return runs


def _prepared(keys: Side, q: Float[Array, "64 dim"]) -> Float[Array, "64 dim"]:
    dtype = widener(keys.codec).dtype
    q = accumulators.hadamard(q.astype(jnp.float32)) if isinstance(keys.codec.transform, Hadamard) else q
    return (jnp.clip(q.astype(jnp.float32), -65504.0, 65504.0) if dtype == jnp.float16 else q).astype(dtype)


def _multiply_blocks(
    layout: PageLayout,
    queries: Ref,
    span: _Span,
    warpgroup: Array,
    queues: list[_Queue],
    scale: float,
    window: int | None,
) -> Float32[Array, "64 dim"]:
    (keys, values), top = queues, span.start + 64 * warpgroup
    factor = scale * math.log2(math.e) / safe_gain(layout.format.key)

    def release(queue: _Queue, step: Array) -> None:
        pl.when(step + _STAGES < span.blocks)(lambda: plgpu.barrier_arrive(queue.free.at[lax.rem(step, _STAGES)]))

    def block(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, peak, total), stage, at = carry, lax.rem(step, _STAGES), (span.first_block + step) * _BLOCK
        plgpu.barrier_wait(keys.full.at[stage])
        scores = accumulators.multiply_add(
            zeros(64, _BLOCK), queries, keys.slots.at[stage].transpose((1, 0)), sync.trade_places
        )
        release(keys, step)

        def masked() -> Array:
            behind = top - at + iota(scores.shape, 0) - iota(scores.shape, 1)
            return jnp.where((behind >= 0) & (behind < window) if window else behind >= 0, scores, -jnp.inf)

        inner = at + _BLOCK <= top + 1
        scores = lax.cond(inner & (at >= top + 64 - window) if window else inner, lambda: scores, masked)
        new_peak = jnp.maximum(peak, scores.max(axis=1) * factor)
        decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores * factor - spread(new_peak, 0, scores.shape))
        total = sum((weights[:, i : i + 8] for i in range(0, _BLOCK, 8)), start=total * spread(decay, 0, total.shape))
        out, weights = lax.optimization_barrier((out * spread(decay, 0, out.shape), weights.astype(values.slots.dtype)))
        sync.trade_places()
        plgpu.barrier_wait(values.full.at[stage])
        out = accumulators.multiply_add(out, weights, values.slots.at[stage])
        release(values, step)
        return out, new_peak, total

    peak = plgpu.layout_cast(jnp.full((64,), -1e30, jnp.float32), LAYOUT.reduce(1))
    pl.when(warpgroup == 1)(sync.trade_places)  # so that it runs half a block behind
    out, _, total = lax.fori_loop(0, span.blocks, block, (zeros(64, layout.head_dim), peak, zeros(64, 8)))
    pl.when(warpgroup == 0)(sync.trade_places)
    return out * spread(1 / (total.sum(axis=1) * safe_gain(layout.format.value)), 0, out.shape)
