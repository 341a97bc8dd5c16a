"""MoE, hybrid and MLA checkpoints that transformers wrote: their logits, and their tensors' names and types."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import load_model
from pallas_kernels.errors import InputError
from research import Engine
from research.engine.batch import Span, pack
from tests.models.logits import logits_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

ONES, PROJECTIONS = np.ones(32, np.float32), ("gate", "up", "down")


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    save_file({name: value for name, value in (load_file(path) | changes).items() if value is not None}, path)


def weights(folder):
    return [leaf.tobytes() for leaf in jax.tree.leaves(load_model(folder, "float32").decoder)]


@pytest.mark.parametrize(
    "case",
    ["granitemoe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_moe_wrapped", "glm4_moe_lite", "glm4_moe_lite_stacked"],
)
def test_logits_equal_those_of_transformers(golden, case):
    folder, ids, expected = golden(case)
    np.testing.assert_allclose(logits_of(load_model(folder, "float32").decoder, ids), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("case", ["qwen3_moe", "qwen3_next", "qwen3_5_wrapped"])
def test_prefill_and_32_decode_steps_give_the_logits_of_transformers(golden, case):
    """The engine's own tests take the other families through it."""
    folder, ids, expected = golden(case)
    engine = Engine.load(folder, cache="f32", page_size=16, dtype="float32", route="reference")
    state, prompt, hidden = engine.empty_state(4), len(ids) - 32, []
    starts = [0, 16, *range(prompt, len(ids))]
    for start, tokens in zip(starts, np.split(ids, starts[1:]), strict=True):
        span = Span(tokens, start, np.arange(4)[::-1], state=0, prefill=start < prompt)
        outputs, state = engine.step(engine.weights, state, pack([span], 16, 4))
        hidden.append(np.asarray(outputs.hidden)[0, : len(tokens)])
    logits = engine.model.decoder.vocabulary.logits(np.concatenate(hidden))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-5)


def test_stacked_experts_load_like_separate_ones(golden):
    folder, _, _ = golden("qwen3_5_moe_wrapped")
    before, stored = weights(folder), load_file(folder / "model.safetensors")
    changes = dict.fromkeys(name for name in stored if ".experts." in name)
    for prefix in (f"model.language_model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (np.stack([stored[f"{prefix}.{i}.{x}_proj.weight"] for i in range(6)]) for x in PROJECTIONS)
        changes |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}.down_proj": down}
    edit_tensors(folder, changes)
    assert weights(folder) == before


def test_granite_loads_under_the_names_of_transformers_5(golden):
    folder, _, _ = golden("granitemoe")
    before, stored = weights(folder), load_file(folder / "model.safetensors")
    renamed = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
    renamed["router.layer.weight"] = "router.weight"
    tensors = {re.sub("|".join(renamed), lambda old: renamed[old[0]], name): x for name, x in stored.items()}
    assert len(tensors.keys() - stored.keys()) == 6
    save_file(tensors, folder / "model.safetensors")
    assert weights(folder) == before


@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_5_wrapped"])
def test_qwens_mtp_tensors_are_skipped(golden, case):
    folder, _, _ = golden(case)
    before = weights(folder)
    edit_tensors(folder, {"mtp.fc.weight": ONES, "mtp.layers.0.input_layernorm.weight": ONES})
    assert weights(folder) == before


def test_glms_layer_after_the_last_is_skipped_only_if_the_config_calls_it_mtp(golden, edit_json):
    folder, _, _ = golden("glm4_moe_lite")
    before = weights(folder)
    edit_tensors(folder, {"model.layers.2.eh_proj.weight": ONES})
    with pytest.raises(InputError, match=r"layers\.2\.eh_proj\.weight is not used"):
        load_model(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert weights(folder) == before


@pytest.mark.parametrize(
    ("case", "tensor", "value", "fault"),
    [
        ("qwen3_moe", "model.layers.2.mlp.experts.0.gate_proj.weight", None, "is missing"),
        ("qwen3_moe", "model.layers.2.mlp.experts.6.up_proj.weight", ONES, "is not used"),
        ("qwen3_moe", "model.layers.0.mlp.experts.down_proj", ONES, "is not used"),
        ("qwen3_moe", "mtp.fc.weight", ONES, "is not used"),
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_ba.weight", ONES, r"has shape \(32,\).*\(12, 32\)"),
        ("qwen3_5_wrapped", "model.language_model.layers.0.linear_attn.A_log", None, "is missing"),
        ("qwen3_5_wrapped", "model.language_model.layers.0.linear_attn.conv1d.bias", ONES, "is not used"),
        ("qwen3_5_wrapped", "model.language_model.layers.1.self_attn.q_proj.weight", ONES, r"has .*\(128, 32\)"),
        ("glm4_moe_lite", "model.layers.1.mlp.gate.e_score_correction_bias", None, "is missing"),
        ("glm4_moe_lite_stacked", "model.layers.0.mlp.experts.gate_up_proj", ONES, r"has shape .*\(6, 24, 32\)"),
    ],
)
def test_a_wrong_tensor_is_named(golden, case, tensor, value, fault):
    folder, _, _ = golden(case)
    edit_tensors(folder, {tensor: value})
    with pytest.raises(InputError, match=f"tensor {tensor} {fault}"):
        load_model(folder)


def test_bfloat16_does_not_round_what_is_small_beside_an_offset(golden):
    (glm, _, _), (qwen, _, _) = golden("glm4_moe_lite"), golden("qwen3_5_text")
    bias, small = np.linspace(9, 9.01, 6, dtype=np.float32), np.full(32, 2**-12, jnp.bfloat16)
    edit_tensors(glm, {"model.layers.1.mlp.gate.e_score_correction_bias": bias})
    edit_tensors(qwen, {"model.norm.weight": small})
    assert load_model(glm, "bfloat16").decoder.layers[1].feed_forward.selection_bias[...].tolist() == bias.tolist()
    assert load_model(qwen, "bfloat16").decoder.vocabulary.norm.scale[...].tolist() == [1 + 2**-12] * 32


def test_a_wrapped_model_takes_its_end_token_from_its_text_config(golden, edit_json):
    folder, _, _ = golden("qwen3_5_wrapped")
    (folder / "generation_config.json").unlink()
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"eos_token_id": 7})
    assert load_model(folder).end_tokens == {7}
