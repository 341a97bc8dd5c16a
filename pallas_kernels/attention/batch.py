"""Which rows a step computes, and where their sequences live."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

VERIFY_WIDTH = 16
"""The most rows in a span of decode or verify. Wider spans are prefill."""

type Rows = Float[Array, "spans width heads dim"]


class Batch(NamedTuple):
    """Spans of consecutive rows of one sequence each.

    Row `i` of span `s` is live if `i < rows[s]`. It sits at position `starts[s] + i` and sees the keys up to its
    own. Decode has one row per span and verify a few; a prompt is one span or several with the same page table.
    Table entries past a span's last row are never read.
    """

    tables: Int32[Array, "spans pages"]
    starts: Int32[Array, " spans"]
    rows: Int32[Array, " spans"]
    slots: Int32[Array, " spans"] | None = None
    """Where each span's sequence has its 16-bit tokens, if the format keeps any."""


def at_width(width: int, attend: Callable[[Rows, Batch], Rows], q: Rows, batch: Batch, causal: bool = True) -> Rows:
    """Runs `attend` on the spans cut, or padded, to exactly `width` rows.

    If not `causal`, a piece sees the keys of the later ones, so its `rows` count to the span's end, past its own.
    """
    spans, given, *rest = q.shape
    pieces = -(-given // width)
    q = jnp.pad(q, [(0, 0), (0, pieces * width - given), (0, 0), (0, 0)]).reshape(spans * pieces, width, *rest)
    if pieces > 1:
        ahead = width * jnp.arange(pieces)
        starts = batch.starts[:, None] + ahead
        rows = jnp.clip(batch.rows[:, None] - ahead, 0, width if causal else given)
        slots = None if batch.slots is None else jnp.repeat(batch.slots, pieces)
        batch = Batch(jnp.repeat(batch.tables, pieces, axis=0), starts.ravel(), rows.ravel(), slots)
    out = attend(q, batch)
    return out.reshape(spans, pieces * width, *out.shape[2:])[:, :given]
