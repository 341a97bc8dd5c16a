"""experiment=prefill"""

from experiments.config import Config, describe_lengths, doubling
from experiments.engines import describe, load_engine, require_positions
from research import Engine
from research.measure.roofline import matmul_rate
from research.measure.serving import time_requests
from research.measure.work import prefill_flops
from research.results import Row


def run(config: Config) -> list[Row]:
    """Time to the first token of one prompt, at lengths that double up to `context`."""
    lengths = doubling(128, config.context) if config.lengths is None else sorted(set(config.sequence_lengths()))
    require_positions(config, lengths[-1])
    engine = load_engine(config, lengths[-1:])
    return [_measure(engine, length, config.seed) for length in lengths]


def _measure(engine: Engine, length: int, seed: int) -> Row:
    timing, flops = time_requests(engine, [length], 1, runs=3, seed=seed), prefill_flops(engine, length)
    return {
        **describe(engine, prefill=True),
        **describe_lengths((length,)),
        "chunk": engine.chunk,
        "ttft_s": timing.ttft_s,
        "compile_s": timing.compile_s,
        "prompt_tokens_per_s": length / timing.ttft_s,
        "flops": flops,
        "matmul_fraction": flops / timing.ttft_s / matmul_rate(),
    }
