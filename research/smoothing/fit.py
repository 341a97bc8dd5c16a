"""From a model and a calibration to each layer's maps."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from models import Model, ModelConfig
from models.config import AttentionConfig, MlaConfig
from pallas_kernels.errors import InputError
from pallas_kernels.formats.calibration import NOT_FOR_LATENTS, Calibration
from pallas_kernels.formats.smoothing import Smoothing, Spread
from research.smoothing.statistics import Moments
from research.smoothing.store import About, attention_layers, find_statistics


class Calibrated(NamedTuple):
    layers: dict[int, Smoothing]
    about: About | None = None
    """None if no statistics were gathered."""
    positions: int | None = None


def calibrate(model: Model, calibration: Calibration | None) -> Calibrated:
    """Unless a text or a file is named, random weights get maps that change nothing, at the usual cost in a step."""
    if calibration is None:
        return Calibrated({})
    configs, diagonal = attention_layers(model.config), calibration.diagonal
    if model.weights_origin == "random" and calibration.text is None and calibration.file is None:
        return Calibrated({i: Smoothing.neutral(c.heads, c.kv_heads, c.head_dim, diagonal) for i, c in configs.items()})
    about, moments = find_statistics(model, calibration)
    positions = min(calibration.positions or model.config.max_positions, model.config.max_positions)
    return Calibrated({i: _fit(moments[i], c, positions, diagonal) for i, c in configs.items()}, about, positions)


def smoothing_bytes(config: ModelConfig, calibration: Calibration | None) -> int:
    """Of all layers' maps. Refuses a model that cannot have them."""
    if calibration is None:
        return 0
    if any(isinstance(layer.mixer, MlaConfig) for layer in config.layers):
        raise InputError(NOT_FOR_LATENTS)
    configs = attention_layers(config).values()
    return sum(Smoothing.bytes_for(c.heads, c.kv_heads, c.head_dim, calibration.diagonal) for c in configs)


def _fit(moments: Moments, config: AttentionConfig, positions: int, diagonal: bool) -> Smoothing:
    moments = Moments(*(x.astype(np.float64) for x in moments)).turned(config, positions)
    keys = _spread(moments.key_mean, moments.keys, moments.queries)
    return Smoothing.fit(keys, _spread(moments.value_mean, moments.values, moments.outputs), config.heads, diagonal)


def _spread(mean: Float[np.ndarray, "kv_heads dim"], square: np.ndarray, cost: np.ndarray) -> Spread:
    return Spread(mean, square - mean[:, :, None] * mean[:, None], cost)
