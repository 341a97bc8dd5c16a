"""What a sweep asks of JAX before its first job: which device this is, and whether every config can be tried on it."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from experiments.config import Config
from models import load_config
from models.model import DTYPES
from pallas_kernels.errors import InputError
from pallas_kernels.routes import resolve_route
from research.engine.device import claim_device
from research.engine.profiles import find_profile, profile_path
from research.engine.settings import Settings
from research.text import local_file


@dataclass(frozen=True)
class Machine:
    device: str
    profile: str
    """The file that `profile=auto` reads."""
    usable: int = 0
    """The bytes of the device that are left to us."""


def this_machine() -> Machine:
    profile = ""
    with contextlib.suppress(RuntimeError):  # for a user without a home
        profile = str(profile_path("auto"))
    return Machine(jax.devices()[0].device_kind, profile, claim_device().usable)


def survey(configs: Sequence[Config]) -> Machine:
    """Refuses a value that is wrong in itself. What fails only with a model's shape or size is left to become a row."""
    check_model, check_file = functools.cache(load_config), functools.cache(_check_file)
    for config in configs:
        config.check()
        _check_settings(config)
        if config.experiment not in ("capacity", "quantize"):  # They run nothing, on any route.
            resolve_route(config.route)
        if config.experiment != "calibrate":
            find_profile(config.profile, config.route)
        if config.attention.replay is None:
            check_model(config.model.name)
        files = {"data.path": config.data.path, "prompts": config.prompts, "attention.replay": config.attention.replay}
        files["cache.calibration.text"] = config.cache.calibration.text
        for key, path in files.items():
            if path is not None:
                check_file(key, path)
    return this_machine()


def _check_settings(config: Config) -> None:
    if config.model.dtype not in (None, *DTYPES):
        raise InputError(f"unknown model.dtype {config.model.dtype!r}; choose from {', '.join(DTYPES)}")
    if config.cache.page_size < 16 or config.cache.page_size % 16:
        raise InputError(f"cache.page_size cannot be {config.cache.page_size}; give a multiple of 16")
    names = "max_tokens", "chunk", "max_requests", "steps_per_dispatch"
    counts = {name: getattr(config, name) for name in names}
    Settings(tiles=config.kernel.tiles, state_dtype=config.model.state_dtype, **counts)


def _check_file(key: str, path: str) -> None:
    if not (Path(path).expanduser() if key == "attention.replay" else local_file(path)).is_file():
        raise InputError(f"there is no file {path!r}; give {key} the path of one")
