import itertools
from dataclasses import replace

import numpy as np
import pytest

from models import PRESETS
from pallas_kernels.errors import InputError
from pallas_kernels.formats import with_layers
from research import Engine
from research.measure.quality import measure_baseline, measure_quality
from research.measure.search import choose_codecs
from research.measure.sensitivity import Sensitivity, measure_sensitivity
from tests.cards import needs_hopper

WINDOWS = np.random.default_rng(0).integers(256, size=(6, 60))


def assert_close(estimated, exact):
    """The estimate is of second order, from one random direction for each token."""
    assert [one[:4] for one in estimated] == [one[:4] for one in exact]
    np.testing.assert_allclose([one.kl for one in estimated], [one.kl for one in exact], rtol=0.3)


@pytest.mark.exhaustive
def test_the_exact_measure_is_that_of_a_format_with_one_layer_and_the_estimate_is_near(tiny_engine, quick_compiles):
    exact, estimated = (measure_sensitivity(tiny_engine, WINDOWS, {"a": "int4"}, exact) for exact in (True, False))
    assert [one[:4] for one in exact] == [(i, side, "a", 34) for i in range(2) for side in ("key", "value")]
    alone = tiny_engine.replace(cache=with_layers("f32", {1: "int4+same"}))
    quality = measure_quality(alone, measure_baseline(tiny_engine, WINDOWS))
    assert exact[2][4:] == pytest.approx((quality.kl, quality.kl_low, quality.kl_high), rel=1e-4)
    assert_close(estimated, exact)


def estimated_and_exact(preset, exact=True, **settings):
    engine = Engine.load(preset, dtype="float32", route="reference", **settings)
    return [measure_sensitivity(engine, WINDOWS, {"a": "int4"}, asked) for asked in (False, exact)]


@pytest.mark.exhaustive
def test_a_hybrid_with_packed_weights_and_a_calibrated_cache_is_estimated_as_well(quick_compiles):
    assert_close(*estimated_and_exact("tiny_hybrid", weights="q8", cache="rot4_cal"))


@pytest.mark.exhaustive
def test_mla_and_experts_are_estimated_as_well_but_a_changed_choice_of_experts_is_missed(quick_compiles, monkeypatch):
    estimated, exact = estimated_and_exact("tiny_mla", None, cache="f32")  # With experts, exact is the default.
    assert all(low.kl < true.kl / 3 for low, true in zip(estimated, exact, strict=True))

    preset = PRESETS["tiny_mla"]
    dense, routed = preset.config.layers
    routed = replace(routed, feed_forward=replace(routed.feed_forward, top=routed.feed_forward.experts))
    monkeypatch.setitem(PRESETS, "tiny_mla", replace(preset, config=replace(preset.config, layers=(dense, routed))))
    assert_close(*estimated_and_exact("tiny_mla", cache="f32"))


@pytest.mark.parametrize("route", [pytest.param("hopper", marks=needs_hopper)])
@pytest.mark.parametrize("exact", [False, True])
def test_the_kernels_give_the_reference_routes_sensitivities(tiny_engine, exact, route):
    engines = tiny_engine.replace(route=route), tiny_engine
    assert_close(*(measure_sensitivity(engine, WINDOWS, {"a": "int4"}, exact) for engine in engines))


def test_the_search_finds_the_best_of_all_choices_at_every_budget():
    rng = np.random.default_rng(0)
    sides = [
        [Sensitivity(layer, side, str(size), size, rng.random() / size**2) for size in (3, 5, 11)]
        for layer in range(3)
        for side in ("key", "value")
    ]
    every = [(sum(one[3] for one in choice), sum(one.kl for one in choice)) for choice in itertools.product(*sides)]
    for budget in range(18, 70):
        chosen = choose_codecs(itertools.chain(*sides), budget)
        assert [one[:2] for one in chosen] == [options[0][:2] for options in sides]
        best = min((kl, size) for size, kl in every if size <= budget)
        assert (sum(one.kl for one in chosen), sum(one[3] for one in chosen)) == pytest.approx(best)
    with pytest.raises(InputError, match="no choice fits 17 bytes per token; give 18 or more"):
        choose_codecs(itertools.chain(*sides), 17)
