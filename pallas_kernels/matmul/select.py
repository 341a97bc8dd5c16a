"""One signature for a projection, and the choice of what runs behind it."""

import dataclasses

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul import reference
from pallas_kernels.matmul.reference import RowNorm


@dataclasses.dataclass(frozen=True)
class Matmul:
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
        return reference.project(x, weight, norm, bias, residual, gated=gated, dtype=dtype or x.dtype)


XLA = Matmul("reference")
