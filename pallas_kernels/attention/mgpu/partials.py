"""The main kernel: every warpgroup streams its run of blocks and leaves one partial result per unit that it met.

Scores are `[tokens, query rows]` and outputs `[channels, query rows]`, so a column is a query row. Softmax runs in
base 2 against a per-column `shift` that only moves when a score outgrows it, which spares most blocks the
cross-warp maximum and the rescaling.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.cache import RECORD, PagedCache
from pallas_kernels.attention.mgpu.operands import Operand
from pallas_kernels.attention.mgpu.plan import Plan, Unit
from pallas_kernels.attention.mgpu.products import Products
from pallas_kernels.attention.mgpu.shape import Shape
from pallas_kernels.attention.mgpu.stream import Stream
from pallas_kernels.formats import Hadamard
from pallas_kernels.mosaic import memory, rows, sync
from pallas_kernels.mosaic.accumulators import LAYOUT, iota, spread, zeros
from pallas_kernels.mosaic.inline import Ref, unsigned_divmod
from pallas_kernels.mosaic.ring import Ring

_CEILING = 15.0  # weights up to 2**15 are finite in float16
_FRESH = 6.0  # where a new shift puts the largest score: small weights keep their bits, and there is room to grow
UNSEEN = -1e30  # the shift of a column that has seen no key; finite, so that it gives weight 0 and no NaN


class Partials(NamedTuple):
    out: Float32[Array, "slots live dim"]
    log_total: Float32[Array, "slots live"]


class _Softmax(NamedTuple):
    out: Float32[Array, "channels columns"]
    shift: Float32[Array, " columns"]
    total: Float32[Array, "64 columns"]  # summed over rows at the end


class _Worker(NamedTuple):
    """What one warpgroup works with."""

    shape: Shape
    products: Products
    keys: list[Operand]  # one for each part of a key
    scale: float
    window: int | None
    causal: bool
    q: Ref
    pool: Ref
    tables: Ref
    partials: Partials
    ring: Ring
    q_smem: list[Ref]
    p_smem: Ref
    scratch: Ref


def partials(
    q: Float[Array, "spans width heads dim"],
    cache: PagedCache,
    tables: Int32[Array, "spans pages"],
    plan: Plan,
    *,
    shape: Shape,
    products: Products,
    scale: float,
    window: int | None,
    causal: bool,
) -> Partials:
    dim, copies = shape.layout.value_dim, shape.copies
    keys = [dataclasses.replace(shape.keys, side=side) for side in shape.layout.key_sides]

    def paged_attention(
        q: Ref, pool: Ref, tables: Ref, units: Ref, workers: Ref, out: Ref, log_total: Ref, *smem: Ref
    ) -> None:
        warpgroup = lax.axis_index("warpgroup")
        ring, results = Ring(smem[0], smem[1], warpgroup, shape.stages, copies, shape.target), Partials(out, log_total)
        *q_smem, p_smem, scratch = (ref.at[warpgroup] for ref in smem[2:])
        worker = _Worker(
            shape, products, keys, scale, window, causal, q, pool, tables, results, ring, q_smem, p_smem, scratch
        )
        worker.ring.open()
        shape.target.follow_previous_launch()
        # Neighbouring runs go to different SMs, so that a small batch spreads out too.
        _walk(worker, warpgroup * shape.ctas + lax.axis_index("cta"), Plan(units, workers))

    slots = shape.workers + len(plan.units)
    return Partials(
        *plgpu.kernel(
            paged_attention,
            out_type=(
                jax.ShapeDtypeStruct((slots, shape.live, dim), jnp.float32),
                jax.ShapeDtypeStruct((slots, shape.live), jnp.float32),
            ),
            scratch_types=(
                *Ring.scratch(shape.warpgroups, shape.stages, shape.block // RECORD, shape.layout.record_words, copies),
                *products.scratch(shape, keys),
                plgpu.SMEM((shape.warpgroups, shape.reduction_scratch), jnp.float32),
            ),
            grid=(shape.ctas,),
            grid_names=("cta",),
            num_threads=shape.warpgroups,
            thread_name="warpgroup",
            compiler_params=sync.PARAMS,
        )(q, cache.words, tables, *plan)
    )


def _walk(worker: _Worker, number: Int32[Array, ""], plan: Plan) -> None:
    """Attends to this worker's share of each unit that its run touches."""
    run, index, *fields = (plan.workers[number, i] for i in range(plan.workers.shape[1]))
    low, high = number * run, (number + 1) * run

    def next_unit(carry: tuple[Array, Unit, Array]) -> tuple[Array, Unit, Array]:
        index, unit, filled = carry
        following = Unit(*(plan.units[index + 1, i] for i in range(len(unit))))
        skipped = jnp.maximum(low - unit.begin, 0)
        count = jnp.maximum(jnp.minimum(high - unit.begin, unit.blocks) - skipped, 0)
        pl.when(count > 0)(
            lambda: _attend(worker, index, unit, unit.first_block + skipped, count, filled, number + index)
        )
        return index + 1, following, filled + count

    lax.while_loop(lambda carry: carry[1].begin < high, next_unit, (index, Unit(*fields), jnp.int32(0)))


