"""Four small matrices at once, in registers: warp `w` has rows `16 w` to `16 w + 15` of a tile as its own matrix."""

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Float, Float32

from pallas_kernels.mosaic.accumulators import LAYOUT
from pallas_kernels.mosaic.inline import Layout, elements, from_registers, i32, inline, thread_field, tile
from pallas_kernels.mosaic.vectors import register_places

WIDE = plgpu.Layout.WGMMA_UPCAST_4X
"""Threads hold the rows that they hold in `LAYOUT`, in vectors of 8 columns and not of 2."""

_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"


def row_products(a: Float[Array, "64 k"], b: Float[Array, "64 k"], layout: Layout = LAYOUT) -> Float32[Array, "64 16"]:
    """Each warp's `a @ b.T` from float16 operands. Either layout serves, since the order of a sum's terms is free."""
    result, places = tile((64, 16), jnp.float32, LAYOUT), register_places(a.shape, layout)

    def halves(x: mgpu.FragmentedArray) -> tuple[list[ir.Value], list[ir.Value]]:
        """The thread's pairs of values in its upper and its lower row."""
        found, count = ([], []), x.registers.flat[0].type.shape[0] // 2
        for (row, _), register in zip(places, x.registers.flat, strict=True):
            words = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
            found[row].extend(vector.extract(words, [], [i]) for i in range(count))
        return found

    def emit(a: mgpu.FragmentedArray, b: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (upper, lower), f32, registers = halves(a), ir.F32Type.get(), []
        for right in halves(b):
            sums = [mgpu.c(0.0, f32)] * 4
            for i in range(0, len(right), 2):
                operands = upper[i], lower[i], upper[i + 1], lower[i + 1], right[i], right[i + 1]
                sums = mgpu.utils.inline_ptx(_MMA, *operands, *sums, result_types=[f32] * 4, convergent=True)
            registers += [vector.from_elements(ir.VectorType.get((2,), f32), sums[i : i + 2]) for i in (0, 2)]
        return from_registers(registers, result)

    def twin(a: Array, b: Array) -> Array:
        a, b = (x.astype(jnp.float32).reshape(4, 16, -1) for x in (a, b))
        return jnp.einsum("wik,wjk->wij", a, b).reshape(64, 16)

    return inline(emit, twin, [layout, layout], result)(a.astype(jnp.float16), b.astype(jnp.float16))


def as_columns(x: Float32[Array, " 64"]) -> Float32[Array, "64 16"]:
    """Each warp's matrix with its `j`-th value of `x` all down column `j`."""
    result = tile((64, 16), jnp.float32, LAYOUT)

    def emit(x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # Lane `l` has rows `l // 4` and `l // 4 + 8`, and of every 8 columns `2 * (l % 4)` and the next.
        lanes = [arith.addi(arith.muli(thread_field(0, 2), i32(8)), i32(4 * odd)) for odd in (0, 1)]
        ptx, f32, registers = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", ir.F32Type.get(), []
        for value in elements(x):
            pair = [mgpu.utils.inline_ptx(ptx, value, lane, result_types=f32, convergent=True) for lane in lanes]
            registers += [vector.from_elements(ir.VectorType.get((2,), f32), pair)] * 2
        return from_registers(registers, result)

    return inline(emit, lambda x: jnp.repeat(x.reshape(4, 16), 16, axis=0), [LAYOUT.reduce(1)], result)(x)
