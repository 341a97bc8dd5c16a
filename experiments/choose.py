"""study=choose: each part runs only the caches that the part before it left standing."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from experiments.console import log
from experiments.jobs import Job
from experiments.studies import Study
from experiments.sweep import sweep_rows
from pallas_kernels.errors import InputError
from research.results.table import has_random_weights

type _Key = tuple[str, str, int]

_KEY = ["weights", "cache", "page_size"]
_SHOWN = ["ms_per_step", "kv_bytes_per_token", "sequences", "kl", "kl_low", "kl_high"]


def run_choose(study: Study) -> bool:
    """Whether some cache meets both limits, and no job failed but for lack of memory."""
    try:
        return _choose(study)
    except _Stopped:
        return False


class _Stopped(Exception):
    """A sweep could not go on, and has said why."""


def _choose(study: Study) -> bool:
    parts = {name: {_key(job): job for job in jobs} for name, jobs in study.parts.items()}
    if any(len(parts[name]) != len(jobs) for name, jobs in study.parts.items()):
        raise InputError("study=choose sweeps only weights, cache and cache.page_size; give other keys one value")
    config = study.parts["quality"][0].config
    if config.lengths is not None:
        raise InputError("study=choose takes no lengths; give context and batch")
    sound, sizes = _run(parts["capacity"])
    fitting = sizes.loc[sizes["sequences"] >= config.batch, [*_KEY, "kv_bytes_per_token", "sequences"]]
    if fitting.empty:
        return _nothing(sound, f"no cache holds {config.batch} sequences of {config.context:,} tokens in this memory")
    ran, scores = _run({key: _as_served(job) for key, job in _among(parts["quality"], fitting).items()})
    ranking = fitting.merge(scores.loc[scores["kl"] <= study.max_kl, [*_KEY, "kl", "kl_low", "kl_high"]])
    if ranking.empty:
        cause = f"no cache that fits has a KL of {study.max_kl:g} or less; the least is {scores['kl'].min():.3g}"
        return _nothing(not scores.empty, cause)
    sound, order = sound and ran, "size, since the reference route's speed says nothing of a kernel's"
    if set(scores["route"]) != {"reference"}:
        ran, steps = _run(_among(parts["decode"], ranking))
        sound, order, ranking = sound and ran, "speed", ranking.merge(steps[[*_KEY, "ms_per_step"]])
        if ranking.empty:
            return _nothing(ran, "no cache within the limits could decode in this device's memory")
    shown = [name for name in _SHOWN if name in ranking]
    ranking = ranking[_KEY + shown].sort_values([*shown[: shown.index("sequences")], "kl"])
    print(f"\n{len(ranking)} of {len(parts['capacity'])} fit with a KL of {study.max_kl:g} or less. By {order}:\n")
    print(ranking.to_string(index=False, float_format="{:.4g}".format))
    print(f"\nKL is on windows of {config.data.window:,} tokens. Short ones flatter formats with 16-bit tokens.")
    if config.context > (positions := min(sizes["max_positions"])):
        print(f"The model serves only {positions:,.0f} positions, fewer than this context.")
    if has_random_weights(scores):
        print("The weights are random, so KL says nothing of a trained model's.")
    print(f"The measurements are in {Path(config.out, 'results.csv')}")
    return sound


def _nothing(measured: bool, cause: str) -> bool:
    log.print(f"decodelab: {cause if measured else 'nothing can be ranked, since the jobs above failed'}")
    return False


def _key(job: Job) -> _Key:
    return job.config.weights.name, job.config.cache.format.name, job.config.cache.page_size


def _as_served(job: Job) -> Job:
    """Calibrated for the context, and not for the window that is scored."""
    config, cache = job.config, job.config.cache
    if cache.format.calibration is None or cache.calibration.positions:
        return job
    positions = max(config.context, config.data.window)
    cache = replace(cache, calibration=replace(cache.calibration, positions=positions))
    return Job(replace(config, cache=cache), [*job.overrides, f"cache.calibration.positions={positions}"])


def _among(jobs: Mapping[_Key, Job], rows: pd.DataFrame) -> dict[_Key, Job]:
    keys = set(rows[_KEY].itertuples(index=False, name=None))
    return {key: job for key, job in jobs.items() if key in keys}


def _run(jobs: Mapping[_Key, Job]) -> tuple[bool, pd.DataFrame]:
    """Whether no job had an error, and the rows of those that succeeded, under their keys."""
    _, rows = sweep_rows(list(jobs.values()))
    if rows is None:
        raise _Stopped
    keys = pd.DataFrame([(job.id, *key) for key, job in jobs.items()], columns=["config_hash", *_KEY])
    done = rows.loc[rows["status"] == "ok"].drop(columns=_KEY).merge(keys)
    return "error" not in set(rows["status"]), done.reindex(columns=list(dict.fromkeys([*done, *_SHOWN])))
