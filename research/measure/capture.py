"""A real model's queries, keys and values in a small file, for testing kernels on realistic inputs."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, BFloat16, Float

from models import Model
from models.context import Cacheless
from models.decoder import Layer
from models.disk import write_whole
from models.mixers import Attention, Mla
from pallas_kernels.errors import InputError
from research.engine.request import require_vocabulary

QUERY_ROWS = 16
_KIND, _VERSION = "decodelab.capture", 1
_TENSORS = ("queries", "keys", "values")


@dataclass(frozen=True, eq=False)
class Capture:
    """One sequence, after RoPE. The queries are those of its last 16 tokens.

    For MLA the queries are absorbed, and the values are the keys' first `latent` channels.
    """

    queries: BFloat16[np.ndarray, "layers 16 heads dim"]
    keys: BFloat16[np.ndarray, "layers tokens kv_heads dim"]
    values: BFloat16[np.ndarray, "layers tokens kv_heads value_dim"]
    scale: float
    layers: tuple[int, ...]
    model: str

    @property
    def latent(self) -> int | None:
        return self.values.shape[3] if self.values.shape[3] < self.keys.shape[3] else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, whole or not at all."""
        path = Path(path).expanduser()
        about = {"kind": _KIND, "version": _VERSION, "scale": self.scale, "layers": self.layers, "model": self.model}
        tensors = {name: np.ascontiguousarray(getattr(self, name)) for name in _TENSORS}
        content = safetensors.numpy.save(tensors, {name: json.dumps(value) for name, value in about.items()})
        try:
            write_whole(path, content)
        except OSError as error:
            raise InputError(f"cannot write the capture {str(path)!r}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        name = repr(os.fspath(path))
        if not Path(path).expanduser().is_file():
            raise InputError(f"no capture file {name}")
        try:
            with safetensors.safe_open(Path(path).expanduser(), framework="numpy") as file:
                about = file.metadata() or {}
                if about.get("kind") != json.dumps(_KIND):
                    raise InputError(f"{name} is a safetensors file, but not a capture of queries, keys and values")
                if about["version"] != json.dumps(_VERSION):
                    raise InputError(
                        f"{name} is a version {about['version']} capture, and this decodelab reads version {_VERSION}; "
                        "upgrade decodelab or capture again"
                    )
                q, k, v = (file.get_tensor(tensor) for tensor in _TENSORS)
                scale, layers, model = (json.loads(about[field]) for field in ("scale", "layers", "model"))
        except (safetensors.SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
            raise InputError(f"{name} is not a whole capture file: {error}") from None
        if not (
            q.ndim == k.ndim == v.ndim == 4
            and (k.shape == v.shape or np.array_equal(k[..., : v.shape[3]], v))
            and (len(layers), len(layers), QUERY_ROWS, k.shape[3]) == (len(q), len(k), q.shape[1], q.shape[3])
        ):
            raise InputError(f"{name} has shapes that disagree: queries {q.shape}, keys {k.shape}, values {v.shape}")
        return cls(q, k, v, scale, tuple(layers), model)


def capture(model: Model, ids: Sequence[int] | np.ndarray, layers: Sequence[int] | None = None) -> Capture:
    """Runs the model on `ids` with no cache. By default it keeps the first, the middle and the last that attend."""
    config, tokens = model.config, np.asarray(ids)
    count = len(config.layers)
    mixers = config.attending
    if not (attending := list(mixers)):
        raise InputError(f"{model.name} has no attention layer to capture")
    chosen = sorted({attending[i] for i in (0, len(attending) // 2, -1)} if layers is None else set(layers))
    if not chosen or chosen[0] < 0 or chosen[-1] >= count:
        raise InputError(f"cannot capture layers {chosen}; {model.name} has layers 0 to {count - 1}")
    if recurrent := [index for index in chosen if index not in mixers]:
        raise InputError(f"layer {recurrent[0]} is GDN and has no keys to capture; choose from {attending}")
    if tokens.ndim != 1 or len(tokens) < QUERY_ROWS or tokens.dtype.kind not in "iu":
        raise InputError(f"a capture needs one run of {QUERY_ROWS} token ids or more; got shape {tokens.shape}")
    require_vocabulary("the run to capture", tokens.tolist(), config.vocab)

    x, kept = model.decoder.vocabulary.embed(jnp.asarray(tokens)[None]), []
    for index in range(chosen[-1] + 1):
        x, heads = _run_layer(model.decoder.layers[index], x)
        if heads and index in chosen:
            q, k, v = heads
            kept.append((q[0, -QUERY_ROWS:], k[0], v[0]))
    queries, keys, values = (np.stack(arrays).astype(jnp.bfloat16) for arrays in zip(*kept, strict=True))
    scale = mixers[chosen[0]].scale
    return Capture(queries, keys, values, scale, tuple(map(int, chosen)), model.name)


@jax.jit
def _run_layer(
    layer: Layer, x: Float[Array, "1 tokens hidden"]
) -> tuple[Float[Array, "1 tokens hidden"], tuple[Array, Array, Array] | None]:
    context = Cacheless(jnp.arange(x.shape[1])[None])
    projected, mixer, heads = layer.project(x, context.positions), layer.mixer, None
    if isinstance(mixer, Attention):
        heads = projected.split(mixer.config.kv_heads, mixer.norm)
    elif isinstance(mixer, Mla):
        q, keys = projected.split_latent(mixer.config.latent)
        heads = q, keys, keys[..., : mixer.config.latent]
    return layer(x, None, context)[0], heads
