"""From a name, a codec or a file to a format, and from a format to its variants. Each says what it is in its name."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from pallas_kernels.errors import InputError
from pallas_kernels.formats.builtin import NAMED
from pallas_kernels.formats.calibration import Calibration
from pallas_kernels.formats.codec import CacheFormat, Codec
from pallas_kernels.formats.file import FormatFile, is_format_file

type FormatLike = str | os.PathLike[str] | Codec | CacheFormat

SAME = "same"
"""In a layer's `keys+values`, the codec that the other layers have."""
_LONGEST_LIST = 40
_MOST_LAYERS = 4096


def get_format(format: FormatLike) -> CacheFormat:
    """Text is a format's name, `keys+values` or a .yaml file. A codec alone stores both keys and values."""
    if isinstance(format, type) and issubclass(format, Codec):
        raise InputError(f"the cache cannot be the class {format.__name__}; give an instance, {format.__name__}()")
    if isinstance(format, Codec):
        return CacheFormat(type(format).__name__ + _changed_fields(format), format, format)
    if isinstance(format, CacheFormat):
        return format
    if is_format_file(format):
        return _from_file(str(format))
    return _named(str(format), NAMED)


def paired(keys: CacheFormat, values: CacheFormat) -> CacheFormat:
    """The key codec of one and the value codec of the other, with the 16-bit tokens and the calibration of either."""
    if keys == values:
        return keys
    if keys.layers or values.layers:
        raise InputError(f"{keys.name} and {values.name} cannot be paired, since one has codecs for chosen layers")
    kept = max(keys.sink, values.sink), max(keys.recent, values.recent)
    calibration = keys.calibration or values.calibration
    return CacheFormat(f"{keys.name}+{values.name}", keys.key, values.value, *kept, calibration=calibration)


def with_layers(format: FormatLike, layers: Mapping[Any, FormatLike]) -> CacheFormat:
    """With other codecs in some layers. A key is a layer's number, negative from the end, or a range such as `0-3`."""
    format = get_format(format)
    if not isinstance(layers, Mapping):
        raise InputError(f"layers cannot be {layers!r}; give a mapping, in quotes for a shell: '{{0:int8,1-3:rk8v4}}'")
    if not layers:
        return format
    if format.layers:
        raise InputError(f"{format.name} has codecs for chosen layers already; give all of them in one place")
    names = {**NAMED, SAME: CacheFormat(SAME, format.key, format.value)}
    chosen = {str(key): _named(one, names) if isinstance(one, str) else get_format(one) for key, one in layers.items()}
    listed = ",".join(f"{key}:{one.name}" for key, one in chosen.items())
    if len(listed) > _LONGEST_LIST:
        listed = f"layers@{hashlib.sha256(listed.encode()).hexdigest()[:8]}"
    pairs = tuple((number, one) for key, one in chosen.items() for number in _numbers(key))
    return dataclasses.replace(format, name=f"{format.name}[{listed}]", layers=pairs)


def calibrated(format: FormatLike, **options: Any) -> CacheFormat:
    """With statistics of the model, or with other `options` for them: the fields of `Calibration`."""
    format = get_format(format)
    calibration = dataclasses.replace(format.calibration or Calibration(), **options)
    name = format.name + "+cal" * (format.calibration is None) + _changed_fields(calibration, format.calibration)
    return dataclasses.replace(format, name=name, calibration=calibration)


def composed(
    format: FormatLike,
    layers: Mapping[Any, FormatLike] | None = None,
    sink: int | None = None,
    recent: int | None = None,
    calibration: Mapping[str, Any] | None = None,
) -> CacheFormat:
    """All the variants at once, as a config or a file asks for them. None asks for no change."""
    format = get_format(format) if calibration is None else calibrated(format, **calibration)
    return with_layers(format, {} if layers is None else layers).keeping(sink, recent)


def _from_file(path: str) -> CacheFormat:
    file = FormatFile.read(path)
    if (name := file.format) is None:
        raise InputError(f"{path} names no `format`; add one, or give the command its codec as cache._target_")
    if is_format_file(name):
        raise InputError(f"the format of {path} cannot be another file; give a name, such as rot4")
    try:
        return composed(name, file.layers, file.sink, file.recent, file.calibration)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _named(text: str, names: Mapping[str, CacheFormat]) -> CacheFormat:
    parts = [part.strip().lower().replace("-", "_") for part in text.split("+", 1)]
    if any(part not in names for part in parts):
        raise InputError(f"unknown cache format {text!r}; choose from {', '.join(names)}")
    return paired(names[parts[0]], names[parts[-1]])


def _numbers(key: str) -> range:
    if re.fullmatch(r"-?[0-9]{1,9}", key.strip()):
        return range(int(key), int(key) + 1)
    ends = re.fullmatch(r"([0-9]{1,9}) *- *([0-9]{1,9})", key.strip())
    if not (ends and int(ends[1]) <= int(ends[2]) < _MOST_LAYERS):
        raise InputError(f"there are no layers {key!r}; give a number (0, or -1 for the last) or a range (0-3)")
    return range(int(ends[1]), int(ends[2]) + 1)


def _changed_fields(value: Codec | Calibration, before: Calibration | None = None) -> str:
    """In brackets, those that are not as `before` has them, or at their defaults."""
    usual = {field.name: getattr(before, field.name, field.default) for field in dataclasses.fields(value)}
    changed = ", ".join(f"{name}={now!r}" for name in usual if (now := getattr(value, name)) != usual[name])
    return f"({changed})" if changed else ""
