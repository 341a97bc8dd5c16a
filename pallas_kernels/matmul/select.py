"""One signature for each kind of product, and the choice of what runs behind it."""

import dataclasses
import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.errors import InputError
from pallas_kernels.matmul import experts, grouped, hopper, reference
from pallas_kernels.matmul.endings import Gating, Mixing
from pallas_kernels.matmul.job import run_alone
from pallas_kernels.matmul.quantized import PackedTiles, dense, mixture
from pallas_kernels.matmul.quantized.device import Device
from pallas_kernels.matmul.reference import RowNorm
from pallas_kernels.matmul.routing import logits, top
from pallas_kernels.matmul.routing.reference import Routed, Routing
from pallas_kernels.matmul.shape import Shape
from pallas_kernels.matmul.weights import Matrices, Matrix, PackedWeight
from pallas_kernels.own import OwnKernel
from pallas_kernels.profile import NO_PROFILE, Profile

_DEQUANTIZED = "xla_dequantized"


class MatmulCall(NamedTuple):
    """What a kernel of one's own may decide by, whether it serves a product."""

    rows: int
    inputs: int
    outputs: int
    """Before gating, which halves them."""
    dtype: str
    """Of the rows."""
    weights: str
    """`none`, or the format of a `PackedWeight`."""
    gated: bool


