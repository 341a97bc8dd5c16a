"""The shapes of published models, by name."""

from dataclasses import dataclass

from models.config import AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig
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


_LLAMA31_ROPE = Rope(5e5, Llama3Scaling(factor=8, original_positions=8192))
_LLAMA32_ROPE = Rope(5e5, Llama3Scaling(factor=32, original_positions=8192))

# Columns: type, layers, hidden, (query heads, KV heads, head dim), feed-forward width, vocabulary, RoPE, positions.
PRESETS = {
    "tiny": Preset(_dense("llama", 2, 128, (4, 2, 64), 256, 256, Rope(1e4), 8192)),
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
}
