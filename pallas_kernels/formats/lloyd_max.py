"""The 16 levels that are best for a Gaussian, as in NInfer's rk4v4 keys."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.formats.codec import Codec, Encoded, in_steps, stored_scale
from pallas_kernels.formats.levels import Lookup

_THRESHOLDS = (0.25825, 0.52245, 0.7996, 1.0993, 1.43715, 1.84355, 2.4008)
_MAGNITUDES = (6, 18, 31, 44, 58, 75, 96, 127)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LloydMax(Codec):
    """A sign bit and a magnitude, chosen against the group's rms; the scale is then fitted by least squares."""

    bits: int = 4

    @property
    def widen(self) -> Lookup:
        return Lookup(_MAGNITUDES + tuple(-m for m in _MAGNITUDES))

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        size = jnp.abs(in_steps(x, jnp.sqrt((x * x).mean(-1, keepdims=True))))
        codes = sum((size >= threshold for threshold in _THRESHOLDS), start=8 * (x < 0))
        levels = self.widen(codes)
        return codes, stored_scale((x * levels).sum(-1, keepdims=True) / (levels * levels).sum(-1, keepdims=True))
