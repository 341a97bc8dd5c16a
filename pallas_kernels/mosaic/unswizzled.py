"""`wgmma` on operands of plain 8 x 8 tiles, as pages hold them. Pallas's own takes only swizzled operands.

In shared memory an operand is `[rows / 8, strips, 8 rows, 8 channels]`. Products run in the background, in the order
of their start, and a result must pass through `finish` before it is used.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.mosaic.accumulators import LAYOUT
from pallas_kernels.mosaic.inline import (
    SCALAR,
    Ref,
    elements,
    from_elements,
    i32,
    inline,
    shared_address,
    thread_field,
    tile,
)

_TILE_BYTES = 128


def matrices(count: int, dim: int, dtype: DTypeLike) -> pl.MemoryRef:
    """Operands that are indexed as `[64, dim]`."""
    return plgpu.SMEM((count, 64, dim), dtype, transforms=_tiled(8, 8))


def blocks(count: int, records: int, dim: int) -> pl.MemoryRef:
    """Operands that are indexed as a page is, `[records, strips, 16 rows * 8 channels]`, in 16-bit words."""
    return plgpu.SMEM((count, records, dim // 8, 128), jnp.uint16, transforms=_tiled(dim // 8, 64))


def block_type(block: Ref) -> plgpu.RefType:
    return plgpu.RefType(_tiled(block.shape[1], 64))


def store(matrix: Ref, values: Float[Array, "64 dim"]) -> None:
    def emit(matrix: ir.Value, values: mgpu.FragmentedArray) -> None:
        values.store_tiled(matrix, swizzle=16)  # which is none

    def twin(matrix: Ref, values: Array) -> None:
        matrix[...] = values

    inline(emit, twin, [plgpu.RefType(_tiled(8, 8)), LAYOUT])(matrix, values)


def clear_from(block: Ref, row: Int32[Array, ""]) -> None:
    """Zeroes a block's rows from this one on. A `commit_smem` must come before a product reads them."""
    records, strips, _ = block.shape

    def emit(block: ir.Value, row: mgpu.FragmentedArray) -> None:
        for first in range(0, 16 * records * strips, 128):
            unit = arith.addi(thread_field(0, 7), i32(first))  # of 16 bytes: one row of one tile
            own = arith.addi(arith.muli(arith.divui(unit, i32(8 * strips)), i32(8)), thread_field(0, 3))
            inside = arith.cmpi(arith.CmpIPredicate.slt, own, i32(16 * records))
            mgpu.utils.inline_ptx(
                "st.shared.v4.b32 [$0], {$1,$1,$1,$1};",
                arith.addi(shared_address(block), arith.muli(unit, i32(16))),
                i32(0),
                predicate=arith.andi(inside, arith.cmpi(arith.CmpIPredicate.sge, own, *elements(row))),
            )

    def twin(block: Ref, row: Array) -> None:
        rows = 16 * jnp.arange(records)[:, None, None] + jnp.arange(128) // 8
        block[...] = jnp.where(rows < row, block[...], 0)

    inline(emit, twin, [block_type(block), SCALAR])(block, row)


