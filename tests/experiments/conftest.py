from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import pytest

from experiments import runner
from experiments.cli import main
from research.results import read_results
from tests.experiments.lab import set_up


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def rows(self):
        return read_results(self.out)


@pytest.fixture(autouse=True)
def traces_kept(monkeypatch):
    """The command empties JAX's caches after each job, and the next would trace everything again."""
    monkeypatch.setattr(runner, "jax", Mock(wraps=runner.jax, clear_caches=lambda: None))


@pytest.fixture
def decodelab(tmp_path, monkeypatch, capsys, quick_compiles):
    """Runs the command in an empty folder, on the tiny preset and 64 tokens unless the arguments say otherwise."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        small = ["model=tiny", "model.dtype=float32", "route=reference", "data.window=32", "out=out"]
        status = main([*small, "sweep.isolate=false", *arguments])
        return Outcome(status, *capsys.readouterr(), tmp_path / "out")

    return run


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The working folder, with the files of tests/experiments/lab.py."""
    set_up(tmp_path, monkeypatch)
    return tmp_path
