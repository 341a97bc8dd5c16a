"""From a command line to its jobs. A job has one cache format, so one that fails costs no other its row."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from experiments.config import DRAFTING, WEIGHTLESS, CacheChoice, Config, SpecChoice
from experiments.drafters import drafter_class
from experiments.kernels import check_arguments
from experiments.overrides import MOST_JOBS, compose, too_many
from experiments.own import find_experiment
from experiments.runner import EXPERIMENTS
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, get_format
from pallas_kernels.routes import ROUTES
from research.engine.settings import require_draft_len
from research.results import BASELINE


@dataclass(frozen=True)
class Job:
    config: Config
    overrides: Sequence[str]

    @property
    def yaml(self) -> str:
        return OmegaConf.to_yaml(dataclasses.asdict(self.config))

    @property
    def substance(self) -> dict[str, Any]:
        """The config, less where its results go and how a sweep runs it."""
        return dataclasses.asdict(self.config) | {"out": None, "sweep": None}

    @functools.cached_property
    def id(self) -> str:
        return digest(self.substance)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def plan(arguments: Sequence[str], multirun: bool = False, folders: Sequence[Path] = ()) -> list[Job]:
    """Each distinct job once. An unknown name anywhere in the grid is refused before any job runs.

    `folders` hold config groups of the user's own.
    """
    jobs: dict[str, Job] = {}
    points = compose(arguments, multirun, folders)
    _check_run([config for _, config in points], multirun)
    specs = _specs([config for _, config in points])
    caches = [config.cache for _, config in points]
    if any(cache.args for cache in caches) and all(cache._target_ is None for cache in caches):
        raise InputError("cache.args would have no effect; it needs cache._target_=module.Class")
    check_arguments([config.kernel for _, config in points])
    for (overrides, config), spec in zip(points, specs, strict=True):
        if config.route not in ROUTES:
            raise InputError(f"unknown route {config.route!r}; choose from {', '.join(ROUTES)}")
        config.speculation.check()
        _check_weights(config)
        _check_experiment(config)
        if config.prompts is not None and config.experiment in EXPERIMENTS.keys() - {"speculation"}:
            raise InputError(f"experiment={config.experiment} reads no prompts file; that is for speculation")
        if config.steps_per_dispatch > 1 and config.experiment == "prefill":
            raise InputError("experiment=prefill times only the first token; give steps_per_dispatch=1")
        for cache in _caches(config):
            for kernel in config.kernel.variants(config.experiment):
                job = Job(dataclasses.replace(config, cache=cache, spec=spec, kernel=kernel), overrides)
                jobs.setdefault(job.id, job)
    if len(jobs) > MOST_JOBS:
        raise too_many(f"{len(jobs):,}")
    formats = [job.config.cache.format for job in jobs.values()]
    if any(cache.sink or cache.recent for cache in caches) and not any(f.sink or f.recent for f in formats):
        raise InputError("cache.sink and cache.recent would have no effect; they need a quantized cache, such as rot4")
    if any(c.calibrated or c.calibration.given() for c in caches) and not any(f.calibration for f in formats):
        raise InputError("nothing is calibrated; give cache=rot4_cal, or cache.calibrated=true and a quantized cache")
    return list(jobs.values())


def _check_run(configs: Sequence[Config], multirun: bool) -> None:
    """The keys that all jobs share."""
    out, sweep = configs[0].out, configs[0].sweep
    if any(config.out != out for config in configs):
        raise InputError("a sweep writes to one folder; give `out` one value")
    if any(config.sweep != sweep for config in configs):
        raise InputError("sweep.* and the launcher hold for a whole sweep; give each one value")
    if sweep.launcher is not None and not (multirun and sweep.isolate):
        raise InputError("a launcher gives each job a process; it needs -m and sweep.isolate=true")
    if sweep.timeout is not None and not (multirun and sweep.isolate):
        raise InputError("sweep.timeout ends a job's own process; it needs -m and sweep.isolate=true")
    if sweep.timeout is not None and not 0 < sweep.timeout < math.inf:
        raise InputError(f"sweep.timeout cannot be {sweep.timeout:g}; give seconds above 0, or null")


def _check_experiment(config: Config) -> None:
    if config.experiment not in EXPERIMENTS:
        find_experiment(config)
    elif config.args:
        raise InputError(f"experiment={config.experiment} takes no args; they are for an experiment of your own")
    if config.trace and (config.experiment != "decode" or config.steps_per_dispatch > 1):
        raise InputError("trace=true profiles one decode step; it needs experiment=decode and steps_per_dispatch=1")


def _check_weights(config: Config) -> None:
    if config.weights.folder is not None and config.experiment != "quantize":
        raise InputError("weights.folder is where experiment=quantize saves; to load that folder, give model.source")
    if (name := config.weights.name) == "none":
        return
    if config.experiment in WEIGHTLESS:
        raise InputError(f"experiment={config.experiment} takes no weight format, so weights={name} has no effect")
    if config.experiment == "train":
        raise InputError(f"experiment=train cannot use weights={name}; train first, and quantize the result")


def _specs(configs: Sequence[Config]) -> list[SpecChoice]:
    """Each config's drafter, without the keys that it has no use for. A key that none has a use for is refused."""
    specs = [_spec(config) for config in configs]
    users = {
        "draft_len": "a drafter, such as spec=ngram",
        "source": "spec=mtp, dflash or dflash2",
        "args": "spec._target_=module.Class",
    }
    for key, user in users.items():
        if any(getattr(config.spec, key) for config in configs) and not any(getattr(spec, key) for spec in specs):
            raise InputError(f"spec.{key} would have no effect; it needs {user}")
    return specs