@dataclasses.dataclass(frozen=True)
class Matmul:
    """On the `hopper` route, products of up to 16 bfloat16 rows run on our kernel, and wider ones on XLA's.

    Experts run there on the grouped kernel at any number of rows. Only the `reference` route is differentiable.
    Any matrix but a router may be a `PackedWeight`, which has kernels of its own, on `portable` too.
    """

    route: str
    tiles: PackedTiles | None = None
    """For a single packed matrix. None chooses by its shape."""
    profile: Profile = NO_PROFILE
    own: OwnKernel | None = None
    """Runs the products with one matrix that it serves, in place of the route's kernel."""
    reference_rows: int = 16
    """How many rows the engine hands the `reference` route at a time. More are faster in bulk, and round otherwise."""

    def key(self, x: Float[Array, "*rows inputs"], weight: PackedWeight, norm: RowNorm | None, gated: bool) -> str:
        """Names such products in a profile. Shapes are enough."""
        (outputs, inputs), format = weight.shape, weight.format
        shape = f"{x.size // inputs}x{inputs}x{outputs}" + " norm" * (norm is not None) + " gated" * gated
        return f"matmul {self.route} {format.name} bits={format.bits} group={format.group} {shape}"

    def calibrated(
        self, x: Float[Array, "*rows inputs"], weight: Matrix, norm: RowNorm | None, gated: bool
    ) -> "Matmul":
        """What such a product runs. Tiles that are given come before the profile's."""
        if not isinstance(weight, PackedWeight) or (self.tiles and self.tiles.given):
            return self
        return self.profile.applied(self, self.key(x, weight, norm, gated), PackedTiles)

    def __call__(
        self,
        x: Float[Array, "*rows inputs"],
        weight: Matrix,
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
        if kernel := self._own_for(x, weight, gated):
            rows, width, dtype = x.reshape(-1, x.shape[-1]), len(weight) // (1 + gated), jnp.dtype(dtype or x.dtype)
            like: Any = jax.ShapeDtypeStruct((len(rows), width), dtype)
            around = {"norm": norm, "bias": bias, "residual": None if residual is None else residual.reshape(-1, width)}
            out = kernel.run(like, rows, weight, static={"gated": gated, "dtype": dtype}, **around)
            return out.reshape(*x.shape[:-1], width)
        if isinstance(weight, PackedWeight):
            own = self.calibrated(x, weight, norm, gated)
            if own.kernel(x, weight, gated) != _DEQUANTIZED and (device := Device.of(own.route)):
                project = functools.partial(dense.project, device=device, tiles=own.tiles)
                return project(x, weight, norm, bias, residual, gated=gated, dtype=dtype or x.dtype)
            plain = weight.dequantize(x.dtype)
            return reference.project(x, plain, norm, bias, residual, gated=gated, dtype=dtype or x.dtype)
        if shape := self._shape(x, weight, gated):
            return hopper.project(x, weight, norm, bias, residual, gated=gated, dtype=dtype, shape=shape)[0]
        return reference.project(x, weight, norm, bias, residual, gated=gated, dtype=dtype or x.dtype)

    def kernel(self, x: Float[Array, "*rows inputs"], weight: Matrix, gated: bool = False) -> str:
        """The name of what a call runs. Shapes and types are enough."""
        if own := self._own_for(x, weight, gated):
            return own.name
        if isinstance(weight, PackedWeight):
            if weight.shape[1:] != x.shape[-1:] or (gated and len(weight) % 2):
                raise InputError(
                    f"rows {x.shape} cannot multiply a packed matrix {weight.shape}; "
                    "give [outputs, inputs], with even outputs if gated"
                )
            return (Device.of(self.route) and dense.name_for(x, weight, gated)) or _DEQUANTIZED
        return "few_row_matmul" if self._shape(x, weight, gated) else "xla"

    def packed_tiles(
        self, x: Float[Array, "*rows inputs"], weight: Matrix, norm: RowNorm | None = None, gated: bool = False
    ) -> list[PackedTiles]:
        """The tiles that a call runs with, and then those that it could, from the fastest by a model of the card.

        Empty unless its kernel is `packed_matmul`. Shapes and types are enough.
        """
        if isinstance(weight, PackedWeight) and (device := self._direct(x, weight, gated)):
            return [shape.settings for shape in dense.shapes_for(x, weight, norm, gated, device, self.tiles)]
        return []

    def gate(
        self,
        values: Float[Array, "*rows outputs"],
        x: Float[Array, "*rows inputs"],
        weight: Matrix,
        *,
        norm: RowNorm | None = None,
        bias: Float[Array, " outputs"] | None = None,
    ) -> Float[Array, "*rows outputs"]:
        """`values` times the sigmoid of the product, in the type of `x`."""
        if values.shape != (*x.shape[:-1], len(weight)):
            raise InputError(f"values {values.shape} must have the product's shape, {(*x.shape[:-1], len(weight))}")
        own = self.calibrated(x, weight, norm, gated=False)
        if isinstance(weight, PackedWeight) and (device := own._direct(x, weight)):
            return dense.project(x, weight, norm, bias, values=values, dtype=x.dtype, device=device, tiles=own.tiles)
        if shape := self._shape(x, weight):
            return hopper.project(x, weight, norm, bias, ending=Gating(values), shape=shape)[0]
        return (values * jax.nn.sigmoid(self(x, weight, norm=norm, bias=bias).astype(jnp.float32))).astype(x.dtype)

    def choose_experts(
        self,
        x: Float[Array, "*rows hidden"],
        norm: RowNorm,
        router: Float[Array, "outputs hidden"],
        routing: Routing,
        live: Bool[Array, "*rows"] | None = None,
        shared: Matrix | None = None,
    ) -> Routed:
        """Each row's best experts, the lowest first among equals. `shared` is a shared expert's gate and up.

        Rows that are not `live` take the first row's, so that padding reads no more. Their weights mean nothing.
        """
        if router.shape[1:] != x.shape[-1:] or not 1 <= routing.top <= routing.experts <= len(router):
            raise InputError(
                f"a router {router.shape} cannot choose {routing.top} of {routing.experts} experts for rows {x.shape}; "
                "give [outputs, hidden], with an output for each expert"
            )
        if not (self.route == "hopper" and logits.takes(x, router) and top.takes(routing)):
            rows = norm(x).reshape(-1, x.shape[-1])
            products = self(rows, router, dtype=jnp.float32)
            chosen, weights = routing(products, live)
        else:
            rows, products = logits.normalize_and_project(x.reshape(-1, x.shape[-1]), router, norm)
            choosing = top.Choosing(routing, products, None if live is None else live.ravel().astype(jnp.int32))
            if shared is not None and (shape := self._shape(rows, shared, gated=True)):
                activations, chosen, weights = hopper.project(rows, shared, job=choosing, gated=True, shape=shape)
                return Routed(rows, products, chosen, weights, activations)
            chosen, weights = run_alone(choosing)
        return Routed(rows, products, chosen, weights, None if shared is None else self(rows, shared, gated=True))

    def add_experts(
        self,
        residual: Float[Array, "*rows hidden"],
        routed: Routed,
        gate_up: Matrices,
        down: Matrices,
        shared: Matrix | None = None,
        scale: float = 1.0,
    ) -> Float[Array, "*rows hidden"]:
        """`residual + scale * (routed experts + shared expert)`. Here `shared` is that expert's down projection.

        If the router has more outputs than there are experts, the sigmoid of its last multiplies the shared expert.
        """
        x, products, chosen, weights, activations = routed
        _check_experts(x, gate_up, down, chosen, weights)
        if (shared is None) != (activations is None):
            raise InputError("give a shared expert to both `choose_experts` and `add_experts`, or to neither")
        gates = products if products.shape[1] > len(down) else None
        if shared is None or activations is None:
            branch = self.experts(x, gate_up, down, chosen, weights).astype(jnp.float32)
        elif (shape := self._shape(activations, shared)) and self._experts(x, down, chosen) is grouped:
            mixing = Mixing(grouped.each_result(x, gate_up, down, chosen), weights, gates, scale)
            [out] = hopper.project(activations, shared, residual=residual, ending=mixing, shape=shape)
            return out.reshape(residual.shape)
        else:
            branch, y = self.experts(x, gate_up, down, chosen, weights).astype(jnp.float32), self(activations, shared)
            branch += y if gates is None else y * jax.nn.sigmoid(gates[:, -1:])
        return (residual + scale * branch.reshape(residual.shape)).astype(residual.dtype)

    def experts(
        self,
        x: Float[Array, "rows hidden"],
        gate_up: Matrices,
        down: Matrices,
        chosen: Int[Array, "rows top"],
        weights: Float[Array, "rows top"],
    ) -> Float[Array, "rows hidden"]:
        """Each row's sum, over its chosen experts, of `weight * down(silu(gate(x)) * up(x))`.

        A row's choices must be distinct experts, as those of `top_k` are.
        """
        _check_experts(x, gate_up, down, chosen, weights)
        return self._experts(x, down, chosen).mix_experts(x, gate_up, down, chosen, weights)

    def project_experts(
        self,
        x: Float[Array, "rows inputs"],
        matrices: Matrices,
        chosen: Int[Array, "rows top"],
    ) -> Float[Array, "rows top outputs"]:
        """Each row times each of the distinct matrices that it chose: the grouped matmul alone."""
        _check_choices(x, matrices, chosen)
        return self._experts(x, matrices, chosen).project_experts(x, matrices, chosen)

    def experts_kernel(self, x: Float[Array, "rows _"], matrices: Matrices, chosen: Int[Array, "rows top"]) -> str:
        """The name of what `project_experts` runs, or `experts` with these as `down`. Shapes and types are enough."""
        rows, top = chosen.shape
        if isinstance(matrices, PackedWeight):
            return (Device.of(self.route) and mixture.name_for(rows * top, matrices, x.dtype)) or experts.NAME
        ours = self.route == "hopper" and x.dtype == matrices.dtype
        return (ours and grouped.name_for(rows, top, matrices.shape, x.dtype)) or experts.NAME

    def _experts(self, x: Array, matrices: Matrices, chosen: Array) -> ModuleType | mixture.Mixture:
        if self.experts_kernel(x, matrices, chosen) == experts.NAME:
            return experts
        device = Device.of(self.route)
        return mixture.Mixture(device) if device and isinstance(matrices, PackedWeight) else grouped

    def _own_for(self, x: Array, weight: Matrix, gated: bool) -> OwnKernel | None:
        if self.own is None:
            return None
        inputs, format = x.shape[-1], weight.format.name if isinstance(weight, PackedWeight) else "none"
        call = MatmulCall(x.size // inputs, inputs, len(weight), x.dtype.name, format, gated)
        return self.own if self.own.serves(call) else None

    def _direct(self, x: Array, weight: PackedWeight, gated: bool = False) -> Device | None:
        """None for a product that does not run on the kernel for packed weights."""
        return Device.of(self.route) if self.kernel(x, weight, gated) == dense.DIRECT else None

    def _shape(self, x: Array, weight: Matrix, gated: bool = False) -> Shape | None:
        """None for a product that does not run on the kernel for plain weights."""
        if isinstance(weight, PackedWeight) or self._own_for(x, weight, gated):
            return None
        inputs, dtype = x.shape[-1], jnp.result_type(x, weight)
        return (
            Shape.tuned(x.size // inputs, inputs, len(weight) // (1 + gated), dtype) if self.route == "hopper" else None
        )


def _kind(matrices: Matrices) -> str:
    return "packed" if isinstance(matrices, PackedWeight) else matrices.dtype.name


def _check_experts(x: Array, gate_up: Matrices, down: Matrices, chosen: Array, weights: Array) -> None:
    _check_choices(x, gate_up, chosen)
    if down.shape != (len(gate_up), x.shape[1], gate_up.shape[1] / 2) or _kind(down) != _kind(gate_up):
        raise InputError(
            f"down is {_kind(down)}{list(down.shape)} and gate_up {_kind(gate_up)}{list(gate_up.shape)}; "
            "give [experts, hidden, width] and [experts, 2 * width, hidden] of one type"
        )
    if weights.shape != chosen.shape:
        raise InputError(f"weights {weights.shape} must have the shape of the choices, {chosen.shape}")


def _check_choices(x: Array, matrices: Matrices, chosen: Array) -> None:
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
