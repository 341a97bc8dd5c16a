"""What the drafters with weights have in common."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from models.config import AttentionConfig, MlaConfig, ModelConfig
from models.decoder import Vocabulary
from models.drafters.config import DrafterConfig
from models.drafters.interface import Drafter
from pallas_kernels.matmul import Matmul


class NeuralDrafter[Config: DrafterConfig](Drafter):
    """A stack of layers between the target's embedding and its head."""

    def __init__(self, config: Config, origin: str) -> None:
        self.config, self.origin = config, origin

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def weights_origin(self) -> str:
        return self.origin

    @property
    def attention(self) -> tuple[AttentionConfig | MlaConfig, ...]:
        return tuple(self.config.stack.attending.values())

    def check(self, target: ModelConfig) -> None:
        self.config.check(target)

    def embed(self, ids: Int[Array, "*rows"], vocabulary: Vocabulary) -> Float[Array, "*rows hidden"]:
        return vocabulary.embedding(ids) * self.config.stack.embedding_scale

    def logits(
        self, x: Float[Array, "*rows hidden"], vocabulary: Vocabulary, matmul: Matmul
    ) -> Float32[Array, "*rows vocab"]:
        """From rows that have passed the drafter's own final norm."""
        return matmul(x, vocabulary.table, dtype=jnp.float32) * self.config.stack.logit_scale
