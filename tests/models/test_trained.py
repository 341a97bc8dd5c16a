"""tests/golden/trained_v1 stands for the folders that users hold. Never write it again: add one for a new version."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import PRESETS, Tokenizer, load_config, load_model
from models.files import Files
from models.stored_config import read_config, write_config
from pallas_kernels.errors import InputError

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_folder_of_version_1_opens(golden):
    folder, ids, logits = golden("trained_v1")
    model = load_model(folder, "float32")
    assert (model.weights_origin, [model.tokenizer.encode("The lazy fox")]) == ("trained", ids.tolist())
    np.testing.assert_allclose(jax.jit(lambda: model.decoder(ids))(), logits, atol=2e-5)
    gdn = load_model(folder, "bfloat16").decoder.layers[0].mixer
    assert (gdn.conv.dtype, gdn.a_log.dtype) == ("bfloat16", "float32")


def test_every_preset_comes_back_from_json():
    for preset in PRESETS.values():
        assert read_config(json.loads(json.dumps(write_config(preset.config))), "") == preset.config


def test_a_tokenizer_comes_back_with_its_template_and_special_tokens(tiny_checkpoint, tmp_path):
    first = Tokenizer.load(Files(str(tiny_checkpoint)))
    for name, text in first.files().items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    second, chat = Tokenizer.load(Files(str(tmp_path))), [{"role": "user", "content": "é"}]
    assert second.encode(second.render_chat(chat), True) == first.encode(first.render_chat(chat), True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2 of the format.*up to version 1"),
        ('"version": 1', '"version": "1"', "version cannot be '1'"),
        ('"step": 2', '"step": 0', "no weights yet"),
        ('"step": 2', '"step": 3', "has no step-3/weights"),
        ('"kind": "gdn"', '"kind": "mamba"', "attention or gdn or mla"),
        ('"hidden": 8', '"hidden": 8.5', "hidden cannot be 8.5"),
        ('"hidden": 8,', "", "lacks the field 'hidden'"),
        ('"taps"', '"tap"', "unknown field 'tap'"),
        ('"sigmoid"', '"tanh"', "scoring cannot be 'tanh'"),
        ('"tied": false', '"tied": true', "head.*no such tensor"),
    ],
)
def test_a_bad_manifest_is_named(golden, old, new, cause):
    manifest = golden("trained_v1")[0] / "config.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_model(manifest.parent)


def test_bad_weights_are_named(golden):
    folder, _, _ = golden("trained_v1")
    path = folder / "step-2" / "weights.safetensors"
    save_file({name: x for name, x in load_file(path).items() if name != "vocabulary.norm.scale"}, path)
    with pytest.raises(InputError, match=r"vocabulary\.norm\.scale is missing"):
        load_model(folder)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole safetensors file"):
        load_model(folder)
    assert load_config(folder).hidden == 8
