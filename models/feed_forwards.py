"""The feed-forwards: one SwiGLU, or a mixture of them. Each is a whole residual branch, added to its input."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from models.blocks import Builder, Norm, add_branch
from models.config import FeedForwardConfig, MoeConfig
from pallas_kernels.matmul import Matmul

type Hidden = Float[Array, "*rows hidden"]
type Chosen = Int[Array, "*rows top"]


class FeedForward(nnx.Module):
    """SwiGLU."""

    def __init__(self, config: FeedForwardConfig, build: Builder) -> None:
        self.gate_up = build.linear(build.hidden, config.width, config.width, bias=config.bias)
        self.down = build.linear(config.width, build.hidden, bias=config.bias)

    def __call__(self, x: Hidden, norm: Norm, scale: float, matmul: Matmul) -> Hidden:
        return self.down.onto(x, self.gate_up(x, matmul, norm=norm, gated=True), scale, matmul)


class Moe(nnx.Module):
    """A dropless mixture of experts. The gate of its shared expert is the router's last output."""

    def __init__(self, config: MoeConfig, build: Builder) -> None:
        self.config = config
        self.router = build.linear(build.hidden, config.experts, *[1] * config.shared_gate)
        self.selection_bias = nnx.Param(jnp.zeros(config.experts, jnp.float32)) if config.selection_bias else None
        self.gate_up = build.matrices(config.experts, 2 * config.width, build.hidden)
        self.down = build.matrices(config.experts, build.hidden, config.width)
        self.shared = FeedForward(FeedForwardConfig(config.shared_width), build) if config.shared_width else None

    def __call__(
        self, x: Hidden, norm: Norm, scale: float, matmul: Matmul, live: Bool[Array, "*rows"] | None = None
    ) -> tuple[Hidden, Chosen]:
        """Also each row's experts. Rows that are not `live` take the first row's, so that padding reads no more."""
        rows = norm.rows(x).reshape(-1, x.shape[-1])
        logits = self.router(rows, matmul, dtype=jnp.float32)
        chosen, weights = self.route(logits[:, : self.config.experts])
        if live is not None:
            chosen = jnp.where(live.reshape(-1, 1), chosen, chosen[0])
        branch = matmul.experts(rows, self.gate_up[...], self.down[...], chosen, weights).astype(jnp.float32)
        if self.shared is not None:
            shared = self.shared.down(self.shared.gate_up(rows, matmul, gated=True), matmul)
            branch += shared * jax.nn.sigmoid(logits[:, -1:]) if self.config.shared_gate else shared
        return add_branch(x, branch.reshape(x.shape), scale), chosen.reshape(*x.shape[:-1], -1)

    def route(self, logits: Float32[Array, "rows experts"]) -> tuple[Chosen, Float32[Array, "rows top"]]:
        config = self.config
        scores = jax.nn.softmax(logits) if config.scoring == "softmax" else jax.nn.sigmoid(logits)
        if self.selection_bias is None:
            weights, chosen = lax.top_k(scores, config.top)
        else:
            _, chosen = lax.top_k(scores + self.selection_bias[...], config.top)
            weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if config.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20  # All chosen sigmoids can underflow.
        return chosen, weights * config.routed_scale

    def touched(self, chosen: Chosen, live: Bool[Array, "*rows"]) -> Int[Array, ""]:
        """How many experts at least one live row chose."""
        hits = (chosen[..., None] == jnp.arange(self.config.experts)) & live[..., None, None]
        return hits.reshape(-1, self.config.experts).any(axis=0).sum()


def build_feed_forward(config: FeedForwardConfig | MoeConfig, build: Builder) -> FeedForward | Moe:
    return Moe(config, build) if isinstance(config, MoeConfig) else FeedForward(config, build)
