"""float32 tiles in the layout of `wgmma`'s results."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.formats import Hadamard
from pallas_kernels.mosaic.inline import Ref, elements, from_elements, inline, tile

LAYOUT = plgpu.Layout.WGMMA


def zeros(*shape: int) -> Float32[Array, "m n"]:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), LAYOUT)


def iota(shape: tuple[int, ...], axis: int) -> Int32[Array, "m n"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=LAYOUT)


def spread(along: Float32[Array, " length"], axis: int, shape: tuple[int, ...]) -> Float32[Array, "m n"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(along, shape, [axis]), LAYOUT)


def multiply_add(
    acc: Float32[Array, "m n"],
    left: Float[Array, "m k"] | Ref,
    right: Ref,
    meanwhile: Callable[[], None] = lambda: None,
) -> Float32[Array, "m n"]:
    """`acc + left @ right`"""

    def multiply(acc: Ref) -> None:
        plgpu.wgmma(acc, left, right)
        meanwhile()

    accumulator: Ref = plgpu.ACC.init(acc)
    return pl.run_state(multiply)(accumulator)


def hadamard(x: Float32[Array, "64 dim"]) -> Float32[Array, "64 dim"]:
    """`Hadamard().apply(x)`. Runs of 8 columns combine within a thread, and only their insides need other lanes."""
    block, runs = Hadamard.block(x.shape[1]), [x[:, i : i + 8] for i in range(0, x.shape[1], 8)]
    for distance in (1, 2, 4):
        sign = jnp.where(iota((64, 8), 1) & distance == 0, 1.0, -1.0)
        runs = [_swapped(run, 0, distance) + run * sign for run in runs]
    for apart in (1 << stage for stage in range(block.bit_length() - 4)):
        runs = [runs[i ^ apart] - run if i & apart else runs[i ^ apart] + run for i, run in enumerate(runs)]
    return jnp.concatenate(runs, axis=1) * block**-0.5


def diagonal_sums(x: Float32[Array, "64 n"], size: int) -> Float32[Array, "64 n"]:
    """The trace of each square of `size` rows and columns, 8 at most, all along that square's diagonal."""
    for stage in range(size.bit_length() - 1):
        x += _swapped(x, 1 << stage, 1 << stage)
    return x


def _swapped(x: Float32[Array, "64 n"], down: int, across: int) -> Float32[Array, "64 n"]:
    """`x[r ^ down, c ^ across]`, both under 8. In each square of 8, lane `4 * r + c // 2` holds element `r, c`."""
    result, lanes = tile(x.shape, x.dtype, LAYOUT), 4 * down + across // 2

    def emit(x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = elements(x)
        other = [own[i ^ (across & 1)] for i in range(len(own))]
        return from_elements([mgpu.utils.shfl_bfly(value, lanes) for value in other] if lanes else other, result)

    def twin(x: Array) -> Array:
        return x[jnp.arange(len(x)) ^ down][:, jnp.arange(x.shape[1]) ^ across]

    return inline(emit, twin, [LAYOUT], result)(x)
