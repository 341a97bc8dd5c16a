"""Reads and checks single fields of a transformers config.json."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from models.rope import Llama3Scaling, Rope, YarnScaling
from pallas_kernels.errors import InputError

type Json = Mapping[str, Any]

_ROPE_FIELDS = {
    "default": (),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_slow", "beta_fast", "attention_factor", "truncate"),
}


def number(raw: Json, field: str, default: float | None = None) -> float:
    value = default if raw.get(field) is None else raw[field]
    if value is None:
        raise InputError(f"config.json: {field} is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"config.json: {field} must be a positive number, not {value!r}")
    return float(value)


def count(raw: Json, field: str, default: int | None = None) -> int:
    value = number(raw, field, default)
    if not value.is_integer():
        raise InputError(f"config.json: {field} must be a whole number, not {value!r}")
    return int(value)


def index(raw: Json, field: str, default: int) -> int:
    """A count that may be zero."""
    value = default if raw.get(field) is None else raw[field]
    return 0 if value == 0 else count(raw, field, default)


def flag(raw: Json, field: str, default: bool = False) -> bool:
    value = raw.get(field, default)
    if value not in (True, False, None):
        raise InputError(f"config.json: {field} must be true or false, not {value!r}")
    return bool(value)


def per_layer(raw: Json, field: str, choices: Collection[str], default: list[str]) -> list[str]:
    """A list with one of `choices` for each layer."""
    kinds = raw.get(field) or default
    if not isinstance(kinds, list):
        raise InputError(f"config.json: {field} must be a list, not {kinds!r}")
    if len(kinds) != len(default):
        raise InputError(f"config.json: {field} has {len(kinds)} entries, but num_hidden_layers is {len(default)}")
    if unknown := [kind for kind in kinds if kind not in tuple(choices)]:
        raise InputError(f"config.json: {field} has {unknown[0]!r}; this config allows {', '.join(choices)}")
    return kinds


def require(raw: Json, fixed: Mapping[str, tuple[Any, ...]]) -> None:
    """`fixed` has fields that change the arithmetic, and the values that we compute. Absent or null is always right."""
    for field, allowed in fixed.items():
        if raw.get(field) is not None and raw[field] not in allowed:
            choices = f"supported: {', '.join(map(repr, allowed))}" if allowed else "use a checkpoint without it"
            raise InputError(f"config.json: {field}={raw[field]!r} is not implemented; {choices}")


def rope(raw: Json) -> Rope:
    """Over all the channels that it is given."""
    given = _rope_fields(raw)
    require(given, {"partial_rotary_factor": (1.0,)})
    return _rope(raw, given)


def partial_rope(raw: Json, head_dim: int, default: float) -> tuple[Rope, int]:
    """Also how many channels turn. Text has one position on all three axes of mROPE, which is then plain RoPE."""
    given = {
        key: value for key, value in _rope_fields(raw).items() if key not in ("mrope_section", "mrope_interleaved")
    }
    factor = number(given, "partial_rotary_factor", default)
    if (turned := int(head_dim * factor)) not in range(2, head_dim + 1, 2):
        raise InputError(
            f"config.json: partial_rotary_factor={factor} turns {turned} of a head's {head_dim} channels; "
            f"that must be an even number from 2 to {head_dim}"
        )
    return _rope(raw, given), turned


def _rope_fields(raw: Json) -> Json:
    """transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`."""
    given = {field: raw.get(field) for field in ("rope_theta", "partial_rotary_factor")}
    for field in ("rope_parameters", "rope_scaling"):
        if not isinstance(raw.get(field) or {}, Mapping):
            raise InputError(f"config.json: {field} must be an object or null, not {raw[field]!r}")
        for key, value in (raw.get(field) or {}).items():
            if value is not None or key not in given:  # A null here must not hide a theta at the top level.
                given["rope_type" if key == "type" else key] = value
    return given


def _rope(raw: Json, given: Json) -> Rope:
    kind = given.get("rope_type", "default")
    if kind not in tuple(_ROPE_FIELDS):
        raise InputError(f"config.json: RoPE type {kind!r} is not implemented; choose from {', '.join(_ROPE_FIELDS)}")
    known = ("rope_theta", *_ROPE_FIELDS[kind])
    if unknown := [key for key in given if key not in (*known, "rope_type", "partial_rotary_factor")]:
        raise InputError(f"config.json: RoPE field {unknown[0]!r} is not implemented; {kind} takes {', '.join(known)}")

    theta = number(given, "rope_theta", 1e4)  # Llama 2 predates the field.
    if kind == "default":
        return Rope(theta)
    factor = number(given, "factor")
    original = count(given, "original_max_position_embeddings", count(raw, "max_position_embeddings"))
    if kind == "llama3":
        low, high = number(given, "low_freq_factor"), number(given, "high_freq_factor")
        if low > high:
            raise InputError(f"config.json: low_freq_factor={low} is above high_freq_factor={high}")
        return Rope(theta, Llama3Scaling(factor, original, low, high))
    if theta == 1:
        raise InputError("config.json: rope_theta=1 turns every pair alike, so YaRN has no frequencies to tell apart")
    low, high = number(given, "beta_slow", 1), number(given, "beta_fast", 32)
    gain = number(given, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rope(theta, YarnScaling(factor, original, low, high, flag(given, "truncate", True)), gain)
