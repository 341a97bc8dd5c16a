"""Random operands, and the float64 recurrence that every route must equal."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float64

from pallas_kernels.gdn.operands import GdnInputs, GdnParams, GdnShape
from pallas_kernels.gdn.recurrence import L2_EPS


class Exact(NamedTuple):
    out: Float64[np.ndarray, "rows outputs"]
    matrix: Float64[np.ndarray, "value_heads value_dim key_dim"]


def random_params(shape: GdnShape, dtype: DTypeLike, seed: int = 0) -> GdnParams:
    """The heads' decay rates lie evenly on a log scale, from 1e-4 to 3 per token at `a = 0`."""
    rng = np.random.default_rng(seed)
    conv, scale = rng.normal(0, 0.5, (shape.taps, shape.channels)), rng.normal(1, 0.2, shape.value_dim)
    dt_bias = rng.normal(-1, 0.5, shape.value_heads)
    a_log = np.log(np.geomspace(1e-4, 3, shape.value_heads) / np.logaddexp(0, dt_bias))
    conv, a_log, dt_bias, scale = (jnp.asarray(x, dtype) for x in (conv, a_log, dt_bias, scale))
    return GdnParams(conv, a_log, dt_bias, scale, eps=1e-6)


def random_inputs(shape: GdnShape, rows: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> GdnInputs:
    rng, sizes = np.random.default_rng(seed), (shape.channels, shape.outputs, shape.value_heads, shape.value_heads)
    return GdnInputs(*(jnp.asarray(rng.standard_normal((*rows, n), np.float32).astype(dtype)) for n in sizes))


def exact(shape: GdnShape, params: GdnParams, sequence: GdnInputs) -> Exact:
    """One sequence from its start, with no span axis. It shares no code with the routes."""
    conv, a_log, dt_bias, scale, qkv, z, a, b = (
        np.asarray(x).astype(np.float64)
        for x in (params.conv, params.a_log, params.dt_bias, params.norm_scale, *sequence)
    )
    rows, keys = len(qkv), shape.key_heads * shape.key_dim
    padded = np.pad(qkv, [(shape.taps - 1, 0), (0, 0)])
    mixed = np.einsum("rct,tc->rc", np.lib.stride_tricks.sliding_window_view(padded, shape.taps, axis=0), conv)
    q, k, v = np.split(mixed * _sigmoid(mixed), [keys, 2 * keys], axis=1)
    q, k = (x.reshape(rows, shape.key_heads, -1, 1).repeat(shape.group, axis=1) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(2, keepdims=True) + L2_EPS) for x in (q, k))
    v, beta = v.reshape(rows, shape.value_heads, -1, 1), _sigmoid(b)[..., None, None]
    decay = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias))[..., None, None]

    matrix, out = np.zeros((shape.value_heads, shape.value_dim, shape.key_dim)), np.empty(v.shape[:3])
    for t in range(rows):
        matrix *= decay[t]
        matrix += beta[t] * (v[t] - matrix @ k[t]) * k[t].swapaxes(1, 2)
        out[t] = (matrix @ q[t])[..., 0] / np.sqrt(shape.key_dim)
    out *= scale / np.sqrt((out * out).mean(-1, keepdims=True) + params.eps)
    return Exact(out.reshape(z.shape) * z * _sigmoid(z), matrix)


def _sigmoid(x: Float64[np.ndarray, "*any"]) -> Float64[np.ndarray, "*any"]:
    return np.exp(-np.logaddexp(0, -x))
