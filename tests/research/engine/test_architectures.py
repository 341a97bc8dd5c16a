"""Hybrid, MoE and MLA models through the engine and its step timer, on the reference route."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

from pallas_kernels.attention import PagedCache
from pallas_kernels.errors import InputError
from research import Engine
from research.engine import states
from research.engine.batch import Span, pack
from research.engine.scheduler import Scheduler
from research.measure.depth import Pace
from research.measure.experts import served_experts
from research.measure.serving import time_requests
from research.measure.step import time_decode
from research.measure.work import step_flops

GOLDEN = Path(__file__).parents[2] / "golden"
RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(64, size=length).tolist() for length in (1, 17, 32, 120)]


@functools.cache
def load(case):
    """With 60 new tokens each, the last two prompts do not fit this pool together. Its few shapes compile once."""
    options = {"page_size": 16, "dtype": "float32", "route": "reference", "max_tokens": 224, "chunk": 64}
    return Engine.load(GOLDEN / case, cache="f32", max_requests=2, **options)


def traced(engine):
    """The engine, noting the last layer's bits at each position. Ids alone would hide a difference in rounding."""
    rows, step = {}, engine.step

    def noting(weights, state, batch):
        outputs, state = step(weights, state, batch)
        for start, count, hidden in zip(batch.spans.starts, batch.spans.rows, np.asarray(outputs.hidden), strict=True):
            for i in range(count):
                rows.setdefault(int(start) + i, set()).add(hidden[i].tobytes())
        return outputs, state

    engine.step = noting
    return engine, rows


def test_a_hybrids_bits_are_the_same_alone_batched_chunked_preempted_and_from_the_prompt_cache(hybrid):
    cold, expected = traced(hybrid.replace(prompt_cache=False))
    alone = [cold.generate([prompt], 60)[0] for prompt in PROMPTS]
    for changes, cached in (({}, 119), ({"chunk": 23, "prompt_cache": False}, 0)):
        engine, rows = traced(hybrid.replace(**changes))
        together, [again] = engine.generate(PROMPTS, 60), engine.generate(PROMPTS[3:], 60)
        assert (together, again, again.cached_tokens) == (alone, alone[3], cached)
        assert together[3].preemptions > 0
        assert rows == expected


@pytest.mark.exhaustive
def test_bursts_give_a_hybrid_the_ids_of_single_steps_and_are_timed_by_the_step(hybrid, monkeypatch):
    engine = hybrid.replace(steps_per_dispatch=7)
    answers = engine.generate(PROMPTS[2:], 60)
    assert answers == hybrid.generate(PROMPTS[2:], 60) and answers[1].preemptions > 0

    def time_steps(step, weights, state, next_batch, *_):
        outputs, state = step(weights, state, next_batch())
        assert outputs.tokens.shape == (2, 7) and outputs.tokens.min() >= 0
        return Pace(14.0, 7.0, 0.0), state

    monkeypatch.setattr("research.measure.step.time_steps", time_steps)
    timing = time_decode(engine, 20, 2)
    assert (timing.ms_per_step, timing.spread_ms, timing.tokens_per_s) == (2.0, 1.0, 1000.0)
    with pytest.raises(InputError, match="context of at least as many tokens, not 6"):
        time_decode(engine, 6)
    for tokens in (8, 30):
        with pytest.raises(InputError, match="only whole bursts count"):
            time_requests(engine, [4], tokens)
    for changes, cause in (({"steps_per_dispatch": 65}, "give 1 to 64"), ({"spec": "ngram"}, "one round")):
        with pytest.raises(InputError, match=cause):
            engine.replace(**changes)


def test_mla_and_experts_give_a_decoded_token_the_bits_of_a_prefilled_one():
    engine = load("glm4_moe_lite")
    (decoding, expected), (prefilling, rows) = traced(engine.replace()), traced(engine.replace())
    [answer] = decoding.generate(PROMPTS[1:2], 40, ignore_end=True)
    turn = answer.prompt_ids + answer.ids[:-1]
    assert [e.generate([turn], 1)[0].cached_tokens for e in (prefilling, decoding)] == [0, 48]
    assert rows == expected


