"""Decoder-only language models in Flax NNX, from checkpoints or with random weights."""

from models import flax_repair  # noqa: F401
from models.config import ModelConfig
from models.decoder import Decoder
from models.model import Model, load_config, load_model
from models.presets import PRESETS
from models.quantized.save import save_quantized
from models.tokenizer import Tokenizer

__all__ = ["PRESETS", "Decoder", "Model", "ModelConfig", "Tokenizer", "load_config", "load_model", "save_quantized"]
