"""The second kernel: one thread block per query row weighs its partial results and undoes the values' rotation."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.mgpu.kept import KeptPart
from pallas_kernels.attention.mgpu.partials import UNSEEN, Partials
from pallas_kernels.attention.mgpu.plan import Unit
from pallas_kernels.attention.mgpu.shape import Shape
from pallas_kernels.formats import Hadamard
from pallas_kernels.mosaic import memory, rows, sync
from pallas_kernels.mosaic.inline import Ref

type _Sums = tuple[Float32[Array, "4 dim"], Float32[Array, " 4"], Float32[Array, " 4"]]
"""Each warp's weighted results, largest logarithm and sum of weights, over every fourth partial result."""


def merge(
    partials: Partials,
    units: Int32[Array, "units+1 7"],
    like: jax.ShapeDtypeStruct,
    *,
    shape: Shape,
    kept: KeptPart | None = None,
) -> Float[Array, "spans width heads dim"]:
    """`like` and `shape.group` may count each head as several narrower ones, which then share its total."""
    spans, width, heads, dim = like.shape
    runs = shape.layout.value_dim // dim
    # The time goes in waiting for loads, so ask for all the slots that a unit is likely to have at once.
    chunk = 4 * min(-(-shape.workers // (len(units) - 1)) + 1, 17 * 128 // max(dim, 128))

    def merge_partials(outs: Ref, log_totals: Ref, units: Ref, *rest: Ref) -> None:
        *kept_refs, result, scratch = rest
        span, row, head = (lax.axis_index(name) for name in ("span", "row", "head"))
        index = span * (heads // shape.group) + lax.div(head, shape.group)
        column = row * shape.group + lax.rem(head, shape.group)
        shape.target.follow_previous_launch()
        unit = Unit(*(units[index, i] for i in range(len(Unit._fields))))
        slots = jnp.where(row < unit.rows, unit.end_slot - unit.first_slot, 0)

        def add_chunk(step: Array, sums: _Sums) -> _Sums:
            slot = step * chunk + rows.row_numbers(chunk)
            vector = (unit.first_slot + jnp.minimum(slot, slots - 1)) * shape.live + column
            whole = lax.div(vector, runs) if runs > 1 else vector
            logs = jnp.where(slot < slots, memory.gather(log_totals, whole, rows.PER_ROW), -jnp.inf)
            parts = memory.gather(outs, rows.spread(vector * dim, dim) + rows.iota((chunk, dim), 1), rows.LAYOUT)
            return _add(sums, logs, parts)

        def across_warps(op: sync.Reduction, x: Array) -> Array:
            reduced = sync.reduce_columns(op, x, scratch, rows.LAYOUT)
            return plgpu.layout_cast(lax.broadcast_in_dim(reduced, x.shape, [1]), rows.LAYOUT)

        zero = plgpu.layout_cast(jnp.zeros(4, jnp.float32), rows.PER_ROW)
        chunks, so_far = lax.div(slots + chunk - 1, chunk), (rows.spread(zero, dim), zero + UNSEEN, zero)
        if kept:
            own = kept._replace(arrays=tuple(kept_refs)).row(span, row, head)
            so_far = lax.fori_loop(0, own.chunks, lambda step, sums: _add(sums, *own.chunk(step)), so_far)
        out, peak, total = lax.fori_loop(0, chunks, add_chunk, so_far)
        peak, total = rows.spread(peak, rows.LANES), rows.spread(total, rows.LANES)
        share = jnp.exp2(peak - across_warps("max", peak))
        sums = across_warps(
            "add", jnp.concatenate([out, total], 1) * jnp.concatenate([share] * (dim // rows.LANES + 1), 1)
        )
        out = sums[:, :dim] * jnp.concatenate([1 / jnp.maximum(sums[:, dim:], 1)] * (dim // rows.LANES), 1)
        if isinstance(shape.layout.format.value.transform, Hadamard):
            out = rows.hadamard(out)
        first_warp = rows.iota((4, dim), 0) == 0
        memory.scatter(
            result.at[span, row, head], rows.iota((4, dim), 1), out.astype(like.dtype), first_warp, rows.LAYOUT
        )

    return plgpu.kernel(
        merge_partials,
        out_type=like,
        scratch_types=[plgpu.SMEM((128 * (dim // rows.LANES + 1),), jnp.float32)],
        grid=(width, heads, spans),
        grid_names=("row", "head", "span"),
        compiler_params=sync.PARAMS,
    )(*partials, units, *(kept.arrays if kept else ()))


def _add(sums: _Sums, logs: Float32[Array, " chunk"], parts: Float32[Array, "chunk dim"]) -> _Sums:
    (out, peak, total), (chunk, dim) = sums, parts.shape
    turns = [slice(i, i + 4) for i in range(0, chunk, 4)]
    new_peak = peak
    for turn in turns:
        new_peak = jnp.maximum(new_peak, logs[turn])
    decay = jnp.exp2(peak - new_peak)
    out, total = out * rows.spread(decay, dim), total * decay
    for turn in turns:
        weight = jnp.exp2(logs[turn] - new_peak)
        out, total = out + parts[turn] * rows.spread(weight, dim), total + weight
    return out, new_peak, total
