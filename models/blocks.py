"""The norms and projections that mixers and feed-forwards are made of."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from models.config import ModelConfig
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import Matmul, RowNorm
from pallas_kernels.matmul.weights import Matrix, PackedWeight, WeightFormat


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike, gain: float) -> Float[Array, "*outputs inputs"]:
    return jax.random.normal(key, shape, dtype) * (gain * shape[-1] ** -0.5)


def converted(name: str, tensor: np.ndarray, like: Any) -> Array | PackedWeight:
    """On the device, in the type or the weight format of `like`. `name` is what an error calls it."""
    if not isinstance(like, PackedWeight):
        return _cast(tensor, like.dtype)
    floats = jax.device_put(tensor)
    if not _in_range(floats):
        raise InputError(f"{name} cannot be quantized: it has a NaN, or a value beyond the range of float16 scales")
    return _quantized(floats, like.format)


@jax.jit
def _in_range(tensor: Float[Array, "*outputs inputs"]) -> Bool[Array, ""]:
    """Quantizing would turn the whole group of any other value into zeros."""
    return jnp.all(jnp.abs(tensor) <= jnp.finfo(jnp.float16).max)


@jax.jit(static_argnums=1)
def _cast(tensor: np.ndarray, dtype: DTypeLike) -> Array:
    return jnp.asarray(tensor, dtype)


def _quantized(tensor: Any, format: WeightFormat) -> PackedWeight:
    """It waits, so that the floats of many tensors are never queued on the device together."""
    return jax.block_until_ready(PackedWeight.quantize(tensor, format))


def add_branch(x: Float[Array, "*rows hidden"], branch: Array, scale: float) -> Float[Array, "*rows hidden"]:
    return (x + scale * branch.astype(jnp.float32)).astype(x.dtype)


class Norm(nnx.Module):
    """RMS norm. The product that follows it applies it, so that a kernel can do both."""

    def __init__(self, width: int, eps: float, dtype: DTypeLike, centered: bool) -> None:
        self.scale, self.eps = nnx.Param(jnp.ones(width, jnp.float32 if centered else dtype)), eps
        self.centered = centered

    @property
    def rows(self) -> RowNorm:
        return RowNorm(self.scale[...], self.eps)


class Linear(nnx.Module):
    """One matrix product that gives several projections side by side; `parts` are their widths."""

    def __init__(self, weight: nnx.Param, parts: tuple[int, ...], bias: nnx.Param | None = None) -> None:
        self.weight, self.bias, self.parts = weight, bias, parts

    @property
    def matrix(self) -> Matrix:
        return self.weight.get_value()

    def __call__(
        self,
        x: Float[Array, "*rows inputs"],
        matmul: Matmul,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Float[Array, "*rows width"] | None = None,
        dtype: DTypeLike | None = None,
    ) -> Float[Array, "*rows width"]:
        rows = None if norm is None else norm.rows
        return matmul(x, self.matrix, norm=rows, bias=self._bias, gated=gated, residual=residual, dtype=dtype)

    def gate(
        self, values: Float[Array, "*rows width"], x: Float[Array, "*rows inputs"], matmul: Matmul, norm: Norm
    ) -> Float[Array, "*rows width"]:
        """`values * sigmoid(self(x))`"""
        return matmul.gate(values, x, self.matrix, norm=norm.rows, bias=self._bias)

    def onto(
        self, residual: Float[Array, "*rows width"], x: Float[Array, "*rows inputs"], scale: float, matmul: Matmul
    ) -> Float[Array, "*rows width"]:
        """The end of a residual branch: `residual + scale * self(x)`."""
        return self(x, matmul, residual=residual) if scale == 1 else add_branch(residual, self(x, matmul), scale)

    @property
    def _bias(self) -> Float[Array, " outputs"] | None:
        return None if self.bias is None else self.bias[...]


class Embedding(nnx.Embed):
    """Its table is packed if logits are computed with it and the model is quantized."""

    def __call__(self, inputs: Int[Array, "*rows"], out_sharding: Any = None) -> Float[Array, "*rows hidden"]:
        table = self.embedding.get_value()
        return table.rows(inputs, self.param_dtype) if isinstance(table, PackedWeight) else super().__call__(inputs)


@dataclass(frozen=True)
class Builder:
    """Makes the primitive modules of one model. Weights are drawn on the device, in their final type.

    Random attention averages the past, so layer by layer a sequence's tokens grow alike, and a router would send them
    all to the same experts. In a model with experts, embeddings are therefore drawn large and the mixers' outputs
    small: tokens stay distinct, and spread over the experts as under a trained router.
    """

    config: ModelConfig
    dtype: DTypeLike
    rngs: nnx.Rngs
    weights: WeightFormat | None = None
    """Each matrix that is packed is quantized as soon as it is drawn."""

    @property
    def hidden(self) -> int:
        return self.config.hidden

    def matrices(self, *shape: int, gain: float = 1.0) -> nnx.Param:
        """The last axis is the inputs."""
        return nnx.Param(_normal(self.rngs.params(), shape, self.dtype, gain))

    def packed(self, matrices: nnx.Param) -> nnx.Param:
        """In the model's weight format, if it has one."""
        return matrices if self.weights is None else nnx.Param(_quantized(matrices.get_value(), self.weights))

    def linear(self, inputs: int, *parts: int, bias: bool = False, gain: float = 1.0) -> Linear:
        weight = self.packed(self.matrices(sum(parts), inputs, gain=gain))
        return Linear(weight, parts, nnx.Param(jnp.zeros(sum(parts), self.dtype)) if bias else None)

    def mixer_output(self, inputs: int, bias: bool = False) -> Linear:
        gain = (2 * len(self.config.layers)) ** -0.5 if self.config.has_experts else 1.0
        return self.linear(inputs, self.hidden, bias=bias, gain=gain)

    def norm(self, width: int) -> Norm:
        return Norm(width, self.config.norm_eps, self.dtype, self.config.centered_norms)

    def plain_norm(self, width: int, eps: float) -> Norm:
        """One inside a mixer that does not follow the model's others."""
        return Norm(width, eps, self.dtype, centered=False)

    def embedding(self, head: bool) -> Embedding:
        """`head` is whether logits are computed with it."""
        gain = self.hidden**0.5 if self.config.has_experts and not head else 1.0

        def draw(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
            return _normal(key, tuple(shape), dtype, gain)

        table = Embedding(self.config.vocab, self.hidden, param_dtype=self.dtype, embedding_init=draw, rngs=self.rngs)
        if head:
            table.embedding = self.packed(table.embedding)
        return table
