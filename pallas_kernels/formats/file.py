"""A cache format as a YAML file."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from pallas_kernels.errors import InputError
from pallas_kernels.formats.calibration import Calibration

_VERSION = 1
_KINDS = {"format": str, "layers": dict, "sink": int, "recent": int, "calibration": dict}


def is_format_file(name: object) -> bool:
    return isinstance(name, os.PathLike) or str(name).lower().endswith((".yaml", ".yml"))


class FormatFile(NamedTuple):
    """The arguments of `composed`."""

    format: str | None = None
    """None stands for a codec of the user's own, which a file cannot hold."""
    layers: dict[Any, str] | None = None
    sink: int | None = None
    recent: int | None = None
    calibration: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        name = repr(os.fspath(path))
        try:
            stored = yaml.safe_load(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise InputError(f"cannot read the cache format {name}: {error.strerror}; give a name or a file") from None
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"{name} is not YAML: {' '.join(str(error).split())}") from None
        fields = {str(key).lower(): value for key, value in stored.items()} if isinstance(stored, dict) else {}
        if "version" not in fields:
            raise InputError(f"{name} is not a cache format, which starts with `version: {_VERSION}`")
        if str(version := fields.pop("version")) != str(_VERSION):
            raise InputError(f"{name} has version {version!r}, and this decodelab reads {_VERSION}; upgrade decodelab")
        for key, value in fields.items():
            if key not in _KINDS:
                raise InputError(f"{name} has the unknown key {key!r}; choose from {', '.join(_KINDS)}")
            if value is not None and type(value) is not _KINDS[key]:
                wanted = {str: "a name", dict: "a mapping", int: "a whole number"}[_KINDS[key]]
                raise InputError(f"{key} in {name} cannot be {value!r}; give {wanted}")
        known = [field.name for field in dataclasses.fields(Calibration)]
        if unknown := [key for key in fields.get("calibration") or () if key not in known]:
            raise InputError(f"{name} has the unknown key calibration.{unknown[0]}; choose from {', '.join(known)}")
        return cls(**fields)

    def text(self) -> str:
        fields = {key: value for key, value in self._asdict().items() if value is not None}
        return yaml.safe_dump({"version": _VERSION, **fields}, sort_keys=False)