@pytest.mark.parametrize(("case", "width"), [("qwen3_5_moe_text", 1), ("glm4_moe_lite", 1), ("granitemoe", 16)])
def test_prefill_and_32_decode_steps_give_the_logits_of_transformers(golden, case, width):
    (_, ids, expected), engine = golden(case), load(case)
    state, prompt, hidden = engine.empty_state(engine.pages, 2), len(ids) - 32, []
    starts, slot = [0, 16, *range(prompt, len(ids))], 1 if engine.state_bytes_per_sequence else None
    for start, tokens in zip(starts, np.split(ids, starts[1:]), strict=True):
        span = Span(tokens, start, np.arange(4)[::-1], state=slot, prefill=start < prompt)
        batch = pack([span], 16 if span.prefill else width, engine.table_pages)
        outputs, state = engine.step(engine.weights, state, batch)
        hidden.append(np.asarray(outputs.hidden)[0, : len(tokens)])
    np.testing.assert_allclose(engine.model.decoder.vocabulary.logits(np.concatenate(hidden)), expected, atol=2e-5)


@pytest.fixture
def hybrid():
    return load("qwen3_5_moe_text").replace()


@pytest.mark.parametrize("length", [2, 17, 32])
def test_a_second_turn_starts_from_the_first_prompt_and_gives_the_bits_of_a_cold_run(hybrid, length):
    [first] = hybrid.generate([PROMPTS[3][:length]], 20)
    turn = [*first.prompt_ids, *first.ids, 5, 6]
    (warm, rows), (cold, expected) = traced(hybrid), traced(hybrid.replace())
    [hit], [miss] = warm.generate([turn], 4), cold.generate([turn], 4)
    assert (hit, hit.cached_tokens, miss.cached_tokens) == (miss, length - 1, 0)
    assert rows == {position: bits for position, bits in expected.items() if position >= length - 1}


def test_the_page_size_changes_no_bit_of_a_hybrid(hybrid):
    (small, expected), (large, rows) = traced(hybrid), traced(hybrid.replace(page_size=64))
    assert [answer.cached_tokens for _ in range(2) for answer in large.generate(PROMPTS[3:], 1)] == [0, 119]
    small.generate(PROMPTS[3:], 1)
    assert rows == expected


def test_a_4_bit_cache_packs_a_hybrids_attention_alone_and_a_checkpoint_restores_its_codes(hybrid):
    packed = hybrid.replace(cache="int4")
    assert packed.kv_bytes_per_token < hybrid.kv_bytes_per_token
    (exact, unquantized), (packed, rows) = traced(hybrid), traced(packed)
    assert [e.generate(PROMPTS[2:3], 1)[0].cached_tokens for e in (exact, packed, packed)] == [0, 0, 31]
    assert len(rows[31]) == 1 and rows[31] != unquantized[31]
    first, second = (e._loop._state.pools[0].matrix for e in (exact, packed))
    assert np.any(first) and np.array_equal(first, second)


def test_checkpoints_lie_on_the_host_within_their_budget_and_a_hit_compiles_no_step(hybrid, caplog):
    size = hybrid.memory.checkpoint_bytes
    engine = hybrid.replace(checkpoint_memory=3 * size - 1)
    for prompt in PROMPTS[1:]:
        engine.generate([prompt], 2)
    kept = [x for checkpoint in engine._loop.scheduler._checkpoints._kept.values() for x in checkpoint.arrays.values()]
    assert ({x.sharding.memory_kind for x in kept}, sum(x.nbytes for x in kept)) == ({"pinned_host"}, 2 * size)
    with jax.log_compiles():
        assert [engine.generate([prompt], 2)[0].cached_tokens for prompt in PROMPTS[:0:-1]] == [119, 31, 0]
    assert [message for message in caplog.messages if "Compiling" in message and "_scatter" not in message] == []
    with pytest.raises(InputError, match=f"holds no checkpoint of {size:,} bytes"):
        hybrid.replace(checkpoint_memory=size - 1)
    assert hybrid.replace(checkpoint_memory=23 * size).settings.checkpoints(size) == 21


