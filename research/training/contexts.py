"""The differentiable contexts of training: whole sequences, and many rounds of drafting that branch off each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from models.config import AttentionConfig, GdnConfig, MlaConfig
from models.context import Cacheless, Queries, split_heads
from pallas_kernels.attention import HeadNorm, Heads
from pallas_kernels.gdn import GdnInputs, GdnParams
from pallas_kernels.gdn.chunked import gdn_chunked
from pallas_kernels.matmul import XLA, Matmul


class Held(NamedTuple):
    """A drafter's layer's keys and values: those of the sequences, and those that each round has added."""

    keys: Float[Array, "sequences tokens kv_heads dim"]
    values: Float[Array, "sequences tokens kv_heads value_dim"]
    own_keys: tuple[Float[Array, "spans _ kv_heads dim"], ...] = ()
    own_values: tuple[Float[Array, "spans _ kv_heads value_dim"], ...] = ()


class Whole(Cacheless):
    """Each span is a whole sequence. GDN runs in chunks, and attention leaves its keys and values for `Branches`."""

    @classmethod
    def over(cls, x: Float[Array, "spans width *_"], matmul: Matmul = XLA) -> "Whole":
        return cls(jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]), matmul)

    def append(self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: None) -> Held:
        return Held(*split_heads(config, heads, norm)[1:])

    def attend(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: None
    ) -> tuple[Queries, Held]:
        return super().attend(config, heads, norm, state)[0], self.append(config, heads, norm, state)

    def recur(
        self, config: GdnConfig, params: GdnParams, inputs: GdnInputs, state: None
    ) -> tuple[Float[Array, "spans width outputs"], None]:
        return gdn_chunked(config, params, inputs), None


@dataclass(frozen=True)
class Branches:
    """A span for each anchor of each sequence. It sees its sequence before the anchor, and its own rows.

    A layer must be given its rows in order, from offset 0.
    """

    anchors: Int[Array, "sequences anchors"]
    rows: Int[Array, "sequences anchors"]
    """Of each round, the anchor's included. Later ones are padding."""
    offset: Int[Array, ""] | int
    width: int
    causal: bool = True
    matmul: Matmul = XLA

    @property
    def positions(self) -> Int[Array, "spans width"]:
        return self.anchors.reshape(-1, 1) + self.offset + jnp.arange(self.width)

    @property
    def live(self) -> Bool[Array, "spans width"]:
        return self.offset + jnp.arange(self.width) < self.rows.reshape(-1, 1)

    def rowwise[T](self, function: Callable[..., T], *arrays: Array | Heads) -> T:
        return function(*arrays)

    def append(self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: Held) -> Held:
        _, k, v = split_heads(config, heads, norm)
        return state._replace(own_keys=(*state.own_keys, k), own_values=(*state.own_values, v))

    def attend(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: Held
    ) -> tuple[Queries, Held]:
        state, q = self.append(config, heads, norm, state), split_heads(config, heads, norm)[0]
        grouped = q.reshape(*self.anchors.shape, self.width, config.kv_heads, -1, config.head_dim)
        keys, values = (jnp.concatenate(own, axis=1) for own in (state.own_keys, state.own_values))
        keys, values = (x.reshape(*self.anchors.shape, *x.shape[1:]) for x in (keys, values))
        scores = [
            jnp.einsum("sawhgd,sthd->sawhgt", grouped, state.keys, precision="highest"),
            jnp.einsum("sawhgd,sathd->sawhgt", grouped, keys, precision="highest"),
        ]
        tokens = state.keys.shape[1]
        visible = self._visible(tokens, keys.shape[2], config.window)[:, :, :, None, None]
        weights = jax.nn.softmax(config.scale * jnp.concatenate(scores, axis=-1), where=visible)
        out = jnp.einsum("sawhgt,sthd->sawhgd", weights[..., :tokens], state.values, precision="highest")
        out += jnp.einsum("sawhgt,sathd->sawhgd", weights[..., tokens:], values, precision="highest")
        return out.reshape(*q.shape[:3], -1), state

    def recur(self, config: GdnConfig, params: GdnParams, inputs: GdnInputs, state: None) -> tuple[Array, None]:
        raise TypeError("a drafter's layers must have attention, not GDN")

    def _visible(self, tokens: int, own: int, window: int | None) -> Bool[Array, "sequences anchors width tokens+own"]:
        anchors, rows = self.anchors[..., None, None], self.rows[..., None, None]
        offsets, own_offsets = (self.offset + jnp.arange(self.width))[:, None], jnp.arange(own)
        reach = window or jnp.inf
        past = (jnp.arange(tokens) < anchors) & (anchors + offsets - jnp.arange(tokens) < reach)
        near = own_offsets <= offsets if self.causal else own_offsets < rows
        near = jnp.broadcast_to(near & (offsets - own_offsets < reach), (*past.shape[:-1], own))
        return jnp.concatenate([past, near], axis=-1)
