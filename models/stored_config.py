"""A model's or a drafter's shape as JSON. Every field is written out, so it depends on no preset and no default."""

import dataclasses
import math
from typing import Any, Literal, get_args, get_origin

from models.config import AttentionConfig, FeedForwardConfig, GdnConfig, LayerConfig, MlaConfig, ModelConfig, MoeConfig
from models.drafters.config import DFlash2Config, DFlashConfig, DrafterConfig, MtpConfig
from models.rope import Llama3Scaling, Rope, YarnScaling
from pallas_kernels.errors import InputError

# The kinds that each field may hold, by their stored names. Saved folders fix these names and those of the fields.
_KINDS: dict[str, dict[str, Any]] = {
    "model": {"decoder": ModelConfig},
    "drafter": {"mtp": MtpConfig, "dflash": DFlashConfig},
    "stack": {"decoder": ModelConfig},
    "second": {"dflash2": DFlash2Config},
    "layers": {"layer": LayerConfig},
    "mixer": {"attention": AttentionConfig, "gdn": GdnConfig, "mla": MlaConfig},
    "feed_forward": {"dense": FeedForwardConfig, "moe": MoeConfig},
    "rope": {"rope": Rope},
    "scaling": {"llama3": Llama3Scaling, "yarn": YarnScaling},
}
_NAMES = {kind: name for kinds in _KINDS.values() for name, kind in kinds.items()}


def write_config(config: ModelConfig | DrafterConfig) -> dict[str, Any]:
    return _write(config)


def read_config(stored: object, where: str) -> ModelConfig:
    """`where` is what an error calls the file."""
    return _read_block("model", stored, where)


def read_drafter_config(stored: object, where: str) -> DrafterConfig:
    config = _read_block("drafter", stored, where)
    if fault := config.fault():
        raise InputError(f"{where}: {fault}")
    return config


def _write(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_write(item) for item in value]
    if type(value) not in _NAMES:
        return value
    fields = {field.name: _write(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {"kind": _NAMES[type(value)], **fields}


def _read_block(name: str, stored: object, where: str) -> Any:
    if not isinstance(stored, dict) or stored.get("kind") not in tuple(_KINDS[name]):
        raise InputError(f"{where}: {name} must be an object whose kind is {' or '.join(_KINDS[name])}")
    kind, given = _KINDS[name][stored["kind"]], {key: value for key, value in stored.items() if key != "kind"}
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := [key for key in given if key not in fields]:
        raise InputError(f"{where}: {name} has the unknown field {unknown[0]!r}")
    if missing := [key for key, field in fields.items() if key not in given and field.default is dataclasses.MISSING]:
        raise InputError(f"{where}: {name} lacks the field {missing[0]!r}")
    return kind(**{key: _read_field(fields[key], value, where) for key, value in given.items()})


def _read_field(field: dataclasses.Field, value: Any, where: str) -> Any:
    types = get_args(field.type) or (field.type,)
    if value is None and type(None) in types:
        return None
    if field.name == "layers":
        if isinstance(value, list) and value:
            return tuple(_read_block("layers", layer, where) for layer in value)
    elif field.name in _KINDS:
        return _read_block(field.name, value, where)
    elif get_origin(field.type) is tuple:
        if isinstance(value, list) and value and all(type(item) is types[0] for item in value):
            return tuple(value)
    elif field.name == "mask_token":  # The one number that may be 0 and has no default.
        if type(value) is int:
            return value
    elif get_origin(field.type) is Literal:
        if value in types:
            return value
    elif isinstance(value, int | float) and not isinstance(value, bool):
        if (type(value) in types or float in types) and (0 < value < math.inf or value == field.default):
            return value
    elif type(value) in types:
        return value
    raise InputError(f"{where}: {field.name} cannot be {value!r}")
