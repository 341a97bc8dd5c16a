"""What a cache format costs in prediction quality. Every token is scored through the pages."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.errors import InputError
from pallas_kernels.matmul import Matmul
from research.engine import Engine
from research.engine.batch import PREFILL_ROWS, Span, pack
from research.engine.paged import Mixer
from research.engine.pages import pages_for
from research.engine.request import require_vocabulary
from research.engine.step import Flat, Step, make_step
from research.measure.bootstrap import mean_intervals

type Progress = Callable[[int], object]
"""Called with the number of tokens just finished. The calls of one measurement add up to `windows.size`."""
type Windows = Int[np.ndarray, "windows tokens"] | Sequence[Sequence[int]]

LOGIT_ROWS = 128  # Logits are the largest arrays here, so only this many rows of them exist at once.
_BULK_ROWS = 256  # The reference route multiplies a long window so many rows at a time, at twice the speed.


@dataclass(frozen=True)
class Quality:
    """Means over all predicted tokens: each window's tokens but its first.

    `_low` and `_high` bound a 95% bootstrap interval over whole windows. With one window they are None.
    """

    perplexity: float
    baseline_perplexity: float
    kl: float
    """KL(baseline ‖ this cache) of the next-token distribution, in nats."""
    top1_agreement: float
    tokens: int
    perplexity_change: float
    """`perplexity / baseline_perplexity - 1`."""
    perplexity_change_low: float | None = None
    perplexity_change_high: float | None = None
    kl_low: float | None = None
    kl_high: float | None = None
    top1_agreement_low: float | None = None
    top1_agreement_high: float | None = None


@dataclass(frozen=True, eq=False)
class Baseline:
    """A run with the unquantized cache. It keeps hidden states, which are far smaller than logits."""

    engine: Engine
    windows: Int[np.ndarray, "windows tokens"]
    hidden: list[Float[np.ndarray, "tokens hidden"]]


def measure_baseline(engine: Engine, windows: Windows, progress: Progress | None = None) -> Baseline:
    """Runs the engine's model with `cache=f32` and float32 states. It serves every format on the same weights."""
    windows = checked_windows(windows, engine.model.config.vocab)
    engine = unquantized(engine, windows.shape[1])
    return Baseline(engine, windows, [hidden_states(engine, window, progress) for window in windows])


def unquantized(engine: Engine, window: int) -> Engine:
    """The baseline's engine. Its pool is for one window: that of a packed format might not fit in 32 bits."""
    return engine.replace(
        cache="f32", tiles=None, kernels=None, max_tokens=window, state_dtype="float32", max_requests=1
    )


def measure_quality(engine: Engine, baseline: Baseline, progress: Progress | None = None) -> Quality:
    """Scores the baseline's windows with the engine's cache. The engine's seed draws the bootstrap's resamples."""
    if engine.model is not baseline.engine.model:
        raise InputError("the baseline is of other weights; make the engines of one comparison with Engine.replace")
    is_baseline = (engine.layouts, engine.mixers) == (baseline.engine.layouts, baseline.engine.mixers)
    is_baseline &= not any(engine.kernels)
    sums, predicted = np.zeros((len(baseline.windows), 4)), baseline.windows.shape[1] - 1
    for total, window, expected in zip(sums, baseline.windows, baseline.hidden, strict=True):
        hidden = expected if is_baseline else hidden_states(engine, window, progress)
        total += score_window(engine.weights.vocabulary, hidden, expected, window)
        if is_baseline and progress:
            progress(len(window))
    return _summarize(sums, predicted, engine.settings.seed)


def score_window(
    vocabulary: Flat,
    hidden: Float[np.ndarray, "rows hidden"],
    expected: Float[np.ndarray, "rows hidden"],
    window: Int[np.ndarray, " tokens"],
) -> Float[np.ndarray, " 4"]:
    """The sums of `_score` over the window's predicted tokens."""
    total, predicted = np.zeros(4), len(window) - 1
    for start in range(0, predicted, LOGIT_ROWS):
        rows = np.minimum(np.arange(start, start + LOGIT_ROWS), predicted - 1)
        scores = _score(vocabulary, hidden[rows], expected[rows], window[rows + 1])
        total += np.asarray(scores, np.float64)[:, : predicted - start].sum(axis=1)
    return total


