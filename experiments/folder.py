"""The folder that `out` names: results.csv, a folder for each job, and the plots."""

import dataclasses
import datetime
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from filelock import FileLock
from matplotlib.figure import Figure

from experiments.identity import Identity
from experiments.jobs import Job
from experiments.runner import describe_job, write_text
from pallas_kernels.errors import InputError
from research.results import ResultsFile, Row, plot_draft_lengths, plot_formats, provenance, summary


class OutFolder:
    """As one run sees it. Nothing is written until a job's folder or its rows are."""

    def __init__(self, out: str, started: str | None = None) -> None:
        self.path = Path(out).expanduser()
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"cannot write results under {str(nearest)!r}; give `out` a folder that you can write to")
        self.results = ResultsFile(self.path / "results.csv")
        self.started = started or datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")

    def of(self, identity: Identity) -> Path:
        return self.path / "jobs" / identity.id

    def lock(self, job: Job) -> FileLock:
        """It goes by the config, since a job's identity can change while it runs."""
        (self.path / "jobs").mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "jobs" / f".{job.id}.lock")

    def record(self, job: Job, identity: Identity, measured: Sequence[Row], retry: bool = False) -> list[Row]:
        """The rows, with what identifies the job. With `retry`, they replace those of the job's failed runs."""
        write_text(self.of(identity) / "config.yaml", job.yaml)
        parts = json.dumps({"version": 1, **dataclasses.asdict(identity)}, indent=2)
        write_text(self.of(identity) / "identity.json", parts + "\n")
        about = {**describe_job(job.config), "overrides": " ".join(job.overrides), **provenance()}
        rows: list[Row] = [{**about, **row, **identity.columns, "started": self.started} for row in measured]
        self.results.append(rows, replacing=identity.id if retry else None)
        return rows

    def show(self, frame: pd.DataFrame, added: int) -> None:
        """Prints the tables of these rows and, if the run has added any, draws them."""
        if "ok" not in set(frame["status"]):
            return
        for _, rows in frame.groupby("experiment", sort=False):
            print(summary(rows))
        file, earlier = self.results.path, len(self.results.rows) - added
        if not added:
            print(f"Nothing to add to {file}")
            return
        print(f"Added to the {earlier} earlier rows of {file}" if earlier else f"Wrote {file}")
        compared = frame.query("experiment == 'compare' and status == 'ok'").dropna(axis="columns", how="all")
        if len(compared):
            self._save(plot_formats(compared), "compare")
        speculated = frame.query("experiment == 'speculation' and status == 'ok'")
        if "draft_len" in speculated and len(speculated["draft_len"].dropna().unique()) > 1:
            self._save(plot_draft_lengths(speculated), "speculation")

    def _save(self, figure: Figure, stem: str) -> None:
        names = itertools.chain([f"{stem}.png"], (f"{stem}-{n}.png" for n in itertools.count(2)))
        plot = next(path for name in names if not (path := self.path / name).exists())
        figure.savefig(plot, dpi=150)
        print(f"Wrote {plot}")
