"""Calibrated formats in the engine."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import PRESETS
from models.config import AttentionConfig
from models.rope import Rope
from models.trained import empty_decoder
from pallas_kernels.attention import Attention, Heads
from pallas_kernels.errors import InputError
from pallas_kernels.formats import calibrated, with_layers
from pallas_kernels.formats.smoothing import Smoothing
from research import Engine, plan_memory
from research.engine.batch import Span, pack
from research.engine.settings import Settings
from research.engine.step import State, Weights
from research.measure.quality import hidden_states, measure_baseline, measure_quality
from research.smoothing.statistics import Moments
from tests.cards import needs_card, needs_hopper
from tests.research.engine.test_gpu_step import gpu_step

IDS = np.random.default_rng(0).integers(64, 90, size=(1, 64))
ROT4_CAL = calibrated("rot4_cal", tokens=512, positions=64)


@pytest.fixture(scope="module")
def engine(write_checkpoint, tmp_path_factory):
    """Some RoPE pairs have large keys and small queries, as in trained models."""
    folder = write_checkpoint(tmp_path_factory.mktemp("uneven"))
    tensors, gains = load_file(folder / "model.safetensors"), np.where(np.arange(64) % 16, 1, 8).astype(np.float32)
    for i in range(2):
        tensors[f"model.layers.{i}.self_attn.k_proj.weight"] *= gains[:, None]
        tensors[f"model.layers.{i}.self_attn.q_proj.weight"] /= np.tile(gains, 2)[:, None]
    save_file(tensors, folder / "model.safetensors")
    return Engine.load(folder, cache="f32", page_size=16, dtype="float32", route="reference", max_tokens=256)


def test_turned_moments_are_those_of_vectors_turned_at_every_position():
    config, positions = AttentionConfig(1, 1, 8, Rope(100.0, gain=1.3), rotary_dim=6), 37
    x = np.random.default_rng(0).normal(1, size=(5, 1, 8)).astype(np.float32)
    heads = Heads(np.tile(x, (positions, 3, 1)), *config.rope.turns(np.arange(positions).repeat(5), 6))
    keys = np.asarray(jax.jit(lambda: heads.split(1, None)[1])())

    def moments(keys):
        mean, square = keys.mean(0), np.einsum("thd,the->hde", keys, keys) / len(keys)
        return Moments(mean, x.mean(0), square, square, 0, 0)

    for found, wanted in zip(moments(x).turned(config, positions), moments(keys), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_calibration_cuts_the_divergence_of_a_model_with_uneven_keys(engine, quick_compiles):
    baseline = measure_baseline(engine, IDS)
    plain, smoothed = (engine.replace(cache=cache) for cache in ("rot4", calibrated("rot4", tokens=512, positions=64)))
    assert measure_quality(smoothed, baseline).kl < 0.5 * measure_quality(plain, baseline).kl
    held = sum(x.nbytes for x in jax.tree.leaves(smoothed.weights))
    assert smoothed.memory.weights == held > plain.memory.weights


@pytest.mark.exhaustive
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(("preset", "weights"), [("tiny_hybrid", "none"), ("tiny_moe", "q4")])
def test_calibration_alone_changes_no_result(preset, weights, diagonal, quick_compiles):
    plain = Engine.load(preset, weights=weights, cache="f32", dtype="float32", route="reference")
    smoothed = plain.replace(cache=calibrated("f32", text=__file__, tokens=128, positions=64, diagonal=diagonal))
    assert all(np.abs(layer.means).max() > 0.01 for layer in smoothed.calibrated.layers.values())
    np.testing.assert_allclose(hidden_states(smoothed, IDS[0]), hidden_states(plain, IDS[0]), atol=2e-4)


@pytest.mark.exhaustive
def test_answers_do_not_depend_on_the_batch_the_chunks_or_a_drafter(engine):
    one, prompts = engine.replace(cache=with_layers(ROT4_CAL, {0: "int8"})), ["abc " * 15, "x", "The quick brown fox"]
    expected = [one.generate([prompt], 24, ignore_end=True)[0].ids for prompt in prompts]
    for other in one, one.replace(chunk=23, page_size=32), one.replace(spec="ngram", draft_len=3):
        assert [answer.ids for answer in other.generate(prompts, 24, ignore_end=True)] == expected


def test_the_plan_counts_each_layers_codecs_and_refuses_what_the_model_lacks():
    plan = plan_memory("tiny", cache=with_layers("rot4", {-1: "int8+bf16"}), page_size=16)
    assert plan.page_bytes == 16 * 2 * (68 + 66 + 128)
    with pytest.raises(InputError, match=r"no attention in layer 0 of rot4\[0:int8\]; choose from 3"):
        plan_memory("tiny_hybrid", cache=with_layers("rot4", {0: "int8"}))
    with pytest.raises(InputError, match=r"latent \(MLA\) cache cannot be calibrated"):
        plan_memory("tiny_mla", cache=calibrated("rot4"))


@pytest.mark.lowering
@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["hopper", "portable"])
@pytest.mark.parametrize("width", [1, 128])
def test_a_step_lowers_once_for_each_codec_with_its_maps_as_arguments(route, width, monkeypatch):
    config, pages = replace(PRESETS["qwen3_8b"].config, layers=PRESETS["qwen3_8b"].config.layers[:3]), 64
    layouts = Settings(with_layers("rot4_cal", {0: "int8+same"})).layouts(config, "bfloat16")
    maps = jax.eval_shape(lambda: Smoothing.neutral(32, 8, 128, diagonal=False))
    weights = Weights.of(empty_decoder(config, "bfloat16").smoothed(dict.fromkeys(range(3), maps)))
    state = jax.eval_shape(lambda: State.empty(layouts, pages))
    batch = pack([Span([1] * width, 1000, np.arange(pages), 0, state=0)], width, pages)
    traced = gpu_step([Attention(route)] * 3, monkeypatch).trace(weights, state, batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and text.count("func.func private @run_layer") == 2
    assert re.search(r"func.func public @main.*", text)[0].count("tensor<48x128x128xf32>") == 3


@pytest.mark.parametrize(
    "route", [pytest.param("hopper", marks=needs_hopper), pytest.param("portable", marks=needs_card)]
)
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("kept", [{}, {"sink": 4, "recent": 32}], ids=["packed", "kept"])
def test_a_gpu_route_follows_the_reference(engine, route, diagonal, kept):
    format = with_layers(calibrated("int8", tokens=512, diagonal=diagonal), {1: "bf16+same"})
    slow = engine.replace(cache=format, **kept)
    fast = slow.replace(route=route)
    for answer in fast.generate(["a", "abc " * 50], 16):
        ids = np.array(answer.prompt_ids + answer.ids)
        ours, expected = hidden_states(fast, ids), hidden_states(slow, ids)
        assert np.linalg.norm(ours - expected) < 0.03 * np.linalg.norm(expected)
        logits = np.asarray(engine.model.decoder.vocabulary.logits(expected[len(answer.prompt_ids) - 1 : -1]))
        assert (logits.max(-1) - logits[np.arange(len(logits)), answer.ids]).max() < 0.2  # Near ties may flip.
