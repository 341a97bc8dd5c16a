"""Floating-point codecs."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, UInt

from pallas_kernels.formats.codec import Codec, Encoded, absmax, in_steps, stored_scale
from pallas_kernels.formats.levels import FloatBits


def _saturated_bits(x: Float32[Array, "..."], dtype: str) -> UInt[Array, "..."]:
    """A bare cast would give infinity or NaN past the type's range."""
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type(jnp.clip(x, float(info.min), float(info.max)).astype(dtype), f"uint{info.bits}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plain(Codec):
    """The values themselves, rounded to `dtype`."""

    dtype: str
    bits: int = 16
    scaled: bool = False

    @property
    def widen(self) -> FloatBits:
        return FloatBits(self.dtype)

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        return _saturated_bits(x, self.dtype), None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8(Codec):
    """e4m3, scaled so that the largest value is 448."""

    bits: int = 8

    @property
    def widen(self) -> FloatBits:
        return FloatBits("float8_e4m3fn")

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        peak = absmax(x)
        scale = stored_scale(jnp.where(peak > 0, jnp.maximum(peak / 448, 2.0**-24), 0))
        return _saturated_bits(in_steps(x, scale), self.widen.dtype), scale
