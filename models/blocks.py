"""The mixers and feed-forwards that layers are made of."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from models.config import AttentionConfig, FeedForwardConfig
from models.context import Context
from pallas_kernels.attention import HeadNorm, Heads
from pallas_kernels.matmul import Matmul, RowNorm


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
    return jax.random.normal(key, shape, dtype) * shape[1] ** -0.5


def _init_embedding(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
    return _normal(key, tuple(shape), dtype)


class Norm(nnx.Module):
    """RMS norm. The product that follows it applies it, so that a kernel can do both."""

    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.scale, self.eps = nnx.Param(jnp.ones(width, dtype)), eps

    @property
    def rows(self) -> RowNorm:
        return RowNorm(self.scale[...], self.eps)


class Linear(nnx.Module):
    """One matrix product that gives several projections side by side; `parts` are their widths."""

    def __init__(self, inputs: int, parts: tuple[int, ...], bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(_normal(rngs.params(), (sum(parts), inputs), dtype))
        self.bias = nnx.Param(jnp.zeros(sum(parts), dtype)) if bias else None
        self.parts = parts

    def __call__(
        self,
        x: Float[Array, "*rows inputs"],
        matmul: Matmul,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Float[Array, "*rows width"] | None = None,
    ) -> Float[Array, "*rows width"]:
        bias, rows = None if self.bias is None else self.bias[...], None if norm is None else norm.rows
        return matmul(x, self.weight[...], norm=rows, bias=bias, gated=gated, residual=residual)


@dataclass(frozen=True)
class Builder:
    """Makes the primitive modules of one model. Weights are drawn on the device, in their final type."""

    hidden: int
    norm_eps: float
    dtype: DTypeLike
    rngs: nnx.Rngs

    def linear(self, inputs: int, *parts: int, bias: bool = False) -> Linear:
        return Linear(inputs, parts, bias, self.dtype, self.rngs)

    def norm(self, width: int) -> Norm:
        return Norm(width, self.norm_eps, self.dtype)

    def embedding(self, vocab: int) -> nnx.Embed:
        return nnx.Embed(vocab, self.hidden, param_dtype=self.dtype, embedding_init=_init_embedding, rngs=self.rngs)


class Attention(nnx.Module):
    """Grouped-query attention. As in any mixer, `project` and `output` work row by row, and `mix` across rows."""

    def __init__(self, config: AttentionConfig, build: Builder) -> None:
        self.config = config
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.qkv = build.linear(build.hidden, queries, keys, keys, bias=config.qkv_bias)
        self.query_norm = build.norm(config.head_dim) if config.qk_norm else None
        self.key_norm = build.norm(config.head_dim) if config.qk_norm else None
        self.output = build.linear(queries, build.hidden, bias=config.output_bias)

    @property
    def norm(self) -> HeadNorm | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return HeadNorm(self.query_norm.scale[...], self.key_norm.scale[...], self.query_norm.eps)

    def project(
        self, x: Float[Array, "*rows hidden"], positions: Int[Array, "*rows"], norm: Norm, matmul: Matmul
    ) -> Heads:
        """Head norms and RoPE are left to the context, which can fuse them with its append."""
        dim = self.config.head_dim
        vectors = self.qkv(x, matmul, norm=norm).reshape(*x.shape[:-1], -1, dim)
        return Heads(vectors, *self.config.rope.turns(positions, dim))

    def mix(self, heads: Heads, state: Any, context: Context) -> tuple[Float[Array, "spans width channels"], Any]:
        out, state = context.attend(self.config, heads, self.norm, state)
        return out.reshape(*out.shape[:2], -1), state


class FeedForward(nnx.Module):
    """SwiGLU."""

    def __init__(self, config: FeedForwardConfig, build: Builder) -> None:
        self.gate_up = build.linear(build.hidden, config.width, config.width, bias=config.bias)
        self.down = build.linear(config.width, build.hidden, bias=config.bias)

    def __call__(self, x: Float[Array, "*rows hidden"], norm: Norm, matmul: Matmul) -> Float[Array, "*rows hidden"]:
        """The whole residual branch, added to `x`."""
        return self.down(self.gate_up(x, matmul, norm=norm, gated=True), matmul, residual=x)
