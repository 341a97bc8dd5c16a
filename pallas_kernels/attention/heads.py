"""What happens to a projection's heads on their way to attention, in plain XLA: norms and RoPE."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.errors import InputError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query and key head."""

    query_gain: Float[Array, " dim"]
    key_gain: Float[Array, " dim"]
    eps: float = dataclasses.field(metadata={"static": True})


class Heads(NamedTuple):
    """Query, key and value heads side by side, and each row's RoPE.

    RoPE turns the first `2 * pairs` channels of a query or key, channel `i` with `i + pairs`, and leaves the rest.

    For a latent cache, `vectors` is the absorbed query heads and then the one key, each `[latent | rotary]`, with no
    value head. RoPE then counts its channels from the first rotary one. With 0 pairs, all comes already turned.
    """

    vectors: Float[Array, "*rows all_heads dim"]
    cos: Float32[Array, "*rows pairs"]
    sin: Float32[Array, "*rows pairs"]

    def pairs(self, channels: int) -> int:
        """How many pairs turn, of so many channels."""
        if self.cos.shape != self.sin.shape or 2 * self.cos.shape[-1] > channels:
            raise InputError(
                f"cos {self.cos.shape} and sin {self.sin.shape} need one shape, with at most {channels // 2} pairs"
            )
        return self.cos.shape[-1]

    def split(self, kv_heads: int, norm: HeadNorm | None) -> tuple[Array, Array, Array]:
        """Queries and keys, normalized and turned, and values."""

        def turn(x: Array, gain: Array | None) -> Array:
            x = x.astype(jnp.float32)
            if norm and gain is not None:
                x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + norm.eps) * gain
            return self._turned(x)

        q, keys, values = jnp.split(self.vectors, [self.vectors.shape[-2] - n * kv_heads for n in (2, 1)], axis=-2)
        return turn(q, norm.query_gain if norm else None), turn(keys, norm.key_gain if norm else None), values

    def split_latent(self, latent: int) -> tuple[Array, Array]:
        """The queries and the key of a latent cache, turned."""
        turned = jnp.concatenate([self.vectors[..., :latent], self._turned(self.vectors[..., latent:])], axis=-1)
        return turned[..., :-1, :], turned[..., -1:, :]

    def _turned(self, x: Float[Array, "*rows heads channels"]) -> Float[Array, "*rows heads channels"]:
        pairs = self.pairs(x.shape[-1])
        a, b, *rest = jnp.split(x.astype(jnp.float32), [pairs] + [2 * pairs] * (2 * pairs < x.shape[-1]), axis=-1)
        cos, sin = self.cos[..., None, :], self.sin[..., None, :]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], axis=-1).astype(self.vectors.dtype)
