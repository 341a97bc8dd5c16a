"""From Hydra overrides to typed configs, with every mistake reported in one line."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from experiments.config import Config
from experiments.launchers import EXTRAS, read_launcher
from models.encoding import decode_text
from pallas_kernels.errors import InputError
from pallas_kernels.formats.file import is_format_file
from pallas_kernels.own import OPERATIONS

# Found by path: as a module, it could be shadowed by a `conf` of the user's own.
CONF = Path(__file__).resolve().parents[1] / "conf"

MOST_JOBS = 5000
_OPTIONS, _LAUNCHERS = "[!.]*/[!.]*.yaml", "hydra/launcher/[!.]*.yaml"

# Free text, which Hydra's grammar would refuse (`données.txt`, `2+2=?`) or change (`1.50`) unless it is quoted.
PATH_KEYS = (
    "out",
    "profile",
    "model.source",
    "weights.folder",
    "spec.source",
    "data.path",
    "cache.calibration.text",
    "cache.calibration.file",
    "prompts",
    "attention.capture",
    "attention.replay",
    "train.folder",
)
_OWN = ("spec", "cache", *(f"kernel.{operation}" for operation in OPERATIONS))  # may name the user's own code
_TEXT_KEYS = ("prompt", "memory", "data.field", *(f"{key}._target_" for key in _OWN), *PATH_KEYS)
_ARGUMENTS = ("args", *(f"{key}.args" for key in _OWN))  # with any keys below them

ConfigStore.instance().store(name="schema", node=Config)


def groups(folders: Sequence[Path] = ()) -> dict[str, list[str]]:
    """Each config group's options: ours, and then those in the user's folders."""
    found: dict[str, list[str]] = {}
    for folder in dict.fromkeys(folder.resolve() for folder in (CONF, *folders)):
        if not (files := sorted(folder.glob(_OPTIONS))) and not any(folder.glob(_LAUNCHERS)):
            raise InputError(
                f"{str(folder)!r} has no configs; a config folder holds GROUP/NAME.yaml, as model/mine.yaml"
            )
        for file in files:
            options = found.setdefault(file.parent.name, [])
            if _spelling(file.stem) in map(_spelling, options):
                raise InputError(f"{file.parent.name}={file.stem} exists already; give {str(file)!r} another name")
            options.append(file.stem)
    return found


def keys(schema: Any = Config) -> Iterator[str]:
    """Every key that an override can set."""
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            yield from (f"{field.name}.{key}" for key in keys(field.type))
        elif field.name not in ("preset", "name", "launcher"):  # choosing an option of a group sets these
            yield field.name


def compose(arguments: Sequence[str], multirun: bool, folders: Sequence[Path] = ()) -> list[tuple[list[str], Config]]:
    """The overrides and the config of each point of the grid."""
    options, ours = groups(folders), groups()
    launching = [argument for argument in arguments if re.match(r"\+*hydra(/launcher=|\.launcher\.)", argument)]
    arguments = [argument for argument in arguments if argument not in launching]

    @functools.cache
    def base(*choices: str) -> tuple[DictConfig, dict[str, Any] | None]:
        """Hydra is slow, so it composes only the groups and the launcher."""
        added = ["+" * (choice.partition("=")[0] not in ours) + choice for choice in choices]
        search = [f"hydra.searchpath=['file://{theirs}']"] if folders else []
        try:
            composed = hydra.compose("config", [*added, *search, *launching], return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise _bad_launcher(error) or _bad_file(error, theirs) from None
        launcher = read_launcher(composed.hydra.launcher)
        with open_dict(composed):
            del composed["hydra"]
        return composed, launcher

    def config(point: Sequence[str]) -> Config:
        choices = [override for override in point if override.partition("=")[0] in options]
        composed, launcher = copy.deepcopy(base(*choices))
        try:
            for override in (parse(override) for override in point if override not in choices):
                key = override.key_or_group
                OmegaConf.update(composed, key, override.value(), force_add=key.startswith(_ARGUMENTS))
            typed = cast(Config, OmegaConf.to_object(composed))
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise _bad_value(error, point) from None
        typed.sweep.launcher = launcher
        return typed

    with _clean_copy(folders) as theirs, hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        parse = functools.cache(parser.parse_override)
        overrides = [_parse(parser, argument, multirun, options) for argument in arguments]
        axes = {each.key_or_group: _axis(each, multirun, options) for each in overrides}  # a key's last value counts
        if (points := math.prod(map(len, axes.values()))) > MOST_JOBS:
            raise too_many(f"{points:,}")
        return [(list(point), config(point)) for point in itertools.product(*axes.values())]


@contextlib.contextmanager
def _clean_copy(folders: Sequence[Path]) -> Iterator[Path]:
    """The user's options in plain UTF-8. Hydra overlooks a `# @package` line behind a byte order mark."""
    with tempfile.TemporaryDirectory() if folders else contextlib.nullcontext(CONF) as top:
        for folder in folders:
            for file in (*folder.glob(_OPTIONS), *folder.glob(_LAUNCHERS)):
                (clean := Path(top, file.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
                clean.write_text(decode_text(file.read_bytes(), repr(str(file))), encoding="utf-8")
        yield Path(top)


def too_many(jobs: str) -> InputError:
    return InputError(f"the sweep has {jobs} jobs, and the most is {MOST_JOBS:,}; run it in parts, with the same `out`")


def _parse(parser: OverridesParser, argument: str, multirun: bool, options: Mapping[str, list[str]]) -> Override:
    key, equals, value = argument.partition("=")
    if not equals:
        raise InputError(f"{argument!r} is not of the form key=value; see decodelab --help")
    added, key, valid = key.startswith("+"), key.lstrip("+"), dict.fromkeys([*options, *keys()])
    if re.match(r"hydra[./]", key):
        raise InputError(f"{key} is not used; of Hydra's own keys, only hydra/launcher=NAME and hydra.launcher.KEY are")
    if added and key not in valid and key.rpartition(".")[0] in _OWN:
        key = ".args.".join(key.rsplit(".", 1))  # Hydra's way to give `_target_` an argument
    if key not in valid and key.rpartition(".")[0] not in _ARGUMENTS:
        near = [other for other in valid if other.startswith(key.partition(".")[0] + ".")]
        raise InputError(f"unknown key {key!r}; choose from {', '.join(near or valid)}")
    if key in _TEXT_KEYS or (key == "cache" and any(map(is_format_file, value.split(",")))):
        value = _quote(key, value, multirun)
    try:
        return parser.parse_overrides([f"{key}={value}"])[0]
    except HydraException:
        raise InputError(f"cannot parse {argument!r}; write key=value, key=[a,b] or, with -m, key=a,b") from None


def _quote(key: str, value: str, multirun: bool) -> str:
    if re.fullmatch(r"""(('[^']*'|"[^"]*"|\[[-\d, ]*\]),?)+""", value):  # quoted already, or token ids
        return value
    if key == "prompt":  # `${` would start an interpolation
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    parts = value.split(",") if multirun and key != "out" else [value]
    return ",".join(
        part if part == "null" and key != "prompt" else QuotedString(part, Quote.single).with_quotes() for part in parts
    )


def _axis(override: Override, multirun: bool, options: Mapping[str, list[str]]) -> list[str]:
    key = override.key_or_group
    if not override.is_sweep_override():
        values = [override.get_value_element_as_str()]
    elif not multirun:
        raise InputError(f"{override.input_line!r} is a sweep; add -m to run each of its values")
    elif isinstance(glob := override.value(), Glob):  # Hydra would look only among our own options.
        values = glob.filter(options.get(key, []))
    else:
        try:
            values = list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))
        except (HydraException, ValueError):  # The second is for a range with a step of 0.
            values = []
    if not values:
        raise InputError(f"{override.input_line!r} has no values to run; sweep over a,b or range(...) or glob(...)")
    if len(values) > MOST_JOBS:
        raise too_many(f"more than {MOST_JOBS:,}")
    files = [value for value in values if key == "cache" and is_format_file(value.strip("'\""))]
    values = [value for value in values if value not in files]
    if key in options:
        values = [option_named(key, value.strip("'\""), options[key]) for value in values]
    return [f"{key}={value}" for value in values] + [f"cache.name={file}" for file in files]