def _summarize(sums: Float[np.ndarray, "windows 4"], predicted: int, seed: int) -> Quality:
    """From the sums of `_score` over each window's `predicted` tokens."""
    tokens, bounds = len(sums) * predicted, []
    loss, baseline_loss, kl, agreement = sums.sum(axis=0) / tokens
    if len(sums) > 1:
        # Each window's loss is paired with the baseline's, so how hard the window is cancels.
        paired = np.column_stack([sums[:, 0] - sums[:, 1], sums[:, 2:]]) / predicted
        changes, *others = mean_intervals(paired, seed)
        bounds = np.concatenate([np.expm1(changes), *others]).tolist()
    perplexities, change = (float(np.exp(loss)), float(np.exp(baseline_loss))), float(np.expm1(loss - baseline_loss))
    return Quality(*perplexities, float(kl), float(agreement), tokens, change, *bounds)


def hidden_states(
    engine: Engine, ids: Int[np.ndarray, " tokens"], progress: Progress | None = None
) -> Float[np.ndarray, "tokens hidden"]:
    """The last layer's output for one sequence, prefilled in chunks into a pool of its own."""
    pages = np.arange(pages_for(len(ids), engine.page_size), dtype=np.int32)
    state, chunks, width = engine.empty_state(len(pages)), [], engine.prefill_width
    slot = 0 if engine.state_bytes_per_sequence else None
    bulk = engine.route == "reference" and len(ids) >= _BULK_ROWS and not engine.matmul.own
    step = _bulk_step(tuple(engine.mixers), engine.matmul) if bulk else engine.step
    for first in range(0, len(ids), PREFILL_ROWS):
        last = min(first + PREFILL_ROWS, len(ids))
        spans = [
            Span(ids[i : i + width].tolist(), i, pages, state=slot, prefill=True) for i in range(first, last, width)
        ]
        outputs, state = step(engine.weights, state, pack(spans, width, len(pages)))
        chunks.append(np.asarray(outputs.hidden).reshape(-1, engine.model.config.hidden)[: last - first])
        if progress:
            progress(last - first)
    return np.concatenate(chunks)


@functools.lru_cache(maxsize=2)
def _bulk_step(mixers: tuple[Mixer, ...], matmul: Matmul) -> Step:
    return make_step(mixers, matmul=replace(matmul, reference_rows=_BULK_ROWS))


@jax.jit
def _score(
    vocabulary: Flat,
    hidden: Float[Array, "rows hidden"],
    expected: Float[Array, "rows hidden"],
    targets: Int[Array, " rows"],
) -> Float[Array, "4 rows"]:
    """Per row: the loss, the baseline's loss, the divergence, and whether the best tokens agree."""
    ours, theirs = (jax.nn.log_softmax(vocabulary.module().logits(x)) for x in (hidden, expected))
    rows = jnp.arange(len(targets))
    kl = jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=-1)
    return jnp.stack([-ours[rows, targets], -theirs[rows, targets], kl, ours.argmax(-1) == theirs.argmax(-1)])


def checked_windows(windows: Windows, vocab: int) -> Int[np.ndarray, "windows tokens"]:
    rule = "windows must be one or more runs of token ids, of one length and at least 2 tokens each"
    try:
        ids = np.asarray(windows)
    except ValueError:
        raise InputError(rule) from None
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or len(ids) < 1 or ids.shape[1] < 2:
        raise InputError(f"{rule}; got {ids.dtype} of shape {ids.shape}")
    require_vocabulary("a window", ids.ravel().tolist(), vocab)
    return ids.astype(np.int32)
