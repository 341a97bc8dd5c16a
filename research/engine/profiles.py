"""The file of a device profile: where it is, whether it holds for this card, and adding to it."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock

from models.disk import data_folder, flush, set_aside
from pallas_kernels import routes
from pallas_kernels.attention import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.gdn import GdnTiles
from pallas_kernels.matmul import PackedTiles
from pallas_kernels.profile import NO_PROFILE, Choice, Profile

type Source = str | os.PathLike[str]
"""`auto`, `none` or a file."""

FORMAT, VERSION = "decodelab-profile", 1
_SHIPPED = Path(__file__).with_name("shipped_profiles")
_TILES = {"attention": Tiles, "gdn": GdnTiles, "matmul": PackedTiles}


def find_profile(source: Source, route: str) -> Profile:
    """Only `route=auto` lets a profile change the route. One from another card or version is set aside."""
    path = None if source == "none" else _automatic() if source == "auto" else profile_path(source)
    if path is None:
        return NO_PROFILE
    stored = _read(path)
    if mismatch := _mismatch(stored):
        _say(f"the profile {path} is set aside, since {mismatch}; experiment=calibrate makes one")
        return NO_PROFILE
    if route == "reference":
        return NO_PROFILE
    choices = sorted((key, _choice(path, key, entry)) for key, entry in stored["choices"].items())
    name = f"{path.stem}@{hashlib.sha256(json.dumps(choices).encode()).hexdigest()[:8]}"
    return Profile(name, tuple((key, choice) for key, choice in choices if route in ("auto", choice.route)))


def profile_path(source: Source) -> Path:
    if source != "auto":
        return Path(source).expanduser()
    return data_folder() / "profiles" / _file_name()


def update_profile(source: Source, entries: Mapping[str, Mapping[str, object] | None]) -> None:
    """None takes a key out, and other keys stay. A profile that does not hold here is kept under another name."""
    path = profile_path(source)
    draft = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            stored = _read(path) if path.exists() else None
            mismatch = stored and _mismatch(stored)
            choices = (stored["choices"] if stored and not mismatch else _shipped_choices(source)) | dict(entries)
            kept = {key: entry for key, entry in sorted(choices.items()) if entry is not None}
            about = {"format": FORMAT, "version": VERSION, **_machine()}
            draft.write_text(json.dumps(about | {"choices": kept}, indent=2) + "\n", encoding="utf-8")
            flush(draft)
            if mismatch:
                _say(f"the earlier profile is now {set_aside(path)}, since {mismatch}")
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write the profile {path}: {error.strerror}; give `profile` another file") from None


def _file_name() -> str:
    return f"{'-'.join(re.findall('[a-z0-9]+', jax.devices()[0].device_kind.lower()))}.json"


def _automatic() -> Path | None:
    """The user's profile for this card, or else the one that ships for it."""
    if routes.card() is None:
        return None
    with contextlib.suppress(OSError, RuntimeError):  # The second is for a user without a home.
        if (own := profile_path("auto")).exists():
            return own
    return shipped if (shipped := _SHIPPED / _file_name()).exists() else None


def _shipped_choices(source: Source) -> dict[str, Any]:
    """What the card's own profile starts from."""
    shipped = _SHIPPED / _file_name()
    return (
        stored["choices"] if source == "auto" and shipped.exists() and not _mismatch(stored := _read(shipped)) else {}
    )


def _machine() -> dict[str, object]:
    """What a profile's timings depend on."""
    card, name = routes.card(), jax.devices()[0].device_kind
    described = f"{name}, sm_{card.capability[0]}{card.capability[1]}, {card.sms} SMs" if card else name
    return {"card": described, "jax": ".".join(jax.__version__.split(".")[:2])}


def _mismatch(stored: Mapping[str, Any]) -> str | None:
    wanted = {"version": VERSION} | _machine()
    name = next((name for name, value in wanted.items() if stored.get(name) != value), None)
    return name and f"its {name} is {stored.get(name)!r} and not {wanted[name]!r}"


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}; give auto, none or a file") from None
    except ValueError:
        stored = None
    ours = isinstance(stored, dict) and stored.get("format") == FORMAT
    if not (stored and ours and (stored.get("version") != VERSION or isinstance(stored.get("choices"), dict))):
        raise InputError(f"{path} is not a device profile; move it away, or give another `profile`, or none")
    return stored


def _choice(path: Path, key: str, entry: Any) -> Choice:
    try:
        _TILES[key.split()[0]](**entry["tiles"])
        if entry["route"] not in routes.gpu_routes():
            raise InputError(f"route {entry['route']!r} cannot run here")
    except (InputError, LookupError, TypeError) as error:
        cause = error if isinstance(error, InputError) else "it needs a route and that operation's tiles"
        raise InputError(f"the profile {path} has a bad choice for {key!r}: {cause}") from None
    return Choice(entry["route"], tuple(sorted(entry["tiles"].items())))


@functools.cache
def _say(message: str) -> None:
    """Once, however many engines look for the profile."""
    logging.getLogger("decodelab").warning("decodelab: %s", message)
