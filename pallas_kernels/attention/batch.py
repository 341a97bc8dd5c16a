"""Which rows a step computes, and where their sequences live."""

from typing import NamedTuple

from jaxtyping import Array, Int32

MAX_WIDTH = 16


class Batch(NamedTuple):
    """Spans of up to 16 consecutive rows of one sequence each.

    Row `i` of span `s` is live if `i < rows[s]`. It sits at position `starts[s] + i` and sees the keys up to its
    own. Decode has one row per span and verify a few; a prompt is several spans with the same page table.
    Table entries past a span's last row are never read.
    """

    tables: Int32[Array, "spans pages"]
    starts: Int32[Array, " spans"]
    rows: Int32[Array, " spans"]
