import csv
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from pallas_kernels.errors import InputError
from research.results import ResultsFile, file, latest, read_results


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "results.csv"


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_later_rows_add_columns_and_change_no_earlier_cell(path):
    ResultsFile(path).append([{"cache": "bf16", "page_size": 16, "kl": 0.1 + 0.2, "text": "=1"}])
    [before] = cells(path)
    ResultsFile(path).append([{"cache": "rot4", "ms_per_step": 7.5}])
    first, second = cells(path)
    assert first == before | {"ms_per_step": ""}
    assert (first["schema"], first["page_size"], first["kl"]) == ("1", "16", "0.30000000000000004")
    assert (second["cache"], second["ms_per_step"], second["kl"]) == ("rot4", "7.5", "")
    assert read_results(path.parent)["ms_per_step"].sum() == 7.5


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2", "@SUM(A1)", "\t=1", "\r=1", "\n=1", "'=1"])
def test_text_that_looks_like_a_formula_is_marked_as_text(path, text):
    ResultsFile(path).append([{"prompt": text, "kl": -1e-9}])
    assert cells(path)[0]["prompt"] == f"'{text}"
    assert cells(path)[0]["kl"] == "-1e-09"
    assert read_results(path)["prompt"][0] == text


@pytest.mark.parametrize(
    "text",
    ["NA", "null", "007", "1e5", "True", 'a,"b"\nc', "<b>é漢</b>", " x ", pytest.param("x" * 200_000, id="long")],
)
def test_text_reads_back_as_written(path, text):
    ResultsFile(path).append([{"text": text, "job": "123456e78901"}])
    ResultsFile(path).append([{}])
    row = read_results(path).iloc[0]
    assert (row["text"], row["job"]) == (text, "123456e78901")


def test_a_nul_in_generated_text_does_not_cut_it_short(path):
    ResultsFile(path).append([{"text": "a\0b"}])
    assert read_results(path)["text"][0] == "a\ufffdb"


def test_writers_at_the_same_time_lose_nothing(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: ResultsFile(path).append([{"seed": seed}]), range(24)))
    assert sorted(read_results(path)["seed"]) == list(range(24))


def test_a_full_disk_leaves_the_earlier_rows(path, monkeypatch):
    ResultsFile(path).append([{"seed": 1}])
    before = read_results(path)

    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        ResultsFile(path).append([{"seed": 2}])
    pd.testing.assert_frame_equal(read_results(path), before)
    assert not list(path.parent.glob("*.new"))


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", b"schema,kl\n2,0.5\n", b"schema;kl\n1;0,5\n", b"\xff\xfe\x00"])
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "results.csv"
    path.write_bytes(content)
    with pytest.raises(InputError, match="not a results file of schema 1"):
        ResultsFile(path).append([{"seed": 1}])
    assert path.read_bytes() == content


def test_a_file_saved_again_with_a_byte_order_mark_takes_more_rows(path):
    ResultsFile(path).append([{"seed": 1}])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    ResultsFile(path).append([{"seed": 2}])
    assert list(read_results(path)["seed"]) == [1, 2]


def test_a_disk_that_fills_partway_through_a_row_leaves_the_file_as_it_was(path):
    ResultsFile(path).append([{"seed": seed} for seed in range(99)])
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    results = ResultsFile(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            results.append([{"seed": 99}])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_writer_killed_at_any_byte_leaves_all_of_its_rows_or_none(path, monkeypatch):
    ResultsFile(path).append([{"job": "a", "status": "ok", "text": ""}])
    before, rows = path.read_bytes(), [{"job": "b", "status": "ok", "text": text} for text in ("é\r\n", "z")]
    with monkeypatch.context() as patch:
        patch.setattr(file.Path, "unlink", lambda *_, **__: None)
        ResultsFile(path).append(rows)
    after, note = path.read_bytes(), path.with_name(".results.csv.adding")
    noted = note.read_bytes()
    for size in range(len(before), len(after) + 1):
        path.write_bytes(after[:size])
        note.write_bytes(noted)
        results = ResultsFile(path)
        assert results.has_finished("b") == (size == len(after))
        if size < len(after):
            results.append(rows)
        assert path.read_bytes() == after


@pytest.mark.parametrize(
    "save",
    [lambda text: text.replace("\r\n", "\n").rstrip(), lambda text: "\r\n" + text.replace("\n", "\n\r\n,,\r\n")],
    ids=["no last line end", "blank lines"],
)
def test_a_file_saved_again_by_an_editor_takes_more_rows(path, save):
    ResultsFile(path).append([{"seed": 1}])
    path.write_bytes(save(path.read_bytes().decode()).encode())
    ResultsFile(path).append([{"seed": 2}])
    assert list(read_results(path)["seed"]) == [1, 2]


def test_a_job_has_finished_only_if_all_rows_of_one_of_its_runs_are_ok(path):
    results = ResultsFile(path)
    results.append([{"job": "a", "started": "1", "status": status} for status in ("error", "ok")])
    assert not results.has_finished("a")
    ResultsFile(path).append([{"job": "a", "started": "2", "status": "ok"}])
    assert results.has_finished("a")
    results.append([{"job": "a", "started": "3", "status": "ok"}], replacing="a")
    assert len(read_results(path)) == 4


def test_the_latest_rows_are_by_config_and_device_also_in_a_file_without_hashes(path):
    runs = [("a", "cpu", "1"), ("a", "cpu", "2"), ("a", "cpu", "2"), ("a", "gpu", "1"), ("b", "cpu", "1")]
    ResultsFile(path).append([dict(zip(("job", "device", "started"), run, strict=True)) for run in runs])
    assert list(latest(read_results(path)).index) == [1, 2, 3, 4]
