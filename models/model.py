"""From a preset's name, a hub id or a folder to a model that is ready to run."""

import os
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from models.checkpoint import load_decoder
from models.config import ModelConfig
from models.decoder import Decoder
from models.families import parse_config
from models.files import Files
from models.presets import PRESETS
from models.tokenizer import Tokenizer
from pallas_kernels.errors import InputError

DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    weights_origin: str
    """`checkpoint` or `random`."""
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
    return PRESETS[name].config if name in PRESETS else parse_config(Files(name).json("config.json"))


def load_model(source: str | os.PathLike[str], dtype: str | None = None, seed: int = 0) -> Model:
    """`dtype` defaults to float32 on a CPU and bfloat16 elsewhere. `seed` draws a preset's random weights."""
    name = _name(source)
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if dtype not in DTYPES:
        raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    location = PRESETS[name].source if name in PRESETS else name
    if location is None:
        rngs = nnx.Rngs(jax.random.key(seed, impl="rbg"))  # The device's own generator: far faster than the default.
        decoder = Decoder(PRESETS[name].config, jnp.dtype(dtype), rngs)
        return Model(name, "random", dtype, decoder, Tokenizer.of_bytes(), frozenset())

    files = Files(location)
    config = parse_config(files.json("config.json"))
    tokenizer = Tokenizer.load(files) if files.find("tokenizer.json") else None
    end_tokens = _end_tokens(files, config.vocab)
    return Model(name, "checkpoint", dtype, load_decoder(files, config, jnp.dtype(dtype)), tokenizer, end_tokens)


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
