"""Fills a decoder or a drafter from safetensors files, and accounts for every tensor."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from models.blocks import Linear, Norm
from models.config import AttentionConfig, FeedForwardConfig, GdnConfig, MlaConfig, ModelConfig, MoeConfig
from models.decoder import Decoder
from models.families import FAMILIES
from models.files import Files
from models.names import Slot, Source, Table
from pallas_kernels.errors import InputError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16")
_ROOT, _WRAPPED_ROOT = "model.", "model.language_model."
_BLOCKS = {
    AttentionConfig: "attention",
    GdnConfig: "gdn",
    MlaConfig: "mla",
    FeedForwardConfig: "dense",
    MoeConfig: "moe",
}


@dataclass(frozen=True)
class Layout:
    """Where in a checkpoint the tensors of a decoder or a drafter are."""

    names: Table
    root: str
    """How the names begin outside the layers."""
    layer: str
    """How they begin in a layer, with `{}` for its index."""
    within: str = ""
    skipped: tuple[str, ...] = ()

    def covers(self, name: str) -> bool:
        """Whether this tensor must be accounted for."""
        return name.startswith(self.within) and not name.startswith(self.skipped)


@dataclass(frozen=True)
class _Target:
    parameter: nnx.Param
    source: Source
    centered: bool
    """Whether it is one more than what is stored."""


def load_decoder(files: Files, config: ModelConfig, dtype: DTypeLike) -> Decoder:
    decoder, family = nnx.eval_shape(lambda: Decoder(config, dtype, nnx.Rngs(0))), FAMILIES[config.model_type]
    skipped = family.skipped(files.json("config.json"))
    with ExitStack() as stack:
        shards = _open_shards(files, lambda name: not name.startswith(skipped), stack)
        root = _WRAPPED_ROOT if any(name.startswith(_WRAPPED_ROOT) for name in shards) else _ROOT
        if config.tied:
            _drop_copy_of_embedding(files.source, root, shards)
        layout = Layout(family.names, root, root + "layers.{}.")
        _read(files.source, list(_targets(decoder, config, layout, shards)), shards)
    return decoder


def fill[M: nnx.Module](module: M, config: ModelConfig, files: Files, layout: Layout, absent: str) -> M:
    """`config` describes the module's `layers`. `absent` is the error if the layout covers no tensor at all."""
    with ExitStack() as stack:
        if not (shards := _open_shards(files, layout.covers, stack)):
            raise InputError(absent)
        _read(files.source, list(_targets(module, config, layout, shards)), shards)
    return module


def _read(source: str, targets: list[_Target], shards: dict[str, Any]) -> None:
    _check(source, {name: shape for target in targets for name, shape in target.source.shapes.items()}, shards)
    for target in targets:
        joined = np.concatenate([shards[name].get_tensor(name) for name in target.source.shapes])
        value = joined.astype(np.float32) + 1 if target.centered else target.source.rearrange(joined)
        target.parameter.set_value(_convert(value, target.parameter.dtype))


@jax.jit(static_argnums=1)
def _convert(tensor: np.ndarray, dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(tensor, dtype)


def _targets(whole: nnx.Module, config: ModelConfig, layout: Layout, stored: Container[str]) -> Iterator[_Target]:
    for path, module in nnx.iter_modules(whole):
        prefix, block, path = layout.root, None, [str(part) for part in path]
        if len(path) > 2 and path[0] == "layers":
            prefix, layer, path = layout.layer.format(path[1]), config.layers[int(path[1])], path[2:]
            if block := getattr(layer, path[0], None):
                path[0] = _BLOCKS[type(block)]
        for kind, parameter in vars(module).items():
            if isinstance(parameter, nnx.Param):
                key = ".".join(path if isinstance(module, Linear | Norm | nnx.Embed) else [*path, kind])
                parts = module.parts if isinstance(module, Linear) else parameter.shape[:1]
                slot = Slot(parameter.shape, parts, "bias" if kind == "bias" else "weight", block, prefix, stored)
                yield _Target(parameter, layout.names[key](slot), isinstance(module, Norm) and module.centered)


def _open_shards(files: Files, wanted: Callable[[str], bool], stack: ExitStack) -> dict[str, Any]:
    """The open file for each wanted tensor. Where there is an index it decides, whatever else a shard holds."""

    def opened(name: str) -> Any:
        try:
            return stack.enter_context(safe_open(files.require(name), framework="numpy"))
        except (SafetensorError, OSError) as error:
            raise InputError(f"{name} of {files.source} is not a whole safetensors file: {error}") from error

    if files.find(_INDEX) is None:
        if files.find(_SINGLE) is None:
            raise InputError(f"{files.source} has neither {_SINGLE} nor {_INDEX}; only safetensors weights load")
        single = opened(_SINGLE)
        return dict.fromkeys(filter(wanted, single.keys()), single)
    places = files.json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise InputError(f"{_INDEX} of {files.source} has no weight_map from tensor names to file names")
    places = {tensor: name for tensor, name in places.items() if wanted(tensor)}
    shards = {name: opened(name) for name in sorted(set(places.values()))}
    held = {name: set(shard.keys()) for name, shard in shards.items()}
    for tensor, name in places.items():
        if tensor not in held[name]:
            raise InputError(f"{files.source}: the index puts tensor {tensor} in {name}, which does not hold it")
    return {tensor: shards[name] for tensor, name in places.items()}


def _drop_copy_of_embedding(source: str, root: str, shards: dict[str, Any]) -> None:
    """Some tied checkpoints store the head as well. That is harmless only if it is the same matrix."""
    head, embedding = "lm_head.weight", f"{root}embed_tokens.weight"
    if head in shards and embedding in shards:
        for name in (head, embedding):
            _require_float(source, name, shards[name])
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
        if (found := tuple(shards[name].get_slice(name).get_shape())) != shape:
            raise InputError(f"{source}: tensor {name} has shape {found}, but config.json implies {shape}")
        _require_float(source, name, shards[name])


def _require_float(source: str, name: str, shard: Any) -> None:
    if (dtype := shard.get_slice(name).get_dtype()) not in _FLOATS:
        raise InputError(f"{source}: tensor {name} has type {dtype}; supported: {', '.join(_FLOATS)}")