def test_a_save_follows_its_step_and_the_host_still_reads_one_step_behind(hybrid, monkeypatch):
    events = []
    for owner, name in ((hybrid, "step"), (states, "save"), (Scheduler, "record")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, name=name, real=real: events.append(name) or real(*given))
    hybrid.generate(PROMPTS[1:2], 2)
    assert events == ["step", "save", "step", "record", "record"]


def test_a_cancelled_request_leaves_nothing_in_its_state(hybrid):
    expected, dropped = hybrid.replace().generate(PROMPTS[:1], 5), hybrid.submit(PROMPTS[2], 30)
    while len(dropped.ids) < 3:
        hybrid.advance()
    hybrid.cancel(dropped)
    assert hybrid.generate(PROMPTS[:1], 5) == expected


def test_without_the_closing_call_the_last_token_is_decoded_to_much_the_same_result(hybrid):
    (closing, expected), (stepping, rows) = traced(hybrid), traced(hybrid.replace(closing_call=False))
    assert stepping.generate(PROMPTS[2:3], 1) == closing.generate(PROMPTS[2:3], 1)
    assert [position for position in expected if rows[position] != expected[position]] == [31]


def test_a_step_and_a_restore_take_over_the_states_memory(hybrid):
    state = hybrid.empty_state(hybrid.pages, 2)
    before = state.pools[0].matrix.unsafe_buffer_pointer()
    batch = pack([Span([1, 2], 0, np.arange(1), state=1, prefill=True)], 16, hybrid.table_pages)
    _, state = jax.block_until_ready(hybrid.step(hybrid.weights, state, batch))
    pools = states.restore(state.pools, 0, 3, jax.block_until_ready(states.save(state.pools, 1, 0)))
    assert pools[0].matrix.unsafe_buffer_pointer() == before
    assert pools[0].carried[:, 0].tolist() == [1, 2]


def test_the_step_timer_counts_the_states_and_only_the_experts_touched(hybrid, monkeypatch):
    """Both layers have 6 experts of width 12, of which a token takes 3. GDN has 6 matrices of 8 by 12."""
    monkeypatch.setattr(PagedCache, "random", lambda layout, pages, *_: PagedCache.empty(layout, pages))
    timing, expert = time_decode(hybrid, 9, batch=2, steps=2, warmup=1), 3 * 12 * 32
    assert 3 < timing.experts_touched < 6  # Equal tokens would touch 3.
    values = sum(leaf.size for leaf in jax.tree.leaves(hybrid.weights)) - 64 * 32
    assert timing.weight_bytes == pytest.approx(4 * (values - 2 * (6 - timing.experts_touched) * expert), abs=1)
    assert timing.bytes_per_step == timing.weight_bytes + 18 * 2 * 2 * 16 * 4 + 2 * (2 * 6 * 8 * 12 + 4 * 104) * 4
    assert step_flops(hybrid, [9]) == 2 * (values - 2 * 3 * expert) + 6 * 6 * 8 * 12 + 4 * 4 * 16 * 9
    assert served_experts(hybrid, [20], 4) == 3 < served_experts(hybrid, [20, 20], 4)


def test_a_hybrid_step_refuses_spans_without_a_state(hybrid):
    with pytest.raises(InputError, match="give every Span a `state`"):
        hybrid.step(hybrid.weights, hybrid.empty_state(1), pack([Span([1], 0, np.arange(1))], 1, 1))
