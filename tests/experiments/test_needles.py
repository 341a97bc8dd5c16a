import json
import re
from types import SimpleNamespace

import pytest

from experiments import baselines, needles
from experiments.jobs import plan
from pallas_kernels.errors import InputError
from research import Engine


@pytest.fixture(autouse=True)
def tiny(tiny_engine, monkeypatch, tmp_path):
    (tmp_path / "hay.txt").write_text("Some hay. ")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(needles, "load_engine", lambda config, _: tiny_engine.replace(cache=config.cache.format))
    monkeypatch.setattr(baselines, "_runs", {})


@pytest.fixture
def asked(monkeypatch):
    """The caches that were asked. The model becomes a reader that misses code 3, and with int4 code 1 too."""
    caches = []

    def generate(self, prompts, limit):
        caches.append(self.cache_name)
        known = "2" if self.cache_name == "int4" else "12"
        codes = re.findall(rf"code [{known}] is (\d+)", self.tokenizer.decode(prompts[0]))
        return [SimpleNamespace(text="=" + ", ".join(codes))]

    monkeypatch.setattr(Engine, "generate", generate)
    return caches


def test_formats_are_scored_beside_one_unquantized_run(decodelab, asked):
    run = decodelab("-m", "experiment=needles", "cache=int8,int4", "data.path=hay.txt", "context=500")
    assert asked == ["f32", "int8", "int4"]
    assert run.rows[["depths", "found_by_depth", "baseline_found", "lost", "retained"]].to_numpy().tolist() == [
        ["33 66 90", "1 1 0", 2, 0, 1],
        ["33 66 90", "0 1 0", 2, 1, 0.5],
    ]
    assert json.loads(run.rows["answers"][1]) == ["=" + json.loads(run.rows["codes"][1])[0][1]]
    assert re.search(r"int4 +136 +3 +0 1 0 +1 1 0 +1 +0 +0\n", run.stdout)


def test_a_grid_has_a_row_for_each_length_and_depth(decodelab, asked):
    grid = "lengths=[400,300]", "needles.depths=[90,2.5]", "needles.grid=true", "needles.trials=2"
    rows = decodelab("experiment=needles", "data.path=hay.txt", *grid).rows
    assert rows[["context", "depths"]].to_numpy().tolist() == [[300, "2.5"], [300, "90"], [400, "2.5"], [400, "90"]]
    assert (rows[["needles", "found", "in_order"]] == 2).all(axis=None)


@pytest.mark.parametrize("depths", ["[0.33,0.66]", "[50,101]", "[]", "deep"])
def test_depths_that_are_no_percentages_are_refused(depths):
    [job] = plan(["experiment=needles", "model=tiny", f"needles.depths={depths}"])
    with pytest.raises(InputError, match="give percentages from 0 to 100"):
        needles.run(job.config)


@pytest.mark.exhaustive
def test_the_answers_are_decoded_from_the_formats_pages(quick_compiles):
    [job] = plan(
        ["experiment=needles", "model=tiny", "cache=int4", "data.path=hay.txt", "context=512", "needles.depths=50"]
    )
    [row] = needles.run(job.config)
    assert row["answers"] != row["baseline_answers"]
    assert (row["found"], row["retained"], row["baseline"]) == (0, None, "weights=none cache=f32")
