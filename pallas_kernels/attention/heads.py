"""What happens to a projection's heads on their way to attention, in plain XLA: norms and RoPE."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query and key head."""

    query_gain: Float[Array, " dim"]
    key_gain: Float[Array, " dim"]
    eps: float = dataclasses.field(metadata={"static": True})


class Heads(NamedTuple):
    """Query, key and value heads side by side, and each row's RoPE, which pairs channel `i` with `i + dim / 2`."""

    vectors: Float[Array, "*rows all_heads dim"]
    cos: Float32[Array, "*rows pairs"]
    sin: Float32[Array, "*rows pairs"]

    def split(self, kv_heads: int, norm: HeadNorm | None) -> tuple[Array, Array, Array]:
        """Queries and keys, normalized and turned, and values."""

        def turn(x: Array, gain: Array | None) -> Array:
            x = x.astype(jnp.float32)
            if norm and gain is not None:
                x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + norm.eps) * gain
            (a, b), cos, sin = jnp.split(x, 2, axis=-1), self.cos[..., None, :], self.sin[..., None, :]
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(self.vectors.dtype)

        q, keys, values = jnp.split(self.vectors, [self.vectors.shape[-2] - n * kv_heads for n in (2, 1)], axis=-2)
        return turn(q, norm.query_gain if norm else None), turn(keys, norm.key_gain if norm else None), values
