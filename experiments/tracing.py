"""trace=true"""

from pathlib import Path

import jax
import numpy as np

from experiments.config import Config
from experiments.engines import load_engine
from research.engine.batch import pack
from research.engine.step import State
from research.measure.depth import lay_out, random_pools

_WARMUP = 3


def save_trace(config: Config, folder: Path) -> Path:
    """One decode step at the config's lengths, compiled and warm. Returns the file that Perfetto opens."""
    lengths = config.sequence_lengths()
    engine, rng = load_engine(config, lengths), np.random.default_rng(config.seed)
    spans, pages, table_pages = lay_out(engine, lengths, rng)
    batch = pack(spans, 1, table_pages)
    batch.tokens[: len(spans), 0] = rng.integers(engine.model.config.vocab, size=len(spans))  # for the experts' sake
    engine.free_pool()
    state = State.of(random_pools(engine.layouts, pages, max(engine.max_requests, len(lengths)), config.seed))
    for _ in range(_WARMUP):
        _, state = jax.block_until_ready(engine.step(engine.weights, state, batch))
    with jax.profiler.trace(folder, create_perfetto_trace=True), jax.profiler.StepTraceAnnotation("decode step"):
        jax.block_until_ready(engine.step(engine.weights, state, batch))
    return max(folder.rglob("perfetto_trace.json.gz"))
