"""What it costs to quantize the keys, or the values, of one layer alone. The trial runs through that layer's pages.

The exact measure runs the rest of the model after each trial. The estimate needs only the trial's attention: to second
order the KL is `δᵀ F δ / 2`, where `δ` is the change in attention's result and `F` the Fisher matrix of the model's
predictions. One backward pass from a random direction gives every layer a `g` with `E[g gᵀ] = F`. The estimate sums
`(g · δ)² / 2` over tokens, and so leaves out how the errors of different tokens interact.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from models.config import ModelConfig
from models.context import Cacheless
from pallas_kernels.attention import Attention, Batch, PageLayout
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, CacheFormat, get_format
from pallas_kernels.formats.compose import FormatLike
from pallas_kernels.gdn import GdnBatch
from pallas_kernels.matmul import Matmul
from research.engine import Engine
from research.engine.batch import Span, pack
from research.engine.paged import context_for
from research.engine.pages import pages_for
from research.engine.states import Layout, empty_pool
from research.engine.step import Flat, run_layer
from research.measure.bootstrap import mean_intervals
from research.measure.quality import LOGIT_ROWS, Progress, Windows, checked_windows, score_window, unquantized

type Hidden = Float[Array, "1 tokens hidden"]


class Sensitivity(NamedTuple):
    layer: int
    side: Literal["key", "value"]
    codec: str
    """The name under which its format was given."""
    side_bytes_per_token: int
    """Of this side of this layer, over its KV heads."""
    kl: float = 0.0
    """Against the unquantized cache, in nats per token. The interval is as in `Quality`."""
    kl_low: float | None = None
    kl_high: float | None = None


type _Trials = dict[Sensitivity, PageLayout]


def is_exact(model: ModelConfig, asked: bool | None) -> bool:
    """By default for a mixture of experts: the estimate cannot see a token change its experts."""
    return model.has_experts if asked is None else asked


def measure_sensitivity(
    engine: Engine,
    windows: Windows,
    formats: Mapping[str, FormatLike],
    exact: bool | None = None,
    progress: Progress | None = None,
) -> list[Sensitivity]:
    """For each layer, side and distinct codec of the `formats`, with the engine's 16-bit tokens and calibration.

    `exact` is by default true for a mixture of experts. `progress` counts trials: one for each of these in each window.
    """
    windows, trials = checked_windows(windows, engine.model.config.vocab), plan_trials(engine, formats)
    exact = is_exact(engine.model.config, exact)
    kls: dict[Sensitivity, list[float]] = {trial: [] for trial in trials}
    for number, ids in enumerate(windows):
        key = jax.random.fold_in(jax.random.key(engine.settings.seed), number)
        for trial, total in _exact(engine, ids, trials) if exact else _estimated(engine, ids, trials, key):
            if not np.isfinite(total):
                raise InputError(f"{trial.codec} on the {trial.side}s of layer {trial.layer} gives no finite KL")
            kls[trial].append(max(total, 0.0) / (len(ids) - 1))
            if progress:
                progress(1)
    scores = np.array(list(kls.values())).T
    bounds = mean_intervals(scores, engine.settings.seed).tolist() if len(windows) > 1 else [(None, None)] * len(kls)
    return [
        trial._replace(kl=kl, kl_low=low, kl_high=high)
        for trial, kl, (low, high) in zip(kls, scores.mean(0).tolist(), bounds, strict=True)
    ]


def plan_trials(engine: Engine, formats: Mapping[str, FormatLike]) -> _Trials:
    """The other side is stored in the model's own type. Refuses a codec that the route cannot read."""
    if not formats:
        raise InputError("a sensitivity needs one format or more, such as rot4")
    plain, trials = FORMATS["f32" if engine.dtype == "float32" else "bf16"].key, {}
    for index, config in engine.model.config.attending.items():
        layout, mixer = engine.layouts[index], engine.mixers[index]
        assert isinstance(layout, PageLayout) and isinstance(mixer, Attention)
        for at, side in enumerate(("key", "value")):
            names = {}
            for name, format in formats.items():
                names.setdefault(getattr(get_format(format), side), name)
            for codec, name in names.items():
                alone = CacheFormat(f"{name} {side}s", **{"key": plain, "value": plain, side: codec})
                trial = dataclasses.replace(layout, format=engine.format.in_layer(alone))
                mixer.check(trial, config.heads)
                dim = trial.sides[at].dim
                size = 2 * trial.kv_heads * (codec.word_count(dim) + codec.scale_words(dim))
                trials[Sensitivity(index, side, name, size)] = trial
    return trials


class _Window(NamedTuple):
    """One sequence as the spans of a single prefill step."""

    tokens: Int[np.ndarray, "spans width"]
    spans: Batch
    recurrent: GdnBatch

    @classmethod
    def of(cls, engine: Engine, ids: Int[np.ndarray, " tokens"]) -> "_Window":
        pages, width = np.arange(pages_for(len(ids), engine.page_size), dtype=np.int32), engine.prefill_width
        spans = [Span(ids[i : i + width].tolist(), i, pages, state=0, prefill=True) for i in range(0, len(ids), width)]
        batch = pack(spans, width, len(pages))
        assert batch.states is not None
        slots, prefill = batch.states
        return cls(batch.tokens, batch.spans, GdnBatch(slots, batch.spans.starts, batch.spans.rows, prefill))

    def inputs(self, layout: Layout) -> tuple[Any, Any]:
        """An empty pool for one layer, and the batch that its mixer takes."""
        pool = empty_pool(layout, self.spans.tables.shape[1], 1)
        if not isinstance(layout, PageLayout):
            return pool, self.recurrent
        return pool, self.spans._replace(slots=self.recurrent.slots) if layout.slot_bytes else self.spans


