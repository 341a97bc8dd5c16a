"""`decodelab -m`: runs the jobs that results.csv does not hold yet. Several sweeps into one folder share the work."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import pandas as pd
from filelock import Timeout

from experiments.console import duration, log, progress_bar
from experiments.folder import OutFolder
from experiments.identity import Identity, Snapshot
from experiments.jobs import Job
from experiments.launchers import Launcher, launcher_in
from experiments.survey import Machine
from experiments.turn import Outcome, take_launched_turn, take_turn
from experiments.workers import InCaller, Isolated, survey_apart, workers
from research.results import latest, read_results


def run_sweep(jobs: Sequence[Job]) -> bool:
    """Whether every job has succeeded, now or before. One that fails becomes a row, and the others still run."""
    return sweep_rows(jobs)[0]


def sweep_rows(jobs: Sequence[Job]) -> tuple[bool, pd.DataFrame | None]:
    """The same, and the jobs' rows unless the sweep stopped."""
    out, choice, configs = OutFolder(jobs[0].config.out), jobs[0].config.sweep, [job.config for job in jobs]
    try:
        if choice.launcher is None:
            with workers(choice) as worker:
                sweep = _Sweep(jobs, out, worker.survey(configs))
                sweep.run(worker)
        else:
            with launcher_in(out.path, choice.launcher) as launcher:
                machines: dict[int, Machine] = {}  # A cluster's login node has no card to ask.
                launcher.map([functools.partial(survey_apart, configs)], machines.__setitem__)
                sweep = _Sweep(jobs, out, machines[0])
                sweep.launch(launcher)
    except OSError as error:
        log.print(f"decodelab: stopped: {error}; the rows so far are kept, and the same command goes on from them")
        return False, None
    ids = [identity.id for identity in sweep.identities.values()]
    failed = sum(not out.results.has_finished(id) for id in ids)
    rows = read_results(out.results.path)
    rows = latest(rows.loc[rows["job"].isin(ids)])
    places = {id: place for place, id in enumerate(ids)}
    out.show(rows.sort_values("job", key=lambda jobs: jobs.map(places.get), kind="stable"), sweep.added)
    if failed:
        log.print(f"decodelab: {failed} of {len(jobs)} jobs failed; the same command tries them again")
    return not failed, rows


class _Sweep:
    def __init__(self, jobs: Sequence[Job], out: OutFolder, machine: Machine) -> None:
        self._jobs, self._out, self._machine = jobs, out, machine
        snapshot = Snapshot(machine, out.path)
        self.identities = {job.id: snapshot.identify(job) for job in jobs}
        self.added = 0
        self._pending = [job for job in jobs if not out.results.has_finished(self.identities[job.id].id)]
        self._common = set.intersection(*(set(job.overrides) for job in jobs))

    def run(self, worker: InCaller | Isolated) -> None:
        """A job that another sweep is running goes to the back of the queue, and is waited for when it comes again."""
        queue = collections.deque((job, False) for job in self._pending)
        with self._progress() as ended:
            while queue:
                job, wait = queue.popleft()
                identity = self._identify(job)
                if wait and not self._out.results.has_finished(identity.id):
                    log.print(f"Waiting for another sweep's {self._label(job)}")
                try:
                    ended(job, take_turn(job, identity, self._out, worker, self._machine, wait))
                except Timeout:
                    queue.append((job, True))

    def launch(self, launcher: Launcher) -> None:
        jobs, started = self._pending, self._out.started
        turns = [functools.partial(take_launched_turn, job, self.identities[job.id], started) for job in jobs]
        with self._progress() as ended:
            launcher.map(turns, lambda place, outcome: ended(jobs[place], outcome))

    def _identify(self, job: Job) -> Identity:
        """A new process reads the code as it is by then."""
        snapshot = Snapshot(self._machine, self._out.path)
        planned = snapshot.with_new_files(job, self.identities[job.id])
        identity = self.identities[job.id] = snapshot.identify(job) if job.config.sweep.isolate else planned
        if identity != planned:
            log.print(f"decodelab: the code or the files of {self._label(job)} have changed since the sweep began")
        return identity

    @contextlib.contextmanager
    def _progress(self) -> Iterator[Callable[[Job, Outcome], None]]:
        """Yields the function that takes a job's outcome, and prints it with the time left."""
        self._announce()
        start, left, runs = time.monotonic(), len(self._pending), 0

        def ended(job: Job, outcome: Outcome) -> None:
            nonlocal left, runs
            left, runs = left - 1, runs + bool(outcome.rows)
            self.identities[job.id] = outcome.identity
            self.added += len(outcome.rows)
            for warning in outcome.warnings:
                log.print(warning)
            if failed := next((row for row in outcome.rows if row["status"] != "ok"), None):
                log.print(f"decodelab: {failed['error']}")
            status = failed["status"] if failed else "ok"
            said = f"{status} in {duration(outcome.seconds)}" if outcome.rows else "run by another sweep"
            if left and runs:
                said += f"; about {duration(left * (time.monotonic() - start) / runs)} left"
            log.print(f"[{len(self._jobs) - left}/{len(self._jobs)}] {self._label(job)}: {said}")
            advance(1)

        with progress_bar("jobs", left) as advance:
            yield ended

    def _announce(self) -> None:
        if finished := len(self._jobs) - len(self._pending):
            log.print(f"Skipping {finished} of {len(self._jobs)} jobs, which have finished")
        ids = {identity.id for identity in self.identities.values()}
        rows = self._out.results.rows
        if outdated := sum(row.get("config_hash") in self.identities and row["job"] not in ids for row in rows):
            log.print(
                f"decodelab: {outdated} rows in {self._out.results.path} are of these configs with other code, files "
                "or device; they stay, and code_hash, inputs_hash and device tell them apart"
            )

    def _label(self, job: Job) -> str:
        said = self._common | {f"experiment={job.config.experiment}"}
        named = "cache=", "cache.args."  # by the format's name
        own = [override for override in job.overrides if override not in said and not override.startswith(named)]
        return " ".join([job.config.experiment, job.config.cache.format.name, *own])
