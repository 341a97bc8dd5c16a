import csv
import os
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from pallas_kernels.errors import InputError
from research.results import append_results, read_results


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "results.csv"


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_later_rows_add_columns_and_change_no_earlier_cell(path):
    append_results(path, [{"cache": "bf16", "page_size": 16, "kl": 0.1 + 0.2, "text": "=1"}])
    [before] = cells(path)
    append_results(path, [{"cache": "rot4", "ms_per_step": 7.5}])
    first, second = cells(path)
    assert first == before | {"ms_per_step": ""}
    assert (first["schema"], first["page_size"], first["kl"]) == ("1", "16", "0.30000000000000004")
    assert (second["cache"], second["ms_per_step"], second["kl"]) == ("rot4", "7.5", "")
    assert read_results(path.parent)["ms_per_step"].sum() == 7.5


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2", "@SUM(A1)", "\t=1", "\r=1", "\n=1", "'=1"])
def test_text_that_looks_like_a_formula_is_marked_as_text(path, text):
    append_results(path, [{"prompt": text, "kl": -1e-9}])
    assert cells(path)[0]["prompt"] == f"'{text}"
    assert cells(path)[0]["kl"] == "-1e-09"
    assert read_results(path)["prompt"][0] == text


@pytest.mark.parametrize(
    "text",
    ["NA", "null", "007", "1e5", "True", 'a,"b"\nc', "<b>é漢</b>", " x ", pytest.param("x" * 200_000, id="long")],
)
def test_text_reads_back_as_written(path, text):
    append_results(path, [{"text": text, "job": "123456e78901"}])
    append_results(path, [{}])
    row = read_results(path).iloc[0]
    assert (row["text"], row["job"]) == (text, "123456e78901")


def test_a_nul_in_generated_text_does_not_cut_it_short(path):
    append_results(path, [{"text": "a\0b"}])
    assert read_results(path)["text"][0] == "a\ufffdb"


def test_writers_at_the_same_time_lose_nothing(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: append_results(path, [{"seed": seed}]), range(24)))
    assert sorted(read_results(path)["seed"]) == list(range(24))


def test_a_full_disk_leaves_the_earlier_rows(path, monkeypatch):
    append_results(path, [{"seed": 1}])
    before = read_results(path)

    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        append_results(path, [{"seed": 2}])
    pd.testing.assert_frame_equal(read_results(path), before)
    assert not list(path.parent.glob("*.new"))


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", b"schema,kl\n2,0.5\n", b"schema;kl\n1;0,5\n", b"\xff\xfe\x00"])
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "results.csv"
    path.write_bytes(content)
    with pytest.raises(InputError, match="not a results file of schema 1"):
        append_results(path, [{"seed": 1}])
    assert path.read_bytes() == content


def test_a_file_saved_again_with_a_byte_order_mark_takes_more_rows(path):
    append_results(path, [{"seed": 1}])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    append_results(path, [{"seed": 2}])
    assert list(read_results(path)["seed"]) == [1, 2]
