"""Reading config.json."""

import json
from pathlib import Path

import pytest

from models import PRESETS, load_config
from models.config import GdnConfig, MoeConfig
from models.families import parse_config
from pallas_kernels.errors import InputError

BASE = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}


@pytest.mark.parametrize(
    ("case", "old"),
    [
        ("qwen3_sliding", {"rope_theta": 1e6, "rope_scaling": None}),
        ("qwen3_sliding", {"rope_theta": 1e6, "rope_parameters": {"rope_theta": None}}),
        (
            "qwen2_yarn",
            {"rope_theta": 1e3, "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}},
        ),
    ],
)
def test_both_spellings_of_rope_give_one_model(golden, edit_json, case, old):
    folder, _, _ = golden(case)
    new = load_config(folder)
    edit_json(folder / "config.json", remove=["rope_parameters"], **old)
    assert load_config(folder) == new
    assert new.layers[0].mixer.rope.theta == old["rope_theta"]


def test_llama_2_needs_no_theta_head_dim_or_kv_heads():
    mixer = parse_config(BASE).layers[0].mixer
    assert (mixer.rope.theta, mixer.head_dim, mixer.kv_heads) == (1e4, 8, 4)


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"use_sliding_window": False, "max_window_layers": 0}, [None, None, None]),
        ({"use_sliding_window": True, "max_window_layers": 1}, [None, 8, 8]),
        (
            {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            [8, None, 8],
        ),
    ],
)
def test_qwen_windows(fields, windows):
    config = parse_config(BASE | {"model_type": "qwen2", "sliding_window": 8} | fields)
    assert [layer.mixer.window for layer in config.layers] == windows


def test_yarn_extends_the_context():
    assert parse_config(BASE | {"rope_scaling": {"type": "yarn", "factor": 4}}).max_positions == 1024


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'; choose from llama, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'.*silu"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"type": "yarn", "factor": 4, "rope_theta": 1}}, "rope_theta=1"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'.*default, llama3, yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 0.7}}, "mscale_all_dim"),
        ({"rope_scaling": {"factor": 4}}, "'factor'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        (
            {"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 1}},
            "low_freq_factor=4.0 is above",
        ),
        ({"sliding_window": 16}, "sliding_window"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "'linear_attention'"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "1 entries.*is 3"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "3"}, "num_hidden_layers must be"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(fields, message):
    with pytest.raises(InputError, match=message):
        parse_config(BASE | fields)


def written(case):
    """The config.json that transformers wrote for a golden checkpoint."""
    return json.loads((Path(__file__).parents[1] / "golden" / case / "config.json").read_text())


def test_published_spellings_read_as_the_presets():
    sizes = {"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "max_position_embeddings": 262144}
    text = sizes | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attn_output_gate": True}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"}
    text |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "mlp_only_layers": []}
    text |= {"shared_expert_intermediate_size": 512, "full_attention_interval": 4, "output_gate_type": "swish"}
    text["rope_parameters"] = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    assert parse_config({"model_type": "qwen3_5_moe", "text_config": text}) == PRESETS["qwen36_35b_a3b"].config

    glm = {"vocab_size": 154880, "hidden_size": 2048, "num_hidden_layers": 47, "max_position_embeddings": 202752}
    glm |= {"num_attention_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512, "v_head_dim": 256}
    glm |= {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "rope_theta": 1e6, "partial_rotary_factor": 1.0}
    glm |= {"intermediate_size": 10240, "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
    glm |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    assert parse_config(glm | {"model_type": "glm4_moe_lite"}) == PRESETS["glm47_flash"].config


def test_qwen3_next_as_transformers_4_writes_it():
    old = {"rope_parameters": None, "rope_theta": 1e7, "partial_rotary_factor": 0.5, "layer_types": None}
    config = parse_config(written("qwen3_next") | old | {"num_hidden_layers": 6, "full_attention_interval": 3})
    assert [isinstance(layer.mixer, GdnConfig) for layer in config.layers] == [True, True, False] * 2
    assert (config.layers[2].mixer.rope.theta, config.layers[2].mixer.rotary_dim) == (1e7, 8)


def test_qwen3_moe_normalizes_when_told_and_slides_in_every_layer():
    fields = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = parse_config(BASE | fields | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 8})
    assert {(layer.mixer.window, layer.feed_forward) for layer in config.layers} == {(8, MoeConfig(4, 2, 8))}


@pytest.mark.parametrize(("dense", "kinds"), [(0, [True, True]), (2, [False, False])])
def test_glms_first_layers_are_dense(dense, kinds):
    config = parse_config(written("glm4_moe_lite") | {"mlp_layer_types": None, "first_k_dense_replace": dense})
    assert [isinstance(layer.feed_forward, MoeConfig) for layer in config.layers] == kinds


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("qwen3_moe", "num_experts_per_tok", 7),
        ("qwen3_moe", "mlp_only_layers", 1),
        ("qwen3_moe", "norm_topk_prob", "false"),
        ("qwen3_moe", "layer_types", ["linear_attention"] * 3),
        ("qwen3_moe", "residual_multiplier", 0.22),
        ("qwen3_moe", "head_dim", 15),
        ("qwen3_moe", "scoring_func", "sigmoid"),
        ("granitemoe", "logits_scaling", 0),
        ("granitemoe", "position_embedding_type", "nope"),
        ("granitemoe", "sliding_window", 16),
        ("qwen3_next", "linear_num_value_heads", 5),
        ("qwen3_next", "linear_key_head_dim", None),
        ("qwen3_next", "layer_types", ["sliding_attention"] * 2),
        ("qwen3_next", "rope_parameters", {"partial_rotary_factor": 0.2}),
        ("qwen3_next", "rope_parameters", {"partial_rotary_factor": 2}),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("qwen3_5_moe_text", "mlp_only_layers", [0]),
        ("qwen3_5_wrapped", "quantization_config", {"quant_method": "fp8"}),
        ("qwen3_5_wrapped", "text_config", None),
        ("qwen3_5_wrapped", "text_config", {"hidden_act": "gelu"}),
        ("qwen3_5_wrapped", "text_config", {"model_type": "qwen3_5_moe_text"}),
        ("qwen3_5_wrapped", "rope_theta", 1e6),
        ("qwen3_5_moe_wrapped", "text_config", {"routed_scaling_factor": 2.5}),
        ("glm4_moe_lite", "n_group", 2),
        ("glm4_moe_lite", "q_lora_rank", None),
        ("glm4_moe_lite", "scoring_func", "softmax"),
        ("glm4_moe_lite", "num_key_value_heads", 2),
        ("glm4_moe_lite", "mlp_layer_types", ["dense", "shared"]),
        ("glm4_moe_lite", "rope_parameters", {"partial_rotary_factor": 0.5}),
        ("glm4_moe_lite", "rope_scaling", {"mscale_all_dim": 0.707, "type": "yarn", "factor": 40}),
    ],
)
def test_a_field_of_a_moe_hybrid_or_mla_family_is_refused_by_name(case, field, value):
    nested = isinstance(value, dict) and field != "quantization_config"
    with pytest.raises(InputError, match=next(iter(value)) if nested else field):
        parse_config(written(case) | {field: value})