def option_named(group: str, asked: str, options: Sequence[str]) -> str:
    asked = _spelling(asked)
    if found := next((option for option in options if _spelling(option) == asked), None):
        return found
    hint = ", or give model.source a hub id or a folder" if group == "model" else ""
    raise InputError(f"unknown {group} {asked!r}; choose from {', '.join(options)}{hint}")


def _spelling(name: str) -> str:
    return name.lower().replace("-", "_")


def _bad_launcher(error: Exception) -> InputError | None:
    said = str(error).partition("\n")[0]
    if missing := re.search(r"(?:find|load) 'hydra/launcher/(.*)'", said):
        if extra := EXTRAS.get(missing[1]):
            return InputError(f"hydra/launcher={missing[1]} is not installed; install decodelab's extra `{extra}`")
        return InputError(f"unknown hydra/launcher {missing[1]!r}; choose from {', '.join(EXTRAS)}")
    if re.search(r"hydra[./]launcher", said):
        return InputError(f"{said.rstrip('.')}; give hydra/launcher=NAME, and one value for each key that it has")
    return None


def _bad_file(error: Exception, folder: Path) -> InputError:
    said = str(error).replace(f"{folder}/", "")
    if isinstance(error, yaml.YAMLError):
        return InputError(f"a config file is not valid YAML: {said}")
    advice = "a file sets keys of its own group, or any of --help's if it starts with `# @package _global_`"
    return InputError(f"a config file cannot be used: {' '.join(said.splitlines()[:2])}; {advice}")


def _bad_value(error: Exception, overrides: Sequence[str]) -> InputError:
    cause = error.__cause__ or error
    key = getattr(cause, "full_key", None) or " ".join(overrides)
    return InputError(f"bad value for {key}: {str(cause).partition('\n')[0]}")
