"""Drafts by copying what followed the sequence's last tokens when they came before."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from models.drafters.interface import Drafter, Drafts, Pages, Round
from pallas_kernels.errors import InputError


class NGram(Drafter):
    """The longest match wins, and of those the latest. One of fewer than `shortest` tokens gives no drafts."""

    def __init__(self, shortest: int = 2, longest: int = 16) -> None:
        if not (type(shortest) is type(longest) is int and 1 <= shortest <= longest <= 64):
            raise InputError(f"an n-gram match cannot be {shortest!r} to {longest!r} tokens; give a range in 1 to 64")
        self.shortest, self.longest = shortest, longest

    @property
    def name(self) -> str:
        return "ngram"

    @property
    def draft_len(self) -> int:
        return 7

    def draft(self, round: Round, pages: Pages) -> tuple[Drafts, Pages]:
        def copy(tokens: Int[Array, " capacity"], anchor: Int[Array, ""]) -> Drafts:
            padded, ends = jnp.pad(tokens, (self.longest, 0), constant_values=-1), jnp.arange(len(tokens))
            matching, matched = ends < anchor, jnp.zeros_like(ends)
            for back in range(self.longest):
                earlier = padded[self.longest - back :][: len(tokens)]
                matching &= (earlier == padded[self.longest + anchor - back]) & (earlier >= 0)
                matched += matching
            length, end = jnp.divmod((matched * len(tokens) + ends).max(), len(tokens))
            # A copy that reaches the anchor goes on with its own drafts.
            source = end + 1 + jnp.arange(round.length) % jnp.maximum(anchor - end, 1)
            return Drafts(tokens[source], jnp.where(length >= self.shortest, round.length, 0))

        return jax.vmap(copy)(round.history(), round.position), pages
