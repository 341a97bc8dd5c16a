"""The request timer, on a clock that only steps advance."""

from types import SimpleNamespace

import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research.engine import loop
from research.measure import serving
from research.measure.serving import time_requests
from research.measure.work import prefill_flops


@pytest.fixture
def engine(tiny_engine, monkeypatch):
    """Prefill takes 0.5 s and decode 0.01 s, and the first step of each shape 7 s more."""
    engine, now, shapes = tiny_engine.replace(), [0.0], set()
    real = engine.step

    def slow_step(weights, state, batch):
        now[0] += (0.01 if batch.tokens.shape[1] == 1 else 0.5) + 7 * (batch.shape not in shapes)
        shapes.add(batch.shape)
        return real(weights, state, batch)

    monkeypatch.setattr(engine, "step", slow_step)
    for module in (serving, loop):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    return engine


@pytest.mark.parametrize(("limits", "seconds"), [(None, 0.59), ([50, 400], 0.60)])
def test_times_leave_out_compilation(engine, limits, seconds):
    timing = time_requests(engine, [20, 5], 10, limits=limits)
    assert (timing.ttft_s, timing.ms_per_step, timing.spread_ms) == pytest.approx((0.51, 10, 0), abs=1e-9)
    assert (timing.tokens_per_s, timing.compile_s) == pytest.approx((20 / seconds, 14.51))
    assert not engine.busy


def test_a_run_that_compiles_is_repeated(engine):
    timing = time_requests(
        engine, [2, 3], 260
    )  # The pool runs dry, so one request decodes alone and one is recomputed.
    assert timing.preemptions == 1
    assert timing.compile_s > 21
    assert 520 / timing.tokens_per_s < 7


def test_the_prompt_cache_does_not_shorten_a_timed_prefill(engine, monkeypatch):
    submit, requests = engine.submit, []
    monkeypatch.setattr(engine, "submit", lambda *a, **k: requests.append(submit(*a, **k)) or requests[-1])
    timings = [time_requests(engine, [length], 1, runs=2) for length in (40, 60)]
    assert [(timing.ttft_s, timing.ms_per_step) for timing in timings] == [(pytest.approx(0.5), None)] * 2
    assert [request.cached_tokens for request in requests] == [0] * 6


def test_other_requests_are_neither_timed_nor_lost(engine):
    request = engine.submit([1], 2)
    with pytest.raises(InputError, match="unfinished"):
        time_requests(engine, [4], 2)
    assert request.finish is None


def test_lengths_are_a_list_or_an_array(engine):
    assert time_requests(engine, np.array([20, 5]), 1).ttft_s == pytest.approx(0.5)
    with pytest.raises(InputError, match="a list of lengths, not 20"):
        time_requests(engine, 20, 1)


def test_prefill_flops_are_the_matrices_causal_attention_and_one_row_of_the_head(tiny_engine):
    layer = 2 * 10 * 128 * (256 + 128 + 3 * 96) + 4 * 128 * 55
    assert prefill_flops(tiny_engine, 10) == 2 * layer + 2 * 258 * 128
