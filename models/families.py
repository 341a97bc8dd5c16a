"""What tells one family from another: how its config.json reads, and what its tensors are called."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from models.config import AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig
from models.rope import Llama3Scaling, Rope, YarnScaling
from pallas_kernels.errors import InputError

type Json = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    layers: Callable[[Json], tuple[LayerConfig, ...]]
    names: Mapping[str, tuple[str, ...]]
    """Our module's path to the checkpoint's modules, with {} for the layer. Several are fused along the outputs."""


def parse_config(raw: Json) -> ModelConfig:
    """Reads the contents of a transformers config.json, and refuses what it would compute differently."""
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"unknown model_type {model_type!r}; choose from {', '.join(FAMILIES)}")
    for field, allowed in _FIXED_FIELDS.items():
        if raw.get(field) is not None and raw[field] not in allowed:
            choices = f"supported: {', '.join(map(repr, allowed))}" if allowed else "use a checkpoint without it"
            raise InputError(f"config.json: {field}={raw[field]!r} is not implemented; {choices}")
    layers = FAMILIES[model_type].layers(raw)
    max_positions = _count(raw, "max_position_embeddings")
    if isinstance(scaling := layers[0].mixer.rope.scaling, YarnScaling):
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        max_positions = max(max_positions, int(scaling.factor * scaling.original_positions))
    return ModelConfig(
        model_type=model_type,
        vocab=_count(raw, "vocab_size"),
        hidden=_count(raw, "hidden_size"),
        layers=layers,
        norm_eps=_number(raw, "rms_norm_eps", 1e-6),
        tied=bool(raw.get("tie_word_embeddings")),
        max_positions=max_positions,
    )


def _llama_layers(raw: Json) -> tuple[LayerConfig, ...]:
    if raw.get("sliding_window") is not None or set(raw.get("layer_types") or ()) - {"full_attention"}:
        raise InputError("config.json: sliding_window and layer_types are implemented for qwen2 and qwen3, not llama")
    bias = bool(raw.get("attention_bias"))
    mixer = replace(_attention(raw), qkv_bias=bias, output_bias=bias)
    feed_forward = FeedForwardConfig(_count(raw, "intermediate_size"), bias=bool(raw.get("mlp_bias")))
    return (LayerConfig(mixer, feed_forward),) * _count(raw, "num_hidden_layers")


def _qwen2_layers(raw: Json) -> tuple[LayerConfig, ...]:
    return _with_windows(raw, replace(_attention(raw), qkv_bias=True))


def _qwen3_layers(raw: Json) -> tuple[LayerConfig, ...]:
    bias = bool(raw.get("attention_bias"))
    return _with_windows(raw, replace(_attention(raw, head_dim=128), qkv_bias=bias, output_bias=bias, qk_norm=True))


def _with_windows(raw: Json, mixer: AttentionConfig) -> tuple[LayerConfig, ...]:
    """Qwen's layers: `layer_types` says which ones slide, or else they are those from `max_window_layers` on."""
    count = _count(raw, "num_hidden_layers")
    mixers = {"full_attention": mixer}
    first_sliding = count
    if raw.get("use_sliding_window") and raw.get("sliding_window", 4096) is not None:
        mixers["sliding_attention"] = replace(mixer, window=_count(raw, "sliding_window", 4096))
        first_sliding = raw.get("max_window_layers", 28)
    kinds = raw.get("layer_types") or [
        "full_attention" if i < first_sliding else "sliding_attention" for i in range(count)
    ]
    if len(kinds) != count:
        raise InputError(f"config.json: layer_types has {len(kinds)} entries, but num_hidden_layers is {count}")
    if unknown := [kind for kind in kinds if kind not in mixers]:
        raise InputError(
            f"config.json: layer_types has {unknown[0]!r}; supported: full_attention, "
            "and sliding_attention when use_sliding_window is set"
        )
    return tuple(LayerConfig(mixers[kind], FeedForwardConfig(_count(raw, "intermediate_size"))) for kind in kinds)


