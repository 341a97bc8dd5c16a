"""The one decoder that every family shares."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from models.blocks import Attention, Builder, FeedForward
from models.config import LayerConfig, ModelConfig
from models.context import Cacheless, Context
from pallas_kernels.attention import Heads
from pallas_kernels.matmul import XLA, Matmul


class Layer(nnx.Module):
    """A mixer and a feed-forward, each on a normalized residual branch."""

    def __init__(self, config: LayerConfig, build: Builder) -> None:
        self.mixer_norm = build.norm(build.hidden)
        self.mixer = Attention(config.mixer, build)
        self.feed_forward_norm = build.norm(build.hidden)
        self.feed_forward = FeedForward(config.feed_forward, build)

    def __call__(
        self, x: Float[Array, "spans width hidden"], state: Any, context: Context
    ) -> tuple[Float[Array, "spans width hidden"], Any]:
        with jax.named_scope("project"):
            projected = context.rowwise(partial(self.project, matmul=context.matmul), x, context.positions)
        with jax.named_scope("mix"):
            mixed, state = self.mixer.mix(projected, state, context)
        with jax.named_scope("finish"):
            return context.rowwise(partial(self.finish, matmul=context.matmul), x, mixed), state

    def project(self, x: Float[Array, "*rows hidden"], positions: Int[Array, "*rows"], matmul: Matmul = XLA) -> Heads:
        return self.mixer.project(x, positions, self.mixer_norm, matmul)

    def finish(
        self, x: Float[Array, "*rows hidden"], mixed: Float[Array, "*rows channels"], matmul: Matmul = XLA
    ) -> Float[Array, "*rows hidden"]:
        return self.feed_forward(self.mixer.output(mixed, matmul, residual=x), self.feed_forward_norm, matmul)


class Vocabulary(nnx.Module):
    """Both ends of the decoder: token ids in, logits out."""

    def __init__(self, config: ModelConfig, build: Builder) -> None:
        self.embedding = build.embedding(config.vocab)
        self.norm = build.norm(config.hidden)
        self.head = None if config.tied else build.embedding(config.vocab)

    def embed(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows hidden"]:
        return self.embedding(ids)

    def logits(self, x: Float[Array, "*rows hidden"], matmul: Matmul = XLA) -> Float[Array, "*rows vocab"]:
        """From the last layer's output; always float32."""
        table = (self.embedding if self.head is None else self.head).embedding[...]
        return matmul(x, table, norm=self.norm.rows, dtype=jnp.float32)


class Decoder(nnx.Module):
    """Starts with random weights; `models.load_model` fills one from a checkpoint."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        build = Builder(config.hidden, config.norm_eps, dtype, rngs)
        self.config = config
        self.vocabulary = Vocabulary(config, build)
        self.layers = nnx.List([Layer(layer, build) for layer in config.layers])

    def __call__(self, ids: Int[Array, "sequences tokens"]) -> Float[Array, "sequences tokens vocab"]:
        """Logits for whole sequences, with no cache."""
        context = Cacheless(jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))
        x = self.vocabulary.embed(ids)
        for layer in self.layers:
            x, _ = layer(x, None, context)
        return self.vocabulary.logits(x)
