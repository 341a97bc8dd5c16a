"""Wall time of the engine's decode step at a given depth, host included."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import PagedCache, PageLayout
from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.batch import LATEST, SLOTS, Span, pack
from research.engine.pages import pages_for
from research.engine.sampling import require_count
from research.engine.step import State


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

    @property
    def bytes_per_step(self) -> int:
        """What a step must read."""
        return self.weight_bytes + self.kv_bytes


def time_decode(
    engine: Engine, context: int | Sequence[int], batch: int = 1, *, steps: int = 32, warmup: int = 4, seed: int = 0
) -> StepTiming:
    """Times greedy decode for `batch` sequences of `context` tokens, or `batch` of each of several lengths.

    The engine's pool gives way to one filled with random codes on shuffled pages, so nothing is prefilled. Every
    step writes each sequence's last position again, which holds the depth still. As in `generate`, the host packs
    each batch and reads tokens one step behind; a sample is the time from one read to the next.
    """
    for name, value, least in (("batch", batch, 1), ("steps", steps, 1), ("warmup", warmup, 1), ("seed", seed, 0)):
        require_count(name, value, least)
    lengths = (list(context) if isinstance(context, Sequence) else [context]) * batch
    for length in lengths:
        require_count("context", length)
    if not 1 <= len(lengths) <= SLOTS:
        raise InputError(f"a step runs 1 to {SLOTS} sequences, not {len(lengths)}")

    pages = max(engine.memory.require(lengths), engine.pages)
    counts = [pages_for(length, engine.page_size) for length in lengths]
    tables = np.split(np.random.default_rng(seed).permutation(sum(counts)), np.cumsum(counts)[:-1])
    spans = [Span([LATEST], lengths[slot] - 1, table, slot) for slot, table in enumerate(tables)]
    table_pages = max(*counts, engine.table_pages)
    engine.free_pool()
    state = _random_state(engine.layouts, pages, seed)
    jax.block_until_ready((engine.weights, state))

    start = time.perf_counter()
    unread, state = jax.block_until_ready(engine.step(engine.weights, state, pack(spans, 1, table_pages)))
    first = time.perf_counter() - start
    reads = []
    for _ in range(warmup + steps + 1):
        outputs, state = engine.step(engine.weights, state, pack(spans, 1, table_pages))
        outputs.tokens.copy_to_host_async()
        unread.tokens.tolist()
        reads.append(time.perf_counter())
        unread = outputs
    jax.block_until_ready(state)

    low, median, high = map(float, np.percentile(np.diff(reads[warmup:]), [25, 50, 75]))
    return StepTiming(
        ms_per_step=1e3 * median,
        spread_ms=1e3 * (high - low),
        compile_s=max(first - median, 0.0),
        tokens_per_s=len(lengths) / median,
        weight_bytes=weight_bytes(engine),
        kv_bytes=kv_bytes(engine, lengths),
    )


def _random_state(layouts: Sequence[PageLayout], pages: int, seed: int) -> State:
    """Like layers get copies of one pool. It is drawn first, when the others' room is free for its temporaries."""
    drawn = {
        layout: jax.block_until_ready(PagedCache.random(layout, pages, jax.random.key(seed)))
        for layout in dict.fromkeys(layouts)
    }
    return State.of(
        jax.tree.map(jnp.copy, drawn[layout]) if layout in layouts[:index] else drawn[layout]
        for index, layout in enumerate(layouts)
    )


def step_flops(engine: Engine, lengths: Sequence[int]) -> int:
    """Of one decode step: the matrix products, and attention over the tokens that each layer sees."""
    mixers = [layer.mixer for layer in engine.model.config.layers]
    attention = sum(4 * m.heads * m.head_dim * min(length, m.window or length) for m in mixers for length in lengths)
    return attention + 2 * len(lengths) * weight_bytes(engine) // jnp.dtype(engine.dtype).itemsize


def weight_bytes(engine: Engine) -> int:
    """All weights but an untied embedding, of which a step reads only a row per sequence."""
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(engine.weights))
    return total if engine.model.config.tied else total - engine.model.decoder.vocabulary.embedding.embedding.nbytes


def kv_bytes(engine: Engine, lengths: Sequence[int]) -> int:
    """The codes and scales of the tokens that each layer sees, without padding."""
    total = 0
    for layer, layout in zip(engine.model.config.layers, engine.layouts, strict=True):
        tokens = sum(min(length, layer.mixer.window or length) for length in lengths)
        total += tokens * layout.kv_heads * layout.format.bytes_per_token(layout.head_dim)
    return total
