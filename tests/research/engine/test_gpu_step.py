"""The step as a GPU runs it: one program, whole matrices, our kernels."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from models import PRESETS, Decoder
from models.trained import empty_decoder
from pallas_kernels import routes
from pallas_kernels.attention import Attention, PagedCache, PageLayout, reference
from pallas_kernels.formats import get_format
from research import Engine
from research.engine.batch import LATEST, Span, pack
from research.engine.sampling import Sampling
from research.engine.settings import Settings
from research.engine.step import State, Weights, make_step
from research.measure.quality import hidden_states
from tests.cards import needs_card, needs_hopper

PROMPTS = ["a", "The quick brown fox jumps over the lazy dog, twice.", "x" * 90]

on_gpu_routes = pytest.mark.parametrize(
    "route", [pytest.param("hopper", marks=needs_hopper), pytest.param("portable", marks=needs_card)]
)


def gpu_step(attentions, monkeypatch, steps=1):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        return make_step(attentions, end_tokens=[257], steps_per_dispatch=steps)


@functools.cache
def shapes_of(preset, format=None):
    """A preset's weights as shapes. Only one layer of each kind is traced."""
    config = PRESETS[preset].config
    kinds = tuple(dict.fromkeys(config.layers))
    weights = Weights.of(empty_decoder(replace(config, layers=kinds), jnp.bfloat16, format))
    return weights._replace(layers=tuple(weights.layers[kinds.index(layer)] for layer in config.layers))


@pytest.mark.lowering
@pytest.mark.parametrize(("cache", "width", "temperature"), [("bf16", 1, 0.0), ("rot4", 128, 1.0)])
def test_llama31_8b_at_131072_lowers_one_layer_and_donates_every_pool(cache, width, temperature, monkeypatch):
    layers, pages, layout = 32, 2048, PageLayout(get_format(cache), kv_heads=8, head_dim=128, page_size=64)
    weights = Weights.of(nnx.eval_shape(lambda: Decoder(PRESETS["llama31_8b"].config, jnp.bfloat16, nnx.Rngs(0))))
    state = jax.eval_shape(lambda: State.of(PagedCache.empty(layout, pages) for _ in range(layers)))
    span = Span([LATEST] * width, 131072 - width, np.arange(pages), 0, Sampling(temperature, top_p=0.9))
    step = gpu_step([Attention("hopper")] * layers, monkeypatch)
    text = step.trace(weights, state, pack([span], width, pages)).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert (text.count("func.func private @run_layer"), text.count("call @run_layer(")) == (1, layers)
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(state))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("preset", "cache"), [("qwen38_27b", "rk8v4"), ("qwen36_35b_a3b", "bf16"), ("glm47_flash", "rot4")]
)
@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
def test_hybrid_moe_and_mla_presets_lower_each_kind_of_layer_once_and_donate_all_state(
    preset, cache, prefill, monkeypatch
):
    monkeypatch.setattr(routes, "on_hopper", lambda: True)
    config, settings, pages = PRESETS[preset].config, Settings(cache, route="hopper"), 2048
    layouts, mixers = settings.layouts(config, "bfloat16"), settings.mixers(config)
    state = jax.eval_shape(lambda: State.empty(layouts, pages, slots=4))
    width, slot = mixers[-1].prefill_width(layouts[-1]) if prefill else 1, None if preset == "glm47_flash" else 3
    span = Span([LATEST] * width, 131072 - width, np.arange(pages), 0, state=slot, prefill=prefill)
    traced = gpu_step(mixers, monkeypatch).trace(shapes_of(preset), state, pack([span], width, pages))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {mixer.route for mixer in mixers} == {"hopper"} and "mosaic_gpu" in text
    assert (text.count("func.func private @run_layer"), text.count("call @run_layer")) == (2, len(config.layers))
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(state))


class Untiled(Attention):
    """Reference attention under another route's name, so that the rest of the step takes the GPU's path."""

    __call__ = staticmethod(reference.attend)

    def fuses_append(self, layout):
        return False


