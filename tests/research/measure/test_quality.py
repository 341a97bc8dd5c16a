import numpy as np
import pytest
from jax.nn import log_softmax

from pallas_kernels.errors import InputError
from research import Engine
from research.engine.batch import Span, pack
from research.measure.quality import measure_baseline, measure_quality

pytestmark = pytest.mark.usefixtures("quick_compiles")

WINDOW = np.random.default_rng(0).integers(256, size=512)


def decode_token_by_token(engine, ids):
    """Log-probabilities of each next token."""
    state, hidden = engine.empty_state(32), []
    for position, token in enumerate(ids[:-1]):
        outputs, state = engine.step(engine.weights, state, pack([Span([token], position, np.arange(32))], 1, 32))
        hidden.append(np.asarray(outputs.hidden)[0, 0])
    return np.asarray(log_softmax(engine.model.decoder.vocabulary.logits(np.stack(hidden))), np.float64)


def test_perplexity_is_that_of_transformers(golden):
    folder, ids, logits = golden("qwen3_sliding")
    engine = Engine.load(folder, cache="f32", page_size=16, dtype="float32", route="reference")
    quality = measure_quality(engine, measure_baseline(engine, [ids]))
    assert quality.perplexity == pytest.approx(np.exp(-log_softmax(logits)[np.arange(52), ids[1:]].mean()), rel=1e-5)
    assert (quality.kl, quality.top1_agreement, quality.tokens) == (0, 1, 52)


def test_scores_go_through_the_cache_and_agree_with_decoding(tiny_engine):
    coarse = tiny_engine.replace(cache="rk4v4")
    quality = measure_quality(coarse, measure_baseline(coarse, [WINDOW]))
    ours, exact = decode_token_by_token(coarse, WINDOW), decode_token_by_token(tiny_engine, WINDOW)
    targets = np.arange(511), WINDOW[1:]
    assert quality.perplexity == pytest.approx(np.exp(-ours[targets].mean()), rel=1e-5)
    assert quality.baseline_perplexity == pytest.approx(np.exp(-exact[targets].mean()), rel=1e-5)
    assert quality.kl == pytest.approx((np.exp(exact) * (exact - ours)).sum(-1).mean(), rel=1e-4)
    assert quality.top1_agreement == (ours.argmax(-1) == exact.argmax(-1)).mean()
    assert quality.kl > 1e-3 and quality.top1_agreement < 1
    assert quality.perplexity_change == pytest.approx(quality.perplexity / quality.baseline_perplexity - 1)
    assert (quality.perplexity_change_low, quality.kl_high, quality.top1_agreement_low) == (None, None, None)


def test_the_intervals_of_two_windows_span_their_own_paired_values(tiny_engine):
    coarse, windows = tiny_engine.replace(cache="rk4v4"), [WINDOW, WINDOW[::-1]]
    both, *alone = (
        measure_quality(coarse, measure_baseline(coarse, part)) for part in (windows, windows[:1], windows[1:])
    )
    for name in ("perplexity_change", "kl", "top1_agreement"):
        interval = [getattr(both, f"{name}_{end}") for end in ("low", "high")]
        assert interval == pytest.approx(sorted(getattr(quality, name) for quality in alone), rel=1e-9)


def test_windows_are_independent_and_may_be_longer_than_a_chunk(tiny_engine):
    windows, done = np.random.default_rng(1).integers(256, size=(2, 600)), []
    other_pages = tiny_engine.replace(page_size=32)
    baseline = measure_baseline(tiny_engine, windows, done.append)
    quality = measure_quality(other_pages, baseline, done.append)
    assert measure_quality(tiny_engine, baseline, done.append) == quality
    assert sum(done) == 3 * windows.size

    log_probabilities = np.asarray(log_softmax(tiny_engine.model.decoder(windows)))
    loss = -np.take_along_axis(log_probabilities[:, :-1], windows[:, 1:, None], axis=-1).mean()
    assert quality.perplexity == pytest.approx(np.exp(loss), rel=1e-5)


@pytest.mark.parametrize(
    ("windows", "message"),
    [([], "shape"), ([1, 2], "shape"), ([[1]], "at least 2"), ([[1, 2], [3]], "one length"), ([[1, 258]], "id 258")],
)
def test_bad_windows_are_refused(tiny_engine, windows, message):
    with pytest.raises(InputError, match=message):
        measure_baseline(tiny_engine, windows)


def test_a_pool_that_fits_only_when_packed_does_not_refuse_the_baseline(tiny_engine):
    full = tiny_engine.replace(cache="rot4", memory="128MiB", max_tokens=None)
    engine = full.replace(max_tokens=full.max_tokens)
    assert measure_quality(engine, measure_baseline(engine, [WINDOW])).kl > 0


def test_a_baseline_of_other_weights_is_refused(tiny_engine, tiny_checkpoint):
    with pytest.raises(InputError, match="other weights"):
        measure_quality(Engine.load(tiny_checkpoint), measure_baseline(tiny_engine, [WINDOW]))
