import gc
import gzip
import json

import jax
import jax.numpy as jnp
import pytest

from experiments.runner import EXPERIMENTS
from pallas_kernels.errors import InputError


@pytest.fixture
def traces_kept():
    """Here the command empties JAX's caches, as it does for a user."""


def test_failed_jobs_become_rows_and_the_sweep_goes_on(decodelab, monkeypatch):
    failures = {1: RuntimeError("first line\nsecond line"), 2: RuntimeError("RESOURCE_EXHAUSTED: Out of memory")}
    failures[4] = InputError("too many\nsequences")

    def experiment(config):
        if config.batch in failures:
            raise failures[config.batch]
        return [{"ms_per_step": 2.5}]

    monkeypatch.setitem(EXPERIMENTS, "decode", experiment)
    run = decodelab("-m", "experiment=decode", "batch=4,1,2,3")
    rows = run.rows
    assert run.status == 1
    assert list(rows["status"]) == ["error", "error", "oom", "ok"]
    assert rows["error"][0] == "too many sequences"
    assert rows["error"][1].startswith("RuntimeError: first line second line")
    assert [overrides.split()[-1] for overrides in rows["overrides"]] == [f"batch={n}" for n in (4, 1, 2, 3)]
    assert all(f"decodelab: {error}\n" in run.stderr for error in rows["error"][:3])
    assert "in experiment" in (run.out / "jobs" / rows["job"][1] / "traceback.txt").read_text()


def test_an_interrupt_keeps_the_rows_of_finished_jobs(decodelab, monkeypatch):
    def experiment(config):
        if config.seed:
            raise KeyboardInterrupt
        return [{"ms_per_step": 2.5}]

    monkeypatch.setitem(EXPERIMENTS, "decode", experiment)
    run = decodelab("-m", "experiment=decode", "seed=0,1")
    assert (run.status, list(run.rows["seed"])) == (130, [0])


@pytest.mark.parametrize("name", ["decode", "perplexity"])
def test_a_job_frees_its_arrays_before_the_next_even_if_it_fails(decodelab, monkeypatch, name):
    real, live = EXPERIMENTS[name], []

    def experiment(config):
        live.append(sum(array.nbytes for array in jax.live_arrays()))
        cycle = [jnp.ones(1000)]
        cycle.append(cycle)
        if config.seed == 11:
            raise RuntimeError("failed while holding an array")
        return real(config) if config.seed == 10 else [{}]

    monkeypatch.setitem(EXPERIMENTS, name, experiment)
    jax.clear_caches()
    gc.collect()
    run = decodelab("-m", f"experiment={name}", "context=64", "seed=10,11,12")
    assert list(run.rows["status"]) == ["ok", "error", "ok"]
    assert live == [live[0]] * 3


def test_a_second_run_into_a_folder_keeps_the_first_and_says_so(decodelab):
    first = decodelab("cache=bf16")
    rows, plot = (first.out / "results.csv").read_bytes(), (first.out / "compare.png").read_bytes()
    second = decodelab("cache=bf16", "data.windows=1")
    assert (second.out / "results.csv").read_bytes().startswith(rows)
    assert list(second.rows["windows"]) == [2, 1]
    assert (second.out / "compare.png").read_bytes() == plot
    assert (second.out / "compare-2.png").exists()
    assert len(list(second.out.glob("jobs/*/config.yaml"))) == 2
    assert "earlier rows" in second.stdout


def test_a_trace_holds_one_step_and_no_compilation(decodelab, monkeypatch):
    monkeypatch.setitem(EXPERIMENTS, "decode", lambda config: [{"ms_per_step": 2.5}])
    with gzip.open(decodelab("experiment=decode", "context=64", "trace=true").rows["trace"][0]) as file:
        names = [event.get("name", "") for event in json.load(file)["traceEvents"]]
    assert names.count("decode step") == 1
    assert any("run_layer" in name for name in names)
    assert not [name for name in names if "backend_compile" in name]
