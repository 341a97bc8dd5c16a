"""float32 tiles in the layout of `wgmma`'s results."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.mosaic import butterflies
from pallas_kernels.mosaic.inline import Ref, elements, from_registers, inline, tile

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
    return butterflies.rotate(x, iota(x.shape, 1), _partner)


def _partner(x: Float32[Array, "64 dim"], distance: int) -> Float32[Array, "64 dim"]:
    """Column `c ^ distance` in place of column `c`. Of every 8 columns, 4 neighbouring lanes hold 2 each."""
    if distance >= 8:
        return jnp.concatenate([x[:, i ^ distance : (i ^ distance) + 8] for i in range(0, x.shape[1], 8)], axis=1)
    result = tile(x.shape, x.dtype, LAYOUT)

    def emit(x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = elements(x)
        other = [own[i ^ 1] if distance == 1 else mgpu.utils.shfl_bfly(own[i], distance // 2) for i in range(len(own))]
        pair = x.registers.flat[0].type
        return from_registers([vector.from_elements(pair, other[i : i + 2]) for i in range(0, len(own), 2)], result)

    return inline(emit, lambda x: x[:, jnp.arange(x.shape[1]) ^ distance], [LAYOUT], result)(x)
