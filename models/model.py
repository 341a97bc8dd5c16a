"""From a preset's name, a hub id or a folder to a model that is ready to run."""

import os
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

from models.checkpoint import load_decoder
from models.config import ModelConfig
from models.decoder import Decoder
from models.families import parse_config
from models.files import Files
from models.presets import PRESETS
from models.stored_config import read_config
from models.tokenizer import Tokenizer
from models.trained import MANIFEST, empty_decoder, load_trained, read_manifest
from pallas_kernels.errors import InputError

DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    weights_origin: str
    """`checkpoint`, `trained` or `random`."""
    dtype: str
    decoder: Decoder
    tokenizer: Tokenizer | None
    """None if the checkpoint has no tokenizer.json. The model then takes token ids only."""
    end_tokens: frozenset[int]

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config


def load_config(source: str | os.PathLike[str]) -> ModelConfig:
    """A model's shape, without its weights."""
    name = _name(source)
    return PRESETS[name].config if name in PRESETS else _config(Files(name))


def load_model(source: str | os.PathLike[str], dtype: str | None = None, seed: int = 0) -> Model:
    """`dtype` defaults to float32 on a CPU and bfloat16 elsewhere. `seed` draws a preset's random weights."""
    name = _name(source)
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    require_dtype(dtype)
    location = PRESETS[name].source if name in PRESETS else name
    if location is None:
        rngs = nnx.Rngs(jax.random.key(seed, impl="rbg"))  # The device's own generator: far faster than the default.
        decoder = Decoder(PRESETS[name].config, jnp.dtype(dtype), rngs)
        return Model(name, "random", dtype, decoder, Tokenizer.of_bytes(), frozenset())

    files = Files(location)
    config = _config(files)
    tokenizer = Tokenizer.load(files) if files.find("tokenizer.json") else None
    end_tokens = _end_tokens(files, config.vocab)
    if manifest := read_manifest(files):
        decoder = load_trained(files, manifest["step"], empty_decoder(config, jnp.dtype(dtype)))
        return Model(name, "trained", dtype, decoder, tokenizer, end_tokens)
    return Model(name, "checkpoint", dtype, load_decoder(files, config, jnp.dtype(dtype)), tokenizer, end_tokens)


def require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")


def weights_origin(name: str) -> str:
    """As `load_model` would say, but with no network and no error: a hub id or a bad folder is a `checkpoint`."""
    if name in PRESETS:
        return "checkpoint" if PRESETS[name].source else "random"
    try:
        return "trained" if Path(name).expanduser().is_dir() and read_manifest(Files(name)) else "checkpoint"
    except (InputError, OSError, RuntimeError):  # The last is for a `~user` who has no home.
        return "checkpoint"


def _config(files: Files) -> ModelConfig:
    raw, manifest = files.json("config.json"), read_manifest(files)
    if "dflash_config" in raw or "drafter" in (manifest or ()):
        raise InputError(f"{files.source} holds a drafter, not a model; give it as spec.source, beside its target")
    return read_config(raw.get("model"), f"{MANIFEST} of {files.source}") if manifest else parse_config(raw)


def _name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"no model {source!r}; give a folder, a hub id or a preset's name")
    return os.fspath(source)


def _end_tokens(files: Files, vocab: int) -> frozenset[int]:
    """Those that the model can say."""
    for name in ("generation_config.json", "config.json"):
        raw = files.json(name, optional=True)
        if (given := raw.get("eos_token_id")) is None and isinstance(raw.get("text_config"), dict):
            given = raw["text_config"].get("eos_token_id")
        if given is not None:
            ids = given if isinstance(given, list) else [given]
            if not all(type(token) is int for token in ids):
                raise InputError(f"{name}: eos_token_id must be a token id or a list of them, not {given!r}")
            return frozenset(token for token in ids if 0 <= token < vocab)
    return frozenset()
