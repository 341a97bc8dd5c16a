"""experiment=decode"""

import dataclasses

from experiments.config import Config, describe_lengths
from experiments.engines import describe, load_engine
from pallas_kernels.errors import InputError
from research import Engine
from research.measure.roofline import roofline_fraction
from research.measure.step import time_decode
from research.measure.work import step_flops
from research.results import Row


def run(config: Config) -> list[Row]:
    """Wall time of the whole model's decode step, with `batch` sequences of `context` tokens."""
    lengths = config.sequence_lengths()
    if config.max_requests is not None and config.max_requests < len(lengths):
        raise InputError(f"max_requests={config.max_requests} cannot run {len(lengths)} sequences in a step; unset it")
    return [measure(load_engine(config, lengths), lengths, config.seed)]


def measure(engine: Engine, lengths: tuple[int, ...], seed: int) -> Row:
    timing = time_decode(engine, lengths, seed=seed)
    seconds, moved, flops = timing.ms_per_step / 1e3, timing.bytes_per_step, step_flops(engine, lengths)
    return {
        **describe(engine, batch=len(lengths)),
        **describe_lengths(lengths),
        **{name: value for name, value in dataclasses.asdict(timing).items() if value is not None},
        "bytes": moved,
        "flops": flops,
        "tb_per_s": moved / seconds / 1e12,
        "roofline_fraction": roofline_fraction(seconds, bytes=moved, flops=flops),
    }
