"""One signature for each kind of product, and the choice of what runs behind it."""

import dataclasses
import functools

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.errors import InputError
from pallas_kernels.matmul import experts, grouped, hopper, reference
from pallas_kernels.matmul.reference import RowNorm
from pallas_kernels.matmul.shape import Shape


@dataclasses.dataclass(frozen=True)
class Matmul:
    """On the `hopper` route, products of up to 16 bfloat16 rows run on our kernel, and wider ones on XLA's.

    Experts run there on the grouped kernel at any number of rows. Only the `reference` route is differentiable.
    """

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

    def experts(
        self,
        x: Float[Array, "rows hidden"],
        gate_up: Float[Array, "experts 2*width hidden"],
        down: Float[Array, "experts hidden width"],
        chosen: Int[Array, "rows top"],
        weights: Float[Array, "rows top"],
    ) -> Float[Array, "rows hidden"]:
        """Each row's sum, over its chosen experts, of `weight * down(silu(gate(x)) * up(x))`.

        A row's choices must be distinct experts, as those of `top_k` are.
        """
        _check_choices(x, gate_up, chosen)
        if down.shape != (len(gate_up), x.shape[1], gate_up.shape[1] / 2) or down.dtype != gate_up.dtype:
            raise InputError(
                f"down is {down.dtype}{list(down.shape)} and gate_up {gate_up.dtype}{list(gate_up.shape)}; "
                "give [experts, hidden, width] and [experts, 2 * width, hidden] of one type"
            )
        if weights.shape != chosen.shape:
            raise InputError(f"weights {weights.shape} must have the shape of the choices, {chosen.shape}")
        plain = self.experts_kernel(x, down, chosen) == experts.NAME
        return (experts if plain else grouped).mix_experts(x, gate_up, down, chosen, weights)

    def project_experts(
        self,
        x: Float[Array, "rows inputs"],
        matrices: Float[Array, "experts outputs inputs"],
        chosen: Int[Array, "rows top"],
    ) -> Float[Array, "rows top outputs"]:
        """Each row times each of the distinct matrices that it chose: the grouped matmul alone."""
        _check_choices(x, matrices, chosen)
        plain = self.experts_kernel(x, matrices, chosen) == experts.NAME
        return (experts if plain else grouped).project_experts(x, matrices, chosen)

    def experts_kernel(
        self, x: Float[Array, "rows _"], matrices: Float[Array, "experts _ _"], chosen: Int[Array, "rows top"]
    ) -> str:
        """The name of what `project_experts` runs, or `experts` with these as `down`. Shapes and types are enough."""
        rows, top = chosen.shape
        ours = self.route == "hopper" and x.dtype == matrices.dtype
        return (ours and grouped.name_for(rows, top, matrices.shape, x.dtype)) or experts.NAME


def _check_choices(x: Array, matrices: Array, chosen: Array) -> None:
    if x.ndim != 2 or matrices.ndim != 3 or x.shape[1] != matrices.shape[2] or not x.size:
        raise InputError(
            f"rows {x.shape} cannot multiply experts {matrices.shape}; "
            "give [rows, inputs], at least one, and [experts, outputs, inputs]"
        )
    shaped = chosen.ndim == 2 and len(chosen) == len(x) and 1 <= chosen.shape[1] <= len(matrices)
    if not (shaped and jnp.issubdtype(chosen.dtype, jnp.integer)):
        raise InputError(
            f"choices are {chosen.dtype}{list(chosen.shape)}; "
            f"give 1 to {len(matrices)} integers for each of the {len(x)} rows"
        )


XLA = Matmul("reference")
