"""One job's turn in a sweep: under its lock it is run and recorded, unless another sweep has finished it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from experiments.console import cause_of
from experiments.folder import OutFolder
from experiments.identity import Identity, Snapshot
from experiments.jobs import Job
from experiments.runner import failure
from experiments.survey import Machine
from experiments.workers import InCaller, Isolated, workers
from pallas_kernels.errors import InputError
from research.results import Row


@dataclass(frozen=True)
class Outcome:
    identity: Identity
    rows: Sequence[Row] = ()
    """Empty if another sweep ran the job."""
    seconds: float = 0.0
    warnings: Sequence[str] = ()
    """Those of a launched job, which has no terminal."""


def take_turn(
    job: Job, identity: Identity, out: OutFolder, worker: InCaller | Isolated, machine: Machine, wait: bool
) -> Outcome:
    """Without `wait`, raises filelock's `Timeout` if another sweep is running the job."""
    with out.lock(job).acquire(blocking=wait):
        identity = Snapshot(machine, out.path).with_new_files(job, identity)  # Another sweep may have made some.
        if out.results.has_finished(identity.id):
            return Outcome(identity)
        out.of(identity).mkdir(exist_ok=True)
        start = time.monotonic()
        measured = worker.run(job.config, out.of(identity), identity.baseline)
        identity = Snapshot(machine, out.path).with_new_files(job, identity)
        return Outcome(identity, out.record(job, identity, measured, retry=True), time.monotonic() - start)


def take_launched_turn(job: Job, planned: Identity, started: str) -> Outcome:
    """On whichever machine a launcher has chosen. The rows are recorded from there, so they outlive the sweep."""
    out, start, identity = OutFolder(job.config.out, started), time.monotonic(), planned
    warnings: list[str] = []
    try:
        with workers(job.config.sweep, warnings.append) as worker:
            machine = worker.survey([job.config])
            identity = Snapshot(machine, out.path).identify(job)
            outcome = take_turn(job, identity, out, worker, machine, wait=True)
            return replace(outcome, warnings=list(dict.fromkeys(warnings)))
    except OSError:
        raise
    except Exception as error:  # This machine cannot try the job, or submitit's time is up.
        if out.results.has_finished(identity.id):
            return Outcome(identity)
        rows = failure(str(error) if isinstance(error, InputError) else cause_of(error), oom=False)
        return Outcome(identity, out.record(job, identity, rows, retry=True), time.monotonic() - start)
