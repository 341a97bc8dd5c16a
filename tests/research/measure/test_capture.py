import dataclasses

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from pallas_kernels.errors import InputError
from research.engine.batch import Span, pack
from research.measure.capture import Capture, capture

IDS = np.random.default_rng(0).integers(256, size=48)


@pytest.fixture(scope="module")
def captured(tiny_engine):
    return capture(tiny_engine.model, IDS)


@pytest.fixture
def path(captured, tmp_path):
    captured.save(tmp_path / "new" / "capture.safetensors")
    return tmp_path / "new" / "capture.safetensors"


def test_keys_and_values_are_those_that_the_engine_caches(tiny_engine, captured):
    table = np.arange(32)
    batch = pack([Span(IDS[start : start + 16], start, table) for start in (0, 16, 32)], 16, 32)
    _, state = tiny_engine.step(tiny_engine.weights, tiny_engine.empty_state(32), batch)
    assert (captured.layers, captured.scale) == ((0, 1), 0.125)
    for layer, pool in enumerate(state.pools):
        for ours, cached in zip((captured.keys, captured.values), pool.read(table, np.arange(3)), strict=True):
            np.testing.assert_allclose(ours[layer].astype(np.float32), cached.swapaxes(0, 1), rtol=2**-8, atol=1e-5)


def test_queries_are_the_last_sixteen_after_rope(tiny_engine, captured):
    decoder = tiny_engine.model.decoder
    queries, _, _ = decoder.layers[0].project(decoder.vocabulary.embed(IDS[32:]), np.arange(32, 48)).split(1, None)
    np.testing.assert_allclose(captured.queries[0].astype(np.float32), queries, rtol=2**-8, atol=1e-5)


def test_chosen_layers_only(tiny_engine, captured):
    np.testing.assert_array_equal(capture(tiny_engine.model, IDS, layers=[1]).keys, captured.keys[1:])


def test_round_trip(captured, path):
    loaded = Capture.load(path)
    for field in dataclasses.fields(Capture):
        np.testing.assert_array_equal(getattr(loaded, field.name), getattr(captured, field.name), strict=True)
    assert loaded.keys.dtype.name == "bfloat16"
    assert list(path.parent.iterdir()) == [path]


def test_a_newer_file_is_refused(path):
    with safe_open(path, "numpy") as file:
        about = file.metadata()
    save_file(load_file(path), path, about | {"version": "2"})
    with pytest.raises(InputError, match=r"version 2 capture.*reads version 1"):
        Capture.load(path)


def test_other_files_are_refused(captured, path, tiny_checkpoint):
    with pytest.raises(InputError, match="no capture file"):
        Capture.load(path.parent / "absent")
    with pytest.raises(InputError, match="not a capture"):
        Capture.load(tiny_checkpoint / "model.safetensors")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="not a whole capture"):
        Capture.load(path)
    dataclasses.replace(captured, values=captured.values[:, :20]).save(path)
    with pytest.raises(InputError, match="shapes that disagree"):
        Capture.load(path)


def test_a_failed_save_leaves_nothing(captured, path):
    with pytest.raises(InputError, match="cannot write"):
        captured.save(path.parent)
    assert list(path.parents[1].iterdir()) == [path.parent]


@pytest.mark.parametrize(
    ("ids", "layers", "message"),
    [(IDS, [2], "layers 0 to 1"), (IDS, [], "layers 0 to 1"), (IDS[:15], None, "16 token"), ([999] * 16, None, "999")],
)
def test_bad_requests_are_refused(tiny_engine, ids, layers, message):
    with pytest.raises(InputError, match=message):
        capture(tiny_engine.model, ids, layers)
