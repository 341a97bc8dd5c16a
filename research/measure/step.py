"""Wall time of the engine's decode step at a given depth, host included."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import PagedCache, PageLayout
from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.batch import LATEST, SLOTS, Span, StepBatch, pack
from research.engine.pages import pages_for
from research.engine.sampling import require_count
from research.engine.states import Layout, empty_pool
from research.engine.step import State
from research.measure.experts import ExpertCounter, has_experts
from research.measure.work import kv_bytes, state_traffic_bytes, weight_bytes

_COUNTED_STEPS = 8


@dataclass(frozen=True)
class StepTiming:
    ms_per_step: float
    """The median."""
    spread_ms: float
    """The interquartile range."""
    compile_s: float
    """What the first step took beyond the median."""
    tokens_per_s: float
    weight_bytes: int
    kv_bytes: int
    state_traffic_bytes: int | None
    """GDN states, read and written. None for a model without them."""
    experts_touched: float | None
    """The routed experts that a step reads, in the mean MoE layer. None for a model without them."""

    @property
    def bytes_per_step(self) -> int:
        """What a step must read and write."""
        return self.weight_bytes + self.kv_bytes + (self.state_traffic_bytes or 0)


def time_decode(
    engine: Engine, context: int | Sequence[int], batch: int = 1, *, steps: int = 32, warmup: int = 4, seed: int = 0
) -> StepTiming:
    """Times greedy decode for `batch` sequences of `context` tokens, or `batch` of each of several lengths.

    The engine's pool gives way to one filled with random codes on shuffled pages, so nothing is prefilled. Every
    step writes each sequence's last position again, which holds the depth still. As in `generate`, the host packs
    each batch and reads tokens one step behind; a sample is the time from one read to the next.

    Random weights may settle on one token for all sequences, which would touch too few experts. So a model with experts
    is fed distinct random tokens, new at every step, and some further steps count the experts that they touch.
    """
    for name, value, least in (("batch", batch, 1), ("steps", steps, 1), ("warmup", warmup, 1), ("seed", seed, 0)):
        require_count(name, value, least)
    lengths = (list(context) if isinstance(context, Sequence) else [context]) * batch
    for length in lengths:
        require_count("context", length)
    if not 1 <= len(lengths) <= SLOTS:
        raise InputError(f"a step runs 1 to {SLOTS} sequences, not {len(lengths)}")

    pages = engine.memory.require(lengths)
    if len(lengths) <= engine.max_requests:  # The engine's own size shares its compiled step. More states may not fit.
        pages = max(pages, engine.pages)
    counts = [pages_for(length, engine.page_size) for length in lengths]
    rng, hybrid, routed = np.random.default_rng(seed), engine.state_bytes_per_sequence > 0, has_experts(engine)
    tables = np.split(rng.permutation(sum(counts)), np.cumsum(counts)[:-1])
    spans = [Span([LATEST], lengths[i] - 1, table, i, state=i if hybrid else None) for i, table in enumerate(tables)]
    table_pages = max(*counts, engine.table_pages)
    vocabulary = itertools.cycle(rng.permutation(engine.model.config.vocab).tolist() if routed else ())

    def next_batch() -> StepBatch:
        packed = pack(spans, 1, table_pages)
        if routed:
            packed.tokens[: len(spans), 0] = list(itertools.islice(vocabulary, len(spans)))
        return packed

    engine.free_pool()
    state = _random_state(engine.layouts, pages, max(engine.max_requests, len(lengths)), seed)
    jax.block_until_ready((engine.weights, state))

    start = time.perf_counter()
    unread, state = jax.block_until_ready(engine.step(engine.weights, state, next_batch()))
    first = time.perf_counter() - start
    reads = []
    for _ in range(warmup + steps + 1):
        outputs, state = engine.step(engine.weights, state, next_batch())
        outputs.tokens.copy_to_host_async()
        unread.tokens.tolist()
        reads.append(time.perf_counter())
        unread = outputs
    jax.block_until_ready(state)

    experts = None
    if routed:
        counter = ExpertCounter(engine)
        for _ in range(_COUNTED_STEPS):
            _, state = counter(engine.weights, state, next_batch())
        experts = counter.mean

    low, median, high = map(float, np.percentile(np.diff(reads[warmup:]), [25, 50, 75]))
    return StepTiming(
        ms_per_step=1e3 * median,
        spread_ms=1e3 * (high - low),
        compile_s=max(first - median, 0.0),
        tokens_per_s=len(lengths) / median,
        weight_bytes=weight_bytes(engine, experts),
        kv_bytes=kv_bytes(engine, lengths),
        state_traffic_bytes=state_traffic_bytes(engine, len(lengths)) or None,
        experts_touched=experts,
    )


def _random_state(layouts: Sequence[Layout], pages: int, slots: int, seed: int) -> State:
    """Like layers get copies of one pool. It is drawn first, when the others' room is free for its temporaries.

    GDN states start at zero, and the steps fill them.
    """
    drawn = {
        layout: jax.block_until_ready(PagedCache.random(layout, pages, jax.random.key(seed)))
        for layout in dict.fromkeys(layouts)
        if isinstance(layout, PageLayout)
    }
    pools = [
        drawn[layout] if isinstance(layout, PageLayout) else empty_pool(layout, pages, slots) for layout in layouts
    ]
    return State.of(
        jax.tree.map(jnp.copy, pool) if layout in drawn and layout in layouts[:index] else pool
        for index, (layout, pool) in enumerate(zip(layouts, pools, strict=True))
    )
