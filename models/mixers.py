"""The mixers, through which a token sees earlier ones.

Each has the same parts. `project` works row by row, `mix` looks across rows through a `Context`, and `read` turns its
result, row by row, into the input of the `output` projection. `read` also has the layer's input, for a gate.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from models.blocks import Builder, Linear, Norm
from models.config import AttentionConfig, GdnConfig, MixerConfig, MlaConfig
from models.context import Context
from pallas_kernels.attention import HeadNorm, Heads
from pallas_kernels.formats.smoothing import Smoothing
from pallas_kernels.gdn import GdnInputs, GdnParams
from pallas_kernels.matmul import Matmul, precision

type Hidden = Float[Array, "*rows hidden"]
type Mixed = Float[Array, "..."]
"""For each row, its heads' results: [heads, dim] from attention, and side by side from GDN."""
type Channels = Float[Array, "*rows channels"]


class Attention(nnx.Module):
    """Grouped-query attention."""

    smoothing: Smoothing | None = None
    """Only a copy that `Decoder.smoothed` makes has one."""

    def __init__(self, config: AttentionConfig, build: Builder) -> None:
        self.config = config
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.qkv = build.linear(build.hidden, queries, keys, keys, bias=config.qkv_bias)
        self.query_norm = build.norm(config.head_dim) if config.qk_norm else None
        self.key_norm = build.norm(config.head_dim) if config.qk_norm else None
        self.gate = build.linear(build.hidden, queries, bias=config.qkv_bias) if config.output_gate else None
        self.output = build.mixer_output(queries, bias=config.output_bias)

    @property
    def norm(self) -> HeadNorm | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return HeadNorm(self.query_norm.scale[...], self.key_norm.scale[...], self.query_norm.eps)

    def project(self, x: Hidden, positions: Int[Array, "*rows"], norm: Norm, matmul: Matmul) -> Heads:
        """Head norms and RoPE are left to the context, which can fuse them with its append."""
        dim = self.config.head_dim
        vectors = self.qkv(x, matmul, norm=norm).reshape(*x.shape[:-1], -1, dim)
        return Heads(vectors, *self.config.rope.turns(positions, self.config.rotary_dim or dim))

    def mix(self, projected: Any, state: Any, context: Context) -> tuple[Mixed, Any]:
        if (smoothing := self.smoothing) is None:
            return context.attend(self.config, projected, self.norm, state)

        def smoothed(heads: Heads) -> Heads:
            """Smoothing comes after RoPE, so the context has none left to do."""
            exact = heads._replace(vectors=heads.vectors.astype(jnp.float32))
            turned = jnp.concatenate(exact.split(self.config.kv_heads, self.norm), axis=-2)
            return Heads(smoothing.apply(turned, heads.vectors.dtype), heads.cos[..., :0], heads.sin[..., :0])

        out, state = context.attend(self.config, context.rowwise(smoothed, projected), None, state)
        return context.rowwise(smoothing.undo, out), state

    def read(self, mixed: Mixed, x: Hidden, norm: Norm, matmul: Matmul) -> Channels:
        out = mixed.reshape(*x.shape[:-1], -1)
        return out if self.gate is None else self.gate.gate(out, x, matmul, norm)


