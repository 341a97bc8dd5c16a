"""`decodelab study=NAME`."""

import pandas as pd
import pytest

from experiments import choose
from experiments.cli import main
from experiments.overrides import groups
from experiments.studies import plan_study
from research.results import read_results

STUDIES = [name for name in groups()["study"] if name != "choose"]


@pytest.fixture
def study(tmp_path, monkeypatch, capsys, quick_compiles):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        status = main([f"study={name}", "study.size=small", "route=reference", "sweep.isolate=false", *arguments])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", STUDIES)
def test_the_small_size_runs_every_part_and_the_full_one_is_valid(name, study):
    full = plan_study([f"study={name}"])
    for job in full.jobs:
        job.config.check()
    status, _, errors = study(name)
    rows = read_results(f"runs/{name}")
    assert (status, set(rows["status"])) == (0, {"ok"}), errors
    assert set(rows["experiment"]) == {job.config.experiment for job in full.jobs}


def test_the_command_line_comes_after_a_parts_grid_and_before_what_it_fixes():
    parts = plan_study(["study=Long-Context", "study.parts=capacity,quality", "cache=int8", "data.path=a.txt"]).parts
    [capacity], [quality] = parts.values()
    assert (capacity.config.cache.name, capacity.config.data.path, quality.config.data.path) == ("int8", None, "a.txt")
    [job] = plan_study(["study=closing_call", "context=256", "closing_call=true"]).jobs
    assert (job.config.lengths, job.config.context) == (None, 256)
    assert len(plan_study(["study=ablation", "study.parts=quality", "model.source=a/b", "cache=rot4"]).jobs) == 1


def test_a_study_of_ones_own_is_read_as_saved_and_goes_on_where_it_stopped(study, tmp_path):
    (folder := tmp_path / "mine" / "study").mkdir(parents=True)
    text = "parts:\r\n\r\n  sizes:\r\n    grid: experiment=capacity model=tiny cache=bf16,rot4\r\n"
    (folder / "sizes.yaml").write_bytes(text.encode("utf-8-sig"))
    assert study("sizes", "--config-dir", "mine")[0] == 0
    assert "Skipping 2 of 2" in study("sizes", "--config-dir", "mine")[2]
    assert list(read_results("runs/sizes")["cache"]) == ["bf16", "rot4"]
    for bad, cause in (("a: [", "not valid YAML"), ("a: 1", "not a study"), ("parts: {a: {gird: x}}", "takes `grid`")):
        (folder / "sizes.yaml").write_text(bad)
        assert cause in study("sizes", "--config-dir", "mine")[2]


@pytest.mark.parametrize(
    ("name", "argument", "cause"),
    [
        ("pages", "seed=0", "choose from ablation"),
        ("paging", "study.size=huge", "choose from full, small"),
        ("paging", "study.parts=speed", "choose from mixed, pages, reservation"),
        ("paging", "study.part=mixed", "unknown key"),
        ("paging", "study.max_kl=1", "takes no study.max_kl"),
        ("paging", "experiment=decode", "leave out `experiment`"),
        ("paging", "cache=rot5", "in the part mixed: unknown cache"),
        ("choose", "study.max_kl=nan", "give nats"),
        ("choose", "batch=1,2", "give other keys one value"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(name, argument, cause, study, tmp_path):
    status, _, errors = study(name, argument)
    assert (status, errors.count("\n"), cause in errors, list(tmp_path.iterdir())) == (2, 1, True, []), errors


def ranked(output):
    return [line.split()[1] for line in output.rpartition(". By ")[2].splitlines() if line.lstrip().startswith("none")]


def test_choose_ranks_what_meets_both_limits_and_says_which_limit_nothing_meets(study):
    status, output, _ = study("choose", "study.max_kl=inf")
    assert (status, ranked(output), "weights are random" in output) == (0, ["rot4", "int8", "bf16"], True)
    kl = read_results("runs/choose").query("experiment == 'perplexity'").set_index("cache")["kl"]
    assert ranked(study("choose", f"study.max_kl={(kl['int8'] + kl['rot4']) / 2}")[1]) == ["int8", "bf16"]
    status, _, errors = study("choose", "study.max_kl=0")
    assert (status, "the least is" in errors) == (1, True)
    status, _, errors = study("choose", "memory=1MiB")
    assert (status, "no cache holds 1 sequences of 64" in errors) == (1, True)
    status, _, errors = study("choose", "data.window=9000")
    assert (status, "since the jobs above failed" in errors) == (1, True)


def test_choose_calibrates_for_the_context():
    [job] = plan_study(["study=choose", "cache=rot4_cal", "context=4096"]).parts["quality"]
    assert choose._as_served(job).config.cache.format.calibration.positions == 4096


def test_choose_scores_only_what_fits_and_on_the_kernels_ranks_by_speed(study, monkeypatch):
    figures = {"bf16": (1, 0.0, 9.0), "int8": (2, 0.001, 3.0), "rot4": (4, 0.002, 5.0)}
    asked = []

    def sweep_rows(jobs):
        asked.append([job.config.cache.name for job in jobs])
        rows = pd.DataFrame([figures[name] for name in asked[-1]], columns=["sequences", "kl", "ms_per_step"])
        same = dict.fromkeys(["weights", "cache", "page_size", "kv_bytes_per_token"], 0)
        about = {"status": "ok", "route": "hopper", "weights_origin": "checkpoint", "max_positions": 32}
        return True, rows.assign(config_hash=[job.id for job in jobs], **same, **about)

    monkeypatch.setattr(choose, "sweep_rows", sweep_rows)
    _, output, _ = study("choose", "batch=2")
    assert (ranked(output), "serves only 32 positions" in output) == (["int8", "rot4"], True)
    assert asked == [["bf16", "int8", "rot4"], ["int8", "rot4"], ["int8", "rot4"]]
