"""The file of a model's statistics: finding it, checking that it is this model's, and writing it on first use."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jaxtyping import Array

from models import Model, ModelConfig
from models.config import AttentionConfig
from models.disk import data_folder, set_aside, write_whole
from pallas_kernels.errors import InputError
from pallas_kernels.formats.calibration import Calibration
from research.smoothing.statistics import Moments, gather
from research.smoothing.text import calibration_text, calibration_windows

_KIND, _VERSION = "decodelab.statistics", "1"
_SAMPLES = 1024
_log = logging.getLogger("decodelab")


class About(NamedTuple):
    model: str
    weights: str
    """A hash of samples of every weight."""
    text: str
    text_sha256: str
    tokens: str
    """As they were asked for, or empty."""


class Statistics(NamedTuple):
    about: About
    layers: dict[int, Moments]

    def save(self, path: Path) -> None:
        tensors = {f"{i}.{name}": x for i, moments in self.layers.items() for name, x in moments._asdict().items()}
        about = {name: text.encode(errors="backslashreplace").decode() for name, text in self.about._asdict().items()}
        write_whole(path, safetensors.numpy.save(tensors, {"kind": _KIND, "version": _VERSION, **about}))

    @classmethod
    def load(cls, path: Path, model: Model, weights: str) -> Self:
        """Raises `_Unusable` unless it is a whole file for these weights."""
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                stored = file.metadata() or {}
                if stored.get("kind") != _KIND:
                    raise _Unusable("it holds no statistics of a cache")
                if stored["version"] != _VERSION:
                    raise _Unusable(f"it has version {stored['version']}, and this decodelab reads {_VERSION}")
                if (about := About(*(stored[name] for name in About._fields))).weights != weights:
                    raise _Unusable(f"it is for other weights, those of {about.model}, and not these of {model.name}")
                configs = attention_layers(model.config)
                layers = {i: Moments(*(file.get_tensor(f"{i}.{name}") for name in Moments._fields)) for i in configs}
        except (safetensors.SafetensorError, OSError, KeyError) as error:
            raise _Unusable(f"it is not a whole file of statistics ({error})") from None
        if (bad := _bad_layer(layers, configs)) is not None:
            raise _Unusable(f"its layer {bad} has the wrong shape, or numbers that are not finite")
        return cls(about, layers)


class _Unusable(Exception):
    """Says why."""


def attention_layers(config: ModelConfig) -> dict[int, AttentionConfig]:
    return {i: mixer for i, mixer in config.attending.items() if isinstance(mixer, AttentionConfig)}


def find_statistics(model: Model, calibration: Calibration) -> Statistics:
    """Those that are saved, or else new ones, which it saves. A file that the user named is never replaced."""
    text, named = calibration_text(calibration), calibration.file is not None
    wanted = About(model.name, _fingerprint(model), text.name, text.sha256, str(calibration.tokens or ""))
    path = _usual_path(wanted) if calibration.file is None else Path(calibration.file).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises in a folder that cannot be read)
        try:
            return _as_asked(Statistics.load(path, model, wanted.weights), wanted, calibration)
        except _Unusable as reason:
            if named:
                raise InputError(f"cannot calibrate with {path}: {reason}; give calibration.file another") from None
            _set_aside(path, reason)
    windows = calibration_windows(model, text, calibration.tokens)
    _log.warning("decodelab: gathering statistics of %s on %d tokens, for %s", model.name, windows.size, path)
    statistics = Statistics(wanted, gather(model, windows))
    if (bad := _bad_layer(statistics.layers, attention_layers(model.config))) is not None:
        raise InputError(f"cannot calibrate {model.name}: on {text.name}, its layer {bad} gives NaN or infinity")
    try:
        statistics.save(path)
    except OSError as error:
        if named:
            raise InputError(f"cannot write {path}: {error.strerror}; give calibration.file another place") from None
        _log.warning("decodelab: cannot save them there: %s; calibration.file names another place", error.strerror)
    return statistics


def _usual_path(about: About) -> Path:
    stem = "-".join(re.findall("[a-z0-9]+", Path(about.model).name.lower()))[:64]
    key = hashlib.sha256(f"{about.weights} {about.text_sha256} {about.tokens}".encode()).hexdigest()[:16]
    return data_folder() / "statistics" / f"{stem}-{key}.safetensors"


def _as_asked(found: Statistics, wanted: About, calibration: Calibration) -> Statistics:
    if calibration.text is not None and found.about.text_sha256 != wanted.text_sha256:
        raise _Unusable(f"it was gathered on another text, {found.about.text}")
    if calibration.tokens is not None and found.about.tokens != wanted.tokens:
        raise _Unusable(f"it was gathered with calibration.tokens={found.about.tokens or 'null'}")
    return found


def _set_aside(path: Path, reason: _Unusable) -> None:
    try:
        old = set_aside(path)
    except OSError as error:
        raise InputError(f"cannot use {path}, since {reason}, nor move it: {error.strerror}; remove it") from None
    _log.warning("decodelab: earlier statistics are set aside as %s, since %s", old, reason)


def _bad_layer(layers: dict[int, Moments], configs: dict[int, AttentionConfig]) -> int | None:
    for index, config in configs.items():
        mean = config.kv_heads, config.head_dim
        shapes = [mean] * 2 + [(*mean, config.head_dim)] * 4
        if [x.shape for x in layers[index]] != shapes or not all(np.isfinite(x).all() for x in layers[index]):
            return index
    return None


def _fingerprint(model: Model) -> str:
    """It reads little, and is the same for a checkpoint in float32 and in bfloat16."""
    digest = hashlib.sha256()
    for samples in [_samples(part) for part in (model.decoder.vocabulary, *model.decoder.layers)]:
        for x in map(np.asarray, samples):
            digest.update((x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x).tobytes())
    return digest.hexdigest()


@jax.jit
def _samples(part: nnx.Module) -> list[Array]:
    return [x.ravel()[:: x.size // _SAMPLES | 1] for x in jax.tree.leaves(part)]
