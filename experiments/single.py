"""`decodelab` without -m: a job for each format, all in this process, whether or not they have run before."""

from collections.abc import Sequence

import pandas as pd

from experiments.baselines import enter_scope
from experiments.console import log, progress_bar
from experiments.folder import OutFolder
from experiments.identity import Snapshot
from experiments.jobs import Job
from experiments.runner import free_arrays, run_job, start_jax
from experiments.survey import this_machine
from research.results import Row


def run_single(jobs: Sequence[Job]) -> bool:
    """Whether every job succeeded. One that fails becomes a row, and the others still run.

    Bad input to the first job is a mistake in the command: it is raised, and nothing is written.
    """
    out = OutFolder(jobs[0].config.out)
    start_jax()
    machine = this_machine()
    identities = list(map(Snapshot(machine, out.path).identify, jobs))  # now, as the code has been imported
    rows: list[Row] = []
    errors: set[object] = set()
    with progress_bar("jobs", len(jobs)) as advance:
        for number, (job, identity) in enumerate(zip(jobs, identities, strict=True), 1):
            enter_scope(identity.baseline)
            measured = run_job(job.config, out.of(identity), refuse=not rows)
            new = out.record(job, Snapshot(machine, out.path).with_new_files(job, identity), measured)
            rows += new
            free_arrays()
            advance(1)
            if (error := new[0]["error"]) and error not in errors:
                errors.add(error)
                log.print(f"decodelab: {error}")
            elif not error and not log.is_terminal:
                log.print(f"[{number}/{len(jobs)}] {job.config.experiment} {job.config.cache.format.name}")
    with pd.option_context("mode.string_storage", "python"):  # Arrow's strings refuse a path that is not UTF-8.
        out.show(pd.DataFrame(rows), len(rows))
    return not errors
