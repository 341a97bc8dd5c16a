"""A step's products with the weights, and what runs them. Routers and routed experts are left out."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from models import ModelConfig
from models.blocks import Linear
from models.feed_forwards import Moe
from models.quantized.packing import Packing
from pallas_kernels.matmul.weights import Matrix, PackedWeight
from research.engine import Engine
from research.engine.batch import SPAN_ROWS
from research.engine.weight_sizes import empty_parts
from research.measure.matmul import Product


def matmul_kernels(engine: Engine, rows: int) -> str:
    """Their names, with spaces between, for the layers' projections in a step of this many rows."""
    names, rows = set(), SPAN_ROWS if engine.route == "reference" else rows  # That route runs in tiles.
    for matrix, _, gated in (found for layer in engine.model.decoder.layers for found in _projections(layer)):
        x: Any = jax.ShapeDtypeStruct((rows, matrix.shape[-1]), engine.dtype)
        names.add(engine.matmul.kernel(x, matrix, gated))
    return " ".join(sorted(names))


def packed_products(config: ModelConfig, packing: Packing | None, rows: int) -> list[Product]:
    """Each distinct one with a packed matrix, the head's included. No weight is read."""
    vocabulary, *layers = empty_parts(config, "bfloat16", packing)
    found = [*(found for layer in layers for found in _projections(layer)), (vocabulary.table, True, False)]
    products = (
        Product(rows, matrix.shape[1], matrix.shape[0], matrix.format, norm, gated)
        for matrix, norm, gated in found
        if isinstance(matrix, PackedWeight)
    )
    return list(dict.fromkeys(products))


def _projections(layer: Any) -> Iterator[tuple[Matrix, bool, bool]]:
    """Each matrix, whether its product takes a norm, and whether it is gated."""
    for _, linear in nnx.iter_modules(layer.mixer):
        if isinstance(linear, Linear):
            yield linear.matrix, linear is not layer.mixer.output, False
    routed = isinstance(layer.feed_forward, Moe)
    if swiglu := layer.feed_forward.shared if routed else layer.feed_forward:
        yield swiglu.gate_up.matrix, not routed, True
        yield swiglu.down.matrix, False, False
