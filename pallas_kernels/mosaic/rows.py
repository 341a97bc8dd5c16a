"""Tiles in which each warp holds whole rows, and their Hadamard rotation."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, ArrayLike, Float32, Int32, Shaped

from pallas_kernels.formats import Hadamard
from pallas_kernels.mosaic.inline import elementwise

LANES = 32
LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((4, LANES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
"""Row `r` is in warp `r % 4`, and column `c` in lane `c % 32`."""
PER_ROW = LAYOUT.reduce(1)


def iota(shape: tuple[int, ...], axis: int) -> Int32[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=LAYOUT)


def full(shape: tuple[int, ...], value: ArrayLike) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast(value, shape), LAYOUT)


def row_numbers(rows: int) -> Int32[Array, " rows"]:
    return plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=PER_ROW)


def spread(per_row: Shaped[Array, " rows"], columns: int) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (len(per_row), columns), [0]), LAYOUT)


def hadamard(x: Float32[Array, "rows dim"]) -> Float32[Array, "rows dim"]:
    """`Hadamard().apply(x)`"""
    block, column = Hadamard.block(x.shape[1]), iota(x.shape, 1)
    for distance in (1 << stage for stage in range(block.bit_length() - 1)):
        x = partner(x, distance) + x * jnp.where(column & distance == 0, 1.0, -1.0)
    return x * block**-0.5


def reduce_runs(x: Shaped[Array, "rows dim"], run: int, combine: Callable[[Array, Array], Array]) -> Array:
    """Reduces each `run` consecutive columns, a power of two or whole warps' widths, and repeats the result in all."""
    for stage in range(min(run, LANES).bit_length() - 1):
        x = combine(x, partner(x, 1 << stage))
    if run <= LANES:
        return x
    totals = [
        functools.reduce(combine, (x[:, i : i + LANES] for i in range(start, start + run, LANES)))
        for start in range(0, x.shape[1], run)
    ]
    return jnp.concatenate([total for total in totals for _ in range(run // LANES)], axis=1)


def partner(x: Shaped[Array, "rows dim"], distance: int) -> Shaped[Array, "rows dim"]:
    """Column `c ^ distance` in place of column `c`, for a 32-bit type."""
    if distance >= LANES:
        starts = [start ^ distance for start in range(0, x.shape[1], LANES)]
        return jnp.concatenate([x[:, start : start + LANES] for start in starts], axis=1)
    ptx = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return elementwise(ptx, lambda x: x[:, jnp.arange(x.shape[1]) ^ distance], x, layout=LAYOUT)