class Gdn(nnx.Module):
    """Gated DeltaNet. With random weights, its heads forget over 1 to 1,000 tokens or so.

    `a` and `b` set how fast a state decays and learns, so an error in them compounds over a sequence. In a quantized
    model their few rows are therefore a plain matrix of their own, `gates`.
    """

    def __init__(self, config: GdnConfig, build: Builder) -> None:
        self.config = config
        heads = config.value_heads
        parts, wide = (config.channels, config.outputs, heads, heads), config.channels + config.outputs
        whole, split = build.matrices(sum(parts), build.hidden), build.weights is not None
        self.inputs = Linear(build.packed(nnx.Param(whole[:wide])), parts[:2]) if split else Linear(whole, parts)
        self.gates = Linear(nnx.Param(whole[wide:]), parts[2:]) if split else None
        del whole  # Its floats go before the next matrix is drawn.
        self.conv = nnx.Param(build.matrices(config.channels, config.taps)[...].T)
        self.a_log = nnx.Param(jnp.asarray(np.linspace(np.log(1e-3), 0, heads), jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.norm = build.plain_norm(config.value_dim, build.config.norm_eps)
        self.output = build.mixer_output(config.outputs)

    def project(self, x: Hidden, positions: Int[Array, "*rows"], norm: Norm, matmul: Matmul) -> GdnInputs:
        parts = []
        for linear in [self.inputs] if self.gates is None else [self.inputs, self.gates]:
            parts += jnp.split(linear(x, matmul, norm=norm), np.cumsum(linear.parts[:-1]), axis=-1)
        return GdnInputs(*parts)

    def mix(self, projected: Any, state: Any, context: Context) -> tuple[Mixed, Any]:
        params = GdnParams(self.conv[...], self.a_log[...], self.dt_bias[...], self.norm.scale[...], self.norm.eps)
        return context.recur(self.config, params, projected, state)

    def read(self, mixed: Mixed, x: Hidden, norm: Norm, matmul: Matmul) -> Channels:
        return mixed


class Mla(nnx.Module):
    """Multi-head latent attention, absorbed: no head's key or value is ever formed.

    The matrix that would expand a latent to a head's key is applied to its query, and the one that would expand it to
    a value is applied after attention. Neither is ever packed.
    """

    def __init__(self, config: MlaConfig, build: Builder) -> None:
        self.config = config
        self.down = build.linear(build.hidden, config.query_rank, config.head_dim, bias=config.bias)
        self.query_norm = build.plain_norm(config.query_rank, config.norm_eps)
        self.latent_norm = build.plain_norm(config.latent, config.norm_eps)
        self.query_up = build.linear(config.query_rank, config.heads * (config.plain_dim + config.rotary_dim))
        self.key_up = build.matrices(config.heads, config.plain_dim, config.latent)
        self.value_up = build.matrices(config.heads, config.value_dim, config.latent)
        self.output = build.mixer_output(config.heads * config.value_dim, bias=config.bias)

    def project(self, x: Hidden, positions: Int[Array, "*rows"], norm: Norm, matmul: Matmul) -> Heads:
        config = self.config
        edges = [config.query_rank, config.query_rank + config.latent]
        query, latent, rotary = jnp.split(self.down(x, matmul, norm=norm), edges, axis=-1)
        key = jnp.concatenate([self.latent_norm.rows(latent), rotary], axis=-1)
        query = self.query_up(query, matmul, norm=self.query_norm).reshape(*x.shape[:-1], config.heads, -1)
        plain, rotary = jnp.split(query, [config.plain_dim], axis=-1)
        absorbed = jnp.einsum("...hp,hpl->...hl", plain, self.key_up[...], precision=precision(x.dtype))
        vectors = jnp.concatenate([jnp.concatenate([absorbed, rotary], axis=-1), key[..., None, :]], axis=-2)
        return Heads(vectors, *config.rope.turns(positions, config.rotary_dim))

    def mix(self, projected: Any, state: Any, context: Context) -> tuple[Mixed, Any]:
        return context.attend(self.config, projected, None, state)

    def read(self, mixed: Mixed, x: Hidden, norm: Norm, matmul: Matmul) -> Channels:
        values = jnp.einsum("...hl,hvl->...hv", mixed, self.value_up[...], precision=precision(x.dtype))
        return values.reshape(*x.shape[:-1], -1)


def build_mixer(config: MixerConfig, build: Builder) -> Attention | Gdn | Mla:
    match config:
        case AttentionConfig():
            return Attention(config, build)
        case GdnConfig():
            return Gdn(config, build)
        case MlaConfig():
            return Mla(config, build)
