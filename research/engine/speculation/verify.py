"""The target's pass over a round's rows, and taking back those that were rejected.

Pages and 16-bit tokens need no rollback: what lies past a sequence's end is never read. A GDN state is left alone by
the pass, which notes the layer's inputs, and then takes only the rows that stood.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.config import GdnConfig
from pallas_kernels.gdn import Gdn, GdnBatch, GdnInputs, GdnParams, GdnState
from pallas_kernels.matmul import Matmul
from research.engine.batch import StepBatch
from research.engine.paged import Invariant, Mixer, Paged, in_tiles
from research.engine.states import Pool
from research.engine.step import Flat, Weights, attending, run_layer

type Hidden = Float[Array, "spans width hidden"]
type Log = tuple[GdnParams, GdnInputs]


class Pass(NamedTuple):
    logits: Float[Array, "spans width vocab"]
    outputs: list[Hidden]
    """Of each layer."""
    pools: list[Pool]
    logs: dict[int, Log]
    """By GDN layer."""


def verify(mixers: Sequence[Mixer], matmul: Matmul, weights: Weights, pools: Sequence[Pool], batch: StepBatch) -> Pass:
    """The pages are donated."""
    x, outputs, pools, logs = _embed(weights.vocabulary, batch.tokens), [], list(pools), {}
    for i, (mixer, layer) in enumerate(zip(mixers, weights.layers, strict=True)):
        if isinstance(mixer, Gdn):
            x, logs[i] = _preview_layer(mixer, matmul, layer, pools[i], x, _recurrent(batch))
        else:
            spans = attending(pools[i], batch.spans, batch.states)
            x, pools[i], _ = run_layer(mixer, matmul, layer, pools[i], x, spans)
        outputs.append(x)
    logits = _logits(mixers[0].route == "reference", matmul, weights.vocabulary, x, batch.spans.rows)
    return Pass(logits, outputs, pools, logs)


def replay(mixers: Sequence[Mixer], verified: Pass, kept: StepBatch) -> list[Pool]:
    """The pools, with the rows of `kept` in their GDN states. Those are donated."""
    return [
        _replay_layer(mixer, verified.logs[i], pool, _recurrent(kept)) if i in verified.logs else pool
        for i, (mixer, pool) in enumerate(zip(mixers, verified.pools, strict=True))
    ]


def _recurrent(batch: StepBatch) -> GdnBatch:
    assert batch.states is not None
    return GdnBatch(batch.states.slots, batch.spans.starts, batch.spans.rows)


class _Preview(Paged):
    def recur(
        self, config: GdnConfig, params: GdnParams, inputs: GdnInputs, state: GdnState
    ) -> tuple[Float[Array, "spans width outputs"], Log]:
        assert isinstance(self.mixer, Gdn) and isinstance(self.batch, GdnBatch)
        return self.mixer.preview(params, inputs, state, self.batch), (params, inputs)


class _InvariantPreview(_Preview, Invariant):
    pass


@jax.jit
def _embed(vocabulary: Flat, tokens: Int[Array, "spans width"]) -> Hidden:
    return vocabulary.module().embed(tokens)


@jax.jit(static_argnums=(0, 1))
def _preview_layer(
    mixer: Gdn, matmul: Matmul, layer: Flat, state: GdnState, x: Hidden, spans: GdnBatch
) -> tuple[Hidden, Log]:
    context = _InvariantPreview if mixer.route == "reference" else _Preview
    return layer.module()(x, state, context(spans, x.shape[1], mixer, matmul))


@jax.jit(static_argnums=0, donate_argnums=2)
def _replay_layer(mixer: Gdn, log: Log, state: GdnState, spans: GdnBatch) -> GdnState:
    return mixer(*log, state, spans)[1]


@jax.jit(static_argnums=(0, 1))
def _logits(
    invariant: bool, matmul: Matmul, vocabulary: Flat, x: Hidden, rows: Int[Array, " spans"]
) -> Float[Array, "spans width vocab"]:
    def logits(x: Array) -> Array:
        return vocabulary.module().logits(x, matmul)

    return in_tiles(logits, jnp.arange(x.shape[1]) < rows[:, None], (x,)) if invariant else logits(x)
