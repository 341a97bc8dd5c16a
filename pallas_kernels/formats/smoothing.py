"""One layer's calibrated maps. They stand around attention, which sees only other queries, keys and values.

A key is stored as `A (k - mean)` and its query becomes `A⁻ᵀ q`. All of a row's scores then move by one constant, which
the softmax cancels. A value is stored as `B (v - mean)`, and since the weights sum to 1, `B⁻¹ out + mean` undoes that.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Float64

from pallas_kernels.matmul import precision

type Matrices = Float64[np.ndarray, "kv_heads dim dim"]

_FLOOR = 0.01  # Of a matrix's mean eigenvalue. It bounds the gain of a direction that the text never showed.
_FEW_ROWS = 16


class Spread(NamedTuple):
    """Of each KV head's keys or values: where they lie, and what an error in each direction costs."""

    mean: Float64[np.ndarray, "kv_heads dim"]
    covariance: Matrices
    cost: Matrices
    """The second moment of the vectors that they are multiplied with."""

    @classmethod
    def neutral(cls, kv_heads: int, dim: int) -> Self:
        """Its map changes nothing."""
        return cls(np.zeros((kv_heads, dim)), *[np.tile(np.eye(dim), (kv_heads, 1, 1))] * 2)

    def balance(self, diagonal: bool) -> Matrices:
        """The symmetric `A` with the least `tr(A C A) tr(A⁻¹ W A⁻¹)`, which is the cost of white quantization noise.

        For diagonal matrices it is `(W / C) ** 0.25`. It is scaled so that what is stored has a variance near 1.
        """
        covariance, cost = (_floored(x * np.eye(x.shape[-1]) if diagonal else x) for x in (self.covariance, self.cost))
        root, inverse_root = _power(covariance, 0.5), _power(covariance, -0.5)
        matrix = _power(inverse_root @ _power(root @ cost @ root, 0.5) @ inverse_root, 0.5)
        return matrix / np.sqrt(_mean_eigenvalue(matrix @ covariance @ matrix))


class Smoothing(NamedTuple):
    """Heads lie side by side as in `Heads`: queries, keys, values. Diagonal maps are vectors, 1 for values."""

    means: Float32[Array, "all_heads dim"]
    maps: Float32[Array, "all_heads *outputs dim"]
    output_maps: Float32[Array, "heads dim dim"] | None = None
    output_means: Float32[Array, "heads dim"] | None = None

    @classmethod
    def fit(cls, keys: Spread, values: Spread, heads: int, diagonal: bool) -> Self:
        values, group = Spread.neutral(*values.mean.shape) if diagonal else values, heads // len(keys.mean)
        key_maps, value_maps = keys.balance(diagonal), values.balance(diagonal)
        means = np.concatenate([np.zeros((heads, keys.mean.shape[1])), keys.mean, values.mean])
        maps = np.concatenate([np.linalg.inv(key_maps).mT.repeat(group, 0), key_maps, value_maps])
        after = np.linalg.inv(value_maps).repeat(group, 0), values.mean.repeat(group, 0)
        arrays = (means, maps.diagonal(axis1=1, axis2=2)) if diagonal else (means, maps, *after)
        return cls(*(jnp.asarray(x.astype(np.float32)) for x in arrays))

    @classmethod
    def neutral(cls, heads: int, kv_heads: int, dim: int, diagonal: bool) -> Self:
        """It changes nothing, and costs what any other does."""
        return cls.fit(Spread.neutral(kv_heads, dim), Spread.neutral(kv_heads, dim), heads, diagonal)

    @staticmethod
    def bytes_for(heads: int, kv_heads: int, dim: int, diagonal: bool) -> int:
        return 4 * dim * (2 * (heads + 2 * kv_heads) if diagonal else (2 * heads + 2 * kv_heads) * (dim + 1))

    def apply(self, x: Float[Array, "*rows some_heads dim"], dtype: DTypeLike) -> Float[Array, "*rows some_heads dim"]:
        """To all heads, or to the queries alone, after RoPE."""
        count = x.shape[-2]
        return _mapped(x.astype(jnp.float32) - self.means[:count], self.maps[:count], dtype).astype(dtype)

    def undo(self, out: Float[Array, "*rows heads dim"]) -> Float[Array, "*rows heads dim"]:
        """On attention's result."""
        if self.output_maps is None or self.output_means is None:
            return out
        return (_mapped(out.astype(jnp.float32), self.output_maps, out.dtype) + self.output_means).astype(out.dtype)


def _mapped(
    x: Float32[Array, "*rows heads dim"], maps: Float32[Array, "heads *outputs dim"], dtype: DTypeLike
) -> Float32[Array, "*rows heads dim"]:
    if maps.ndim == 2:
        return x * maps
    if math.prod(x.shape[:-2]) <= _FEW_ROWS:  # Unlike a dot, XLA can fuse this with the steps on either side.
        return (x[..., None, :] * maps).sum(-1)
    return jnp.einsum("...hd,hed->...he", x, maps, precision=precision(dtype))


def _mean_eigenvalue(matrices: Matrices) -> Float64[np.ndarray, "kv_heads 1 1"]:
    return np.trace(matrices, axis1=1, axis2=2)[:, None, None] / matrices.shape[-1]


def _floored(matrices: Matrices) -> Matrices:
    """Positive definite. A head that never varies, or that nothing reads, gets the identity."""
    values, vectors = np.linalg.eigh(matrices)
    values = np.maximum(values, 0)
    mean = values.mean(-1, keepdims=True)
    return (vectors * np.where(mean > 0, (1 - _FLOOR) * values + _FLOOR * mean, 1)[:, None]) @ vectors.mT


def _power(matrices: Matrices, exponent: float) -> Matrices:
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * values[:, None] ** exponent) @ vectors.mT
