"""The E8 lattice, as in NInfer's rk4v4-e8 keys."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.errors import InputError
from pallas_kernels.formats.codec import Codec, Encoded, absmax, in_steps, stored_scale
from pallas_kernels.formats.levels import Uniform

_FAR = 2.0**24
"""From here on, every float32 is a whole and even number."""


def _nearest_d8(y: Float32[Array, "... 8"]) -> Float32[Array, "... 8"]:
    """The nearest whole numbers with an even sum."""
    point = jnp.round(y)
    misses, index = jnp.abs(y - point), lax.broadcasted_iota(jnp.int32, y.shape, y.ndim - 1)
    worst = index == jnp.where(misses == absmax(misses), index, 8).min(-1, keepdims=True)
    odd = point.sum(-1, keepdims=True).astype(jnp.int32) & 1 == 1
    return jnp.where(odd & worst, jnp.where(y >= point, point + 1, point - 1), point)


def nearest_e8(y: Float32[Array, "... 8"]) -> Float32[Array, "... 8"]:
    # Without a step in between, XLA fuses the product that made y into some uses of y - point and not into others.
    y = jnp.minimum(y, _FAR)
    whole, half = _nearest_d8(y), _nearest_d8(y - 0.5) + 0.5
    whole_error, half_error = (((y - point) ** 2).sum(-1, keepdims=True) for point in (whole, half))
    return jnp.where(whole_error <= half_error, whole, half)


@dataclasses.dataclass(frozen=True, kw_only=True)
class E8(Codec):
    """Rounds runs of 8 channels to E8, then, as published, again to whole numbers, which loses the lattice's gain."""

    bits: int = 4

    @property
    def widen(self) -> Uniform:
        return Uniform(zero=8)

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        if x.shape[-1] % 8:
            raise InputError(f"E8 codes runs of 8 channels, not {x.shape[-1]}; use a head dim that is a multiple of 8")
        scale = stored_scale(absmax(x) / 7)
        points = nearest_e8(in_steps(x, scale).reshape(*x.shape[:-1], -1, 8)).reshape(x.shape)
        return jnp.clip(jnp.round(points), -8, 7) + 8, scale
