"""4-bit checkpoints that compressed-tensors, GPTQModel and AutoAWQ packed."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import load_config, load_model
from models.drafters.load import load_drafter
from models.quantized.packing import Packing
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import PackedWeight
from research import plan_memory
from tests.grids import some
from tests.models.logits import logits_of
from tests.models.quantized.helpers import GOLDEN, bits, held_bytes

pytestmark = pytest.mark.usefixtures("quick_compiles")

COMPRESSED, GPTQ, AWQ = "compressed_llama", "gptq_qwen2", "awq_qwen3_moe"
DOWN = "model.layers.0.mlp.down_proj"
WEIGHTS = "config_groups.group_0.weights"


@pytest.fixture
def edited(golden):
    """A copy with other fields in its `quantization_config`, by their dotted paths, and other tensors."""

    def copy(case, fields, tensors=None):
        folder = golden(f"quantized/{case}")[0]
        config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        for path, value in fields.items():
            section, (*parents, last) = config["quantization_config"], path.split(".")
            for parent in parents:
                section = section[parent]
            section[last] = value
        (folder / "config.json").write_text(json.dumps(config))
        save_file({k: x for k, x in (stored | (tensors or {})).items() if x is not None}, folder / "model.safetensors")
        return folder

    return copy


@pytest.mark.parametrize(
    ("case", "format", "packed"),
    some(
        [
            (COMPRESSED, "compressed_g32", 4),
            ("compressed_glm", "compressed_g32_asym", 7),
            ("compressed_qwen3_5", "compressed_row_asym", 9),
            (GPTQ, "gptq_g32_asym", 5),
            ("gptq_qwen3_next", "gptq_row", 9),
            ("gptq_v2_qwen3", "gptq_g64_asym", 4),
            (AWQ, "awq_g32_asym", 3),
        ],
        (COMPRESSED, "compressed_g32", 4),
        (GPTQ, "gptq_g32_asym", 5),
        (AWQ, "awq_g32_asym", 3),
    ),
)
def test_the_codes_stay_packed_as_planned_and_give_the_logits_of_transformers(case, format, packed, monkeypatch):
    folder = GOLDEN / "quantized" / case
    plan, expected = plan_memory(folder, dtype="float32"), load_file(folder / "expected.safetensors")
    quantize = PackedWeight.quantize

    def only_shapes(weight, format):
        assert isinstance(weight, jax.core.Tracer), "a stored tensor is rounded again"
        return quantize(weight, format)

    monkeypatch.setattr(PackedWeight, "quantize", only_shapes)
    model = load_model(folder, "float32")
    assert (model.packing.format.name, len(model.packing.names)) == (format, packed)
    assert held_bytes(model.decoder) == plan.weights
    np.testing.assert_allclose(logits_of(model.decoder, expected["ids"]), expected["logits"], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        (GPTQ, "quant_method", "bitsandbytes"),
        (GPTQ, "quant_method", None),
        (GPTQ, "bits", 8),
        (GPTQ, "group_size", 16),
        (GPTQ, "desc_act", True),
        (GPTQ, "sym", "yes"),
        (GPTQ, "checkpoint_format", "marlin"),
        (GPTQ, "pack_dtype", "int16"),
        (GPTQ, "rotation", "hadamard"),
        (GPTQ, "dynamic.+:mlp", {"bits": 8}),
        (AWQ, "version", "gemv"),
        (AWQ, "zero_point", False),
        (AWQ, "backend", "llm-awq"),
        (COMPRESSED, "format", "nvfp4-pack-quantized"),
        (COMPRESSED, "kv_cache_scheme", {"num_bits": 8}),
        (COMPRESSED, "transform_config", {"config_groups": {}}),
        (COMPRESSED, "config_groups", []),
        (COMPRESSED, "config_groups", {}),
        (COMPRESSED, "config_groups.group_0.input_activations", {"num_bits": 8}),
        (COMPRESSED, f"{WEIGHTS}.num_bits", 8),
        (COMPRESSED, f"{WEIGHTS}.type", "float"),
        (COMPRESSED, f"{WEIGHTS}.strategy", "tensor"),
        (COMPRESSED, f"{WEIGHTS}.actorder", "group"),
    ],
)
def test_a_scheme_that_is_not_implemented_is_refused_by_its_field(edited, case, field, value):
    with pytest.raises(InputError, match=rf"^config\.json: quantization_config\.{re.escape(field)}[= ][^\n]*$"):
        load_config(edited(case, {field: value}))


@pytest.mark.parametrize(
    ("case", "fields", "tensors", "cause"),
    [
        (GPTQ, {}, {f"{DOWN}.qzeros": None}, "down_proj.qzeros is missing"),
        (GPTQ, {}, {f"{DOWN}.weight": np.zeros((64, 96), np.float16)}, "down_proj.weight is not used"),
        (GPTQ, {}, {f"{DOWN}.qweight": np.zeros((12, 64), np.float32)}, "down_proj.qweight has type F32"),
        (GPTQ, {}, {f"{DOWN}.g_idx": np.arange(96, dtype=np.int32) % 3}, "down_proj.g_idx reorders"),
        (GPTQ, {}, {f"{DOWN}.bias": np.ones(64, np.float16)}, "down_proj.bias is not zero"),
        (GPTQ, {"sym": True}, {}, "qzeros are not those of sym=true"),
        (GPTQ, {"group_size": 64}, {}, "scales has shape"),
        (COMPRESSED, {f"{WEIGHTS}.symmetric": False}, {}, "weight_zero_point is missing"),
        (COMPRESSED, {"quant_method": "awq", "bits": 4, "format": None}, {}, "no projection with a qweight tensor"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused_by_name(edited, case, fields, tensors, cause):
    with pytest.raises(InputError, match=cause):
        load_model(edited(case, fields, tensors), "float32")


def test_codes_without_a_quantization_config_are_named(golden, edit_json):
    folder = golden(f"quantized/{GPTQ}")[0]
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(InputError, match=r"qweight is quantized, but config\.json has no quantization_config"):
        load_model(folder, "float32")


def test_a_quantized_checkpoint_is_not_quantized_again():
    with pytest.raises(InputError, match="already quantized, as awq_g32_asym, so weights=q4 would round it twice"):
        load_model(GOLDEN / "quantized" / AWQ, weights="q4")


def test_an_mtp_head_of_floats_in_a_quantized_checkpoint_stays_as_it_is(golden, edit_json):
    plain, target = GOLDEN / "drafters" / "mtp_dense", load_config(GOLDEN / "qwen3_5_text")
    folder = golden("qwen3_5_text")[0]
    save_file(load_file(plain / "model.safetensors"), folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    ours, expected = (load_drafter("mtp", source, "target", target, "float32") for source in (folder, plain))
    assert Packing.of(ours) is None and bits(ours) == bits(expected)
