"""The bytes and FLOPs that a step cannot do without. A roofline fraction sets them against the time taken."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from models.config import AttentionConfig, GdnConfig, MlaConfig
from models.feed_forwards import Moe
from models.trained import is_packed
from pallas_kernels.attention import PageLayout
from research.engine import Engine
from research.engine.states import StateLayout


def weight_bytes(engine: Engine, experts: float | None = None) -> int:
    """All weights but an untied embedding, of which a step reads only a row per sequence.

    Of each MoE layer's routed experts, it counts as many as `experts`: by default, those of one token.
    A packed matrix counts as it is held, with its scales, and so do a calibrated cache's maps.
    """
    smoothing = jax.tree.leaves(engine.calibrated.layers)
    return sum(map(_bytes, _read_weights(engine) + smoothing)) - round(_idle(engine, _bytes, experts))


def kv_bytes(engine: Engine, lengths: Sequence[int]) -> int:
    """The codes and scales, or the 16 bits, of the tokens that each layer sees, without padding."""
    return sum(
        layout.bytes_read(length, window=layer.mixer.window)
        for layer, layout in zip(engine.model.config.layers, engine.layouts, strict=True)
        if isinstance(layout, PageLayout) and not isinstance(layer.mixer, GdnConfig)
        for length in map(int, lengths)
    )


def state_traffic_bytes(engine: Engine, sequences: int) -> int:
    """A decode step reads and writes each GDN matrix. Of the convolution's rows it writes one and reads the others."""
    total = 0
    for layout in engine.layouts:
        if isinstance(layout, StateLayout):
            shape = layout.shape
            total += 2 * shape.outputs * shape.key_dim * jnp.dtype(layout.state_dtype).itemsize
            total += shape.taps * shape.channels * jnp.dtype(layout.dtype).itemsize
    return sequences * total


def step_bytes(engine: Engine, lengths: Sequence[int], experts: float | None = None) -> int:
    """Of one decode step."""
    return weight_bytes(engine, experts) + kv_bytes(engine, lengths) + state_traffic_bytes(engine, len(lengths))


def step_flops(engine: Engine, lengths: Sequence[int]) -> int:
    """Of one decode step: each token through the weights that it uses, and through every mixer."""
    values = sum(map(_values, _read_weights(engine))) - round(_idle(engine, _values))
    return 2 * len(lengths) * values + _mixer_flops(engine, np.array(lengths))


def prefill_flops(engine: Engine, length: int) -> int:
    """Every row through the layers' matrices that it uses and their mixers, and the last through the output head."""
    config = engine.model.config
    matrices = sum(_values(w) for w in jax.tree.leaves(engine.model.decoder.layers, is_packed) if w.ndim > 1)
    flops = 2 * length * (matrices - round(_idle(engine, _values))) + 2 * config.vocab * config.hidden
    return flops + _mixer_flops(engine, np.arange(1, length + 1))


def _read_weights(engine: Engine) -> list[Any]:
    vocabulary = engine.model.decoder.vocabulary
    ends = vocabulary if engine.model.config.tied else [vocabulary.norm, vocabulary.head]
    return jax.tree.leaves([ends, engine.model.decoder.layers], is_packed)


def _bytes(weight: Any) -> int:
    return weight.nbytes


def _values(weight: Any) -> int:
    return math.prod(weight.shape)


def _idle(engine: Engine, size: Callable[[Any], int], experts: float | None = None) -> float:
    """The size of the routed experts beyond so many in each layer."""
    return sum(
        (size(moe.gate_up.get_value()) + size(moe.down.get_value()))
        * (1 - (experts or moe.config.top) / moe.config.experts)
        for layer in engine.model.decoder.layers
        if isinstance(moe := layer.feed_forward, Moe)
    )


def _mixer_flops(engine: Engine, lengths: Int[np.ndarray, " rows"]) -> int:
    """Of rows that each end a context of this length."""
    flops = 0
    for mixer in (layer.mixer for layer in engine.model.config.layers):
        if isinstance(mixer, GdnConfig):  # The matrix times a key, its update, and the matrix times a query.
            flops += 6 * mixer.outputs * mixer.key_dim * len(lengths)
        else:
            flops += 2 * mixer.heads * (mixer.head_dim + (mixer.latent or mixer.head_dim)) * _keys_seen(mixer, lengths)
    return flops


def _keys_seen(mixer: AttentionConfig | MlaConfig, lengths: Int[np.ndarray, " rows"]) -> int:
    return int(np.minimum(lengths, mixer.window or lengths).sum())
