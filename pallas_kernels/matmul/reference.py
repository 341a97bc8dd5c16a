"""A projection with what comes before and after it in a layer, in plain XLA."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowNorm:
    """RMS norm over a row."""

    scale: Float[Array, " inputs"]
    eps: float = field(metadata={"static": True})

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows inputs"]:
        wide = x.astype(jnp.float32)
        return (wide * (lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.eps) * self.scale)).astype(x.dtype)


def precision(dtype: DTypeLike) -> lax.Precision | None:
    """A GPU would otherwise round float32 operands to ten bits."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    norm: RowNorm | None,
    bias: Float[Array, " outputs"] | None,
    residual: Float[Array, "*rows width"] | None,
    *,
    gated: bool,
    dtype: DTypeLike,
) -> Float[Array, "*rows width"]:
    x = x if norm is None else norm(x)
    y = jnp.einsum("...i,oi->...o", x, weight, precision=precision(x.dtype), preferred_element_type=dtype)
    y = y if bias is None else y + bias
    if gated:
        gate, up = jnp.split(y, 2, axis=-1)
        y = jax.nn.silu(gate) * up
    return y if residual is None else residual + y
