"""Products with a model's weights, which are stored as `[outputs, inputs]`."""

from pallas_kernels.matmul.quantized import PackedTiles
from pallas_kernels.matmul.reference import RowNorm, precision
from pallas_kernels.matmul.routing.reference import Routing
from pallas_kernels.matmul.select import XLA, Matmul, MatmulCall
from pallas_kernels.matmul.weights import WEIGHT_FORMATS, PackedWeight, WeightFormat, get_weight_format

__all__ = [
    "WEIGHT_FORMATS",
    "XLA",
    "Matmul",
    "MatmulCall",
    "PackedTiles",
    "PackedWeight",
    "Routing",
    "RowNorm",
    "WeightFormat",
    "get_weight_format",
    "precision",
]
