"""Loads and stores at computed indices."""

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Bool, Int32, Shaped

from pallas_kernels.mosaic.inline import INPUT, REF, Layout, Ref, elements, from_elements, global_address, inline, tile


def gather(ref: Ref, index: Int32[Array, "*tile"], layout: Layout) -> Shaped[Array, "*tile"]:
    """`ref.ravel()[index]` of a contiguous global reference."""
    result = tile(index.shape, ref.dtype, layout)

    def emit(ref: ir.Value, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        element_type = ir.MemRefType(ref.type).element_type
        return from_elements([llvm.load(element_type, global_address(ref, i)) for i in elements(index)], result)

    def twin(ref: Ref, index: Array) -> Array:  # out of bounds gives NaN or the least integer
        return ref[...].ravel().at[index].get(mode="fill", wrap_negative_indices=False)

    return inline(emit, twin, [INPUT, layout], result)(ref, index)


def scatter(
    ref: Ref, index: Int32[Array, "*tile"], values: Shaped[Array, "*tile"], where: Bool[Array, "*tile"], layout: Layout
) -> None:
    """`ref.ravel()[index[where]] = values[where]` of a contiguous reference in global memory."""

    def emit(ref: ir.Value, *tiles: mgpu.FragmentedArray) -> None:
        for i, value, chosen in zip(*map(elements, tiles), strict=True):
            ptx = f"st.global.b{mgpu.bitwidth(value.type)} [$0], $1;"
            mgpu.utils.inline_ptx(ptx, global_address(ref, i), value, predicate=chosen)

    def twin(ref: Ref, index: Array, values: Array, where: Array) -> None:
        flat = ref[...].ravel()
        ref[...] = flat.at[jnp.where(where, index, flat.size)].set(values, mode="drop").reshape(ref.shape)

    inline(emit, twin, [REF, layout, layout, layout])(ref, index, values, where)


def operand_transforms(columns: int) -> tuple[plgpu.TilingTransform, plgpu.SwizzleTransform]:
    """How `wgmma` wants rows of this many 16-bit values laid out in shared memory."""
    swizzle = min(128, 2 * (columns & -columns))
    return plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)  # pyright: ignore[reportAbstractUsage]


def store_operand(ref: Ref, values: Shaped[Array, "rows columns"], layout: Layout) -> None:
    """`ref[...] = values` for a `wgmma` operand, from any layout, bank conflicts and all."""
    transforms = operand_transforms(values.shape[1])

    def emit(ref: ir.Value, values: mgpu.FragmentedArray) -> None:
        values.store_tiled(ref, swizzle=transforms[1].swizzle, optimized=False)

    def twin(ref: Ref, values: Array) -> None:
        ref[...] = values

    inline(emit, twin, [plgpu.RefType(transforms), layout])(ref, values)


def store_rows(ref: Ref, values: Shaped[Array, "rows columns"], layout: Layout) -> None:
    """`ref[...] = values` straight to global memory, even where a warp's stores fill only half of each sector."""

    def twin(ref: Ref, values: Array) -> None:
        ref[...] = values

    inline(lambda ref, values: values.store_untiled(ref, optimized=False), twin, [REF, layout])(ref, values)
