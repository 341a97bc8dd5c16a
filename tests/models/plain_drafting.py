"""Runs a drafter with no engine: its keys and values lie in plain arrays, by position."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from models.context import Cacheless
from models.drafters import Round, Seen
from pallas_kernels.matmul import XLA


@dataclass(frozen=True)
class Plain:
    start: jax.Array | int
    spans: int
    width: int
    causal: bool = True
    matmul = XLA

    @property
    def positions(self):
        return jnp.broadcast_to(self.start + jnp.arange(self.width), (self.spans, self.width))

    @property
    def live(self):
        return jnp.ones((self.spans, self.width), bool)

    def rowwise(self, function, *arrays):
        return function(*arrays)

    def append(self, config, heads, norm, state):
        return self.attend(config, heads, norm, state)[1]

    def attend(self, config, heads, norm, state):
        if config.latent:
            q, k = heads.split_latent(config.latent)
            v = k
        else:
            q, k, v = heads.split(config.kv_heads, norm)
        state = jax.lax.dynamic_update_slice_in_dim(state, jnp.stack([k, v]), self.start, axis=2)
        keys, values = jnp.repeat(state, config.heads // config.kv_heads, axis=3)
        own, other = self.positions[0, :, None], jnp.arange(state.shape[2])
        visible = other <= (own if self.causal else own[-1])
        if config.window:
            visible &= abs(own - other) < config.window
        weights = jax.nn.softmax(config.scale * jnp.einsum("sqhd,skhd->shqk", q, keys), where=visible)
        return jnp.einsum("shqk,skhd->sqhd", weights, values[..., : config.latent]), state


def begin_round(decoder, drafter, ids, anchor, length, temperature=None, keys=None):
    """The round and the pages after the drafter has observed `ids` [spans, tokens], which `anchor` follows."""
    spans, tokens = ids.shape
    x, hidden = decoder.vocabulary.embed(ids), []
    for layer in decoder.layers:
        hidden.append(x := layer(x, None, Cacheless(Plain(0, spans, tokens).positions))[0])
    following = jnp.column_stack([ids[:, 1:], anchor])
    seen = Seen(following, tuple(hidden[tap] for tap in drafter.taps), decoder.vocabulary, Plain(0, spans, tokens))
    pages = tuple(jnp.full((2, spans, tokens + 16, a.kv_heads, a.head_dim), 9.0) for a in drafter.attention)
    notes, pages = drafter.observe(seen, pages)

    def context(offset, width, causal=True):
        return Plain(tokens + offset, spans, width, causal)

    note, position = None if notes is None else notes[:, -1], jnp.full(spans, tokens)
    return Round(length, anchor, position, note, temperature, keys, decoder.vocabulary, None, context), pages


@jax.jit(static_argnums=4)
def drafted(decoder, drafter, ids, anchor, length):
    """A greedy round's drafts [spans, length], and the drafter's logits for each."""
    round, pages = begin_round(decoder, drafter, ids, anchor, length)
    logits = drafter.unroll(round, pages)[1] if drafter.name == "mtp" else drafter.block(round, pages)[1][:, 1:]
    return drafter.draft(round, pages)[0].tokens, logits
