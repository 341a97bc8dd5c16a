"""experiment=concurrency"""

import dataclasses

from experiments.config import Config, describe_lengths, doubling
from experiments.engines import describe, load_engine, require_positions
from pallas_kernels.errors import InputError
from research import Engine
from research.measure.experts import served_experts
from research.measure.roofline import roofline_fraction
from research.measure.serving import time_requests
from research.measure.work import step_bytes, step_flops
from research.results import Row


def run(config: Config) -> list[Row]:
    """Whole requests sent together: 1, 2, 4 and so on up to `batch` prompts of `context` tokens."""
    if config.lengths is not None:
        raise InputError("concurrency takes no lengths; give context, the prompts' length, and batch, the most at once")
    held = config.context + config.max_new_tokens - 1
    require_positions(config, held)
    engine = load_engine(config, [held] * config.batch)
    return [_measure(engine, (config.context,) * count, config) for count in doubling(1, config.batch)]


def _measure(engine: Engine, prompts: tuple[int, ...], config: Config) -> Row:
    timing = time_requests(engine, prompts, config.max_new_tokens, seed=config.seed)
    row = {
        **describe(engine, batch=min(len(prompts), engine.max_requests)),
        **describe_lengths(prompts),
        **dataclasses.asdict(timing),
    }
    row |= {"chunk": engine.chunk, "max_tokens": engine.max_tokens, "new_tokens": config.max_new_tokens}
    together = len(prompts) <= engine.max_requests and config.max_tokens is None  # A smaller pool may not hold all.
    if timing.ms_per_step is None or not together or engine.drafter is not None:  # A round is not a step's work.
        return row
    halfway = [prompt + config.max_new_tokens // 2 for prompt in prompts]
    if experts := served_experts(engine, prompts, config.max_new_tokens, config.seed):
        row["experts_touched"] = experts
    work = {"bytes": step_bytes(engine, halfway, experts), "flops": step_flops(engine, halfway)}
    return {**row, **work, "roofline_fraction": roofline_fraction(timing.ms_per_step / 1e3, **work)}
