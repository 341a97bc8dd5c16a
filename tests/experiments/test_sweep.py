"""What a sweep skips, retries and refuses. The jobs run in the calling process."""

import errno
import re
import threading
from pathlib import Path

import pytest

from experiments import identity, sweep
from experiments.cli import main
from experiments.runner import EXPERIMENTS
from research.results import file, latest
from tests.experiments.lab import PROBE, ran
from tests.grids import some


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("experiments.workers.free_arrays", lambda: None)


def seeds(lab):
    return [seed for seed, _ in ran(lab)]


def test_a_second_run_skips_what_has_finished_and_replaces_the_rows_of_what_failed(decodelab, lab):
    (lab / "fail2").touch()
    first = decodelab("-m", *PROBE, "seed=1,2,3")
    assert (first.status, list(first.rows["status"])) == (1, ["ok", "ok", "error", "ok", "ok"])
    assert re.search(r"\[1/3] lab_probe.run bf16 seed=1: ok in \d+ s; about \d+ s left", first.stderr)
    assert "1 of 3 jobs failed" in first.stderr
    assert len(decodelab("-m", *PROBE, "seed=1,2,3").rows) == 5
    (lab / "fail2").unlink()
    third = decodelab("-m", *PROBE, "seed=1,2,3,4")
    assert (third.status, seeds(lab), sorted(third.rows["seed"])) == (0, [1, 2, 3, 2, 2, 4], [1, 1, 2, 2, 3, 3, 4, 4])
    assert "Skipping 2 of 4 jobs" in third.stderr
    assert re.findall(r"bf16 +(\d) +a +([\d.]+)", third.stdout) == [("1", "1.5"), ("2", "3"), ("3", "4.5"), ("4", "6")]


EDITS = [("lab_probe.py",), ("lab_constants.py",), ("text.txt",), ("notes/deep/a.bin",), ("ours.py",)]


@pytest.mark.parametrize(("edited",), some(EDITS, ("lab_constants.py",)))
def test_an_edit_to_code_or_data_is_never_answered_with_an_old_row(decodelab, lab, monkeypatch, edited):
    (lab / "notes" / "deep").mkdir(parents=True)
    for name in ("text.txt", "notes/deep/a.bin", "ours.py", "unrelated.py"):
        (lab / name).write_text("# one\n")
    monkeypatch.setattr(identity, "our_sources", lambda: {"ours.py": lab / "ours.py"})
    command = "-m", *PROBE, "data.path=text.txt", "args.note=notes"
    decodelab(*command)
    (lab / "unrelated.py").write_text("# two\n")
    (lab / "text.txt").write_text("# one\n")
    assert "Nothing to add" in decodelab(*command).stdout
    with (lab / edited).open("a") as source:
        source.write("# more\n")
    run = decodelab(*command)
    assert "2 rows in out/results.csv are of these configs with other code" in run.stderr
    differing = [name for name in ("config_hash", "inputs_hash", "code_hash") if run.rows[name].nunique() > 1]
    assert differing == ["code_hash" if edited == "ours.py" else "inputs_hash"]
    assert (len(run.rows), list(latest(run.rows).index)) == (4, [2, 3])


@pytest.mark.exhaustive
def test_a_file_that_a_job_makes_does_not_make_it_another_job(decodelab, lab):
    command = "-m", *PROBE, "args.act=write", "args.note=stats.bin", "seed=1,2"
    assert "changed" not in decodelab(*command).stderr
    assert (decodelab(*command).status, seeds(lab)) == (0, [1, 2])


@pytest.mark.exhaustive
def test_results_inside_an_input_folder_do_not_change_it(decodelab, lab):
    (lab / "weights").mkdir()
    for out in ("weights", "weights/scores"):
        for _ in range(2):
            decodelab("-m", *PROBE, "args.note=weights", f"out={out}")
    assert len(ran(lab)) == 2


@pytest.mark.parametrize("makes_a_file", [False, True])
def test_a_job_that_another_sweep_is_running_is_left_to_it(lab, monkeypatch, makes_a_file):
    """A job that makes a file which it names has another identity from then on."""
    command = ["-m", *PROBE, "model=tiny", "sweep.isolate=false", "out=out"]
    command += ["args.act=write", "args.note='made${seed}.bin'"] * makes_a_file
    identify, arrived = sweep._Sweep._identify, []
    other = threading.Thread(target=main, args=([*command, "seed=1"],), daemon=True)

    def release_when_waited_for(self, job):
        if threading.current_thread() is not other:
            arrived.append(job.config.seed)
            if arrived == [1, 2, 1]:
                (lab / "hold1").unlink()
        return identify(self, job)

    monkeypatch.setattr(sweep._Sweep, "_identify", release_when_waited_for)
    (lab / "hold1").touch()
    other.start()
    while not ran(lab) and other.is_alive():
        other.join(0.01)
    assert main([*command, "seed=1,2"]) == 0
    other.join()
    assert seeds(lab) == [1, 2]
    assert sorted(row["seed"] for row in file.ResultsFile(lab / "out" / "results.csv").rows) == list("1122")


def test_a_full_disk_stops_the_sweep_and_a_second_run_goes_on(decodelab, lab, monkeypatch):
    write = file._write

    def fill(path, mode, content):
        write(path, mode, content[:99] if mode == "ab" else content)
        if mode == "ab":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(file, "_write", fill)
        run = decodelab("-m", *PROBE, "seed=1,2,3")
    assert (run.status, list(run.rows["seed"]), "No space left" in run.stderr) == (1, [1, 1], True)
    assert list(decodelab("-m", *PROBE, "seed=1,2,3").rows["seed"]) == [1, 1, 2, 2, 3, 3]


def test_a_sweep_reads_and_writes_the_whole_file_no_more_often_for_more_jobs(decodelab, lab, monkeypatch):
    calls = []
    for owner, name in ((file, "read_content"), (file.ResultsFile, "_rewrite")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: calls.append(real.__name__) or real(*given))
    assert decodelab("-m", *PROBE, "seed=range(12)").status == 0
    assert calls == ["_rewrite"]


MISTAKES = [
    ("batch=1,0", "batch cannot be 0"),
    ("cache.page_size=16,24", "cannot be 24"),
    ("kernel.block=64,7", "64, 128"),
    ("model.dtype=float32,int8", "'int8'"),
    ("model.source=null,./absent", "absent"),
    ("data.path=null,absent.txt", "no file 'absent.txt'"),
    ("profile=none,absent.json", "absent.json"),
    ("chunk=64,0", "chunk"),
    ("seed=range(0,3,0)", "no values to run"),
    ("seed=range(1000000000)", "more than 5,000 jobs"),
    ("seed=range(100) batch=range(1,101)", "10,000 jobs, and the most is 5,000"),
    ("seed=1,2 out=out/${seed}", "one folder"),
    ("sweep.timeout=5", "sweep.isolate=true"),
    ("sweep.isolate=true sweep.timeout=0", "above 0"),
    ("sweep.isolate=true,false", "one value"),
]


@pytest.mark.parametrize(("arguments", "cause"), some(MISTAKES, *MISTAKES[::3], MISTAKES[8]))
def test_a_mistake_anywhere_in_the_grid_is_refused_before_the_first_job(decodelab, monkeypatch, arguments, cause):
    monkeypatch.setitem(EXPERIMENTS, "decode", lambda config: pytest.fail("a job ran"))
    run = decodelab("-m", "experiment=decode", *arguments.split())
    [line] = run.stderr.splitlines()
    assert (run.status, cause in line, Path("out").exists()) == (2, True, False), line
