"""Symmetric integers, scaled by each group's largest magnitude."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.formats.codec import Codec, Encoded, absmax, in_steps, stored_scale
from pallas_kernels.formats.levels import Uniform


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbsMax(Codec):
    """Levels -127 to 127 at 8 bits, -7 to 7 at 4."""

    @property
    def widen(self) -> Uniform:
        return Uniform(zero=2 ** (self.bits - 1))

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        top = self.widen.zero - 1
        scale = stored_scale(absmax(x) / top)
        return jnp.clip(jnp.round(in_steps(x, scale)), -top, top) + self.widen.zero, scale