def _attend(worker: _Worker, index: Array, unit: Unit, first: Array, count: Array, filled: Array, slot: Array) -> None:
    """`count` blocks of one unit from block `first` on, into partial result `slot`, after `filled` earlier blocks."""
    shape, layout = worker.shape, worker.shape.layout
    span, head = unsigned_divmod(index, layout.kv_heads)
    end = unit.start + unit.rows
    live_rows = unit.rows if worker.causal else jnp.minimum(unit.rows, shape.width)  # the rest are later pieces'
    oldest = jnp.maximum(unit.start - worker.window + 1, 0) if worker.window else jnp.int32(0)
    stream = Stream(layout, worker.ring, worker.pool, worker.tables.at[span], head, oldest, end, first, count, filled)

    def add_block(step: Array, state: _Softmax) -> _Softmax:
        upcoming = stream.look_up(step + shape.stages)  # early, so that its latency hides behind the arithmetic
        records = stream.wait(step)
        scores, value_exponents = _scores(worker, records)
        values = worker.products.load(shape.values, records)

        at = (first + step) * shape.block
        inner = at + shape.block <= unit.start + 1
        if worker.window:
            inner &= at >= end - worker.window
        if layout.format.sink:
            inner &= at >= layout.format.sink
        scores, values = lax.cond(
            inner,
            lambda: (scores, values),
            lambda: (_mask(worker, scores, at, unit, live_rows), values.only(oldest - at, end - at)),
        )
        if shape.block < 64:  # The other rows are repeats.
            scores = jnp.where(iota(scores.shape, 0) < shape.block, scores, -jnp.inf)
        # The vote is also the barrier after which no warp still multiplies by the last block's weights.
        outgrown = sync.anywhere(scores - spread(state.shift, 1, scores.shape) > _CEILING, LAYOUT)
        state = lax.cond(outgrown, lambda: _reshift(worker, state, scores), lambda: state)

        weights = jnp.exp2(scores - spread(state.shift, 1, scores.shape))
        worker.products.put_weights(worker.p_smem, weights)
        if value_exponents is not None:
            weights *= spread(jnp.exp2(-value_exponents), 0, weights.shape)
        total = sum((weights[i : i + 64] for i in range(0, shape.block, 64)), start=state.total)
        out = worker.products.mix(
            shape.values,
            records,
            values,
            worker.p_smem,
            state.out,
            lambda: stream.fetch(step + shape.stages, *upcoming),
        )
        return _Softmax(out, state.shift, total)

    sources = [stream.look_up(step) for step in range(shape.stages)]
    queries = _load_queries(worker, span, head, live_rows)
    for step, source in enumerate(sources):
        stream.fetch(step, *source)
    _store_queries(worker, queries)
    shift = plgpu.layout_cast(jnp.full((shape.columns,), UNSEEN, jnp.float32), LAYOUT.reduce(0))
    state = _Softmax(zeros(shape.values.height, shape.columns), shift, zeros(64, shape.columns))
    _store_partial(worker, lax.fori_loop(0, count, add_block, state), slot)


