"""What the device keeps for a drafter."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.attention import Batch, PagedCache, PageLayout


class DraftPool(NamedTuple):
    """More of each page, so it is shared, saved and freed with the target's keys and values."""

    tokens: Int[Array, "pages page_size"]
    caches: tuple[PagedCache, ...]

    def with_tokens(self, tokens: Int[Array, "spans width"], spans: Batch) -> Self:
        row = jnp.arange(tokens.shape[1])
        index, place = jnp.divmod(spans.starts[:, None] + row, self.tokens.shape[1])
        pages = jnp.take_along_axis(spans.tables, index, axis=1, mode="clip")
        pages = jnp.where(row < spans.rows[:, None], pages, len(self.tokens))
        return self._replace(tokens=self.tokens.at[pages, place].set(tokens, mode="drop"))

    def history(self, spans: Batch, anchor: Int[Array, " spans"]) -> Int[Array, "spans capacity"]:
        """The tokens before each span, then its anchor, then -1."""
        tokens = self.tokens[spans.tables].reshape(len(anchor), -1)
        ahead = jnp.arange(tokens.shape[1]) - spans.starts[:, None]
        return jnp.where(ahead < 0, tokens, jnp.where(ahead == 0, anchor[:, None], -1))


class Progress(NamedTuple):
    """For each slot. The host runs a round ahead, so only the device knows how far a sequence has come."""

    position: Int[Array, " slots"]
    """Of the latest token."""
    note: Float[Array, "slots hidden"]
    """The drafter's, for the row before it."""


@dataclass(frozen=True)
class DraftLayout:
    page_size: int
    caches: tuple[PageLayout, ...]
    hidden: int
    dtype: str

    @property
    def page_bytes(self) -> int:
        return 4 * self.page_size + sum(layout.page_bytes for layout in self.caches)

    @property
    def slot_bytes(self) -> int:
        return 4 + self.hidden * jnp.dtype(self.dtype).itemsize

    def empty(self, pages: int, slots: int) -> tuple[DraftPool, Progress]:
        caches = tuple(PagedCache.empty(layout, pages) for layout in self.caches)
        progress = Progress(jnp.zeros(slots, jnp.int32), jnp.zeros((slots, self.hidden), self.dtype))
        return DraftPool(jnp.zeros((pages, self.page_size), jnp.int32), caches), progress
