"""The step timer, on a clock that only steps advance."""

from types import SimpleNamespace

import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research import Engine
from research.measure import depth
from research.measure.step import time_decode
from research.measure.work import kv_bytes, weight_bytes

CASES = ("llama_tied", "qwen3_sliding")


def test_compile_and_warm_up_stay_out_of_the_median(tiny_engine, monkeypatch, quick_compiles):
    engine, now, batches = tiny_engine.replace(), [0.0], []
    real, seconds = engine.step, iter([5.003, 1, 1, 1, 0.001, 0.002, 0.003, 0.004, 0.5])

    def slow_step(weights, state, batch):
        now[0] += next(seconds)
        batches.append(batch)
        outputs, state = real(weights, state, batch)
        assert np.isfinite(outputs.hidden).all()
        return outputs, state

    monkeypatch.setattr(engine, "step", slow_step)
    monkeypatch.setattr(depth, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    timing = time_decode(engine, [100, 17], batch=2, steps=5, warmup=2)
    assert (timing.ms_per_step, timing.spread_ms, timing.compile_s) == pytest.approx((3, 2, 5))
    assert timing.tokens_per_s == pytest.approx(4 / 0.003)
    assert timing.bytes_per_step == weight_bytes(engine) + 234 * engine.kv_bytes_per_token

    assert all(batch.spans.starts.tolist() == [99, 16, 99, 16] for batch in batches)
    pages = [page for table, n in zip(batches[0].spans.tables, [7, 2, 7, 2], strict=True) for page in table[:n]]
    assert pages != sorted(pages) == list(range(18))


def test_late_reads_that_the_next_makes_up_for_do_not_move_the_time(tiny_engine, monkeypatch):
    reads = iter([0, 0, *(0.003 * i + 0.0009 * (i % 4) for i in range(40))])  # 3.9, 3.9, 3.9 and 0.3 ms apart
    monkeypatch.setattr(depth, "time", SimpleNamespace(perf_counter=lambda: next(reads)))
    assert time_decode(tiny_engine.replace(), [100, 17], batch=2).ms_per_step == pytest.approx(3)


def test_bytes_leave_out_an_untied_embedding_and_tokens_behind_a_window(golden):
    layer = 32 * (128 + 64 + 3 * 24) + 2 * 32
    tied, sliding = (Engine.load(golden(case)[0], dtype="bfloat16", route="reference") for case in CASES)
    assert weight_bytes(tied) == 2 * (64 * 32 + 32 + 2 * (layer + 128 + 32 + 48 + 32))
    assert weight_bytes(sliding) == 2 * (64 * 32 + 32 + 2 * (layer + 2 * 16))
    assert kv_bytes(sliding, [100, 5]) == ((100 + 5) + (11 + 5)) * 2 * 64


@pytest.mark.parametrize(
    ("options", "message"),
    [({"context": 0}, "context"), ({"context": 8, "batch": 0}, "batch"), ({"context": 8, "batch": 257}, "1 to 256")],
)
def test_bad_sizes_are_refused(tiny_engine, options, message):
    with pytest.raises(InputError, match=message):
        time_decode(tiny_engine, **options)
