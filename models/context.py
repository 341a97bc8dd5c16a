"""What a layer needs from whoever runs it, and the plain way to provide that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from models.config import AttentionConfig, GdnConfig, MlaConfig
from pallas_kernels.attention import HeadNorm, Heads
from pallas_kernels.gdn import GdnInputs, GdnParams, gdn_sequences
from pallas_kernels.matmul import XLA, Matmul

type Queries = Float[Array, "spans width heads dim"]


class Context(Protocol):
    """Where the rows are and how they see the past. The engine's context reads and writes pages."""

    @property
    def positions(self) -> Int[Array, "spans width"]: ...

    @property
    def live(self) -> Bool[Array, "spans width"]:
        """Which rows are tokens and not padding."""
        ...

    @property
    def matmul(self) -> Matmul: ...

    def rowwise[T](self, function: Callable[..., T], *arrays: Array | Heads) -> T:
        """Applies a function that treats each row of [spans, width, ...] arrays on its own."""
        ...

    def attend(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: Any
    ) -> tuple[Queries, Any]:
        """Causal attention, and the layer's state with these keys and values in it.

        For MLA, `heads` is the absorbed queries and then the one key, and each head's result is a mix of latents.
        """
        ...

    def recur(
        self, config: GdnConfig, params: GdnParams, inputs: GdnInputs, state: Any
    ) -> tuple[Float[Array, "spans width outputs"], Any]:
        """All of Gated DeltaNet between its projections, and the layer's state after these rows."""
        ...


def split_heads(config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None) -> tuple[Array, Array, Array]:
    """Queries, keys and values, ready for attention."""
    if not config.latent:
        return heads.split(config.kv_heads, norm)
    q, k = heads.split_latent(config.latent)
    return q, k, k[..., : config.latent]


@dataclass(frozen=True)
class Cacheless:
    """Each span is a whole sequence. Differentiable, and it keeps no state."""

    positions: Int[Array, "spans width"]
    matmul: Matmul = XLA

    @property
    def live(self) -> Bool[Array, "spans width"]:
        return jnp.ones(self.positions.shape, bool)

    def rowwise[T](self, function: Callable[..., T], *arrays: Array | Heads) -> T:
        return function(*arrays)

    def attend(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: None
    ) -> tuple[Queries, Any]:
        q, k, v = split_heads(config, heads, norm)
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)

        def column(query: Float[Array, "spans heads dim"], position: Int[Array, " spans"]) -> Array:
            grouped = query.reshape(len(query), config.kv_heads, -1, config.head_dim)
            scores = config.scale * jnp.einsum("shgd,sthd->shgt", grouped, k, precision="highest")
            age = (position[:, None] - self.positions)[:, None, None]
            visible = (age >= 0) & (age < (config.window or jnp.inf))
            weights = jax.nn.softmax(scores, where=visible)
            return jnp.einsum("shgt,sthd->shgd", weights, v, precision="highest").reshape(*query.shape[:2], -1)

        # A block of queries at a time, so that the scores take memory in proportion to the length, not its square.
        out = lax.map(lambda pair: column(*pair), (q.swapaxes(0, 1), self.positions.T), batch_size=256)
        return out.swapaxes(0, 1).astype(q.dtype), None

    def recur(
        self, config: GdnConfig, params: GdnParams, inputs: GdnInputs, state: None
    ) -> tuple[Float[Array, "spans width outputs"], None]:
        return gdn_sequences(config, params, inputs), None
