"""experiment=decode"""

import dataclasses

import jax.numpy as jnp

from experiments.config import Config, describe_lengths
from experiments.engines import describe, load_engine
from research.measure.attention import Workload
from research.measure.roofline import roofline_fraction
from research.measure.step import time_decode
from research.results import Row


def run(config: Config) -> list[Row]:
    """Wall time of the whole model's decode step, with `batch` sequences of `context` tokens."""
    lengths = config.sequence_lengths()
    engine = load_engine(config)
    timing = time_decode(engine, lengths, seed=config.seed)
    seconds, moved = timing.ms_per_step / 1e3, timing.bytes_per_step
    mixers = [layer.mixer for layer in engine.model.config.layers]
    flops = sum(Workload(lengths, heads=m.heads, head_dim=m.head_dim, window=m.window).flops for m in mixers)
    flops += 2 * len(lengths) * timing.weight_bytes // jnp.dtype(engine.dtype).itemsize
    return [
        {
            **describe(engine),
            **describe_lengths(lengths),
            **dataclasses.asdict(timing),
            "bytes": moved,
            "flops": flops,
            "tb_per_s": moved / seconds / 1e12,
            "roofline_fraction": roofline_fraction(seconds, bytes=moved, flops=flops),
        }
    ]
