"""A model's shape, in terms that belong to no family. All values are frozen and hashable."""

from dataclasses import dataclass

from models.rope import Rope


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    """How many keys a row sees, its own included. None is all of them."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False

    @property
    def scale(self) -> float:
        """The factor on the scores before the softmax."""
        return self.head_dim**-0.5


@dataclass(frozen=True)
class FeedForwardConfig:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig
    feed_forward: FeedForwardConfig


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocab: int
    hidden: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    tied: bool
    """Whether the output head is the embedding."""
    max_positions: int
