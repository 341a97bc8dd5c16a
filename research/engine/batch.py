"""The input of a step, and how the host lays it out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from pallas_kernels.attention import Batch
from research.engine.sampling import Sampling, SamplingRows

SPAN_ROWS = 16
"""The width of a prompt's spans, unless the attention kernel prefers wider ones."""
PREFILL_ROWS = 512
"""The fewest rows of a prefill step, with its padding, but for one of up to four narrow spans."""
SLOTS = 256
"""The most requests that run at once. Each has a slot in the state, for its latest token and its GDN states."""
NO_SLOT = SLOTS
LATEST = -1
"""Stands for the token last sampled into the span's slot, which the host may not have seen yet."""
LATEST_UNLESS_END = -2
"""The same, but if that was an end token the device leaves the span out."""


class Span(NamedTuple):
    """Consecutive tokens of one sequence. With a slot, the token that follows them is sampled into it."""

    tokens: Sequence[int]
    start: int
    pages: Int[np.ndarray, " pages"]
    slot: int = NO_SLOT
    sampling: Sampling = Sampling()
    state: int | None = None
    """The slot of the sequence's GDN states and 16-bit tokens. With either, every span needs one."""
    prefill: bool = False
    """Whether GDN takes the rows in chunks, or else token by token. The two round differently."""
    following: int = LATEST
    """For a drafter, the token after the span."""
    stop: int = 0
    """In a round or a burst, the position before which its rows must end."""


class StateRows(NamedTuple):
    """`Span.state` and `Span.prefill` of a batch's spans. A decode step has None for the second."""

    slots: Int[Array, " spans"]
    prefill: Bool[Array, " spans"] | None


class StepBatch(NamedTuple):
    tokens: Int[np.ndarray, "spans width"]
    spans: Batch
    slots: Int[np.ndarray, " spans"]
    sampling: SamplingRows | None
    states: StateRows | None = None
    stops: Int[np.ndarray, " spans"] | None = None
    """Only a burst has them."""

    @property
    def shape(self) -> tuple[object, ...]:
        """Batches of one engine that agree in this share a compiled step."""
        return self.tokens.shape, self.sampling and self.sampling.cuts is None


def padded_spans(count: int, width: int) -> int:
    """One of a few span counts, since each shape compiles once."""
    power = 1 << (count - 1).bit_length()
    return power if width == 1 else 4 if power <= 4 else max(power, PREFILL_ROWS // width)


def pack(spans: Sequence[Span], width: int, table_pages: int) -> StepBatch:
    """Lengths and pages are only data, so a growing context keeps the batch's shape."""
    count = padded_spans(len(spans), width)
    spans = [*spans, *[Span((), 0, np.empty(0, np.int32), state=0)] * (count - len(spans))]
    tokens, tables = np.zeros((count, width), np.int32), np.zeros((count, table_pages), np.int32)
    for i, span in enumerate(spans):
        tokens[i, : len(span.tokens)] = span.tokens
        tables[i, : len(span.pages)] = span.pages
    fields: dict[str, Any] = {  # They stay on the host until the step is dispatched.
        "tables": tables,
        "starts": np.array([span.start for span in spans], np.int32),
        "rows": np.array([len(span.tokens) for span in spans], np.int32),
    }
    slots = np.array([span.slot for span in spans], np.int32)
    states = None if spans[0].state is None else _state_rows(spans, width)
    stops = np.array([span.stop for span in spans], np.int32) if spans[0].stop else None
    sampling = SamplingRows.stack([span.sampling for span in spans])
    return StepBatch(tokens, Batch(**fields), slots, sampling, states, stops)


def _state_rows(spans: Sequence[Span], width: int) -> StateRows:
    prefill = np.array([span.prefill for span in spans])
    fields: dict[str, Any] = {
        "slots": np.array([span.state for span in spans], np.int32),
        "prefill": prefill if width > 1 or prefill.any() else None,
    }
    return StateRows(**fields)
