"""Finding a checkpoint's files and accounting for its tensors."""

import json
import shutil

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import load_model
from pallas_kernels.errors import InputError

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def weights(source):
    return jax.tree.leaves(load_model(source, "float32").decoder)


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b)


def edit_tensors(path, changes):
    """None removes a tensor."""
    save_file({name: value for name, value in (load_file(path) | changes).items() if value is not None}, path)


@pytest.fixture
def folder(write_checkpoint, tmp_path):
    return write_checkpoint(tmp_path / "modèle")


def test_a_tied_head_is_the_embedding(golden):
    folder, _, _ = golden("llama_tied")
    path = folder / "model.safetensors"
    assert "lm_head.weight" not in load_file(path)
    assert load_model(folder).decoder.vocabulary.head is None

    before, embedding = weights(folder), load_file(path)["model.embed_tokens.weight"]
    edit_tensors(path, {"lm_head.weight": embedding})
    assert_same(weights(folder), before)
    edit_tensors(path, {"lm_head.weight": -embedding})
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        load_model(folder)
    edit_tensors(path, {"lm_head.weight": embedding.astype(jax.numpy.float8_e4m3fn)})
    with pytest.raises(InputError, match=r"lm_head\.weight has type F8_E4M3"):
        load_model(folder)


def test_the_index_decides_between_copies_of_a_tensor(golden):
    folder, _, _ = golden("llama3_sharded")
    before = weights(folder)
    shards = {path: load_file(path) for path in folder.glob("model-*.safetensors")}
    assert len(shards) > 1
    stale = {name: np.zeros_like(tensor) for shard in shards.values() for name, tensor in shard.items()}
    for path, shard in shards.items():
        save_file(stale | shard, path)
    assert_same(weights(folder), before)


def test_a_missing_shard_or_a_wrong_index_is_named(golden):
    folder, _, _ = golden("llama3_sharded")
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][K_PROJ]
    edit_tensors(folder / shard, {K_PROJ: None})
    with pytest.raises(InputError, match=f"{K_PROJ} in {shard}"):
        load_model(folder)
    (folder / shard).unlink()
    with pytest.raises(InputError, match=f"has no {shard}"):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({K_PROJ: None}, f"{K_PROJ} is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.layers.0.self_attn.q_proj.bias": np.zeros(128, np.float32)}, "q_proj.bias is not used"),
        ({K_PROJ: np.zeros((128, 64), np.float32)}, rf"{K_PROJ} has shape \(128, 64\).*\(64, 128\)"),
        ({K_PROJ: np.zeros((64, 128), np.int8)}, f"{K_PROJ} has type I8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder / "model.safetensors", changes)
    with pytest.raises(InputError, match=message):
        load_model(folder)


def test_stored_rope_frequencies_are_skipped(folder, tiny_checkpoint):
    edit_tensors(folder / "model.safetensors", {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32)})
    assert_same(weights(folder), weights(tiny_checkpoint))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(InputError, match=name):
        load_model(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_cut_short_is_named_in_one_line(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=f"^{name} of") as caught:
        load_model(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_loads_as_windows_saves_it(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(f"\n{path.read_text('utf-8')}\n".replace("\n", "\r\n").encode(encoding))
    model = load_model(folder)
    assert (model.end_tokens, model.tokenizer.special_tokens["bos_token"]) == ({257}, "<s>")


def test_end_tokens_come_from_the_generation_config_first(folder, edit_json):
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9, 2**40])
    assert load_model(folder).end_tokens == {7, 9}
    (folder / "generation_config.json").unlink()
    assert load_model(folder).end_tokens == {5}


@pytest.mark.parametrize("source", ["llama31_9b", "./nowhere", "/no/such/folder", ""])
def test_an_unknown_source_lists_the_presets(source):
    with pytest.raises(InputError, match="llama31_8b"):
        load_model(source)


def test_a_source_must_be_a_name_or_a_path():
    with pytest.raises(InputError, match="no model None"):
        load_model(None)


def test_an_unknown_dtype_lists_the_choices():
    with pytest.raises(InputError, match="'float16'; choose from float32, bfloat16"):
        load_model("tiny", "float16")


def test_a_cached_hub_model_loads_offline(tiny_checkpoint, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(tiny_checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(weights("someone/tiny"), weights(tiny_checkpoint))
    with pytest.raises(InputError, match=r"'someone/other'.*the cache has no copy"):
        load_model("someone/other")
