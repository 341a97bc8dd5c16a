"""An experiment of the user's own: `experiment: module.function` in a file of their config folder."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from experiments.config import Config
from experiments.targets import import_target
from pallas_kernels.errors import InputError
from research.results import Row


def find_experiment(config: Config) -> Callable[..., Any]:
    """The function, from an installed package or else the working folder. It takes the config and its `args`."""
    asked = f"experiment {config.experiment!r}"
    function, where, name = import_target(asked, config.experiment, "function")
    if not callable(function):
        raise InputError(f"{asked}: {where} has no function named {name}")
    try:
        inspect.signature(function).bind(config, **config.args)
    except TypeError as error:
        raise InputError(f"{asked}: {error}; it takes the config, and its other arguments as args.NAME=VALUE") from None
    return function


def run_own(config: Config) -> list[Row]:
    rows = find_experiment(config)(config, **config.args)
    if not (isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows)):
        raise InputError(f"{config.experiment} returned {rows!r:.60}; return a list of one or more dicts")
    for name in (name for row in rows for name in row):
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.]*", name)) or name in ("schema", "experiment"):
            raise InputError(f"{config.experiment} cannot name a column {name!r}; choose one such as ms_per_call")
    return [{name: plain(value) for name, value in row.items()} for row in rows]


def plain(value: Any) -> object:
    """A number, a text or None. An array must not leave a job, since it would start JAX where it arrives."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
