"""The real granite-3.1-1b-a400m-instruct against what transformers gave. Run with `pytest -m hub`.

The perplexity test also needs DECODELAB_WIKITEXT, the path of WikiText-2's wiki.test.raw.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

from models import PRESETS
from research import Engine
from research.measure.quality import measure_baseline, measure_quality

pytestmark = pytest.mark.hub
PRESET = "granite_1b_a400m"
GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "granite.json").read_text())
EXPECTED = GOLDEN["models"][PRESETS[PRESET].source]


@pytest.fixture(scope="module")
def engine():
    return Engine.load(PRESET, cache="f32", dtype="float32", route="reference", max_tokens=512)


def test_the_preset_is_the_published_config(engine):
    assert engine.model.config == PRESETS[PRESET].config


def test_greedy_ids(engine):
    """The chat template writes today's date, so the chat's prompt is given as the ids that transformers saw."""
    prompts = [case["prompt_ids" if case["chat"] else "prompt"] for case in EXPECTED["answers"]]
    answers = engine.generate(prompts, GOLDEN["new_tokens"], chat=False)
    assert [(a.prompt_ids, a.ids) for a in answers] == [(c["prompt_ids"], c["ids"]) for c in EXPECTED["answers"]]


@pytest.mark.skipif("DECODELAB_WIKITEXT" not in os.environ, reason="DECODELAB_WIKITEXT is not set")
def test_wikitext_perplexity(engine):
    text = Path(os.environ["DECODELAB_WIKITEXT"]).read_text(encoding="utf-8")
    assert hashlib.sha256(text.encode()).hexdigest() == GOLDEN["text_sha256"]
    windows = np.reshape(engine.tokenizer.encode(text)[: GOLDEN["windows"] * GOLDEN["window"]], (GOLDEN["windows"], -1))
    perplexity = measure_quality(engine, measure_baseline(engine, windows)).perplexity
    print(f"{PRESET}: perplexity {perplexity:.6f}, transformers {EXPECTED['perplexity']:.6f}")
    assert perplexity == pytest.approx(EXPECTED["perplexity"], rel=5e-4)
