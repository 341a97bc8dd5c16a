"""From a command line to its jobs. A job has one cache format, so one that fails costs no other its row."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from omegaconf import OmegaConf

from experiments.config import CacheChoice, Config
from experiments.overrides import compose
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, get_format
from pallas_kernels.routes import ROUTES
from research.results import BASELINE


@dataclass(frozen=True)
class Job:
    config: Config
    overrides: Sequence[str]

    @property
    def yaml(self) -> str:
        return OmegaConf.to_yaml(dataclasses.asdict(self.config))

    @property
    def id(self) -> str:
        """A hash of the config, less where its results go."""
        settings = dataclasses.asdict(self.config) | {"out": None}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def plan(arguments: Sequence[str], multirun: bool = False) -> list[Job]:
    """Each distinct job once. An unknown name anywhere in the grid is refused before any job runs."""
    jobs: dict[str, Job] = {}
    for overrides, config in compose(arguments, multirun):
        if config.route not in ROUTES:
            raise InputError(f"unknown route {config.route!r}; choose from {', '.join(ROUTES)}")
        for cache in _caches(config):
            job = Job(dataclasses.replace(config, cache=cache), overrides)
            jobs.setdefault(job.id, job)
    return list(jobs.values())


def _caches(config: Config) -> list[CacheChoice]:
    """The formats that a config asks for, each in the one spelling that names both of its codecs."""
    asked = config.cache
    names = list(FORMATS) if asked.name == "all" else [asked.name]
    pairs = [(get_format(asked.key or name).name, get_format(asked.value or name).name) for name in names]
    if config.experiment == "compare" and (BASELINE, BASELINE) not in pairs:
        pairs.insert(0, (BASELINE, BASELINE))
    return [CacheChoice(key, asked.page_size, key, value) for key, value in pairs]
