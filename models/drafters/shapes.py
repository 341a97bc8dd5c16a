"""The shape of a new drafter for a given target, to train or to time with random weights."""

import math
from dataclasses import replace

from models.config import AttentionConfig, FeedForwardConfig, GdnConfig, LayerConfig, ModelConfig
from models.drafters.config import DFlash2Config, DFlashConfig, MtpConfig
from models.presets import PRESETS
from models.rope import Rope
from pallas_kernels.errors import InputError

_WINDOW, _BLOCK = 2048, 8


def mtp_shape(target: ModelConfig) -> MtpConfig:
    """One more layer like the target's last with attention."""
    layers = [layer for layer in target.layers if not isinstance(layer.mixer, GdnConfig)]
    if not layers:
        raise InputError("an mtp drafter is shaped like its target's attention layers, and this model has none")
    return MtpConfig(replace(target, layers=(layers[-1],)), len(target.layers))


def dflash_shape(target: ModelConfig, second: bool) -> DFlashConfig:
    """`second` asks for DFlash2. Qwen3.8-27B gets the shape of z-lab's drafter for it."""
    depth, hidden = len(target.layers), target.hidden
    dim = 128 if hidden >= 1024 else 64
    heads = 2 ** min(max(int(math.log2(hidden / dim)), 2), 5)
    layers, width, mask = min(max(depth // 6, 2), 5), 3 * hidden, target.vocab - 1
    taps = tuple(sorted({math.ceil(depth * fifth / 5) - 1 for fifth in range(1, 6)}))
    if target == PRESETS["qwen38_27b"].config:
        width, mask, taps = 17408, 248070, (5, 19, 33, 47, 61)
    attention = AttentionConfig(heads, max(heads // 4, 2), dim, Rope(1e7), _WINDOW, qk_norm=True)
    stack = replace(
        target,
        model_type="qwen3",
        layers=(LayerConfig(attention, FeedForwardConfig(width)),) * layers,
        centered_norms=False,
        residual_scale=1.0,
    )
    added = DFlash2Config(2, math.gcd(hidden, 16), min(hidden, 256), min(target.vocab, 16))
    return DFlashConfig(stack, depth, taps, (False,) * layers, mask, _BLOCK, added if second else None)
