"""The usual ways to widen a code to the number that it stands for.

Any elementwise function can be a codec's `widen`. The GPU kernels have hand-tuned forms of these three.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, UInt


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Evenly spaced levels: `code - zero`."""

    zero: float

    def __call__(self, codes: UInt[Array, "..."]) -> Float32[Array, "..."]:
        return codes.astype(jnp.float32) - self.zero


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Any levels, listed by code."""

    table: tuple[float, ...]

    def __call__(self, codes: UInt[Array, "..."]) -> Float32[Array, "..."]:
        levels = jnp.full(codes.shape, self.table[0], jnp.float32)
        for code, level in enumerate(self.table[1:], start=1):  # a kernel cannot index a table
            levels = jnp.where(codes == code, jnp.float32(level), levels)
        return levels


@dataclasses.dataclass(frozen=True)
class FloatBits:
    """The code is the bit pattern of a floating-point type, given by name."""

    dtype: str

    def __call__(self, codes: UInt[Array, "..."]) -> Float32[Array, "..."]:
        dtype = jnp.dtype(self.dtype)
        return lax.bitcast_convert_type(codes.astype(f"uint{8 * dtype.itemsize}"), dtype).astype(jnp.float32)
