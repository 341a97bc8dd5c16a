"""Tokens kept in 16 bits, through the engine and its measurements."""

import functools

import jax
import numpy as np
import pytest

from experiments.jobs import plan
from experiments.runner import EXPERIMENTS
from models import PRESETS
from pallas_kernels import routes
from pallas_kernels.attention import PagedCache, PageLayout
from pallas_kernels.errors import InputError
from pallas_kernels.formats import get_format
from research import Engine, plan_memory
from research.engine import states
from research.engine.batch import LATEST, Span, pack
from research.engine.settings import Settings
from research.engine.step import State
from research.measure.quality import hidden_states
from research.measure.round import time_round
from research.measure.work import kv_bytes
from tests.grids import some
from tests.research.engine.speculation.helpers import GOLDEN, NEW, PROMPTS, WRONG, Oracle
from tests.research.engine.test_architectures import traced
from tests.research.engine.test_gpu_step import gpu_step, on_gpu_routes, shapes_of, untiled  # noqa: F401

CASES = {
    "dense": ("qwen3_sliding", "int4", 2, 5),  # Its second layer sees 11 tokens.
    "hybrid": ("qwen3_5_text", "rot4", 4, 32),
    "kivi": ("qwen3_sliding", "kivi2", 0, 16),
}


@functools.cache
def alone(case):
    """An engine whose pool cannot hold both answers, those answers, and the bits of their rows."""
    folder, cache, sink, recent = CASES[case]
    options = {"page_size": 16, "dtype": "float32", "route": "reference", "max_tokens": 112, "chunk": 64}
    engine = Engine.load(GOLDEN / folder, cache=cache, sink=sink, recent=recent, max_requests=2, **options)
    cold, rows = traced(engine.replace(prompt_cache=False))
    return engine, [cold.generate([prompt], NEW, ignore_end=True)[0] for prompt in PROMPTS], rows


def test_a_checkpoint_carries_one_slot_and_one_page_to_others(quick_compiles):
    layout = PageLayout(get_format("int4").keeping(2, 5), 1, 16, 16)
    source = PagedCache.random(layout, 4, jax.random.key(0), slots=3)
    [target] = states.restore((PagedCache.empty(layout, 4, 3),), 0, 3, states.save((source,), 2, 1))
    for ours, theirs, to, origin in zip(*map(jax.tree.leaves, (target, source)), (3, 0), (1, 2), strict=True):
        expected = np.zeros_like(theirs)
        expected[to] = np.asarray(theirs)[origin]
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_bits_are_the_same_alone_batched_chunked_preempted_and_from_the_prompt_cache(case):
    base, answers, expected = alone(case)
    for changes, cached in (({}, 40), ({"chunk": 23, "prompt_cache": False}, 0)):
        engine, rows = traced(base.replace(**changes))
        together = engine.generate(PROMPTS, NEW, ignore_end=True)
        [again] = engine.generate(PROMPTS[1:], NEW, ignore_end=True)
        assert (together, again, again.cached_tokens) == (answers, answers[1], cached)
        assert together[1].preemptions > 0
        assert rows == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [3, 15])
@pytest.mark.parametrize("case", CASES)
def test_rejected_drafts_change_no_id(case, length):
    engine, expected, _ = alone(case)
    answers = engine.replace(spec=Oracle(expected, WRONG), draft_len=length).generate(PROMPTS, NEW, ignore_end=True)
    assert answers == expected
    assert any(0 < round.accepted < round.drafted for round in answers[0].rounds)


@pytest.mark.exhaustive
@pytest.mark.parametrize("changes", [{"steps_per_dispatch": 7}, {"page_size": 32}, {"closing_call": False}], ids=str)
def test_bursts_the_page_size_and_the_closing_call_change_no_id(changes):
    engine, expected, _ = alone("dense")
    assert engine.replace(**changes).generate(PROMPTS, NEW, ignore_end=True) == expected


@pytest.mark.exhaustive
def test_whole_batches_as_a_gpu_runs_them_give_the_same_ids(request):
    engine, expected, _ = alone("dense")
    request.getfixturevalue("untiled")
    assert engine.replace().generate(PROMPTS, NEW, ignore_end=True) == expected
    assert (
        engine.replace(spec=Oracle(expected, WRONG), draft_len=15).generate(PROMPTS, NEW, ignore_end=True) == expected
    )


@pytest.mark.exhaustive
def test_a_drafter_with_layers_has_only_pages_and_its_round_is_timed(quick_compiles):
    options = {"dtype": "float32", "route": "reference", "max_tokens": 128, "max_requests": 2}
    options |= {"spec": "mtp", "spec_source": GOLDEN / "drafters/mtp_dense", "draft_len": 2}
    engine = Engine.load(GOLDEN / "qwen3_5_text", cache="kivi4", recent=32, **options)
    assert [layout.slot_bytes for layout in engine.speculation.layout.caches] == [0]
    prompts = [[token % engine.model.config.vocab for token in PROMPTS[1]]]
    plain = engine.replace(spec=None, spec_source=None, draft_len=None)
    assert engine.generate(prompts, 8) == plain.generate(prompts, 8)
    assert time_round(engine, [50, 9], 2, steps=1, warmup=1).ms_per_round > 0


