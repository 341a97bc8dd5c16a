"""Packed weights in the engine, its memory plan and the roofline."""

import itertools

import jax
import numpy as np
import pytest

from models import PRESETS
from pallas_kernels import routes
from pallas_kernels.matmul import WEIGHT_FORMATS, Matmul
from research import Engine, plan_memory
from research.engine import DoesNotFit
from research.engine.batch import LATEST, Span, pack
from research.engine.settings import Settings
from research.engine.step import State, make_step
from research.measure.quality import hidden_states
from research.measure.work import prefill_flops, step_flops, weight_bytes
from tests.grids import some
from tests.models.logits import logits_of
from tests.models.quantized.helpers import GOLDEN, held_bytes
from tests.research.engine.speculation.helpers import CASES, PROMPTS
from tests.research.engine.test_architectures import traced
from tests.research.engine.test_gpu_step import shapes_of

OPTIONS = {"cache": "f32", "page_size": 16, "dtype": "float32", "route": "reference", "max_requests": 2}
TINY = ("tiny", "tiny_moe", "tiny_hybrid", "tiny_mla")


@pytest.mark.parametrize(("case", "weights"), some(itertools.product(CASES, WEIGHT_FORMATS)))
def test_decode_has_the_bits_of_prefill_and_the_logits_of_an_uncached_pass(case, weights):
    engine = Engine.load(GOLDEN / CASES[case][0], weights=weights, prompt_cache=False, **OPTIONS)
    (together, expected), (alone, rows) = traced(engine.replace()), traced(engine.replace(chunk=23))
    answers = together.generate(PROMPTS, 8, ignore_end=True)
    assert [alone.generate([prompt], 8, ignore_end=True)[0] for prompt in PROMPTS] == answers
    assert rows == expected
    ids = np.array(answers[0].prompt_ids + answers[0].ids)
    logits = logits_of(engine.model.decoder, ids)
    np.testing.assert_allclose(engine.model.decoder.vocabulary.logits(hidden_states(engine, ids)), logits, atol=2e-5)
    assert np.argmax(logits[-9:-1], -1).tolist() == list(answers[0].ids)


@pytest.mark.parametrize(
    ("preset", "weights", "spec"),
    some(
        [
            ("tiny", "q8", "mtp"),
            *zip(TINY, ("q5", "q8", "q4", "ternary"), ("ngram", "dflash", "dflash2", "mtp"), strict=True),
        ],
        ("tiny", "q5", "ngram"),
    ),
)
def test_speculation_gives_the_ids_of_plain_decoding_within_the_plan(preset, weights, spec, quick_compiles):
    engine = Engine.load(preset, weights=weights, spec=spec, draft_len=1, max_tokens=64, **OPTIONS)
    plan = plan_memory(preset, weights=weights, spec=spec, dtype="float32")
    assert plan.weights == engine.memory.weights == held_bytes(engine.model.decoder, engine.drafter)
    [answer] = engine.generate(PROMPTS[:1], 4)
    logits = logits_of(engine.model.decoder, np.array(answer.prompt_ids + answer.ids))
    assert (engine.weights_name, list(answer.ids)) == (weights, np.argmax(logits[-5:-1], -1).tolist())
    assert answer.rounds


def test_a_card_that_the_27b_model_does_not_fit_holds_it_in_4_bits():
    plain, packed = (plan_memory("qwen38_27b", weights=w, cache="rk4v4", memory="24GiB") for w in ("none", "q4"))
    floats = 248320 * 5120 + 48 * 96 * 5120  # The embedding, and GDN's gates.
    assert packed.weights == pytest.approx(2 * floats + (plain.weights / 2 - floats) * 4.25 / 8, rel=1e-3)
    assert packed.require([65536]) == 1024
    with pytest.raises(DoesNotFit):
        plain.require([1])
    assert plan_memory("qwen38_27b", weights="q4", cache="rk4v4", memory="80GB").require([2**20]) == 16384


@pytest.mark.exhaustive
def test_the_roofline_counts_codes_and_scales_of_the_experts_touched_and_the_same_flops(quick_compiles):
    """Each of two layers has 16 experts, of which a token takes 2. Routers and norms stay in float32."""
    plain = Engine.load("tiny_moe", **OPTIONS)
    packed = Engine.load("tiny_moe", weights="q8", **OPTIONS)
    attention, expert, floats = 128 * (512 + 256), 3 * 64 * 128, 2 * (16 * 128 + 2 * 128 + 2 * 64) + 128
    for touched in (None, 5):
        values = 256 * 128 + 2 * (attention + (touched or 2) * expert)
        assert weight_bytes(packed, touched) == values * 8.25 / 8 + 4 * floats
    assert (step_flops(packed, [9]), prefill_flops(packed, 9)) == (step_flops(plain, [9]), prefill_flops(plain, 9))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("preset", "weights", "prefill"),
    some(
        itertools.product(
            ("qwen38_27b", "qwen36_35b_a3b", "glm47_flash", "qwen3_4b"), ("q4", "ternary"), (False, True)
        ),
        ("qwen3_4b", "q4", False),
    ),
)
def test_a_gpus_step_lowers_and_dequantizes_no_matrix_in_xla(preset, weights, prefill, monkeypatch):
    """At full depth, for one sequence that holds 1,048,576 tokens."""
    config, settings, pages = PRESETS[preset].config, Settings("rk4v4", route="hopper"), 16384
    with monkeypatch.context() as patch:
        patch.setattr(routes, "on_hopper", lambda: True)
        layouts, mixers = settings.layouts(config, "bfloat16"), settings.mixers(config)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        step = make_step(mixers, (), Matmul("hopper"))
    state = jax.eval_shape(lambda: State.empty(layouts, pages, slots=4))
    width = mixers[-1].prefill_width(layouts[-1]) if prefill else 1
    slot = 3 if config.model_type.startswith("qwen3_5") else None
    span = Span([LATEST] * width, 2**20 - width, np.arange(pages), 0, state=slot, prefill=prefill)
    program = step.trace(shapes_of(preset, WEIGHT_FORMATS[weights]), state, pack([span], width, pages))
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "@dequantize" not in text
