"""Evenly spaced levels with a searched scale: the codec of rot4."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from pallas_kernels.formats.codec import Codec, Encoded, absmax, in_steps, stored_scale
from pallas_kernels.formats.levels import Uniform

_CLIPS = np.linspace(0.6, 1, 11).tolist()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clipped(Codec):
    """Uses every code, so no level is zero, and clips at whichever share of the largest value errs least."""

    @property
    def widen(self) -> Uniform:
        return Uniform(zero=(2**self.bits - 1) / 2)

    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        zero, peak = self.widen.zero, absmax(x)

        def codes(scale: Array) -> Array:
            return jnp.clip(jnp.round(in_steps(x, scale) + zero), 0, 2 * zero)

        best, least = stored_scale(peak / zero), jnp.inf
        for clip in _CLIPS:
            scale = stored_scale(peak * (clip / zero))
            misses = self.widen(codes(scale)) * scale.astype(jnp.float32) - x
            error = (misses * misses).sum(-1, keepdims=True)
            best, least = jnp.where(error < least, scale, best), jnp.minimum(error, least)
        return codes(best), best
