"""Loads and stores of many tiles at one tile of indices, each a constant offset further on.

The offsets go into the instructions. With `memory.gather` and `memory.scatter` every element has an index of its own,
which the compiler computes ahead of any loop and, for a wide tile, spills.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from pallas_kernels.mosaic import memory
from pallas_kernels.mosaic.inline import (
    INPUT,
    REF,
    SCALAR,
    Layout,
    Ref,
    elements,
    from_registers,
    global_address,
    inline,
    tile,
)


def gather(
    ref: Ref, index: Int32[Array, "*tile"], offsets: Sequence[int], layout: Layout
) -> list[Shaped[Array, "*tile"]]:
    """`memory.gather(ref, index + offset, layout)` for each offset."""
    result = tile(index.shape, ref.dtype, layout)

    def emit(ref: ir.Value, index: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        element_type, starts = ir.MemRefType(ref.type).element_type, [global_address(ref, i) for i in elements(index)]

        def load(start: ir.Value, offset: int) -> ir.Value:
            return llvm.load(element_type, mgpu.utils.getelementptr(start, [offset], element_type))

        return [from_registers([load(start, offset) for start in starts], result) for offset in offsets]

    def twin(ref: Ref, index: Array) -> list[Array]:
        return list(memory.gather(ref, jnp.stack([index + offset for offset in offsets]), layout))

    return inline(emit, twin, [INPUT, layout], [result] * len(offsets))(ref, index)


def scatter(
    ref: Ref,
    index: Int32[Array, "*tile"],
    offsets: Sequence[int],
    values: Sequence[Float32[Array, "*tile"]],
    where: Sequence[Bool[Array, "*tile"]],
    layout: Layout,
) -> None:
    """`memory.scatter(ref, index + offset, values, where, layout)` for each offset, and its values and `where`."""
    count = len(offsets)

    def emit(ref: ir.Value, index: mgpu.FragmentedArray, *tiles: mgpu.FragmentedArray) -> None:
        starts = [global_address(ref, i) for i in elements(index)]
        for offset, *own in zip(offsets, tiles[:count], tiles[count:], strict=True):
            for start, value, chosen in zip(starts, *map(elements, own), strict=True):
                mgpu.utils.inline_ptx(f"st.global.b32 [$0+{4 * offset}], $1;", start, value, predicate=chosen)

    def twin(ref: Ref, index: Array, *tiles: Array) -> None:
        indices = jnp.stack([index + offset for offset in offsets])
        memory.scatter(ref, indices, jnp.stack(tiles[:count]), jnp.stack(tiles[count:]), layout)

    inline(emit, twin, [REF, *[layout] * (1 + 2 * count)])(ref, index, *values, *where)


def pinned(value: int) -> Int32[Array, ""]:
    """A constant that the compiler takes for unknown, so that addresses made from it stay inside their loop."""

    def emit() -> mgpu.FragmentedArray:
        word = ir.IntegerType.get_signless(32)
        copy = mgpu.utils.inline_ptx(f"mov.b32 $0, {value};", result_types=word, has_side_effects=True)
        return mgpu.FragmentedArray.splat(copy, (), is_signed=True)

    return inline(emit, lambda: jnp.int32(value), [], tile((), jnp.int32, SCALAR))()
