"""Tiles whose rows each come from, or go to, their own place in global memory, up to 16 bytes per thread at a time."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, ArrayLike, Bool, Int32, Shaped

from pallas_kernels.mosaic.inline import INPUT, REF, Layout, Ref, elements, from_registers, global_address, inline, tile


class Rows(NamedTuple):
    """For each row of a tile, a place in a contiguous reference seen as `[all leading axes, last axis]`.

    A scalar stands for every row. Columns must be multiples of the layout's vector length.
    """

    ref: Ref
    row: Int32[ArrayLike, "#rows"]
    column: Int32[ArrayLike, "#rows"] = 0
    where: Bool[ArrayLike, "#rows"] = True


def layout(lanes: int, length: int) -> Layout:
    """`lanes` neighbouring lanes of a warp share a row, and each holds vectors of `length` consecutive columns."""
    height, width = 32 // lanes, lanes * length
    if height == 1:
        return plgpu.Layout.TILED(
            plgpu.Tiling(((4, width), (length,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
        )
    tiling = plgpu.Tiling(((4 * height, width), (height, width), (length,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def row_numbers(rows: int, layout: Layout) -> Int32[Array, " rows"]:
    return plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout.reduce(1))


def spread(along: Shaped[Array, " length"], axis: int, shape: tuple[int, ...], layout: Layout) -> Shaped[Array, "m n"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(along, shape, [axis]), layout)


def in_every_row(ref: Ref, rows: int, layout: Layout) -> Shaped[Array, "rows columns"]:
    """A vector from global or shared memory."""
    return spread(plgpu.load(ref, layout=layout.reduce(0), optimized=False), 1, (rows, *ref.shape), layout)


def load(shape: tuple[int, int], layout: Layout, *sources: Rows) -> Shaped[Array, "rows columns"]:
    """Each row from the last source that takes it, or zeros. The sources have one type."""
    result = tile(shape, sources[0].ref.dtype, layout)

    def emit(*flat: Ref) -> mgpu.FragmentedArray:
        def either(old: tuple[ir.Value, ir.Value], new: tuple[ir.Value, ir.Value]) -> tuple[ir.Value, ir.Value]:
            return llvm.select(new[1], new[0], old[0]), arith.ori(old[1], new[1])

        choices = zip(*(_starts(Rows(*flat[i : i + 4]), shape, layout) for i in range(0, len(flat), 4)), strict=True)
        starts, size = [functools.reduce(either, row) for row in choices], result.dtype.itemsize
        length, word = layout.to_mgpu().vector_length, ir.IntegerType.get_signless(32)
        count, registers = min(length * size // 4, 4), []
        targets, clear = ",".join(f"${i}" for i in range(count)), " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
        for row, column in register_places(shape, layout):
            words = []
            for offset in range(column * size, (column + length) * size, 16):
                ptx = f"{clear} @${count + 1} ld.global{_suffix(count)} {{{targets}}}, [${count}+{offset}];"
                words += mgpu.utils.inline_ptx(ptx, *starts[row], result_types=[word] * count, has_side_effects=True)
            registers.append(vector.from_elements(ir.VectorType.get((len(words),), word), words))
        return from_registers(registers, result)

    def twin(*flat: Ref) -> Array:
        out = jnp.zeros(shape, result.dtype)
        for i in range(0, len(flat), 4):
            ref, row, column, where = flat[i : i + 4]
            index = row[:, None], column[:, None] + jnp.arange(shape[1])
            found = ref[...].reshape(-1, ref.shape[-1]).at[index].get(mode="fill", wrap_negative_indices=False)
            out = jnp.where(where[:, None], found, out)  # out of bounds gives NaN
        return out

    flat = [field for source in sources for field in _per_row(source, shape[0], layout)]
    return inline(emit, twin, [INPUT, *[layout.reduce(1)] * 3] * len(sources), result)(*flat)


def store(target: Rows, values: Shaped[Array, "rows columns"], layout: Layout) -> None:
    """Converts the values to the reference's type."""
    values = values.astype(target.ref.dtype)
    shape, size = values.shape, values.dtype.itemsize

    def emit(values: mgpu.FragmentedArray, *target: Ref) -> None:
        starts, total = _starts(Rows(*target), shape, layout), layout.to_mgpu().vector_length * size // 4
        count, words_type = min(total, 4), ir.VectorType.get((total,), ir.IntegerType.get_signless(32))
        sources = ",".join(f"${i + 1}" for i in range(count))
        for (row, column), register in zip(register_places(shape, layout), values.registers.flat, strict=True):
            (address, chosen), packed = starts[row], vector.bitcast(words_type, register)
            for first in range(0, total, 4):
                ptx = f"st.global{_suffix(count)} [$0+{column * size + 4 * first}], {{{sources}}};"
                words = (vector.extract(packed, [], [first + i]) for i in range(count))
                mgpu.utils.inline_ptx(ptx, address, *words, predicate=chosen)

    def twin(values: Array, ref: Ref, row: Array, column: Array, where: Array) -> None:
        flat = ref[...].reshape(-1, ref.shape[-1])
        index = jnp.where(where, row, len(flat))[:, None], column[:, None] + jnp.arange(shape[1])
        ref[...] = flat.at[index].set(values, mode="drop", wrap_negative_indices=False).reshape(ref.shape)

    inline(emit, twin, [layout, REF, *[layout.reduce(1)] * 3])(values, *_per_row(target, shape[0], layout))


def register_places(shape: Sequence[int], layout: Layout) -> list[tuple[int, int]]:
    """For each register in order, which of the thread's rows it is in, and its column less that of the first."""
    tiled = layout.to_mgpu()
    places = [tiled.tiling.untile_indices(index) for index in np.ndindex(tiled.registers_shape(tuple(shape)))]
    rows = sorted({row for row, _ in places})
    return [(rows.index(row), column) for row, column in places]


def _per_row(rows: Rows, count: int, layout: Layout) -> Rows:
    def full(x: ArrayLike) -> Array:
        return plgpu.layout_cast(jnp.broadcast_to(x, (count,)), layout.reduce(1))

    return Rows(rows.ref, *map(full, rows[1:]))


def _starts(rows: Rows, shape: Sequence[int], layout: Layout) -> list[tuple[ir.Value, ir.Value]]:
    """The address of this thread's first element in each of its rows, and whether the row is chosen."""
    i64 = ir.IntegerType.get_signless(64)
    stride = mgpu.c(ir.MemRefType(rows.ref.type).shape[-1], i64)
    lane_column = arith.index_castui(i64, next(iter(layout.to_mgpu().thread_idxs(tuple(shape))))[1])

    def address(row: ir.Value, column: ir.Value) -> ir.Value:
        start = arith.addi(arith.muli(arith.extui(i64, row), stride), arith.extui(i64, column))
        return global_address(rows.ref, arith.addi(start, lane_column))

    fields: list[Ref] = list(rows[1:])
    return [(address(row, column), chosen) for row, column, chosen in zip(*map(elements, fields), strict=True)]


def _suffix(words: int) -> str:
    return ".b32" if words == 1 else f".v{words}.b32"
