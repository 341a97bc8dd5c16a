"""The input of a step, and how the host lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pallas_kernels.attention import Batch
from research.engine.sampling import Sampling, SamplingRows

SPAN_ROWS = 16
"""The width of a step that is not plain decode."""
PREFILL_SPANS = 32
"""The spans in a full chunk of the default size."""
SLOTS = 256
"""The most requests that run at once. Each has a slot in the state for its latest token."""
NO_SLOT = SLOTS
LATEST = -1
"""Stands for the token last sampled into the span's slot, which the host may not have seen yet."""


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence. With a slot, the token that follows them is sampled into it."""

    tokens: Sequence[int]
    start: int
    pages: Int[np.ndarray, " pages"]
    slot: int = NO_SLOT
    sampling: Sampling = field(default_factory=Sampling)


class StepBatch(NamedTuple):
    tokens: Int[np.ndarray, "spans width"]
    spans: Batch
    slots: Int[np.ndarray, " spans"]
    sampling: SamplingRows | None


def pack(spans: Sequence[Span], width: int, table_pages: int) -> StepBatch:
    """Pads to one of a few span counts, since each shape compiles once. Lengths and pages are only data."""
    count = 1 << (len(spans) - 1).bit_length()
    if width > 1:
        count = 4 if count <= 4 else max(count, PREFILL_SPANS)
    spans = [*spans, *[Span((), 0, np.empty(0, np.int32))] * (count - len(spans))]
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
    return StepBatch(tokens, Batch(**fields), slots, SamplingRows.stack([span.sampling for span in spans]))
