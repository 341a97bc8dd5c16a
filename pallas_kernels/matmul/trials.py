"""The cases that a matmul kernel of one's own must pass."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.errors import InputError
from pallas_kernels.matmul.reference import RowNorm
from pallas_kernels.matmul.select import Matmul, MatmulCall
from pallas_kernels.matmul.weights import Matrix, PackedWeight, get_weight_format
from pallas_kernels.own import OwnKernel
from pallas_kernels.trials import Measure, Setup, Trial

TOLERANCE = 6e-3  # up to four roundings to bfloat16 in a row, of 1.7e-3 each
_UNWRITTEN = "write every output, and clear each sum before adding to it"
_EPS = 1e-6
_ROWS = (1, 3, 16, 256)
_FEATURES = {
    "norm": "`norm(x)` gives the rows to multiply",
    "bias": "`bias` is added to the product",
    "gated": "SiLU of the product's first half multiplies its second half",
    "residual": "`residual` is added last",
    "float32": "the result has the type `dtype`",
}


def trials(kernel: OwnKernel, *, weights: str = "none", inputs: int = 512, outputs: int = 256) -> list[Trial]:
    if inputs < 1 or outputs < 2 or outputs % 2:
        raise InputError(f"a product cannot have {inputs} inputs and {outputs} outputs; give even outputs, for gating")
    format = None if weights == "none" else get_weight_format(weights)
    weight = jnp.asarray(_normal(0, outputs, inputs) * inputs**-0.5, jnp.bfloat16)
    weight = PackedWeight.quantize(weight, format) if format else weight

    def trial(rows: int, name: str, features: tuple[str, ...], advice: str) -> Trial:
        call = MatmulCall(rows, inputs, outputs, "bfloat16", format.name if format else weights, "gated" in features)
        setup = functools.partial(_setup, Matmul("reference", own=kernel), weight, rows, features, advice)
        return Trial(f"{rows} row{'s' * (rows > 1)}{name}", call, setup)

    def for_rows(rows: int) -> list[Trial]:
        return [trial(rows, f", {name}", (name,), advice) for name, advice in _FEATURES.items()] + [
            trial(rows, ", all at once", tuple(_FEATURES), "the order is norm, product, bias, gate, residual")
        ]

    plain = [trial(rows, "", (), "`weight` is [outputs, inputs], and sums need float32") for rows in _ROWS]
    served = (rows for rows, own in zip(_ROWS, plain, strict=True) if kernel.serves(own.call))
    return plain + for_rows(next(served, 1))


def _normal(seed: int, *shape: int) -> np.ndarray:
    """Values that bfloat16 holds."""
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.bfloat16).astype(np.float64)


def _setup(matmul: Matmul, weight: Matrix, rows: int, features: tuple[str, ...], advice: str) -> Setup:
    (outputs, inputs), gated = weight.shape, "gated" in features
    x, gain, bias = _normal(1, rows, inputs), _normal(2, inputs), _normal(3, outputs)
    residual, dense = _normal(4, rows, outputs // (1 + gated)), weight
    if isinstance(dense, PackedWeight):
        dense = dense.dequantize(jnp.float32)

    wanted = x * gain / np.sqrt((x * x).mean(1, keepdims=True) + _EPS) if "norm" in features else x
    wanted = wanted @ np.asarray(dense).astype(np.float64).T + bias * ("bias" in features)
    if gated:
        gate, up = np.split(wanted, 2, axis=1)
        wanted = gate / (1 + np.exp(-gate)) * up
    wanted = wanted + residual * ("residual" in features)

    x, gain, bias, residual = (jnp.asarray(array, jnp.bfloat16) for array in (x, gain, bias, residual))
    around = {"norm": RowNorm(gain, _EPS), "bias": bias, "residual": residual}
    operands = x, weight, {name: value for name, value in around.items() if name in features}
    static = {"matmul": matmul, "gated": gated, "dtype": "float32" if "float32" in features else None}
    return Setup(_product, operands, static, lambda out: [Measure("the result", out, wanted, advice, _UNWRITTEN)])


def _product(x: Array, weight: Matrix, around: dict[str, Any], matmul: Matmul, gated: bool, dtype: str | None) -> Array:
    return matmul(x, weight, gated=gated, dtype=dtype, **around)
