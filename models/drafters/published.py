"""How the config.json of a published drafter reads, and what its checkpoint calls our parameters."""

from collections.abc import Mapping
from dataclasses import replace

from models import names
from models.checkpoint import Layout
from models.config import AttentionConfig, ModelConfig
from models.drafters.config import DFlash2Config, DFlashConfig, MtpConfig
from models.drafters.shapes import mtp_shape
from models.families import FAMILIES, parse_config
from models.fields import Json, count, flag, index, number, per_layer, require
from pallas_kernels.errors import InputError

_SECOND = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DFLASH_FIELDS = (
    *("block_size", "target_layer_ids", "mask_token_id", "input_embedding_scale", "output_multiplier", "causal"),
    *_SECOND,
)


def read_mtp(raw: Json) -> tuple[MtpConfig, Layout] | None:
    """From the config of the model that carries it. None if that model has no MTP layer."""
    target = parse_config(raw)
    text, family = raw.get("text_config") or raw, FAMILIES[target.model_type]
    if target.model_type == "glm4_moe_lite":
        field, usual, root = "num_nextn_predict_layers", 0, f"model.layers.{len(target.layers)}."
        copies = (f"{root}embed_tokens.", f"{root}shared_head.head.")  # Of the target's own.
        layout = Layout({**family.names, **names.GLM_MTP}, root, root, within=root, skipped=copies)
    elif "mtp." in family.skipped(raw):
        field, usual = "mtp_num_hidden_layers", 1  # Qwen3-Next has one, and does not say so.
        layout = Layout({**family.names, **names.QWEN_MTP}, "mtp.", "mtp.layers.{}.", within="mtp.")
    else:
        return None
    require(text, {field: (0, 1), "mtp_use_dedicated_embeddings": (False,)})
    return (mtp_shape(target), layout) if index(text, field, usual) else None


def read_dflash(raw: Json) -> tuple[DFlashConfig, Layout]:
    """z-lab's format: Qwen3's fields, and its own in `dflash_config` or beside it."""
    if not isinstance(own := raw["dflash_config"], Mapping):
        raise InputError(f"config.json: dflash_config must be an object, not {own!r}")
    if unknown := [field for field, value in own.items() if field not in _DFLASH_FIELDS and value not in (None, False)]:
        raise InputError(f"config.json: dflash_config.{unknown[0]} is not implemented; use a drafter without it")
    require(raw, {"model_type": ("qwen3",)})
    raw = {**raw, **own}
    stack, target_layers = _stack(raw), count(raw, "num_target_layers")
    windows = [layer.mixer.window for layer in stack.layers if isinstance(layer.mixer, AttentionConfig)]
    stated = [flag(raw, field) for field in ("is_causal", "causal") if raw.get(field) is not None]
    causal = tuple(stated[0] if stated else window is not None for window in windows)
    if type(mask := raw.get("mask_token_id")) is not int:
        raise InputError(f"config.json: mask_token_id must be a token id, not {mask!r}")
    second = DFlash2Config(*(count(raw, field) for field in _SECOND)) if any(map(raw.get, _SECOND)) else None
    taps = _taps(raw, target_layers, len(stack.layers))
    config = DFlashConfig(stack, target_layers, taps, causal, mask, count(raw, "block_size", 16), second)
    if fault := config.fault():
        raise InputError(f"config.json: {fault}")
    return config, Layout(names.DFLASH, "", "layers.{}.")


def _stack(raw: Json) -> ModelConfig:
    """A layer slides only where `layer_types` says so."""
    usual = ["full_attention"] * count(raw, "num_hidden_layers")
    kinds = per_layer(raw, "layer_types", ("full_attention", "sliding_attention"), usual)
    stack = parse_config({**raw, "model_type": "qwen3", "is_causal": None, "layer_types": kinds})
    scales = number(raw, "input_embedding_scale", 1), number(raw, "output_multiplier", 1)
    return replace(stack, embedding_scale=scales[0], logit_scale=scales[1])


def _taps(raw: Json, target_layers: int, layers: int) -> tuple[int, ...]:
    if (taps := raw.get("target_layer_ids")) is None:
        spread = [round(1 + i * (target_layers - 4) / max(layers - 1, 1)) for i in range(layers)]
        taps = spread if layers > 1 else [target_layers // 2]
    if not (isinstance(taps, list) and taps and all(type(tap) is int for tap in taps)):
        raise InputError(f"config.json: target_layer_ids must be a list of layers, not {taps!r}")
    return tuple(taps)
