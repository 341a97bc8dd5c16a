"""A model's shape, in terms that belong to no family. All values are frozen and hashable."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from models.rope import Rope
from pallas_kernels.gdn import GdnShape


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
    rotary_dim: int | None = None
    """How many of a head's first channels RoPE turns. None is all of them."""
    output_gate: bool = False
    """Whether the sigmoid of one more projection multiplies the heads' outputs."""
    score_scale: float | None = None
    """Replaces the usual `head_dim ** -0.5`."""
    latent: ClassVar[None] = None

    @property
    def scale(self) -> float:
        """The factor on the scores before the softmax."""
        return self.score_scale or self.head_dim**-0.5


class GdnConfig(GdnShape):
    """Gated DeltaNet. It has no pages: a sequence keeps a `key_dim` by `value_dim` matrix for each value head."""


@dataclass(frozen=True)
class MlaConfig:
    """Multi-head latent attention, absorbed: one KV head, whose key is `[latent | rotary]` and whose value the latent.

    `heads`, `kv_heads`, `head_dim`, `latent`, `window` and `scale` describe that attention as in `AttentionConfig`.
    """

    heads: int
    query_rank: int
    latent: int
    plain_dim: int
    """The channels of a head's query and key that RoPE leaves alone, before they are absorbed."""
    rotary_dim: int
    value_dim: int
    rope: Rope
    adjacent_pairs: bool = True
    """Whether the checkpoint's RoPE pairs channel 2i with 2i + 1. Loading reorders them as `Rope` pairs them."""
    bias: bool = False
    norm_eps: float = 1e-6
    """Of the norms on the two low-rank projections."""
    kv_heads: ClassVar[int] = 1
    window: ClassVar[None] = None

    @property
    def head_dim(self) -> int:
        return self.latent + self.rotary_dim

    @property
    def scale(self) -> float:
        """The factor on the scores before the softmax. It follows a head's width before it is absorbed."""
        return (self.plain_dim + self.rotary_dim) ** -0.5


@dataclass(frozen=True)
class FeedForwardConfig:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class MoeConfig:
    """A mixture of SwiGLU experts. Each token goes to its `top` experts, and none is dropped."""

    experts: int
    top: int
    width: int
    """Of one expert."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False
    """Whether a bias for each expert is added to the scores that choose, though not to those that weigh."""
    normalize: bool = True
    """Whether the chosen experts' weights are scaled to sum to one."""
    routed_scale: float = 1.0
    shared_width: int = 0
    """Of the expert that every token goes through, if there is one."""
    shared_gate: bool = False
    """Whether the sigmoid of one more router output multiplies the shared expert."""


type MixerConfig = AttentionConfig | GdnConfig | MlaConfig


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: FeedForwardConfig | MoeConfig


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
    centered_norms: bool = False
    """Whether the checkpoint's norms scale by 1 + w. The decoder holds that sum, in float32 so as not to round it."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """The factor on each branch before it joins the residual stream."""
    logit_scale: float = 1.0

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, MoeConfig) for layer in self.layers)

    @property
    def attending(self) -> dict[int, AttentionConfig | MlaConfig]:
        """The mixers that keep keys and values, by layer."""
        return {i: layer.mixer for i, layer in enumerate(self.layers) if not isinstance(layer.mixer, GdnConfig)}