def test_the_plan_and_the_engine_count_what_is_allocated():
    """Two layers of 2 heads of 16. A slot has 2 + 5 + 15 cells, and a packed token 2 * 36 bytes."""
    folder, cache, sink, recent = CASES["dense"]
    engine = Engine.load(GOLDEN / folder, cache=cache, sink=sink, recent=recent, route="reference")
    assert (engine.cache_name, engine.max_requests) == ("int4+sink2+recent5", 16)
    held = sum(x.nbytes for x in jax.tree.leaves(engine.empty_state(3, slots=2).pools))
    assert engine.state_bytes_per_sequence == 2 * 22 * 128
    assert held == 3 * engine.memory.page_bytes + 2 * engine.state_bytes_per_sequence
    assert kv_bytes(engine, [100]) == (7 * 128 + 93 * 72) + (5 * 128 + 6 * 72)
    assert engine.replace(cache="bf16").state_bytes_per_sequence == 0
    kept, plain = (plan_memory("llama31_8b", cache="rot4", memory="24GiB", sink=n, recent=8 * n) for n in (4, 0))
    assert kept.sequence_bytes == 32 * 51 * 4096 and kept.sequences(256) < 0.6 * plain.sequences(256)


def test_a_latent_cache_and_bad_counts_are_refused_before_anything_loads():
    with pytest.raises(InputError, match=r"latent \(MLA\) cache keeps no tokens in 16 bits"):
        Engine.load("glm47_flash", cache="rot4", recent=32)
    for count in (-1, 1.5, True, "4"):
        with pytest.raises(InputError, match="sink must be a whole number, 0 or more"):
            Engine.load("llama31_8b", cache="rot4", sink=count)


def test_the_keys_apply_to_the_quantized_formats_of_a_comparison():
    names = [job.config.cache.format.name for job in plan(["cache=rot4", "cache.recent=0,32"], multirun=True)]
    assert names == ["bf16", "rot4", "rot4+recent32"]
    with pytest.raises(InputError, match="would have no effect"):
        plan(["experiment=decode", "cache=bf16", "cache.sink=4"])


@pytest.mark.parametrize(("experiment",), some([("attention",), ("decode",), ("perplexity",)], ("perplexity",)))
def test_an_experiment_counts_them(experiment, quick_compiles):
    keys = ["model=tiny", "model.dtype=float32", "route=reference", "context=100", "batch=2", "data.window=64"]
    [job] = plan([f"experiment={experiment}", "cache=int4", "cache.sink=4", "cache.recent=32", "data.windows=1", *keys])
    [row], layers = EXPERIMENTS[experiment](job.config), PRESETS["tiny"].config.layers
    mixer = layers[0].mixer
    packed, exact = (
        mixer.kv_heads * job.config.cache.format.bytes_per_token(mixer.head_dim),
        4 * mixer.kv_heads * mixer.head_dim,
    )
    read = 2 * (64 * packed + 36 * exact)
    column, expected = {
        "attention": ("bytes", read),
        "decode": ("kv_bytes", len(layers) * read),
        "perplexity": ("held_bytes", len(layers) * (64 * packed + 51 * exact)),
    }[experiment]
    assert row[column] == expected and "state_dtype" not in row
    assert row.get("relative_error", 0) < 5e-3


@pytest.mark.lowering
@pytest.mark.exhaustive
@pytest.mark.parametrize("width", [1, 128])
def test_llama31_8b_lowers_one_layer_and_donates_every_slot(width, monkeypatch):
    monkeypatch.setattr(routes, "on_hopper", lambda: True)
    config, settings = PRESETS["llama31_8b"].config, Settings("rot4", route="hopper", sink=4, recent=32)
    state = jax.eval_shape(lambda: State.empty(settings.layouts(config, "bfloat16"), 2048, slots=4))
    batch = pack([Span([LATEST] * width, 131072 - width, np.arange(2048), 0, state=3)], width, 2048)
    traced = gpu_step(settings.mixers(config), monkeypatch).trace(shapes_of("llama31_8b"), state, batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("func.func private @run_layer") == 1
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(state))


@on_gpu_routes
def test_a_gpu_route_follows_the_reference(tiny_checkpoint, route):
    """Keeping these tokens moves the result by several times what the routes may differ by."""
    engine = Engine.load(tiny_checkpoint, cache="rot4", sink=4, recent=32, dtype="float32", route=route, chunk=256)
    slow, prompts = engine.replace(route="reference"), ["a", "The quick brown fox jumps over it.", "abc" * 200]
    answers = engine.generate(prompts, 48) + engine.generate(prompts[2:], 48)
    assert answers[3].cached_tokens == 600
    for answer in answers + engine.replace(spec="ngram", draft_len=7).generate(prompts, 48):
        ids = np.array(answer.prompt_ids + answer.ids)
        ours, expected = hidden_states(engine, ids), hidden_states(slow, ids)
        assert np.linalg.norm(ours - expected) < 0.03 * np.linalg.norm(expected)
        logits = np.asarray(engine.model.decoder.vocabulary.logits(expected[len(answer.prompt_ids) - 1 : -1]))
        assert (logits.max(-1) - logits[np.arange(len(logits)), answer.ids]).max() < 0.2  # Near ties may flip.
