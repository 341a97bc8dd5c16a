"""Sweeps whose jobs have processes of their own."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

from experiments import baselines, workers
from experiments.config import SweepChoice
from experiments.overrides import CONF
from experiments.process import call_in_process
from pallas_kernels.errors import InputError
from research.results import read_results
from tests.experiments.lab import PROBE, ran

COMMAND = sys.executable, "-m", "experiments", "-m", *PROBE, "model=tiny", "route=reference", "out=out"


@pytest.fixture(autouse=True)
def importable(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(CONF.parent), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


@pytest.mark.slow
def test_a_sweep_that_is_killed_takes_its_job_along_and_run_again_has_each_row_once(decodelab, lab):
    (lab / "hold2").touch()
    with subprocess.Popen([*COMMAND, "seed=1,2"]) as killed:
        try:
            wait_until(lambda: len(ran(lab)) == 2 or killed.poll() is not None)
        finally:
            killed.kill()
    [(_, first), (_, second)] = ran(lab)
    assert len({first, second, killed.pid}) == 3
    wait_until(lambda: not is_running(second))
    assert not list(lab.glob("decodelab-*"))
    assert list(read_results(lab / "out")["seed"]) == [1, 1]
    (lab / "hold2").unlink()
    run = decodelab("-m", *PROBE, "model.dtype=null", "data.window=512", "seed=1,2")
    assert (run.status, run.rows[["seed", "part"]].to_numpy().tolist()) == (0, [[1, "a"], [1, "b"], [2, "a"], [2, "b"]])


def _call(source, monkeypatch):
    """Runs `source` in place of a job, which spares the start of JAX."""
    monkeypatch.setattr(
        workers, "call_in_process", lambda _, *rest: call_in_process(functools.partial(exec, source), *rest)
    )


@pytest.mark.parametrize(
    ("source", "status", "cause"),
    [
        ("import os; os.kill(os.getpid(), 11)", "error", "crashed with SIGSEGV"),
        ("import os; os.kill(os.getpid(), 9)", "oom", "killed by SIGKILL"),
        ("import os; print('CUDA_ERROR_OUT_OF_MEMORY'); os.abort()", "oom", "crashed with SIGABRT"),
        ("raise SystemExit(0)", "error", "exited with status 0"),
        ("import time; time.sleep(999)", "error", "timed out after 0.5 s"),
    ],
)
def test_a_process_that_dies_or_hangs_becomes_a_row(lab, monkeypatch, source, status, cause):
    _call(source, monkeypatch)
    with workers.workers(SweepChoice(True, 0.5 if "sleep" in source else None)) as worker:
        [row] = worker.run(None, lab, "")
    assert (row["status"], cause in row["error"], f"see {lab / 'log.txt'}" in row["error"]) == (status, True, True)


def test_what_a_job_has_started_ends_with_it(lab):
    source = "import subprocess; print(subprocess.Popen(['sleep', '999']).pid)"
    call_in_process(functools.partial(exec, source), lab, lab / "log.txt")
    wait_until(lambda: not is_running(int((lab / "log.txt").read_text())))


def test_bad_input_crosses_to_the_caller_and_the_working_folder_shadows_nothing(lab):
    (lab / "pallas_kernels.py").write_text("1 / 0")
    source = "from pallas_kernels.errors import InputError; raise InputError('no such thing')"
    with pytest.raises(InputError, match="no such thing"):
        call_in_process(functools.partial(exec, source), lab, lab / "log.txt")


def test_processes_share_a_baseline_through_a_folder(tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_folder", tmp_path / "shared")

    def in_a_new_process(engine, inputs, value):
        monkeypatch.setattr(baselines, "_runs", {})
        return baselines.shared_baseline(engine, inputs, lambda: value)

    assert in_a_new_process(tiny_engine, "text", 1) == 1
    assert in_a_new_process(tiny_engine.replace(cache="int4"), "text", 2) == 1
    [kept] = (tmp_path / "shared").iterdir()
    kept.write_bytes(pickle.dumps(1)[:-1])
    assert in_a_new_process(tiny_engine, "text", 3) == 3
    monkeypatch.setattr(baselines, "_KEPT_BYTES", 0)
    assert (in_a_new_process(tiny_engine, "other", 4), kept.exists()) == (4, False)


@pytest.mark.exhaustive
def test_a_sweep_goes_on_after_a_crash_a_kill_and_a_hang(decodelab, lab):
    run = decodelab("-m", *PROBE, "sweep.isolate=true", "args.act=segfault,killed,work")
    assert (run.status, list(run.rows["status"])) == (1, ["error", "oom", "ok", "ok"])
    assert "lab_probe.py" in (run.out / "jobs" / run.rows["job"][0] / "log.txt").read_text()
    (lab / "hold0").touch()
    run = decodelab("-m", *PROBE, "sweep.isolate=true", "sweep.timeout=1", "args.act=hang")
    assert run.rows["error"][4].startswith("timed out after 1 s")


@pytest.mark.exhaustive
def test_two_sweeps_into_one_folder_run_each_job_once(lab):
    sweeps = [subprocess.Popen([*COMMAND, seeds]) for seeds in ("seed=1,2,3", "seed=1,3,4")]
    assert [sweep.wait() for sweep in sweeps] == [0, 0]
    assert sorted(seed for seed, _ in ran(lab)) == [1, 2, 3, 4]
    assert sorted(read_results(lab / "out")["seed"]) == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.exhaustive
def test_the_sweeps_own_process_never_starts_jax(lab):
    source = "import sys, experiments.cli as cli, jax._src.xla_bridge as xla\n"
    source += "sys.exit(cli.main() or xla.backends_are_initialized())"
    subprocess.run([sys.executable, "-c", source, "-m", "model=tiny", "cache=rot4", "data.window=32"], check=True)
    assert list(read_results(lab / "runs" / "default")["cache"]) == ["bf16", "rot4"]


@pytest.mark.exhaustive
def test_ctrl_c_ends_the_job_and_gives_it_no_row(lab):
    (lab / "hold0").touch()
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    with subprocess.Popen(COMMAND, start_new_session=True, preexec_fn=heed) as sweep:
        wait_until(lambda: ran(lab) or sweep.poll() is not None)
        os.killpg(sweep.pid, signal.SIGINT)
    assert (sweep.returncode, is_running(ran(lab)[0][1]), (lab / "out" / "results.csv").exists()) == (130, False, False)


@pytest.mark.exhaustive
def test_compare_in_processes_gives_the_same_rows_from_one_baseline(lab, monkeypatch):
    counter = "import research.measure.quality as q\nreal = q.measure_baseline\nfrom experiments import perplexity\n"
    counter += "perplexity.measure_baseline = lambda *a: open('baselines.txt', 'a').write('x') and real(*a)\n"
    (lab / "counted.py").write_text(counter + "from pallas_kernels.formats import FORMATS\nINT4 = FORMATS['int4']\n")
    command = [*COMMAND[:4], "model=tiny", "route=reference", "data.window=32", "cache._target_=counted.INT4"]
    for isolate in (True, False):
        subprocess.run([*command, "cache=bf16", f"sweep.isolate={isolate}", f"out={isolate}"], check=True)
        assert (lab / "baselines.txt").exists() != isolate  # The job of bf16 ran it, in another process.
    apart, together = (read_results(lab / out)[["job", "cache", "kl", "perplexity"]] for out in ("True", "False"))
    assert apart.to_numpy().tolist() == together.to_numpy().tolist()
