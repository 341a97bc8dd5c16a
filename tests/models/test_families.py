"""Reading config.json."""

import pytest

from models import load_config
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
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'.*default, llama3, yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 0.7}}, "mscale_all_dim"),
        ({"rope_scaling": {"factor": 4}}, "'factor'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"sliding_window": 16}, "sliding_window"),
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