def _load_queries(worker: _Worker, span: Array, head: Array, live_rows: Array) -> Float[Array, "columns dim"]:
    """Padding and dead rows repeat the last live row, so that they never move a shift."""
    shape, heads = worker.shape, worker.q.shape[2]
    row, member = unsigned_divmod(rows.row_numbers(shape.columns), shape.group)
    vector = jnp.minimum(row, live_rows - 1) * heads + head * shape.group + member
    return worker.products.queries(worker.q.at[span], vector)


def _store_queries(worker: _Worker, queries: Float[Array, "columns dim"]) -> None:
    for q_smem, (side, part) in zip(worker.q_smem, worker.shape.layout.key_parts(queries), strict=True):
        part = part.astype(jnp.float32)
        if isinstance(side.codec.transform, Hadamard):
            part = rows.hadamard(part)
        if q_smem.dtype == jnp.float16:
            part = jnp.clip(part, -65504.0, 65504.0)
        worker.products.put_queries(q_smem, part.astype(q_smem.dtype))
    worker.shape.target.commit()


def _scores(worker: _Worker, records: Ref) -> tuple[Float32[Array, "block columns"], Float32[Array, " block"] | None]:
    """Base-2 scores. A token's value scale joins them as an exponent, so that float16 weights keep their range."""

    def scaled(scores: Array, keys: Operand, scales: Array | None) -> Array:
        factor = worker.scale * math.log2(math.e) / keys.widener.gain
        return scores * (factor if scales is None else spread(scales * factor, 0, scores.shape))

    parts = worker.products.scores(worker.keys, records, worker.q_smem)
    *key_scales, value_scales = (operand.token_scales(records) for operand in (*worker.keys, worker.shape.values))
    scores = functools.reduce(lax.add, map(scaled, parts, worker.keys, key_scales))
    if value_scales is None:
        return scores, None
    exponents = jnp.log2(jnp.where(value_scales > 0, value_scales, 2.0**-40))  # also for an unwritten slot's NaN
    return scores + spread(exponents, 0, scores.shape), exponents


def _mask(worker: _Worker, scores: Float32[Array, "block columns"], at: Array, unit: Unit, live_rows: Array) -> Array:
    """`at` is the block's first position."""
    start = unit.start - at
    row = jnp.minimum(unsigned_divmod(iota(scores.shape, 1), worker.shape.group)[0], live_rows - 1)
    behind = start + row - iota(scores.shape, 0)
    visible = behind >= 0 if worker.causal else behind > row - unit.rows
    if worker.window:
        visible &= (behind if worker.causal else jnp.maximum(behind, -behind)) < worker.window
    if sink := worker.shape.layout.format.sink:
        visible &= iota(scores.shape, 0) >= sink - at
    return jnp.where(visible, scores, -jnp.inf)


def _reshift(worker: _Worker, state: _Softmax, scores: Float32[Array, "block columns"]) -> _Softmax:
    shift = jnp.maximum(state.shift, sync.reduce_columns("max", scores, worker.scratch, LAYOUT) - _FRESH)
    decay = jnp.exp2(state.shift - shift)
    return _Softmax(
        state.out * spread(decay, 1, state.out.shape), shift, state.total * spread(decay, 1, state.total.shape)
    )


def _store_partial(worker: _Worker, state: _Softmax, slot: Array) -> None:
    shape = worker.shape
    total = jnp.maximum(sync.reduce_columns("add", state.total, worker.scratch, LAYOUT), 1e-30)
    out = state.out * spread(1 / (total * shape.values.widener.gain), 1, state.out.shape)
    worker.products.store(shape.values, out, worker.partials.out, slot)
    log_total, column = spread(state.shift + jnp.log2(total), 1, state.total.shape), iota(state.total.shape, 1)
    memory.scatter(
        worker.partials.log_total.at[slot],
        column,
        log_total,
        (iota(column.shape, 0) == 0) & (column < shape.live),
        LAYOUT,
    )
