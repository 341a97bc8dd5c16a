"""The folder that training saves, as far as loading weights needs it. docs/training.md gives the format."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from safetensors import SafetensorError, safe_open

from models.config import ModelConfig
from models.decoder import Decoder
from models.files import Files
from pallas_kernels.errors import InputError

type Weights = dict[str, Float[Array, "..."]]

MANIFEST, FORMAT, VERSION = "config.json", "decodelab", 1
WEIGHTS = "weights.safetensors"


def step_folder(step: int) -> str:
    return f"step-{step}"


def read_manifest(files: Files) -> dict[str, Any] | None:
    """None for a checkpoint that training did not write. Its `step` is 0 until the first save."""
    manifest = files.json(MANIFEST)
    if manifest.get("format") != FORMAT:
        return None
    for field, least in (("version", 1), ("step", 0)):
        if type(value := manifest.get(field)) is not int or value < least:
            raise InputError(f"{MANIFEST} of {files.source}: {field} cannot be {value!r}")
        if manifest["version"] > VERSION:
            raise InputError(
                f"{files.source} is saved in version {manifest['version']} of the format, and this decodelab reads "
                f"up to version {VERSION}; upgrade decodelab"
            )
    return manifest


def weights_of(module: nnx.Module) -> Weights:
    """The parameters of a decoder or a drafter by their stored names, which are their paths in it."""
    return {_name(path): value for path, value in jax.tree.leaves_with_path(module)}


def with_weights[M: nnx.Module](module: M, weights: Weights) -> M:
    """Another module of that shape."""
    return jax.tree.map_with_path(lambda path, _: weights[_name(path)], module)


def empty_decoder(config: ModelConfig, dtype: DTypeLike) -> Decoder:
    """With shapes in place of arrays."""
    return nnx.eval_shape(lambda: Decoder(config, dtype, nnx.Rngs(0)))


def require_saved(files: Files, step: int) -> None:
    if not step:
        raise InputError(f"{files.source} has no weights yet: its training has not reached the first save")


def load_trained[M: nnx.Module](files: Files, step: int, empty: M) -> M:
    require_saved(files, step)
    return with_weights(empty, read_weights(files, step, weights_of(empty)))


def read_weights(files: Files, step: int, shapes: Mapping[str, Any]) -> Weights:
    """Exactly the tensors of `shapes`, in the types that it gives."""
    name = f"{step_folder(step)}/{WEIGHTS}"
    try:
        with safe_open(files.require(name), framework="numpy") as file:
            stored = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            wanted = {key: like.shape for key, like in shapes.items()}
            for key in wanted | stored:
                if stored.get(key) != wanted.get(key):
                    raise InputError(
                        f"{files.source}: tensor {key} is {stored.get(key, 'missing')}, "
                        f"but {MANIFEST} implies {wanted.get(key, 'no such tensor')}"
                    )
            return {key: jnp.asarray(file.get_tensor(key), like.dtype) for key, like in shapes.items()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{name} of {files.source} is not a whole safetensors file: {error}") from error


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")  # The last key is inside the `nnx.Param`.