@pytest.fixture
def untiled(monkeypatch):
    """Engines made from here on take the GPU's path."""
    monkeypatch.setattr(Settings, "mixers", lambda self, config: [Untiled("hopper")] * len(config.layers))
    monkeypatch.setattr("research.engine.engine.make_step", lambda mixers, *a: gpu_step(mixers, monkeypatch, a[-1]))


@pytest.mark.parametrize(("chunk", "steps"), [pytest.param(23, 1, marks=pytest.mark.exhaustive), (300, 3)])
def test_the_untiled_step_gives_the_reference_answers_in_spans_of_128(
    tiny_engine, untiled, monkeypatch, chunk, steps, quick_compiles
):
    monkeypatch.setattr(Untiled, "prefill_width", lambda self, layout: 128)
    engine, prompts = tiny_engine.replace(chunk=chunk, steps_per_dispatch=steps), [*PROMPTS, "x" * 90 + "abc" * 70]
    assert engine.generate(prompts, 8, temperature=0.5) == tiny_engine.generate(prompts, 8, temperature=0.5)
    ids = np.random.default_rng(0).integers(256, size=650)
    np.testing.assert_allclose(hidden_states(engine, ids), hidden_states(tiny_engine, ids), atol=1e-3)


@pytest.mark.parametrize(("cache", "prefill"), [("rot4", "mgpu_paged_prefill"), ("f32", "mgpu_paged_split")])
def test_an_engine_names_the_kernels_of_decode_and_of_prefill(tiny_engine, monkeypatch, cache, prefill):
    monkeypatch.setattr(routes, "on_hopper", lambda: True)
    engine = tiny_engine.replace(cache=cache, route="hopper")
    assert (engine.kernel_name, engine.prefill_kernel_name) == ("mgpu_paged_split", prefill)


@on_gpu_routes
@pytest.mark.parametrize("cache", ["bf16", "int8"])
def test_a_gpu_route_follows_the_reference(tiny_checkpoint, cache, route):
    engine = Engine.load(tiny_checkpoint, cache=cache, dtype="float32", route=route)
    slow = engine.replace(route="reference")
    for answer in engine.generate([*PROMPTS, "abc" * 100], 16):
        ids = np.array(answer.prompt_ids + answer.ids)
        ours, expected = hidden_states(engine, ids), hidden_states(slow, ids)
        assert np.linalg.norm(ours - expected) < 0.03 * np.linalg.norm(expected)
        logits = np.asarray(engine.model.decoder.vocabulary.logits(expected[len(answer.prompt_ids) - 1 : -1]))
        assert (logits.max(-1) - logits[np.arange(len(logits)), answer.ids]).max() < 0.2  # Near ties may flip.


@on_gpu_routes
@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        *[(preset, "none") for preset in ("tiny_moe", "tiny_mla", "tiny_hybrid")],
        *[("tiny", "q8"), ("tiny_moe", "q5"), ("tiny_hybrid", "q4"), ("tiny_mla", "ternary"), ("small_hybrid", "q4")],
    ],
)
def test_every_architecture_follows_the_reference_in_bfloat16(preset, weights, route):
    engine = Engine.load(preset, weights=weights, dtype="bfloat16", route=route)
    slow, shortfalls = engine.replace(route="reference"), []
    assert engine.replace(steps_per_dispatch=4).generate(PROMPTS[1:2], 15) == engine.generate(PROMPTS[1:2], 15)
    for answer in engine.generate([*PROMPTS, "abc" * 100], 16):
        hidden = hidden_states(slow, np.array(answer.prompt_ids + answer.ids))
        logits = np.asarray(engine.model.decoder.vocabulary.logits(hidden[len(answer.prompt_ids) - 1 : -1]))
        shortfalls += list(logits.max(-1) - logits[np.arange(len(logits)), answer.ids])
    assert np.quantile(shortfalls, 0.9) < 0.1  # A near tie may flip a token, or a token's expert.
