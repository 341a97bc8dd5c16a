"""DFlash2's selector, which picks among each row's likeliest tokens by how well they follow the token before."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from models.blocks import Builder
from models.context import Context
from models.drafters.config import DFlash2Config
from models.drafters.interface import Drafts, Proposal, Round
from pallas_kernels.matmul import Matmul

_FUSED_ROWS = 8  # XLA's GPU compiler takes time exponential in the length of a fused chain of lookups.


class Selector(nnx.Module):
    def __init__(self, config: DFlash2Config, build: Builder) -> None:
        self.candidates = config.candidates
        self.projection = build.linear(build.hidden, config.selector_rank)
        self.predecessors = build.matrices(build.config.vocab, config.selector_rank)
        self.successors = build.matrices(build.config.vocab, config.selector_rank)

    def affinities(
        self,
        hidden: Float[Array, "*rows hidden"],
        previous: Int[Array, "*rows previous"],
        candidates: Int[Array, "*rows candidates"],
        matmul: Matmul,
    ) -> Float32[Array, "*rows previous candidates"]:
        """What is added to a candidate's logit, for each token that may come before it."""
        left = self.predecessors[previous] * self.projection(hidden, matmul, dtype=jnp.float32)[..., None, :]
        return (left[..., None, :] * self.successors[candidates][..., None, :, :]).sum(-1)

    def __call__(
        self,
        hidden: Float[Array, "spans width hidden"],
        logits: Float32[Array, "spans width vocab"],
        round: Round,
        context: Context,
    ) -> Drafts:
        """Row 0 is the anchor's. All pairs of neighbours are scored at once, so the walk along them only looks up."""
        top, candidates = lax.top_k(logits, self.candidates)
        previous = jnp.roll(candidates.at[:, 0].set(round.anchor[:, None]), 1, axis=1)
        affinities = context.rowwise(partial(self.affinities, matmul=context.matmul), hidden, previous, candidates)
        scores, candidates = (top[:, :, None] + affinities)[:, 1:], candidates[:, 1:]
        if round.temperature is None or round.keys is None:
            return Drafts(_pick(candidates, _walk(scores.argmax(-1))[:, 1:]))

        temperature = round.temperature[:, None, None, None]
        tempered = (scores - scores.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)
        # A row's noise serves all its predecessors, of which the path takes one.
        noise = jax.vmap(lambda key: jax.random.gumbel(key, (round.length, 1, self.candidates)))(round.keys)
        path = _walk(jnp.where(temperature > 0, tempered + noise, scores).argmax(-1))
        drawn = jax.nn.softmax(jnp.take_along_axis(tempered, path[:, :-1, None, None], axis=2)[:, :, 0])
        probabilities = jnp.where(temperature[..., 0] > 0, drawn, jax.nn.one_hot(path[:, 1:], self.candidates))
        return Drafts(_pick(candidates, path[:, 1:]), proposal=Proposal(candidates, probabilities))


def _walk(choices: Int[Array, "spans length previous"]) -> Int[Array, "spans length+1"]:
    """Which candidate each row takes, after a 0 for the anchor. `choices` has its choice after each predecessor."""
    path = [jnp.zeros(len(choices), choices.dtype)]
    for row in range(choices.shape[1]):
        if row and row % _FUSED_ROWS == 0:
            path = lax.optimization_barrier(path)
        path.append(_pick(choices[:, row], path[-1]))
    return jnp.stack(path, axis=1)


def _pick(options: Int[Array, "*rows options"], index: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
    return jnp.take_along_axis(options, index[..., None], axis=-1, mode="promise_in_bounds")[..., 0]
