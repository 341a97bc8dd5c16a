"""Tiles of 16-bit pairs: loading them with `ldmatrix`, working on their bits, and handing them to `wgmma`.

A tile is `uint32[4 warps, 8 a, 4 b]`. Each warp has its own `a x b` blocks of 8 x 8 halves, and each thread one
register of every block. An element holds two neighbouring columns, the first in its low half.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Float16, Int, Shaped, UInt32

from pallas_kernels.mosaic.inline import (
    REF,
    Ref,
    elements,
    elementwise,
    from_registers,
    i32,
    inline,
    shared_address,
    thread_field,
    tile,
)

type Pairs = UInt32[Array, "4 rows pairs"]

LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((4, 8, 4), (1,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1)


def iota(shape: tuple[int, ...], axis: int) -> Int[Array, "4 rows pairs"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=LAYOUT)


def load(
    ref: Ref, offsets: Int[np.ndarray, "tiles 4 blocks"], *, axis: int, stride: int, transpose: bool
) -> list[Pairs]:
    """Loads 8 x 8 blocks of shared 16-bit words; each tile's blocks lie side by side along `axis`.

    A block starts at its word offset into `ref`, which differs by warp, and its rows are `stride` words apart.
    """
    count, _, blocks = offsets.shape
    result = tile((4, 8 * blocks, 4) if axis == 1 else (4, 8, 4 * blocks), jnp.uint32, LAYOUT)

    def twin(ref: Ref) -> list[Pairs]:
        within = lax.broadcasted_iota(jnp.int32, (8, 8), 0) * stride + lax.broadcasted_iota(jnp.int32, (8, 8), 1)
        starts = jnp.stack([jnp.int32(offset) for offset in offsets.flat]).reshape(*offsets.shape, 1, 1)
        halves = ref[...].ravel()[starts + (within.T if transpose else within)]
        halves = halves if axis == 1 else halves.swapaxes(2, 3)
        return list(lax.bitcast_convert_type(halves.reshape(count, *result.shape, 2), jnp.uint32))

    def emit(ref: ir.Value) -> list[mgpu.FragmentedArray]:
        @functools.cache
        def row_address(starts: tuple[int, ...]) -> ir.Value:
            """Lane `l` of a warp names row `l % 8` of the instruction's block `l // 8`."""
            start = i32(0)
            for index, value in enumerate(starts):
                chosen = arith.cmpi(arith.CmpIPredicate.eq, thread_field(3, 4), i32(index))
                start = arith.select(chosen, i32(2 * value), start)
            return arith.addi(shared_address(ref), arith.addi(start, arith.muli(thread_field(0, 3), i32(2 * stride))))

        registers, flat = [], offsets.swapaxes(0, 1).reshape(4, -1)
        for first in range(0, flat.shape[1], 4):
            group = flat[:, first : first + 4]
            n, base = group.shape[1], group.min()
            targets = ",".join(f"${i}" for i in range(n))
            registers += mgpu.utils.inline_ptx(
                f"ldmatrix.sync.aligned.m8n8.x{n}{'.trans' * transpose}.shared.b16 {{{targets}}}, [${n}+{2 * base}];",
                row_address(tuple(np.tile(group - base, 4 // n).ravel().tolist())),
                result_types=[ir.IntegerType.get_signless(32)] * n,
                has_side_effects=True,
                convergent=True,
            )
        return [from_registers(registers[i * blocks : (i + 1) * blocks], result) for i in range(count)]

    return inline(emit, twin, [REF], [result] * count)(ref)


def as_operand(pairs: Pairs, dtype: DTypeLike) -> Shaped[Array, "rows columns"]:
    """The same registers as a `wgmma` operand, in which each 64 rows are 16 from every warp."""
    _, rows, width = pairs.shape
    result = tile((4 * rows, 2 * width), dtype, plgpu.Layout.WGMMA)

    def twin(pairs: Pairs) -> Array:
        return lax.bitcast_convert_type(pairs.reshape(4, -1, 16, width).swapaxes(0, 1), dtype).reshape(result.shape)

    def emit(pairs: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return from_registers(list(pairs.registers.reshape(rows // 16, 2, -1).swapaxes(1, 2).flat), result)

    return inline(emit, twin, [LAYOUT], result)(pairs)


def as_rows(pairs: UInt32[Array, "4 rows 4"]) -> Float16[Array, " all_rows"]:
    """One float16 for each row of `as_operand`, from a tile whose columns are all alike."""
    result = tile((4 * pairs.shape[1],), jnp.float16, plgpu.Layout.WGMMA.reduce(1))

    def emit(pairs: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return from_registers([arith.trunci(ir.IntegerType.get_signless(16), x) for x in elements(pairs)], result)

    return inline(emit, lambda pairs: as_operand(pairs, jnp.float16)[:, 0], [LAYOUT], result)(pairs)


def permute(low: Pairs | int, high: Pairs | int, selectors: Pairs | int) -> Pairs:
    """Byte `i` of the result is the byte of `(low, high)`, 0 to 7, that nibble `i` of `selectors` names."""

    def twin(low: Pairs, high: Pairs, selectors: Pairs) -> Pairs:
        def byte(i: int) -> Pairs:
            choice = selectors >> 4 * i & 7
            return (jnp.where(choice < 4, low, high) >> 8 * (choice & 3) & 0xFF) << 8 * i

        return byte(0) | byte(1) | byte(2) | byte(3)

    return elementwise("prmt.b32 $0, $1, $2, $3;", twin, low, high, selectors, layout=LAYOUT)


def and_or(pairs: Pairs, mask: int, bits: int) -> Pairs:
    """`pairs & mask | bits` in one instruction; with two constants the compiler would spend two."""
    return elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", lambda x, m, b: x & m | b, pairs, mask, bits, layout=LAYOUT)


def multiply_add(pairs: Pairs, factor: float, addend: float) -> Pairs:
    """`half * factor + addend` in float16, rounded once."""

    def twin(pairs: Pairs, *_: np.uint32) -> Pairs:
        wide = lax.bitcast_convert_type(pairs, jnp.float16).astype(jnp.float32)
        exact = wide * float(np.float16(factor)) + float(np.float16(addend))
        return lax.bitcast_convert_type(exact.astype(jnp.float16), jnp.uint32)

    constants = (0x10001 * int(np.float16(value).view(np.uint16)) for value in (factor, addend))
    return elementwise("fma.rn.f16x2 $0, $1, $2, $3;", twin, pairs, *constants, layout=LAYOUT)


def from_e4m3(pairs: Pairs, half: int) -> Pairs:
    """The two bytes of each element's low (0) or high (1) half, as float16."""

    def twin(pairs: Pairs) -> Pairs:
        codes = lax.bitcast_convert_type(pairs, jnp.float8_e4m3fn)[..., 2 * half : 2 * half + 2]
        return lax.bitcast_convert_type(codes.astype(jnp.float16), jnp.uint32)

    ptx = f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.e4m3x2 $0, h{half}; }}"
    return elementwise(ptx, twin, pairs, layout=LAYOUT)


def multiply_by_low(pairs: Pairs, factors: Pairs) -> Pairs:
    """Both halves times the low half of `factors`, in float16."""

    def twin(pairs: Pairs, factors: Pairs) -> Pairs:
        halves, factor = (lax.bitcast_convert_type(x, jnp.float16) for x in (pairs, factors))
        return lax.bitcast_convert_type(halves * factor[..., :1], jnp.uint32)

    ptx = "{ .reg .b16 h0, h1; .reg .b32 f; mov.b32 {h0, h1}, $2; mov.b32 f, {h0, h0}; mul.rn.f16x2 $0, $1, f; }"
    return elementwise(ptx, twin, pairs, factors, layout=LAYOUT)
