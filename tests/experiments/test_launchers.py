"""Sweeps through Hydra's launchers, on their local back ends, with two cards that exist only by name."""

import functools
import os
import sys
import time
from pathlib import Path

import pytest
import submitit  # noqa: F401 - its import closes the logging handlers, which under `capsys` would close pytest's stream

from experiments.jobs import plan
from experiments.launchers import launcher_in
from experiments.survey import Machine
from pallas_kernels.errors import InputError
from research.engine.device import visible_cards
from tests.experiments.lab import PROBE, ran
from tests.grids import some

ISOLATED = "-m", "sweep.isolate=true"


@pytest.fixture(autouse=True)
def two_cards(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def settings(*arguments, folders=()):
    return plan(["experiment=decode", *arguments], True, folders)[0].config.sweep.launcher


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", pytest.param("submitit_local", marks=pytest.mark.exhaustive)])
def test_a_launcher_gives_the_rows_of_a_plain_sweep_and_a_crash_is_one_of_them(decodelab, lab, launcher):
    grid = *ISOLATED, *PROBE, "seed=3", "args.act=work,segfault"
    run = decodelab(*grid, f"hydra/launcher={launcher}")
    assert (run.status, "1 of 2 jobs failed" in run.stderr, "[2/2]" in run.stderr) == (1, True, True)
    assert sorted(path.name for path in run.out.iterdir()) == [".results.csv.lock", "jobs", "results.csv"]
    launched = run.rows
    assert run.stderr.count("decodelab: a warning of seed 3") == 1
    assert launched["started"].nunique() == 1
    assert "crashed with SIGSEGV" in launched.query("status == 'error'")["error"].item()
    same = "-m", *PROBE, "seed=3", "args.act=work"
    assert "Nothing to add" in decodelab(*same).stdout
    run.out.rename(lab / "launched")
    plain = decodelab(*same).rows.drop(columns=["started", "overrides"]).dropna(axis="columns")
    assert launched.query("status == 'ok'")[plain.columns].to_dict("records") == plain.to_dict("records")
    assert len(ran(lab)) == 3


def hold_card(folder):
    """Waits until both cards have been in use. A second job on one card finds its folder there."""
    card = os.environ["CUDA_VISIBLE_DEVICES"]
    (folder / f"busy{card}").mkdir()
    (folder / f"used{card}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("used*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.5)
    (folder / f"busy{card}").rmdir()
    return card


CROWDS = [("joblib",), ("joblib hydra.launcher.n_jobs=3",), ("submitit_local",)]


@pytest.mark.slow
@pytest.mark.parametrize(("launcher",), some(CROWDS, CROWDS[1]))
def test_each_card_is_used_and_by_one_job_at_a_time(tmp_path, launcher):
    cards = {}
    with launcher_in(tmp_path / "out", settings(*f"hydra/launcher={launcher}".split())) as launching:
        launching.map([functools.partial(hold_card, tmp_path)] * 5, cards.__setitem__)
    assert (sorted(cards), set(cards.values())) == ([0, 1, 2, 3, 4], {"5", "7"})
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7"


def test_a_grid_that_the_launched_check_refuses_leaves_no_folder(decodelab, monkeypatch):
    def refuse(configs):
        raise InputError("no such card")

    monkeypatch.setattr("experiments.workers.Isolated.survey", staticmethod(refuse))
    run = decodelab(*ISOLATED, "experiment=decode", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1", "out=a/b")
    assert (run.status, run.stderr, Path("a").exists()) == (2, "decodelab: no such card\n", False)


def test_a_node_that_cannot_try_a_job_gives_it_a_row(decodelab, monkeypatch):
    def first_only(configs):
        if len(configs) == 1:
            raise InputError("no such card")
        return Machine("cpu", "")

    monkeypatch.setattr("experiments.workers.Isolated.survey", staticmethod(first_only))
    run = decodelab(*ISOLATED, "experiment=decode", "seed=1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    assert (run.status, list(run.rows["error"])) == (1, ["no such card"] * 2)


def test_without_slurm_the_sweep_stops_with_the_cause(decodelab, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    run = decodelab(*ISOLATED, "experiment=decode", "hydra/launcher=submitit_slurm")
    [line] = run.stderr.splitlines()
    assert (run.status, "srun" in line) == (1, True), line


def test_a_config_folder_may_hold_a_clusters_settings_and_they_change_no_job(tmp_path):
    (tmp_path / "hydra" / "launcher").mkdir(parents=True)
    text = "\ufeffdefaults: [submitit_slurm]\r\npartition: night\r\n"
    (tmp_path / "hydra" / "launcher" / "ours.yaml").write_text(text, encoding="utf-8")
    chosen = settings("hydra/launcher=ours", "hydra.launcher.gpus_per_node=1", folders=[tmp_path])
    assert (chosen["partition"], chosen["gpus_per_node"]) == ("night", 1)
    [launched], [plain] = (plan(["experiment=decode", *more], True) for more in (["hydra/launcher=joblib"], []))
    assert (launched.id, launched.overrides) == (plain.id, plain.overrides)


MISTAKES = [
    ("-m hydra/launcher=joblib", "sweep.isolate=true"),
    ("sweep.isolate=true hydra/launcher=joblib", "needs -m"),
    ("-m hydra/launcher=rai", "unknown hydra/launcher 'rai'"),
    ("-m hydra.launcher.n_jobs=2", "give hydra/launcher=NAME"),
    ("-m hydra/launcher=joblib hydra.launcher.n_jobs=1,2", "one value"),
    ("-m hydra/launcher=joblib hydra.launcher.n_jobs=0", "cannot be 0"),
    ("-m hydra.sweep.dir=x", "only hydra/launcher"),
    ("-m hydra.launcher=joblib", "only hydra/launcher=NAME"),
    ("-m hydra/launcher=submitit_local hydra.launcher.name=${experiment}", "holds for all jobs"),
    ("-m hydra/launcher=joblib hydra.launcher.n_jobs=${oc.env:ABSENT}", "gives no count"),
]


@pytest.mark.parametrize(("arguments", "cause"), some(MISTAKES, *MISTAKES[::2]))
def test_a_mistake_with_a_launcher_is_refused(decodelab, arguments, cause):
    run = decodelab("experiment=decode", *arguments.split())
    assert (run.status, cause in run.stderr, run.out.exists()) == (2, True, False), run.stderr


def test_a_launcher_that_is_not_installed_names_its_extra(decodelab, monkeypatch):
    monkeypatch.setattr("experiments.overrides.EXTRAS", {"absent": "more"})
    assert "install decodelab's extra `more`" in decodelab(*ISOLATED, "hydra/launcher=absent").stderr


@pytest.mark.parametrize(
    ("listed", "cards"), [("", []), ("-1", []), ("2, GPU-a,2", ["2", "GPU-a"]), (None, ["A", "B"])]
)
def test_the_cards_are_those_that_cuda_would_see(monkeypatch, listed, cards):
    monkeypatch.setattr("subprocess.check_output", lambda command, **_: "A\nB\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES") if listed is None else monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_cards() == cards
