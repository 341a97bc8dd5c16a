"""Fills a decoder from safetensors files, and accounts for every tensor."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from models.blocks import Linear
from models.config import ModelConfig
from models.decoder import Decoder
from models.families import FAMILIES
from models.files import Files
from pallas_kernels.errors import InputError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class _Target:
    """One of our parameters, and the stored tensors that are stacked to make it."""

    parameter: nnx.Param
    shapes: dict[str, tuple[int, ...]]


def load_decoder(files: Files, config: ModelConfig, dtype: DTypeLike) -> Decoder:
    decoder = nnx.eval_shape(lambda: Decoder(config, dtype, nnx.Rngs(0)))
    targets = list(_targets(decoder))
    with ExitStack() as stack:
        shards = _open_shards(files, stack)
        if config.tied:
            _drop_copy_of_embedding(files.source, config, shards)
        _check(files.source, {name: shape for target in targets for name, shape in target.shapes.items()}, shards)
        for target in targets:
            stacked = np.concatenate([shards[name].get_tensor(name) for name in target.shapes])
            target.parameter.set_value(_convert(stacked, dtype))
    return decoder


@jax.jit(static_argnums=1)
def _convert(tensor: np.ndarray, dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(tensor, dtype)


def _targets(decoder: Decoder) -> Iterator[_Target]:
    names = FAMILIES[decoder.config.model_type].names
    for path, module in nnx.iter_modules(decoder):
        pattern = ".".join("{}" if isinstance(part, int) else str(part) for part in path)
        indices = [part for part in path if isinstance(part, int)]
        for kind, parameter in vars(module).items():
            if not isinstance(parameter, nnx.Param):
                continue
            stored = [f"{name.format(*indices)}.{'bias' if kind == 'bias' else 'weight'}" for name in names[pattern]]
            if isinstance(module, Linear):
                shapes = [(part, *parameter.shape[1:]) for part in module.parts]
            else:
                shapes = [parameter.shape]
            yield _Target(parameter, dict(zip(stored, shapes, strict=True)))


def _open_shards(files: Files, stack: ExitStack) -> dict[str, Any]:
    """The open file for each tensor. Where there is an index it decides, whatever else a shard holds."""

    def opened(name: str) -> Any:
        try:
            return stack.enter_context(safe_open(files.require(name), framework="numpy"))
        except (SafetensorError, OSError) as error:
            raise InputError(f"{name} of {files.source} is not a whole safetensors file: {error}") from error

    if files.find(_INDEX) is None:
        if files.find(_SINGLE) is None:
            raise InputError(f"{files.source} has neither {_SINGLE} nor {_INDEX}; only safetensors weights load")
        single = opened(_SINGLE)
        return dict.fromkeys(single.keys(), single)
    places = files.json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise InputError(f"{_INDEX} of {files.source} has no weight_map from tensor names to file names")
    shards = {name: opened(name) for name in sorted(set(places.values()))}
    held = {name: set(shard.keys()) for name, shard in shards.items()}
    for tensor, name in places.items():
        if tensor not in held[name]:
            raise InputError(f"{files.source}: the index puts tensor {tensor} in {name}, which does not hold it")
    return {tensor: shards[name] for tensor, name in places.items()}


def _drop_copy_of_embedding(source: str, config: ModelConfig, shards: dict[str, Any]) -> None:
    """Some tied checkpoints store the head as well. That is harmless only if it is the same matrix."""
    names = FAMILIES[config.model_type].names
    head, embedding = (f"{names[f'vocabulary.{part}'][0]}.weight" for part in ("head", "embedding"))
    if head in shards and embedding in shards:
        if not np.array_equal(shards[head].get_tensor(head), shards[embedding].get_tensor(embedding)):
            raise InputError(f"{source}: tie_word_embeddings is true, but tensor {head} differs from {embedding}")
        del shards[head]


def _check(source: str, expected: dict[str, tuple[int, ...]], shards: dict[str, Any]) -> None:
    missing = [name for name in expected if name not in shards]
    # Early Llama checkpoints store the RoPE frequencies, which follow from the config.
    unused = [name for name in shards if name not in expected and not name.endswith(".rotary_emb.inv_freq")]
    for fault, names in (("is missing", missing), ("is not used by the model in config.json", unused)):
        if names:
            others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise InputError(f"{source}: tensor {names[0]} {fault}{others}")
    for name, shape in expected.items():
        stored = shards[name].get_slice(name)
        if (found := tuple(stored.get_shape())) != shape:
            raise InputError(f"{source}: tensor {name} has shape {found}, but config.json implies {shape}")
        if stored.get_dtype() not in _FLOATS:
            raise InputError(f"{source}: tensor {name} has type {stored.get_dtype()}; supported: {', '.join(_FLOATS)}")
