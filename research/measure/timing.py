"""Device time of an operation, from the wall time of many back-to-back runs."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_SAMPLES = 5
_SAMPLE_SECONDS = 0.02


class Timing(NamedTuple):
    median: float
    spread: float
    """The slowest sample less the fastest."""


def seconds_per_run(run: Callable[[], Any]) -> Timing:
    """Times `run`, which dispatches compiled work and returns its result without waiting for it."""

    def sample(runs: int) -> float:
        # One run ahead of the clock, so that the device is already busy when the timed ones arrive.
        ahead = [run(), run()]
        jax.block_until_ready(ahead[0])
        start = time.perf_counter()
        for _ in range(runs - 1):
            ahead[1] = run()
        jax.block_until_ready(ahead[1])
        return (time.perf_counter() - start) / runs

    jax.block_until_ready(run())
    runs = max(2, round(_SAMPLE_SECONDS / sample(2)))
    samples = [sample(runs) for _ in range(_SAMPLES)]
    return Timing(statistics.median(samples), max(samples) - min(samples))
