"""Which drafts stand. The answer has the target's own distribution, whatever the drafter says."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from models.drafters import Proposal
from research.engine.sampling import SamplingRows, position_keys, sample, shaped

type Rule = Callable[[Array, Array, SamplingRows | None, Array, Proposal | None], Array]
"""The signature of `judge`."""

NO_DRAFT = -1
DRAFTER_NOISE, _ACCEPTANCE_NOISE = 1, 2  # Streams beside a position's own, which draws its token.


def judge(
    logits: Float[Array, "rows vocab"],
    positions: Int[Array, " rows"],
    sampling: SamplingRows | None,
    drafts: Int[Array, " rows"],
    proposal: Proposal | None,
) -> Int[Array, " rows"]:
    """The token that follows each row. The row's draft is accepted if it is that token.

    A draft that was not drawn at random meets the very token that plain decoding would draw. One drawn from `q` stands
    with probability `min(1, p / q)`, and otherwise gives way to a draw from `max(p - q, 0)`.
    """
    if sampling is None or proposal is None:
        return sample(logits, positions, sampling)
    row, (candidates, q) = jnp.arange(len(logits)), proposal
    drafted = jnp.where(candidates == drafts[:, None], q, 0).sum(axis=-1)
    drawn = (drafts != NO_DRAFT) & (drafted > 0)
    p, keys = jax.nn.softmax(shaped(logits, sampling)), position_keys(sampling, positions)
    chance = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, _ACCEPTANCE_NOISE)))(keys)
    excess = jnp.maximum(p.at[row[:, None], candidates].add(-q), 0)
    # Where p and q differ only by rounding, there may be no excess to draw from.
    other = jnp.where((drawn & excess.any(axis=-1))[:, None], excess, p)
    token = jnp.where(
        drawn & (chance * drafted < p[row, drafts]), drafts, jax.vmap(jax.random.categorical)(keys, jnp.log(other))
    )
    return jnp.where(sampling.temperature > 0, token, jnp.argmax(logits, axis=-1))


def leading(flags: Bool[Array, "spans length"]) -> Int[Array, " spans"]:
    """How many are true before the first that is false."""
    return jnp.min(jnp.where(flags, flags.shape[1], jnp.arange(flags.shape[1])), axis=1, initial=flags.shape[1])
