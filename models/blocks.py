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


def precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """A GPU would otherwise round float32 operands to ten bits."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike, fan_in: int) -> Array:
    return jax.random.normal(key, shape, dtype) * fan_in**-0.5


def _init_kernel(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
    return _normal(key, tuple(shape), dtype, shape[0])


def _init_embedding(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
    return _normal(key, tuple(shape), dtype, shape[1])


class Linear(nnx.Linear):
    """One matrix product that gives several projections side by side; `parts` are their widths."""

    def __init__(self, inputs: int, parts: tuple[int, ...], bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(
            inputs,
            sum(parts),
            use_bias=bias,
            param_dtype=dtype,
            precision=precision(dtype),
            kernel_init=_init_kernel,
            rngs=rngs,
        )
        self.parts = parts


@dataclass(frozen=True)
class Builder:
    """Makes the primitive modules of one model. Weights are drawn on the device, in their final type."""

    hidden: int
    norm_eps: float
    dtype: DTypeLike
    rngs: nnx.Rngs

    def linear(self, inputs: int, *parts: int, bias: bool = False) -> Linear:
        return Linear(inputs, parts, bias, self.dtype, self.rngs)

    def norm(self, width: int) -> nnx.RMSNorm:
        return nnx.RMSNorm(width, epsilon=self.norm_eps, param_dtype=self.dtype, rngs=self.rngs)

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
        assert self.query_norm.scale is not None and self.key_norm.scale is not None
        return HeadNorm(self.query_norm.scale[...], self.key_norm.scale[...], self.query_norm.epsilon)

    def project(self, x: Float[Array, "*rows hidden"], positions: Int[Array, "*rows"]) -> Heads:
        """Norms and RoPE are left to the context, which can fuse them with its append."""
        dim = self.config.head_dim
        return Heads(self.qkv(x).reshape(*x.shape[:-1], -1, dim), *self.config.rope.turns(positions, dim))

    def mix(self, heads: Heads, state: Any, context: Context) -> tuple[Float[Array, "spans width channels"], Any]:
        out, state = context.attend(self.config, heads, self.norm, state)
        return out.reshape(*out.shape[:2], -1), state


class FeedForward(nnx.Module):
    """SwiGLU."""

    def __init__(self, config: FeedForwardConfig, build: Builder) -> None:
        self.gate_up = build.linear(build.hidden, config.width, config.width, bias=config.bias)
        self.down = build.linear(config.width, build.hidden, bias=config.bias)

    def __call__(self, x: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
        gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up)
