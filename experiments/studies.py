"""`decodelab study=NAME`: several grids, read from conf/study/NAME.yaml and planned as one sweep."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from experiments.jobs import Job, plan
from experiments.overrides import CONF, MOST_JOBS, groups, option_named, too_many
from models.encoding import decode_text
from pallas_kernels.errors import InputError

_DEFAULTS = {"study": "", "study.size": "full", "study.parts": "", "study.max_kl": "0.01"}
_SIZES = ("full", "small")
_FIELDS = ("grid", "small", "fixed")
_DISPLACES = {"context": "lengths=", "model.source": "model="}


@dataclass(frozen=True)
class Study:
    name: str
    parts: Mapping[str, list[Job]]
    max_kl: float
    """For `choose`."""

    @property
    def jobs(self) -> list[Job]:
        return list({job.id: job for jobs in self.parts.values() for job in jobs}.values())


def asks_for_study(arguments: Sequence[str]) -> bool:
    return any(argument.lstrip("+").partition("=")[0].partition(".")[0] == "study" for argument in arguments)


def plan_study(arguments: Sequence[str], folders: Sequence[Path] = ()) -> Study:
    """Arguments other than the study's own go to every part, in place of its values."""
    pairs = (argument.lstrip("+").partition("=") for argument in arguments if asks_for_study([argument]))
    given = {key: value for key, _, value in pairs}
    rest = [argument for argument in arguments if not asks_for_study([argument])]
    if unknown := [key for key in given if key not in _DEFAULTS]:
        raise InputError(f"unknown key {unknown[0]!r}; choose from {', '.join(_DEFAULTS)}")
    asked = _DEFAULTS | given
    name = option_named("study", asked["study"], groups(folders)["study"])
    small = option_named("study.size", asked["study.size"], _SIZES) == "small"
    if (idle := "study.parts" if name == "choose" else "study.max_kl") in given:
        raise InputError(f"study={name} takes no {idle}")
    if any(argument.startswith("experiment=") for argument in rest):
        raise InputError("a study's parts have their own experiments; leave out `experiment`, or choose study.parts")
    _, grids = read_study(name, folders)
    chosen = [option_named("part", part, list(grids)) for part in asked["study.parts"].strip("[]").split(",") if part]
    parts = {}
    for part in chosen or grids:
        grid = grids[part]
        own = [*grid["grid"], *(grid["small"] if small else ())]
        words = [f"out=runs/{name}", *_merged(own, rest), *grid["fixed"]]
        try:
            parts[part] = plan(words, True, folders)
        except InputError as error:
            raise InputError(f"in the part {part}: {error}") from None
    study = Study(name, parts, _limit(asked["study.max_kl"]))
    if len(study.jobs) > MOST_JOBS:
        raise too_many(f"{len(study.jobs):,}")
    if len({(job.config.out, repr(job.config.sweep)) for job in study.jobs}) > 1:
        raise InputError("a study's parts share `out` and `sweep.*`; give those on the command line")
    return study


def _merged(own: Sequence[str], given: Sequence[str]) -> list[str]:
    """A part's overrides and then the user's, less those that the other side leaves without effect."""
    displaced = tuple(_DISPLACES[key] for word in given if (key := word.partition("=")[0]) in _DISPLACES)
    unused = ("kernel.", "+kernel.") if "experiment=capacity" in own else ()
    return [word for word in own if not word.startswith(displaced)] + [w for w in given if not w.startswith(unused)]


def read_study(name: str, folders: Sequence[Path] = ()) -> tuple[str, dict[str, dict[str, list[str]]]]:
    """What it is about, and the overrides in each field of each part."""
    path = next(path for folder in (CONF, *folders) if (path := folder / "study" / f"{name}.yaml").is_file())
    try:
        stored = yaml.safe_load(decode_text(path.read_bytes(), repr(str(path))))
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{str(path)!r} is not valid YAML: {error}") from None
    parts = stored.get("parts") if isinstance(stored, dict) else None
    if not (isinstance(parts, dict) and parts):
        raise InputError(f"{str(path)!r} is not a study, which has `parts:` with a `grid:` of overrides in each")
    return str(stored.get("about", "")), {str(part): _fields(path, part, fields) for part, fields in parts.items()}


def _fields(path: Path, part: object, fields: object) -> dict[str, list[str]]:
    texts = isinstance(fields, dict) and all(key in _FIELDS and isinstance(text, str) for key, text in fields.items())
    if not (texts and isinstance(fields, dict) and "grid" in fields):
        raise InputError(f"the part {part} of {str(path)!r} takes `grid`, and may take `small` and `fixed`, as texts")
    try:
        return {key: shlex.split(fields.get(key, "")) for key in _FIELDS}
    except ValueError as error:
        raise InputError(f"the part {part} of {str(path)!r} cannot be split into overrides: {error}") from None


def _limit(text: str) -> float:
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"study.max_kl cannot be {text!r}; give nats from 0 up, such as 0.01")
    return limit