def _exact(engine: Engine, ids: Int[np.ndarray, " tokens"], trials: _Trials) -> Iterator[tuple[Sensitivity, float]]:
    """Each trial's KL, summed over the window. The layers before its own run once for all trials."""
    window, baseline = _Window.of(engine, ids), unquantized(engine, len(ids))

    def run(engine: Engine, index: int, layout: Layout, x: Array) -> Array:
        pool, batch = window.inputs(layout)
        return run_layer(engine.mixers[index], engine.matmul, engine.weights.layers[index], pool, x, batch)[0]

    def from_layer(first: int, x: Array) -> list[Array]:
        xs = [x]
        for index in range(first, len(baseline.layouts)):
            xs.append(run(baseline, index, baseline.layouts[index], xs[-1]))
        return xs

    xs = from_layer(0, engine.model.decoder.vocabulary.embed(jnp.asarray(window.tokens)))
    for trial, layout in trials.items():
        out = from_layer(trial.layer + 1, run(engine, trial.layer, layout, xs[trial.layer]))[-1]
        hidden, expected = (np.asarray(x).reshape(window.tokens.size, -1) for x in (out, xs[-1]))
        yield trial, float(score_window(engine.weights.vocabulary, hidden, expected, ids)[2])


def _estimated(
    engine: Engine, ids: Int[np.ndarray, " tokens"], trials: _Trials, key: PRNGKeyArray
) -> Iterator[tuple[Sensitivity, float]]:
    window, layers = _Window.of(engine, ids), engine.weights.layers
    xs = [engine.model.decoder.vocabulary.embed(jnp.asarray(ids)[None])]
    for layer in layers:
        xs.append(_forward(layer, xs[-1]))
    gradient = _direction(engine.weights.vocabulary, xs.pop(), key)
    for index in reversed(range(len(layers))):
        gradient, *attention = _backward(layers[index], xs.pop(), gradient)
        for trial, layout in trials.items():
            if trial.layer == index:
                paged = engine.mixers[index], engine.matmul, window.tokens.shape, layers[index], *window.inputs(layout)
                yield trial, float(_try_codec(*paged, *attention))


@jax.jit
def _forward(layer: Flat, x: Hidden) -> Hidden:
    return layer.module()(x, None, Cacheless(jnp.arange(x.shape[1])[None]))[0]


@jax.jit
def _direction(vocabulary: Flat, x: Hidden, key: PRNGKeyArray) -> Hidden:
    """The gradient from random logit directions of covariance `diag(p) - p pᵀ`. The last token predicts nothing."""

    def row(x: Array, key: PRNGKeyArray) -> Array:
        logits, back = jax.vjp(vocabulary.module().logits, x[None])
        p = jax.nn.softmax(logits)
        signed = jnp.sqrt(p) * jax.random.rademacher(key, p.shape)
        return back(signed - p * signed.sum())[0][0]

    rows = jax.lax.map(lambda pair: row(*pair), (x[0], jax.random.split(key, x.shape[1])), batch_size=LOGIT_ROWS)
    return rows.at[-1].set(0)[None]


@jax.jit
def _backward(flat: Flat, x: Hidden, gradient: Hidden) -> tuple[Hidden, Any, Array, Array]:
    """The gradient at the layer's input; and its mixer's input, its result and the gradient at that."""
    layer, context = flat.module(), Cacheless(jnp.arange(x.shape[1])[None])

    def mix(x: Hidden) -> tuple[Array, Any]:
        projected = layer.project(x, context.positions)
        return layer.mixer.mix(projected, None, context)[0], projected

    mixed, through_mixer, projected = jax.vjp(mix, x, has_aux=True)
    direct, at_mixed = jax.vjp(lambda x, mixed: layer.finish(x, mixed)[0], x, mixed)[1](gradient)
    return direct + through_mixer(at_mixed)[0], projected, mixed, at_mixed


@jax.jit(static_argnums=(0, 1, 2))
def _try_codec(
    attention: Attention,
    matmul: Matmul,
    shape: tuple[int, int],
    layer: Flat,
    pool: Any,
    spans: Batch,
    projected: Any,
    mixed: Float[Array, "1 tokens heads dim"],
    gradient: Float[Array, "1 tokens heads dim"],
) -> Float[Array, ""]:
    def in_spans(x: Array) -> Array:
        padding = [(0, shape[0] * shape[1] - x.shape[1])] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x[0], padding).reshape(*shape, *x.shape[2:])

    context = context_for(spans, shape[1], attention, matmul)
    out, _ = layer.module().mixer.mix(jax.tree.map(in_spans, projected), pool, context)
    change = out.reshape(-1, *out.shape[2:])[: mixed.shape[1]].astype(jnp.float32) - mixed[0]
    return jnp.square((change * gradient[0]).sum((-2, -1))).sum() / 2