def _check_draft_lengths(config: Config) -> None:
    given, lengths = config.spec.draft_len, config.spec.lengths
    if isinstance(given, list) and config.experiment != "speculation":
        raise InputError(f"experiment={config.experiment} takes one spec.draft_len; for several, sweep them with -m")
    for length in lengths:
        require_draft_len(length)
    if not lengths or len(set(lengths)) < len(lengths):
        raise InputError(f"spec.draft_len cannot be {given!r}; give one or more lengths, each once: [3,7,auto]")


def _spec(config: Config) -> SpecChoice:
    asked = config.spec
    name = asked.name if asked._target_ is None else "custom"
    if name != "none" and config.experiment in EXPERIMENTS.keys() - DRAFTING:
        raise InputError(f"experiment={config.experiment} uses no drafter; spec is for {', '.join(DRAFTING)}")
    if asked.draft_len is not None:
        _check_draft_lengths(config)
    if asked.source == "":
        raise InputError("spec.source is empty; give a hub id or a folder, or null")
    if name == "custom":
        drafter_class(asked)
        return dataclasses.replace(asked, name=name, source=None)
    source = None if name in ("none", "ngram") else asked.source
    return SpecChoice(name, source, None if name == "none" else asked.draft_len, None, {})


def _caches(config: Config) -> list[CacheChoice]:
    """The formats that a config asks for, each in the one spelling that names both of its codecs."""
    asked, compares = config.cache.spelled_out(), config.experiment == "compare"
    names = list(FORMATS) if asked.name == "all" else [asked.name]
    if asked._target_ is not None and asked.name != "all" and (asked.name == "custom" or not compares):
        names = []
    pairs = [(get_format(asked.key or name).name, get_format(asked.value or name).name) for name in names]
    caches = [CacheChoice(key, asked.page_size, key, value, None, {}) for key, value in pairs]
    caches += [] if asked._target_ is None else [_own_cache(asked)]
    caches = [_with_variants(cache, asked) for cache in caches]
    baseline = CacheChoice(BASELINE, asked.page_size, BASELINE, BASELINE, None, {})
    return [baseline, *caches] if compares and baseline not in caches else caches


def _with_variants(cache: CacheChoice, asked: CacheChoice) -> CacheChoice:
    """With the layers, the 16-bit tokens and the calibration that are asked for, where they change the format."""
    layers = {str(key): one for key, one in asked.layers.items()} if isinstance(asked.layers, dict) else asked.layers
    for name in ("layers", "sink", "recent", "calibrated", "calibration"):
        changed = dataclasses.replace(cache, **{name: layers if name == "layers" else getattr(asked, name)})
        cache = cache if changed.format == cache.format else changed
    return cache


def _own_cache(asked: CacheChoice) -> CacheChoice:
    if asked.key and asked.value:
        raise InputError("cache._target_ would have no effect; leave out cache.key or cache.value, or both")
    key, value = (get_format(name).name if name else None for name in (asked.key, asked.value))
    own = CacheChoice("custom", asked.page_size, key, value, asked._target_, asked.args)
    return dataclasses.replace(own, name=own.format.name)