def _attention(raw: Json, head_dim: int | None = None) -> AttentionConfig:
    heads = _count(raw, "num_attention_heads")
    kv_heads = _count(raw, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"config.json: num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
    head_dim = _count(raw, "head_dim", head_dim or _count(raw, "hidden_size") // heads)
    return AttentionConfig(heads, kv_heads, head_dim, _rope(raw))


def _rope(raw: Json) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`."""
    given = {"rope_theta": raw.get("rope_theta")}
    for field in ("rope_parameters", "rope_scaling"):
        if not isinstance(raw.get(field) or {}, Mapping):
            raise InputError(f"config.json: {field} must be an object or null, not {raw[field]!r}")
        given |= {"rope_type" if key == "type" else key: value for key, value in (raw.get(field) or {}).items()}
    kind = given.pop("rope_type", "default")
    if kind not in _ROPE_FIELDS:
        raise InputError(f"config.json: RoPE type {kind!r} is not implemented; choose from {', '.join(_ROPE_FIELDS)}")
    if given.get("partial_rotary_factor") in (None, 1):
        given.pop("partial_rotary_factor", None)
    known = ("rope_theta", *_ROPE_FIELDS[kind])
    if unknown := [key for key in given if key not in known]:
        raise InputError(f"config.json: RoPE field {unknown[0]!r} is not implemented; {kind} takes {', '.join(known)}")

    theta = _number(given, "rope_theta", 1e4)  # Llama 2 predates the field.
    if kind == "default":
        return Rope(theta)
    factor = _number(given, "factor")
    original = _count(given, "original_max_position_embeddings", _count(raw, "max_position_embeddings"))
    if kind == "llama3":
        low, high = _number(given, "low_freq_factor"), _number(given, "high_freq_factor")
        return Rope(theta, Llama3Scaling(factor, original, low, high))
    low, high = _number(given, "beta_slow", 1), _number(given, "beta_fast", 32)
    gain = _number(given, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rope(theta, YarnScaling(factor, original, low, high, bool(given.get("truncate", True))), gain)


def _number(raw: Json, field: str, default: float | None = None) -> float:
    value = default if raw.get(field) is None else raw[field]
    if value is None:
        raise InputError(f"config.json: {field} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"config.json: {field} must be a positive number, not {value!r}")
    return float(value)


def _count(raw: Json, field: str, default: int | None = None) -> int:
    value = _number(raw, field, default)
    if not value.is_integer():
        raise InputError(f"config.json: {field} must be a whole number, not {value!r}")
    return int(value)


# Fields that change the arithmetic, with the values that the decoder computes. Absent or null is always right.
_FIXED_FIELDS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1.0,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "original_max_position_embeddings": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}

_ROPE_FIELDS = {
    "default": (),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_slow", "beta_fast", "attention_factor", "truncate"),
}

_DENSE_NAMES = {
    "vocabulary.embedding": ("model.embed_tokens",),
    "vocabulary.norm": ("model.norm",),
    "vocabulary.head": ("lm_head",),
    "layers.{}.mixer_norm": ("model.layers.{}.input_layernorm",),
    "layers.{}.mixer.qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "layers.{}.mixer.query_norm": ("model.layers.{}.self_attn.q_norm",),
    "layers.{}.mixer.key_norm": ("model.layers.{}.self_attn.k_norm",),
    "layers.{}.mixer.output": ("model.layers.{}.self_attn.o_proj",),
    "layers.{}.feed_forward_norm": ("model.layers.{}.post_attention_layernorm",),
    "layers.{}.feed_forward.gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "layers.{}.feed_forward.down": ("model.layers.{}.mlp.down_proj",),
}

FAMILIES = {
    "llama": Family(_llama_layers, _DENSE_NAMES),
    "qwen2": Family(_qwen2_layers, _DENSE_NAMES),
    "qwen3": Family(_qwen3_layers, _DENSE_NAMES),
}
