"""Timing a step at depth with no prefill: sequences on shuffled pages of random codes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import PagedCache, PageLayout
from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.batch import LATEST, SLOTS, Span
from research.engine.pages import pages_for
from research.engine.sampling import require_count
from research.engine.states import Layout, Pool, empty_pool
from research.engine.step import Outputs, State, Weights


class Pace(NamedTuple):
    ms: float
    """The median."""
    spread_ms: float
    """The interquartile range."""
    compile_s: float
    """What the first step took beyond the median."""


def lay_out(engine: Engine, lengths: Sequence[int], rng: np.random.Generator) -> tuple[list[Span], int, int]:
    """A span on each sequence's last position, the pages of a pool that holds them, and those of a page table."""
    for length in lengths:
        require_count("context", length)
    if not 1 <= len(lengths) <= SLOTS:
        raise InputError(f"a step runs 1 to {SLOTS} sequences, not {len(lengths)}")
    pages = engine.memory.require(lengths)
    if len(lengths) <= engine.max_requests:  # The engine's own size shares its compiled step. More states may not fit.
        pages = max(pages, engine.pages)
    counts, hybrid = [pages_for(length, engine.page_size) for length in lengths], engine.state_bytes_per_sequence > 0
    tables = np.split(rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
    spans = [Span([LATEST], lengths[i] - 1, table, i, state=i if hybrid else None) for i, table in enumerate(tables)]
    return spans, pages, max(*counts, engine.table_pages)


def random_pools(layouts: Sequence[Layout], pages: int, slots: int, seed: int) -> list[Pool]:
    """Like layers get copies of one pool. It is drawn first, when the others' room is free for its temporaries.

    GDN states start at zero, and the steps fill them.
    """
    drawn = {
        layout: jax.block_until_ready(PagedCache.random(layout, pages, jax.random.key(seed), slots))
        for layout in dict.fromkeys(layouts)
        if isinstance(layout, PageLayout)
    }
    pools = [
        drawn[layout] if isinstance(layout, PageLayout) else empty_pool(layout, pages, slots) for layout in layouts
    ]
    return [
        jax.tree.map(jnp.copy, pool) if layout in drawn and layout in layouts[:index] else pool
        for index, (layout, pool) in enumerate(zip(layouts, pools, strict=True))
    ]


def time_steps(
    step: Callable[..., tuple[Outputs, State]],
    weights: Weights,
    state: State,
    next_batch: Callable[[], Any],
    steps: int,
    warmup: int,
) -> tuple[Pace, State]:
    """As in `generate`, the host packs each batch and reads one step behind.

    The host wakes some tenths of a millisecond early or late for a read. So a sample is the mean of a quarter of the
    steps in a row.
    """
    jax.block_until_ready((weights, state))
    start = time.perf_counter()
    unread, state = jax.block_until_ready(step(weights, state, next_batch()))
    first = time.perf_counter() - start
    reads = []
    for _ in range(warmup + steps + 1):
        outputs, state = step(weights, state, next_batch())
        outputs.tokens.copy_to_host_async()
        unread.tokens.tolist()
        reads.append(time.perf_counter())
        unread = outputs
    jax.block_until_ready(state)
    run, times = max(steps // 4, 1), np.array(reads[warmup:])
    low, median, high = map(float, np.percentile((times[run:] - times[:-run]) / run, [25, 50, 75]))
    return Pace(1e3 * median, 1e3 * (high - low), max(first - median, 0.0)), state
