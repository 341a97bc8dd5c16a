"""Where a sweep's jobs run: each in a process of its own, or all in the caller's."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from experiments import baselines
from experiments.config import Config, SweepChoice
from experiments.console import log
from experiments.process import Died, call_in_process
from experiments.runner import failure, free_arrays, run_job, start_jax
from experiments.survey import Machine, survey
from pallas_kernels.errors import InputError
from research.results import Row

_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "std::bad_alloc", "MemoryError")
_LAST_LINES = 200  # of a log: room for a stack of each thread below the cause


class InCaller:
    def survey(self, configs: Sequence[Config]) -> Machine:
        start_jax()
        return survey(configs)

    def run(self, config: Config, folder: Path, baseline: str) -> list[Row]:
        baselines.enter_scope(baseline)
        rows = run_job(config, folder)
        free_arrays()
        return rows


class Isolated:
    """The caller never starts JAX, so each job finds the card as the sweep found it."""

    def __init__(self, scratch: Path, timeout: float | None, warn: Callable[[str], None]) -> None:
        self._scratch, self._timeout, self._warn = scratch, timeout, warn

    def survey(self, configs: Sequence[Config]) -> Machine:
        printed = self._scratch / "survey.txt"
        try:
            machine = call_in_process(functools.partial(_survey, configs), self._scratch, printed)
        except Died as error:
            raise InputError(f"cannot check the sweep, since {error}: {' '.join(_lines(printed)[-1:])}") from None
        self._relay(printed)
        return machine

    def run(self, config: Config, folder: Path, baseline: str) -> list[Row]:
        """Jobs with the same `baseline` may share their runs with the unquantized cache."""
        job = functools.partial(_run, config, folder, self._scratch / "baselines" / baseline)
        printed = folder / "log.txt"
        try:
            rows = call_in_process(job, self._scratch, printed, self._timeout)
        except Died as error:
            last = " ".join(_lines(printed)[-_LAST_LINES:])
            oom = error.killed or (not error.late and any(sign in last for sign in _OUT_OF_MEMORY))
            return failure(f"{error} (see {printed})", oom)
        self._relay(printed)
        return rows

    def _relay(self, printed: Path) -> None:
        """Our own warnings, such as that of a profile that is set aside."""
        for line in _lines(printed):
            if line.startswith("decodelab: "):
                self._warn(line)


@contextlib.contextmanager
def workers(sweep: SweepChoice, warn: Callable[[str], None] = log.print) -> Iterator[InCaller | Isolated]:
    if not sweep.isolate:
        yield InCaller()
        return
    with tempfile.TemporaryDirectory(prefix="decodelab-") as scratch:
        yield Isolated(Path(scratch), sweep.timeout, warn)


def survey_apart(configs: Sequence[Config]) -> Machine:
    """For a launcher. Each job surveys its own machine again, and gives the warnings."""
    with workers(configs[0].sweep, lambda warning: None) as worker:
        return worker.survey(configs)


def _survey(configs: Sequence[Config]) -> Machine:
    return InCaller().survey(configs)


def _run(config: Config, folder: Path, shared: Path) -> list[Row]:
    start_jax()
    baselines.share_through(shared)
    return run_job(config, folder)


def _lines(printed: Path) -> list[str]:
    return printed.read_text(encoding="utf-8", errors="replace").splitlines()
