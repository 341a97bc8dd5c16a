"""Cache formats: the codec contract, the pieces that a codec is written with, and the built-in formats."""

from pallas_kernels.formats.builtin import FORMATS
from pallas_kernels.formats.codec import CacheFormat, Codec, in_steps, stored_scale
from pallas_kernels.formats.compose import calibrated, get_format, with_layers
from pallas_kernels.formats.levels import FloatBits, Lookup, Uniform
from pallas_kernels.formats.transforms import Hadamard, Transform

__all__ = [
    "FORMATS",
    "CacheFormat",
    "Codec",
    "FloatBits",
    "Hadamard",
    "Lookup",
    "Transform",
    "Uniform",
    "calibrated",
    "get_format",
    "in_steps",
    "stored_scale",
    "with_layers",
]