def start_scores(matrix: Ref, block: Ref) -> Float32[Array, "64 rows"]:
    """`matrix @ block.T`"""
    rows, dim = 16 * block.shape[0], matrix.shape[1]
    result, count = tile((64, rows), jnp.float32, LAYOUT), rows // 2

    def emit(left: ir.Value, right: ir.Value) -> mgpu.FragmentedArray:
        steps = [
            f"add.s64 a, ${count}, {2 * _TILE_BYTES * k >> 4}; add.s64 b, ${count + 1}, {2 * _TILE_BYTES * k >> 4};"
            f" {_multiply(rows, matrix.dtype)}, a, b, {min(k, 1)}, 1, 1, 0, 0;"
            for k in range(dim // 16)
        ]
        descriptors = [_descriptor(ref, along_sum=_TILE_BYTES, across=16 * dim) for ref in (left, right)]
        return from_elements(_run(_group(steps), count, [], descriptors), result)

    def twin(left: Ref, right: Ref) -> Array:
        return jnp.dot(left[...], _read(right, matrix.dtype).T, preferred_element_type=jnp.float32)

    return inline(emit, twin, [plgpu.RefType(_tiled(8, 8)), block_type(block)], result)(matrix, block)


def start_sum(total: Float32[Array, "64 dim"], weights: Float[Array, "64 rows"], block: Ref) -> Array:
    """`total + weights @ block`"""
    dim, dtype = total.shape[1], weights.dtype
    result, count = tile(total.shape, jnp.float32, LAYOUT), dim // 2

    def emit(total: mgpu.FragmentedArray, weights: mgpu.FragmentedArray, right: ir.Value) -> mgpu.FragmentedArray:
        steps = [
            f"add.s64 b, ${2 * count}, {2 * 16 * dim * k >> 4};"
            f" {_multiply(dim, dtype)}, {_registers(2 * count + 1 + 4 * k, 4)}, b, 1, 1, 1, 1;"
            for k in range(block.shape[0])
        ]
        pairs = [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in weights.registers.flat]
        descriptor = _descriptor(right, along_sum=16 * dim, across=_TILE_BYTES)
        return from_elements(_run(_group(steps), count, elements(total), [descriptor, *pairs]), result)

    def twin(total: Array, weights: Array, right: Ref) -> Array:
        return total + jnp.dot(weights, _read(right, dtype), preferred_element_type=jnp.float32)

    return inline(emit, twin, [LAYOUT, LAYOUT, block_type(block)], result)(total, weights, block)


def finish(x: Float32[Array, "64 n"], later: int = 0) -> Float32[Array, "64 n"]:
    """Waits for the product `x`, after which `later` others were started."""
    result = tile(x.shape, x.dtype, LAYOUT)

    def emit(x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        values = elements(x)
        return from_elements(_run(f"wgmma.wait_group.sync.aligned {later};", len(values), values, []), result)

    def twin(x: Array) -> Array:
        plgpu.commit_smem()  # The other twins' plain reads need a fence before a bulk copy; `wgmma`'s do not.
        return x

    return inline(emit, twin, [LAYOUT], result)(x)


def _tiled(*shape: int) -> tuple[plgpu.TilingTransform]:
    return (plgpu.TilingTransform(shape),)  # pyright: ignore[reportAbstractUsage]


def _read(block: Ref, dtype: DTypeLike) -> Float[Array, "rows dim"]:
    records, strips, _ = block.shape
    words = block[...].reshape(records, strips, 16, 8).swapaxes(1, 2).reshape(16 * records, 8 * strips)
    return lax.bitcast_convert_type(words, dtype)


def _descriptor(ref: ir.Value, *, along_sum: int, across: int) -> ir.Value:
    """The bytes from tile to tile along the axis that is summed, and along the other."""
    i64 = ir.IntegerType.get_signless(64)
    start = arith.shrui(arith.andi(shared_address(ref), i32(0x3FFFF)), i32(4))
    return arith.ori(arith.extui(i64, start), mgpu.c(along_sum >> 4 << 16 | across >> 4 << 32, i64))


def _registers(first: int, count: int) -> str:
    return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"


def _multiply(columns: int, dtype: DTypeLike) -> str:
    kind = "bf16" if dtype == jnp.bfloat16 else "f16"
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {_registers(0, columns // 2)}"


def _group(steps: Sequence[str]) -> str:
    return f"{{ .reg .b64 a, b; wgmma.fence.sync.aligned; {' '.join(steps)} wgmma.commit_group.sync.aligned; }}"


def _run(ptx: str, results: int, updated: Sequence[ir.Value], inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Operands are numbered: the float32 results, the values that they update in place, then the inputs."""
    f32 = ir.F32Type.get()
    kinds = ["l" if mgpu.bitwidth(value.type) == 64 else "r" for value in inputs]
    constraints = ",".join(["=f"] * results + [str(i) for i in range(len(updated))] + kinds + ["~{memory}"])
    out = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * results), [*updated, *inputs], ptx, constraints, has_side_effects=True
    )
    assert isinstance(out, ir.Value)
    return [llvm.extractvalue(f32, out, [i]) for i in range(results)]
