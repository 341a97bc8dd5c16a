"""Which drafter a kind and a source give, and what is refused."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import PRESETS, load_config
from models.drafters.load import empty_drafter, load_drafter
from models.trained import weights_of
from pallas_kernels.errors import InputError

pytestmark = pytest.mark.usefixtures("quick_compiles")

GOLDEN = Path(__file__).parents[1] / "golden"
DRAFTERS, TARGET, HYBRID = GOLDEN / "drafters", GOLDEN / "qwen3_moe", GOLDEN / "qwen3_5_text"


def load(kind, source, target=TARGET, loader=load_drafter):
    return loader(kind, source, str(target), load_config(target), "float32")


def test_the_27b_presets_drafters_have_the_published_shapes_and_start_no_backend():
    script = """
import jax
from jax._src import xla_bridge
from models import PRESETS
from models.drafters.load import empty_drafter
for kind in ("mtp", "dflash2"):
    drafter = empty_drafter(kind, None, "qwen38_27b", PRESETS["qwen38_27b"].config, "bfloat16")
    print(sum(x.size for x in jax.tree.leaves(drafter)), *drafter.taps, drafter.weights_origin)
print(xla_bridge.backends_are_initialized())
"""
    hidden, swiglu = 5120, 3 * 17408 * 5120
    mtp = (2 * hidden + (3 * 24 + 2 * 4) * 256 + 5) * hidden + swiglu + 2 * 256
    layer = ((2 * 32 + 2 * 8) * 128 + 2 + 2 * (4 + 4 * hidden // 16)) * hidden + swiglu + 2 * 128
    dflash2 = 5 * layer + (5 * hidden + 2 + 256) * hidden + 2 * 248320 * 256
    lines = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=GOLDEN.parents[1]).splitlines()
    assert lines == [f"{mtp} 63 random", f"{dflash2} 5 19 33 47 61 random", "False"]


def test_an_empty_drafter_has_the_loaded_ones_structure():
    empty, loaded = (load("dflash2", DRAFTERS / "dflash2", loader=loader) for loader in (empty_drafter, load_drafter))
    assert hash(jax.tree.structure(empty)) == hash(jax.tree.structure(loaded))
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(empty)] == [(x.shape, x.dtype) for x in jax.tree.leaves(loaded)]
    assert (loaded.name, loaded.draft_len, loaded.taps) == ("dflash2", 7, (0, 1))


def test_mtp_is_read_from_the_targets_own_checkpoint(tmp_path):
    own, folder = DRAFTERS / "mtp_dense", shutil.copytree(HYBRID, tmp_path / "model")
    with pytest.raises(InputError, match=r"has no mtp drafter of its own; give spec\.source, or train one"):
        load("mtp", None, folder)
    tensors = load_file(HYBRID / "model.safetensors") | load_file(own / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_equal(*(jax.device_get(weights_of(load("mtp", source, folder))) for source in (None, own)))


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("eagle", None, "unknown drafter 'eagle'; choose from ngram, mtp, dflash, dflash2"),
        ("ngram", DRAFTERS / "dflash", "spec=ngram has no weights"),
        ("mtp", None, "has no mtp drafter of its own; .* experiment=train spec=mtp model.source="),
        ("dflash", None, "has no dflash drafter of its own; give spec.source"),
        ("dflash", TARGET, "holds a model with no dflash drafter"),
        ("mtp", GOLDEN / "trained_v1", "holds a model with no mtp drafter"),
        ("dflash", DRAFTERS / "dflash2", "holds a drafter for spec=dflash2, not spec=dflash$"),
        ("dflash2", DRAFTERS / "dflash", "holds a drafter for spec=dflash, not spec=dflash2"),
        ("mtp", DRAFTERS / "mtp_dense", "mtp drafter is for a target with a number of layers of 2, .* has 3"),
        ("dflash", "nowhere", "no drafter 'nowhere'; give spec.source a folder"),
        ("dflash", 3, "no drafter 3"),
    ],
)
def test_a_wrong_source_is_refused_before_any_weight_is_read(kind, source, message):
    with pytest.raises(InputError, match=message):
        load(kind, source, loader=empty_drafter)


@pytest.mark.parametrize(("field", "message"), [("vocab", "a vocabulary of 64"), ("hidden", "a width of 32")])
def test_another_targets_drafter_is_refused_with_both_sizes(field, message):
    drafter = load("dflash", DRAFTERS / "dflash", loader=empty_drafter)
    with pytest.raises(InputError, match=f"this dflash drafter is for a target with {message}, and the model has 96"):
        drafter.check(replace(load_config(TARGET), **{field: 96}))


def test_a_drafter_is_no_model():
    with pytest.raises(InputError, match=r"holds a drafter, not a model; give it as spec\.source"):
        load_config(DRAFTERS / "dflash")


def test_a_target_without_attention_has_no_mtp():
    config = PRESETS["tiny_hybrid"].config
    with pytest.raises(InputError, match="attention layers, and this model has none"):
        empty_drafter("mtp", None, "tiny_hybrid", replace(config, layers=config.layers[:3]), "float32")


OWN = {"mask_token_id": 1}
SECOND = OWN | {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 12, "selector_top_k": 6}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dflash_config": []}, "dflash_config must be an object"),
        ({"dflash_config": {}}, "mask_token_id must be a token id, not None"),
        ({"dflash_config": {"mask_token_id": 64}}, "mask token 64 is not in a vocabulary of 64"),
        ({"dflash_config": OWN | {"target_layer_ids": [0, 3]}}, r"layers \[0, 3\], of 0 to 2"),
        ({"dflash_config": OWN | {"target_layer_ids": 1}}, "target_layer_ids must be a list"),
        ({"dflash_config": OWN | {"attention_sink_bias": True}}, "attention_sink_bias is not implemented"),
        ({"dflash_config": OWN | {"selector_rank": 8}}, "conv_kernel_size is missing"),
        ({"dflash_config": SECOND | {"conv_group_size": 5}}, "groups of 5 do not divide a width of 32"),
        ({"dflash_config": SECOND | {"selector_top_k": 65}}, "65 candidates exceed"),
        ({"sliding_window": 15}, "sliding window of 15, shorter than a block of 16"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0 is not implemented"),
        ({"model_type": "llama"}, "model_type='llama' is not implemented"),
    ],
)
def test_a_dflash_config_that_we_would_compute_differently_is_refused(tmp_path, edit_json, fields, message):
    folder = shutil.copytree(DRAFTERS / "dflash2", tmp_path / "drafter")
    edit_json(folder / "config.json", **fields)
    with pytest.raises(InputError, match=message):
        load("dflash2", folder, loader=empty_drafter)


@pytest.mark.parametrize(("layers", "taps"), [(1, (18,)), (5, (1, 9, 17, 25, 33))])
def test_dflash_has_z_labs_default_taps(tmp_path, edit_json, layers, taps):
    folder, config = shutil.copytree(DRAFTERS / "dflash", tmp_path / "drafter"), load_config(TARGET)
    edit_json(
        folder / "config.json", ["layer_types"], dflash_config=OWN, num_hidden_layers=layers, num_target_layers=36
    )
    drafter = empty_drafter("dflash", folder, "", replace(config, layers=config.layers * 12), "float32")
    assert drafter.taps == taps and [layer.window for layer in drafter.attention] == [None] * layers


@pytest.mark.parametrize(
    ("name", "target", "tensor"), [("dflash", TARGET, "fc.weight"), ("mtp_dense", HYBRID, "mtp.fc.weight")]
)
def test_every_tensor_is_accounted_for(tmp_path, name, target, tensor):
    folder = shutil.copytree(DRAFTERS / name, tmp_path / name)
    tensors = load_file(folder / "model.safetensors")
    others = {key: value for key, value in tensors.items() if key != tensor}
    for stored, message in (
        (others, f"{tensor} is missing"),
        (tensors | {f"{tensor}_scale": tensors[tensor]}, f"{tensor}_scale is not used"),
        (others | {tensor: tensors[tensor][:8]}, rf"{tensor} has shape \(8, 64\)"),
    ):
        save_file(stored, folder / "model.safetensors")
        with pytest.raises(InputError, match=message):
            load(name.partition("_")[0], folder, target)
