"""The file of statistics. Random moments stand in for a run of the model."""

import numpy as np
import pytest
import safetensors.numpy

from models import load_model
from pallas_kernels.errors import InputError
from pallas_kernels.formats.calibration import Calibration
from research.smoothing import store
from research.smoothing.statistics import Moments
from research.smoothing.text import calibration_text
from research.text import read_text


@pytest.fixture
def runs(monkeypatch):
    """The windows of each gathering."""
    runs = []

    def gather(model, windows):
        runs.append(windows)
        rng, shapes = np.random.default_rng(len(runs)), [(1, 64)] * 2 + [(1, 64, 64)] * 4
        return {i: Moments(*(rng.random(shape, np.float32) for shape in shapes)) for i in range(2)}

    monkeypatch.setattr(store, "gather", gather)
    return runs


@pytest.fixture
def find(tiny_engine, runs):
    return lambda model=tiny_engine.model, **options: store.find_statistics(model, Calibration(**options))


def with_version(path, version):
    with safetensors.safe_open(path, framework="numpy") as file:
        about = file.metadata()
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), about | {"version": version}))


DAMAGE = [
    (lambda path: with_version(path, "2"), "it has version 2, and this decodelab reads 1"),
    (lambda path: path.write_bytes(path.read_bytes()[:-9]), "not a whole file"),
    (lambda path: path.write_bytes(safetensors.numpy.save({"x": np.zeros(1)})), "holds no statistics"),
]


def test_statistics_are_gathered_once_for_each_text_and_found_again(find, runs, data_home, tmp_path):
    np.testing.assert_equal(find().layers, find(diagonal=True, positions=99).layers)
    (tmp_path / "mine.txt").write_text("x" * 700)
    find(text=tmp_path / "mine.txt")
    assert [windows.shape for windows in runs] == [(8, 512), (2, 350)]
    assert len(list(data_home.iterdir())) == 2


def test_the_default_text_shares_no_line_with_the_default_evaluation_text():
    scored, lines = read_text().content, calibration_text(Calibration()).content.splitlines()
    assert len(lines) > 300 and [line for line in lines if len(line.split()) > 8 and line.strip() in scored] == []


@pytest.mark.parametrize(("damage", "reason"), DAMAGE)
def test_a_bad_file_is_set_aside_or_if_named_refused(find, runs, data_home, caplog, damage, reason):
    find()
    [path] = data_home.iterdir()
    damage(path)
    damaged = path.read_bytes()
    with pytest.raises(InputError, match=f"{path.name}: .*{reason}"):
        find(file=path)
    find()
    old = path.with_suffix(".old1.safetensors")
    assert old.read_bytes() == damaged and str(old) in caplog.text and reason in caplog.text
    assert find().about == find(file=path).about and len(runs) == 2


def test_a_named_file_serves_only_its_weights_and_its_text(find, runs, tmp_path, write_checkpoint, tiny_checkpoint):
    path = tmp_path / "new" / "mine.safetensors"
    find(file=path)
    find(load_model(tiny_checkpoint, "bfloat16"), file=path)
    with pytest.raises(InputError, match=r"for other weights, those of .*tiny-llama, and not these of .*other"):
        find(load_model(write_checkpoint(tmp_path / "other", seed=1)), file=path)
    (tmp_path / "mine.txt").write_text("x" * 700)
    with pytest.raises(InputError, match="gathered on another text, the standard library's docstrings"):
        find(file=path, text=tmp_path / "mine.txt")
    assert len(runs) == 1 and list(path.parent.iterdir()) == [path]


def test_a_place_that_cannot_be_written_stops_only_a_named_file(find, tmp_path, caplog):
    (tmp_path / "decodelab").write_text("a file")
    assert len(find().layers) == 2 and "cannot save them" in caplog.text
    with pytest.raises(InputError, match="cannot write"):
        find(file=tmp_path / "decodelab" / "mine.safetensors")


def test_a_short_text_is_refused(find, tmp_path):
    (tmp_path / "mine.txt").write_text("x" * 100)
    with pytest.raises(InputError, match=r"needs 128 tokens, and .*mine.txt has 100"):
        find(text=tmp_path / "mine.txt", tokens=128)
