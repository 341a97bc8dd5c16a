"""The real SmolLM2 models against what transformers gave. Run with `pytest -m hub`.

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
GOLDEN = json.loads((Path(__file__).parents[2] / "golden" / "smollm2.json").read_text())


@pytest.fixture(scope="module", params=["smollm2_135m", "smollm2_360m"])
def engine(request):
    return Engine.load(request.param, cache="f32", dtype="float32", route="reference", max_tokens=256)


@pytest.fixture
def expected(engine):
    return GOLDEN["models"][PRESETS[engine.model_name].source]


def test_the_preset_is_the_published_config(engine):
    assert engine.model.config == PRESETS[engine.model_name].config


def test_greedy_ids(engine, expected):
    for case in expected["answers"]:
        [answer] = engine.generate([case["prompt"]], GOLDEN["new_tokens"], chat=case["chat"])
        assert (answer.prompt_ids, answer.ids) == (case["prompt_ids"], case["ids"])


def test_four_bit_answers_do_not_depend_on_batch_page_size_or_chunking(engine):
    prompts = [
        "Once upon a time",
        "Here is a list of the planets of the solar system, in order from the Sun, with notes:",
    ]
    alone = [engine.replace(cache="rk4v4").generate([prompt], 24)[0] for prompt in prompts]
    assert engine.replace(cache="rk4v4", page_size=16, chunk=7).generate(prompts, 24) == alone


@pytest.mark.skipif("DECODELAB_WIKITEXT" not in os.environ, reason="DECODELAB_WIKITEXT is not set")
def test_wikitext_perplexity(engine, expected):
    text = Path(os.environ["DECODELAB_WIKITEXT"]).read_text(encoding="utf-8")
    assert hashlib.sha256(text.encode()).hexdigest() == GOLDEN["text_sha256"]
    windows = np.reshape(engine.tokenizer.encode(text)[: GOLDEN["windows"] * GOLDEN["window"]], (GOLDEN["windows"], -1))
    perplexity = measure_quality(engine, measure_baseline(engine, windows)).perplexity
    print(f"{engine.model_name}: perplexity {perplexity:.6f}, transformers {expected['perplexity']:.6f}")
    assert perplexity == pytest.approx(expected["perplexity"], rel=5e-4)
