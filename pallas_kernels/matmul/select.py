"""One signature for a projection, and the choice of what runs behind it."""

import dataclasses
import functools

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul import hopper, reference
from pallas_kernels.matmul.reference import RowNorm
from pallas_kernels.matmul.shape import Shape


@dataclasses.dataclass(frozen=True)
class Matmul:
    """On the `hopper` route, products of up to 16 bfloat16 rows run on our kernel, and wider ones on XLA's."""

    route: str

    def __call__(
        self,
        x: Float[Array, "*rows inputs"],
        weight: Float[Array, "outputs inputs"],
        *,
        norm: RowNorm | None = None,
        bias: Float[Array, " outputs"] | None = None,
        gated: bool = False,
        residual: Float[Array, "*rows width"] | None = None,
        dtype: DTypeLike | None = None,
    ) -> Float[Array, "*rows width"]:
        """`residual + (norm(x) @ weight.T + bias)`, in `dtype` or else that of `x`.

        If `gated`, SiLU of the product's first half multiplies its second half, before the residual is added.
        """
        shape = Shape.tuned(x.size // x.shape[-1], x.shape[-1], len(weight) // (1 + gated), jnp.result_type(x, weight))
        project = (
            functools.partial(hopper.project, shape=shape) if self.route == "hopper" and shape else reference.project
        )
        return project(x, weight, norm, bias, residual, gated=gated, dtype=dtype or x.dtype)


XLA = Matmul("reference")
