"""One product with a weight matrix alone: its time and error, with plain or packed weights."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.accuracy import relative_error
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import XLA, Matmul, PackedTiles, PackedWeight, RowNorm, WeightFormat, get_weight_format
from pallas_kernels.matmul.weights import Matrix
from pallas_kernels.own import OwnKernel
from pallas_kernels.profile import NO_PROFILE, Profile
from pallas_kernels.routes import resolve_route
from research.measure import timing
from research.measure.operation import OperationTiming, copies_for_cold_cache, repeats

_CHECKED_ROWS = 128
_CALLS, _MOST_COPIES, _MOST_LAPS = 16, 64, 64
_FLOPS_PER_BYTE = 256  # A card does about so many in the time that it reads a byte.


@dataclasses.dataclass(frozen=True)
class Product:
    """Of bfloat16 rows with a matrix."""

    rows: int
    inputs: int
    outputs: int
    """Before gating, which halves them."""
    weights: str | WeightFormat = "none"
    """`none` is bfloat16."""
    norm: bool = False
    gated: bool = False

    def __post_init__(self) -> None:
        for name in ("rows", "inputs", "outputs"):
            if (count := getattr(self, name)) < 1:
                raise InputError(f"a product cannot have {count} {name}; give at least 1")
        if self.gated and self.outputs % 2:
            raise InputError(f"a gated product cannot have {self.outputs} outputs; give an even number")

    def shapes(self) -> tuple[BFloat16[Array, "rows inputs"], RowNorm | None, Matrix]:
        """Of the rows, their norm and the matrix."""
        return _draw.eval_shape(self, _key(0))[:3]


@dataclasses.dataclass(frozen=True)
class MatmulTiming(OperationTiming):
    """`bytes` are the matrix, with its scales. The error is against float32 on the dequantized matrix."""

    tiles: PackedTiles | None
    """Those that ran, if the kernel has any."""


def candidate_tiles(product: Product, route: str = "auto") -> list[PackedTiles]:
    """Every cut of the product, from the default on, in the order that the tuning model expects. Nothing is run."""
    x, norm, weight = product.shapes()
    return Matmul(resolve_route(route)).packed_tiles(x, weight, norm, product.gated)


def time_matmul(
    product: Product,
    route: str = "auto",
    tiles: PackedTiles | None = None,
    seed: int = 0,
    profile: Profile = NO_PROFILE,
    own: OwnKernel | None = None,
) -> MatmulTiming:
    """Device time per call on random normal rows and weights, with every launch that the call needs.

    One compiled chain gives each call's output to the next as its residual, so that no two overlap. It takes copies of
    the matrix in turn, so that L2 is cold.
    """
    x, norm, weight = product.shapes()
    matmul = Matmul(resolve_route(route), tiles, profile, own).calibrated(x, weight, norm, product.gated)
    kernel, cuts = matmul.kernel(x, weight, product.gated), matmul.packed_tiles(x, weight, norm, product.gated)
    if tiles and tiles.given and not cuts:
        raise InputError(f"this product runs on {kernel}, which has no tiles; they are for packed_matmul")
    x, norm, weight, zeros = _draw(product, _key(seed))
    flops = 2 * product.rows * product.inputs * product.outputs
    cold = min(copies_for_cold_cache(weight.nbytes), _MOST_COPIES) if jax.default_backend() == "gpu" else 1
    cost = max(weight.nbytes, flops // _FLOPS_PER_BYTE)
    calls, laps = repeats(cost, cold, _CALLS, _MOST_LAPS) if cold > 1 else (1, 1)
    copies = [weight, *(jax.tree.map(jnp.copy, weight) for _ in range(cold - 1))]

    def call(x: Array, norm: RowNorm | None, weight: Matrix, residual: Array) -> Array:
        return matmul(x, weight, norm=norm, gated=product.gated, residual=residual)

    def chain(x: Array, norm: RowNorm | None, copies: list[Matrix], zeros: Array) -> Array:
        def lap(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            for i in range(calls):
                rows, out = lax.optimization_barrier(state)  # XLA would otherwise share work between calls.
                state = rows, call(rows, norm, copies[i % cold], out)
            return state

        return lax.fori_loop(0, laps, lap, (x, zeros))[1]

    began = time.perf_counter()
    compiled = jax.jit(chain).lower(x, norm, copies, zeros).compile()
    compile_s = time.perf_counter() - began
    timed = timing.seconds_per_run(lambda: compiled(x, norm, copies, zeros))
    checked = np.unique(np.linspace(0, product.rows - 1, _CHECKED_ROWS).astype(int))
    out = np.asarray(jax.jit(call)(x, norm, weight, zeros))[checked]
    return MatmulTiming.of(
        timed,
        laps * calls,
        route=matmul.route,
        kernel=kernel,
        tiles=cuts[0] if cuts else None,
        compile_s=compile_s,
        bytes=weight.nbytes,
        flops=flops,
        relative_error=relative_error(out, np.asarray(_exact(x[checked], norm, weight, product.gated), np.float64)),
    )


def time_bf16(product: Product, route: str = "auto", seed: int = 0) -> MatmulTiming:
    """The same product with bfloat16 weights: the faster of XLA's and, if the route has one for it, our kernel."""
    plain = dataclasses.replace(product, weights="none")
    timings = [time_matmul(plain, route, seed=seed)]
    if timings[0].kernel != "xla":
        timings.append(time_matmul(plain, "reference", seed=seed))
    return min(timings, key=lambda own: own.us_per_call)


def _key(seed: int) -> Array:
    return jax.random.key(seed, impl="rbg")


@jax.jit(static_argnums=0)
def _draw(
    product: Product, key: Array
) -> tuple[BFloat16[Array, "rows inputs"], RowNorm | None, Matrix, BFloat16[Array, "rows width"]]:
    """Rows, their norm, the matrix, and a residual of zeros."""
    rows, inputs, outputs = product.rows, product.inputs, product.outputs
    values = jax.random.normal(key, (1 + rows + outputs, inputs))
    x = values[1 : 1 + rows].astype(jnp.bfloat16)
    norm = RowNorm((1 + values[0] / 4).astype(x.dtype), 1e-6) if product.norm else None
    weight = (values[1 + rows :] * inputs**-0.5).astype(x.dtype)
    if product.weights != "none":
        weight = PackedWeight.quantize(weight, get_weight_format(product.weights))
    return x, norm, weight, jnp.zeros((rows, outputs // (1 + product.gated)), x.dtype)


@jax.jit(static_argnums=3)
def _exact(
    x: BFloat16[Array, "rows inputs"], norm: RowNorm | None, weight: Matrix, gated: bool
) -> Float32[Array, "rows width"]:
    wide = weight.dequantize(jnp.float32) if isinstance(weight, PackedWeight) else weight.astype(jnp.float32)
    return XLA(x.astype(jnp.float32), wide, norm=norm, gated=gated)
