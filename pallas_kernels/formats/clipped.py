"""Evenly spaced levels with a searched scale: the codec of rot4."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from pallas_kernels.formats.codec import Codec, Encoded, absmax, in_steps, stored_scale
from pallas_kernels.formats.levels import Uniform

_CLIPS = np.linspace(0.6, 1, 11, dtype=np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clipped(Codec):
    """Uses every code, so no level is zero, and clips at whichever share of the largest value errs least."""

    @property
    def widen(self) -> Uniform:
        return Uniform(zero=(2**self.bits - 1) / 2)

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        zero = self.widen.zero

        def codes(x: Array, scale: Array) -> Array:
            return jnp.clip(jnp.round(in_steps(x, scale) + zero), 0, 2 * zero)

        scales = stored_scale(absmax(x) * (_CLIPS / zero))
        trial, scale = x[..., None, :], scales[..., None]
        errors = ((self.widen(codes(trial, scale)) * scale - trial) ** 2).sum(-1)
        best = jnp.take_along_axis(scales, errors.argmin(-1, keepdims=True), axis=-1)
        return codes(x, best), best
