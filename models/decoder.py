"""The one decoder that every family shares."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from models.blocks import Builder
from models.config import LayerConfig, ModelConfig
from models.context import Cacheless, Context
from models.feed_forwards import Chosen, Moe, build_feed_forward
from models.mixers import Mixed, build_mixer
from pallas_kernels.formats.smoothing import Smoothing
from pallas_kernels.matmul import XLA, Matmul
from pallas_kernels.matmul.weights import Matrix, WeightFormat


class Layer(nnx.Module):
    """A mixer and a feed-forward, each on a normalized residual branch."""

    def __init__(self, config: LayerConfig, build: Builder) -> None:
        self.mixer_norm = build.norm(build.hidden)
        self.mixer = build_mixer(config.mixer, build)
        self.feed_forward_norm = build.norm(build.hidden)
        self.feed_forward = build_feed_forward(config.feed_forward, build)
        self.residual_scale = build.config.residual_scale

    def __call__(
        self, x: Float[Array, "spans width hidden"], state: Any, context: Context
    ) -> tuple[Float[Array, "spans width hidden"], Any]:
        return self.run(x, state, context)[:2]

    def run(
        self, x: Float[Array, "spans width hidden"], state: Any, context: Context
    ) -> tuple[Float[Array, "spans width hidden"], Any, Int[Array, ""] | int]:
        """Also how many routed experts the live rows touched, which is 0 in a dense layer."""
        with jax.named_scope("project"):
            projected = context.rowwise(partial(self.project, matmul=context.matmul), x, context.positions)
        with jax.named_scope("mix"):
            mixed, state = self.mixer.mix(projected, state, context)
        with jax.named_scope("finish"):
            finish = partial(self.finish, matmul=context.matmul)
            if not isinstance(self.feed_forward, Moe):
                return context.rowwise(finish, x, mixed)[0], state, 0
            x, chosen = context.rowwise(finish, x, mixed, context.live)
            assert chosen is not None
            return x, state, self.feed_forward.touched(chosen, context.live)

    def project(self, x: Float[Array, "*rows hidden"], positions: Int[Array, "*rows"], matmul: Matmul = XLA) -> Any:
        return self.mixer.project(x, positions, self.mixer_norm, matmul)

    def finish(
        self,
        x: Float[Array, "*rows hidden"],
        mixed: Mixed,
        live: Bool[Array, "*rows"] | None = None,
        matmul: Matmul = XLA,
    ) -> tuple[Float[Array, "*rows hidden"], Chosen | None]:
        channels = self.mixer.read(mixed, x, self.mixer_norm, matmul)
        x = self.mixer.output.onto(x, channels, self.residual_scale, matmul)
        if isinstance(self.feed_forward, Moe):
            return self.feed_forward(x, self.feed_forward_norm, self.residual_scale, matmul, live)
        return self.feed_forward(x, self.feed_forward_norm, self.residual_scale, matmul), None


class Vocabulary(nnx.Module):
    """Both ends of the decoder: token ids in, logits out."""

    def __init__(self, config: ModelConfig, build: Builder) -> None:
        self.embedding = build.embedding(head=config.tied)
        self.norm = build.norm(config.hidden)
        self.head = None if config.tied else build.embedding(head=True)
        self.embedding_scale, self.logit_scale = config.embedding_scale, config.logit_scale

    @property
    def table(self) -> Matrix:
        """The head's matrix."""
        return (self.embedding if self.head is None else self.head).embedding.get_value()

    def embed(self, ids: Int[Array, "*rows"]) -> Float[Array, "*rows hidden"]:
        return self.embedding(ids) * self.embedding_scale

    def logits(self, x: Float[Array, "*rows hidden"], matmul: Matmul = XLA) -> Float[Array, "*rows vocab"]:
        """From the last layer's output; always float32."""
        return matmul(x, self.table, norm=self.norm.rows, dtype=jnp.float32) * self.logit_scale


class Decoder(nnx.Module):
    """Starts with random weights; `models.load_model` fills one from a checkpoint."""

    def __init__(
        self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs, weights: WeightFormat | None = None
    ) -> None:
        build = Builder(config, dtype, rngs, weights)
        self.config = config
        self.vocabulary = Vocabulary(config, build)
        self.layers = nnx.List([Layer(layer, build) for layer in config.layers])

    def smoothed(self, smoothings: Mapping[int, Smoothing]) -> Self:
        """For a calibrated cache, a decoder on the same arrays whose attention in these layers is smoothed."""
        if not smoothings:
            return self
        copy = jax.tree.map(lambda leaf: leaf, self)
        for index, smoothing in smoothings.items():
            copy.layers[index].mixer.smoothing = nnx.data(smoothing)
        return copy

    def __call__(self, ids: Int[Array, "sequences tokens"]) -> Float[Array, "sequences tokens vocab"]:
        """Logits for whole sequences, with no cache."""
        context = Cacheless(jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))
        x = self.vocabulary.embed(ids)
        for layer in self.layers:
            x, _ = layer(x, None, context)
        return self.vocabulary.logits(x)
