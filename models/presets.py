"""The shapes of published models, by name."""

from dataclasses import dataclass, replace

from models.config import AttentionConfig, FeedForwardConfig, GdnConfig, LayerConfig, MlaConfig, ModelConfig, MoeConfig
from models.rope import Llama3Scaling, Rope


@dataclass(frozen=True)
class Preset:
    config: ModelConfig
    source: str | None = None
    """The hub id of its checkpoint. Without one, the weights are random."""


def _dense(
    model_type: str,
    layers: int,
    hidden: int,
    heads: tuple[int, int, int],
    width: int,
    vocab: int,
    rope: Rope,
    max_positions: int,
    tied: bool = False,
) -> ModelConfig:
    qwen3 = model_type == "qwen3"
    layer = LayerConfig(AttentionConfig(*heads, rope, qk_norm=qwen3), FeedForwardConfig(width))
    return ModelConfig(model_type, vocab, hidden, (layer,) * layers, 1e-6 if qwen3 else 1e-5, tied, max_positions)


def _qwen3_moe(layers: int, hidden: int, heads: tuple[int, int, int], moe: MoeConfig, vocab: int) -> ModelConfig:
    layer = LayerConfig(AttentionConfig(*heads, Rope(1e6), qk_norm=True), moe)
    return ModelConfig("qwen3_moe", vocab, hidden, (layer,) * layers, 1e-6, False, 40960)


def _hybrid(
    layers: int,
    hidden: int,
    heads: tuple[int, int, int],
    gdn: GdnConfig,
    feed_forward: FeedForwardConfig | MoeConfig,
    vocab: int = 248320,
    tied: bool = False,
) -> ModelConfig:
    """Qwen3.5 and later: three GDN layers, then one of gated attention."""
    attention = AttentionConfig(*heads, Rope(1e7), qk_norm=True, rotary_dim=heads[2] // 4, output_gate=True)
    stack = tuple(LayerConfig(attention if i % 4 == 3 else gdn, feed_forward) for i in range(layers))
    model_type = "qwen3_5_moe" if isinstance(feed_forward, MoeConfig) else "qwen3_5"
    return ModelConfig(model_type, vocab, hidden, stack, 1e-6, tied, 262144, centered_norms=True)


def _glm(layers: int, hidden: int, mla: MlaConfig, width: int, moe: MoeConfig, vocab: int) -> ModelConfig:
    """One dense layer, then mixtures with a shared expert."""
    moe = replace(moe, scoring="sigmoid", selection_bias=True, routed_scale=1.8, shared_width=moe.width)
    stack = (LayerConfig(mla, FeedForwardConfig(width)),) + (LayerConfig(mla, moe),) * (layers - 1)
    return ModelConfig("glm4_moe_lite", vocab, hidden, stack, 1e-5, False, 202752)


def _short(config: ModelConfig) -> ModelConfig:
    return replace(config, max_positions=8192)


_GRANITE_LAYER = LayerConfig(AttentionConfig(16, 8, 64, Rope(1.5e6), score_scale=1 / 64), MoeConfig(32, 8, 512))
_GRANITE = replace(
    ModelConfig("granitemoe", 49155, 1024, (_GRANITE_LAYER,) * 24, 1e-6, True, 131072),
    embedding_scale=12.0,
    residual_scale=0.22,
    logit_scale=1 / 6,
)
_QWEN36_MOE = MoeConfig(256, 8, 512, shared_width=512, shared_gate=True)
_GLM47_MLA = MlaConfig(20, query_rank=768, latent=512, plain_dim=192, rotary_dim=64, value_dim=256, rope=Rope(1e6))
_TINY_MLA = MlaConfig(4, query_rank=64, latent=128, plain_dim=32, rotary_dim=64, value_dim=32, rope=Rope(1e6))
_LLAMA31_ROPE = Rope(5e5, Llama3Scaling(factor=8, original_positions=8192))
_LLAMA32_ROPE = Rope(5e5, Llama3Scaling(factor=32, original_positions=8192))

# A triple is (query heads, KV heads, head dim).
PRESETS = {
    "tiny": Preset(_dense("llama", 2, 128, (4, 2, 64), 256, 256, Rope(1e4), 8192)),
    "tiny_moe": Preset(_short(_qwen3_moe(2, 128, (4, 2, 64), MoeConfig(16, 2, 64), 256))),
    "tiny_hybrid": Preset(_short(_hybrid(4, 128, (4, 2, 64), GdnConfig(1, 2, 128, 128), FeedForwardConfig(256), 256))),
    "tiny_mla": Preset(_short(_glm(2, 128, _TINY_MLA, 256, MoeConfig(8, 2, 64), 256))),
    "small_hybrid": Preset(
        _short(_hybrid(12, 512, (4, 2, 128), GdnConfig(2, 4, 128, 128), FeedForwardConfig(1024), 256))
    ),
    "smollm2_135m": Preset(
        _dense("llama", 30, 576, (9, 3, 64), 1536, 49152, Rope(1e5), 8192, tied=True),
        source="HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "smollm2_360m": Preset(
        _dense("llama", 32, 960, (15, 5, 64), 2560, 49152, Rope(1e5), 8192, tied=True),
        source="HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    "llama2_7b": Preset(_dense("llama", 32, 4096, (32, 32, 128), 11008, 32000, Rope(1e4), 4096)),
    "llama31_8b": Preset(_dense("llama", 32, 4096, (32, 8, 128), 14336, 128256, _LLAMA31_ROPE, 131072)),
    "llama32_3b": Preset(_dense("llama", 28, 3072, (24, 8, 128), 8192, 128256, _LLAMA32_ROPE, 131072, tied=True)),
    "qwen3_4b": Preset(_dense("qwen3", 36, 2560, (32, 8, 128), 9728, 151936, Rope(1e6), 40960, tied=True)),
    "qwen3_8b": Preset(_dense("qwen3", 36, 4096, (32, 8, 128), 12288, 151936, Rope(1e6), 40960)),
    "qwen3_14b": Preset(_dense("qwen3", 40, 5120, (40, 8, 128), 17408, 151936, Rope(1e6), 40960)),
    "granite_1b_a400m": Preset(_GRANITE, source="ibm-granite/granite-3.1-1b-a400m-instruct"),
    "qwen3_30b_a3b": Preset(_qwen3_moe(48, 2048, (32, 4, 128), MoeConfig(128, 8, 768), 151936)),
    "qwen35_08b": Preset(
        _hybrid(24, 1024, (8, 2, 256), GdnConfig(16, 16, 128, 128), FeedForwardConfig(3584), tied=True)
    ),
    "qwen38_27b": Preset(_hybrid(64, 5120, (24, 4, 256), GdnConfig(16, 48, 128, 128), FeedForwardConfig(17408))),
    "qwen36_35b_a3b": Preset(_hybrid(40, 2048, (16, 2, 256), GdnConfig(16, 32, 128, 128), _QWEN36_MOE)),
    "glm47_flash": Preset(_glm(47, 2048, _GLM47_MLA, 10240, MoeConfig(64, 4, 1536), 154880)),
}
