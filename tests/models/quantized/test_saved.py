"""tests/golden/saved_*_v1 stand for the folders that users hold. Never write them again: add one for a new version."""

import errno
import functools
import os
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import load_file

from models import load_model, save_quantized
from models.quantized import save
from models.quantized.saved import _from_bytes, _to_bytes
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import WEIGHT_FORMATS
from tests.grids import some
from tests.models.logits import logits_of
from tests.models.quantized.helpers import GOLDEN, bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

SAVED, TERNARY = "saved_compressed_v1", ("saved_ternary_v1", "ternary")


@functools.cache
def model():
    return load_model(GOLDEN / TERNARY[0], "float32")


@pytest.mark.parametrize(("case", "format"), some([(SAVED, "compressed_g32_asym"), TERNARY], TERNARY))
def test_a_folder_of_version_1_opens(case, format):
    opened, expected = load_model(GOLDEN / case, "float32"), load_file(GOLDEN / case / "expected.safetensors")
    assert (opened.weights_origin, opened.packing.format.name) == ("checkpoint", format)
    np.testing.assert_allclose(logits_of(opened.decoder, expected["ids"]), expected["logits"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("width", [2, 4, 5, 8])
def test_a_row_of_codes_is_one_little_endian_number(width):
    codes = np.random.default_rng(0).integers(-(2 ** (width - 1)), 2 ** (width - 1), (3, 21), np.int8)
    numbers = [sum(int(code) % 2**width << i * width for i, code in enumerate(row)) for row in codes]
    stored = _to_bytes(codes, width)
    assert [row.tobytes() for row in stored] == [number.to_bytes(3 * width, "little") for number in numbers]
    np.testing.assert_array_equal(_from_bytes(stored, width)[:, :21], codes)


@pytest.mark.parametrize("format", some([(name,) for name in WEIGHT_FORMATS], ("q8",)))
def test_a_saved_model_comes_back_bit_for_bit_with_its_tokenizer(tiny_checkpoint, tmp_path, format):
    first, folder = load_model(tiny_checkpoint, "float32", weights=format), tmp_path / "nouveau" / "modèle 1"
    save_quantized(first, folder)
    second, chat = load_model(folder, "float32", weights=format), [{"role": "user", "content": "é"}]
    assert (bits(second.decoder), second.config, second.end_tokens) == (bits(first.decoder), first.config, {257})
    assert second.tokenizer.render_chat(chat) == first.tokenizer.render_chat(chat)
    assert list(folder.parent.iterdir()) == [folder]
    assert not any(bytes(tmp_path) in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, "No space left"), InputError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_save_that_stops_leaves_nothing(tmp_path, monkeypatch, fault, raised):
    def stop(path):
        assert not (tmp_path / "model").exists()
        raise fault

    monkeypatch.setattr(save, "flush", stop)
    with pytest.raises(raised):
        save_quantized(model(), tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_a_save_replaces_nothing_even_if_it_comes_while_saving(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    monkeypatch.setattr(save, "flush", lambda path: (folder / "notes.txt").write_text("mine"))
    for place, cause in ((folder, "cannot save in"), (folder, "is in use"), (folder / "notes.txt" / "q", "is a file")):
        with pytest.raises(InputError, match=cause):
            save_quantized(model(), place)
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "notes.txt"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2 of the format.*up to version 1"),
        ('"bits": 4', '"bits": "4"', "weight_format cannot be"),
        ('"bits": 4', '"bits": 3', "codes of 3 bits"),
        ('"bits": 4', '"bits": 5', r"codes is uint8\[.*implies uint8"),
        ('"zeros": true', '"zeros": false', "zeros is int8.*no such array"),
        ('"scale_dtype": "bfloat16"', '"scale_dtype": "int8"', "scale_dtype cannot be 'int8'"),
        ('"layers.0.feed_forward.down",', "", "feed_forward.down is missing"),
        ('"sha256"', '"sha"', "sha256 cannot be None"),
    ],
)
def test_a_bad_manifest_is_named(golden, old, new, cause):
    manifest = golden(SAVED)[0] / "config.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_model(manifest.parent, "float32")


def test_a_changed_bit_or_a_missing_file_is_named(golden):
    folder = golden(SAVED)[0]
    path = max(folder.glob("weights/layers.0/**/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 16
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{path.name} of .* is damaged"):
        load_model(folder, "float32")
    path.unlink()
    with pytest.raises(InputError, match=f"has no weights/.*{path.name}"):
        load_model(folder, "float32")


@pytest.mark.exhaustive
def test_a_saved_model_loads_from_the_hubs_cache_of_links(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--saved", "a" * 40
    shutil.copytree(GOLDEN / TERNARY[0], repository / "snapshots" / commit, copy_function=os.symlink)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert bits(load_model("someone/saved", "float32").decoder) == bits(model().decoder)


def test_only_a_quantized_model_is_saved(tiny_engine, tmp_path):
    for given, cause in ((tiny_engine.model, "is not quantized"), (tiny_engine, "an engine's `model`")):
        with pytest.raises(InputError, match=cause):
            save_quantized(given, tmp_path / "model")
