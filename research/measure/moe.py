"""The routed experts of one MoE layer alone: the time and error of their products, and of a single projection."""

import dataclasses
import math
import time
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float64, Int32

from models.config import MoeConfig
from pallas_kernels.accuracy import relative_error
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import Matmul
from pallas_kernels.routes import resolve_route
from research.measure import timing
from research.measure.operation import OperationTiming, copies_for_cold_cache, repeats

type Part = Literal["layer", "projection"]
type _Matrices = list[Float[Array, "experts outputs inputs"]]

PARTS: tuple[Part, ...] = ("layer", "projection")
_CHECKED_ROWS = 4
_CALLS, _MOST_CALLS, _MOST_LAPS = 8, 64, 64


@dataclasses.dataclass(frozen=True)
class MoeTiming(OperationTiming):
    """`bytes` are the matrices of the experts touched. The error is against float64, in up to 4 rows."""

    experts_touched: int


def time_moe(
    moe: MoeConfig, hidden: int, tokens: int = 1, part: Part = "layer", route: str = "auto", seed: int = 0
) -> MoeTiming:
    """Device time per call on random normal bfloat16 rows that choose their experts uniformly. Grouping is timed.

    A `layer` is gate, up, down, the weighted sum and the residual. A `projection` is one product from `hidden` to the
    experts' width. One compiled chain feeds each call's output to the next, so that no two overlap. Its calls have one
    pattern of choices, moved to other experts and then to copies of the layer, so that L2 is cold.
    """
    if tokens < 1:
        raise InputError(f"MoE cannot take {tokens} tokens; give at least 1")
    if part not in PARTS:
        raise InputError(f"unknown part {part!r}; choose from {', '.join(PARTS)}")
    matmul, rng = Matmul(resolve_route(route)), np.random.default_rng(seed)
    sides = [(2 * moe.width, hidden), (hidden, moe.width)] if part == "layer" else [(moe.width, hidden)]
    used, pattern = np.unique(rng.random((tokens, moe.experts)).argsort()[:, : moe.top], return_inverse=True)
    per_expert = sum(map(math.prod, sides))
    moved, flops = 2 * len(used) * per_expert, 2 * tokens * moe.top * per_expert

    turns = moe.experts // len(used)
    cold = min(copies_for_cold_cache(moved), _MOST_CALLS) if jax.default_backend() == "gpu" else 1
    calls, laps = repeats(moved, cold, _CALLS, _MOST_LAPS) if cold > 1 else (1, 1)
    shuffled = rng.permutation(moe.experts)
    choices = [jnp.asarray(shuffled[turn * len(used) + pattern], jnp.int32) for turn in range(min(turns, cold))]
    layers = [[_draw(moe.experts, own, rng.integers(2**31)) for own in sides] for _ in range(math.ceil(cold / turns))]
    x = jnp.asarray(rng.standard_normal((tokens, hidden)), jnp.bfloat16)
    weights = jnp.asarray(rng.dirichlet(np.ones(moe.top), tokens), jnp.float32)

    def call(x: Array, matrices: _Matrices, chosen: Array, weights: Array) -> Array:
        if part == "layer":
            return matmul.experts(x, matrices[0], matrices[1], chosen, weights)
        return matmul.project_experts(x, matrices[0], chosen)

    def chain(x: Array, layers: list[_Matrices], choices: list[Array], weights: Array) -> Array:
        def lap(_: Array, rows: Array) -> Array:
            for copy, turn in (divmod(i % cold, turns) for i in range(calls)):
                out = call(rows, layers[copy], choices[turn], weights)
                # Both keep the rows' size: on its own output alone, SwiGLU would end in zeros or infinities.
                rows = x + out / 8 if part == "layer" else jnp.resize(out, x.shape)
            return rows

        return lax.fori_loop(0, laps, lap, x)

    began = time.perf_counter()
    compiled = jax.jit(chain).lower(x, layers, choices, weights).compile()
    compile_s = time.perf_counter() - began
    timed = timing.seconds_per_run(lambda: compiled(x, layers, choices, weights))
    checked = np.unique(np.linspace(0, tokens - 1, _CHECKED_ROWS).astype(int))
    out = np.asarray(jax.jit(call)(x, layers[0], choices[0], weights))[checked]
    rows = zip(*(np.asarray(array)[checked] for array in (x, choices[0], weights)), strict=True)
    matrices = jax.device_get(layers[0])
    wanted = np.stack([_exact(matrices, *row) for row in rows])
    return MoeTiming.of(
        timed,
        laps * calls,
        route=matmul.route,
        kernel=matmul.experts_kernel(x, layers[0][-1], choices[0]),
        experts_touched=len(used),
        compile_s=compile_s,
        bytes=moved,
        flops=flops,
        relative_error=relative_error(out, wanted),
    )


@jax.jit(static_argnums=(0, 1))
def _draw(experts: int, sides: tuple[int, int], seed: int) -> Float[Array, "experts outputs inputs"]:
    values = jax.random.normal(jax.random.key(seed), (experts * math.prod(sides),)) * sides[1] ** -0.5
    return values.astype(jnp.bfloat16).reshape(experts, *sides)


def _exact(
    matrices: list[Float[np.ndarray, "experts outputs inputs"]],
    row: Float[np.ndarray, " hidden"],
    chosen: Int32[np.ndarray, " top"],
    weights: Float[np.ndarray, " top"],
) -> Float64[np.ndarray, "..."]:
    first, *down = (own[chosen].astype(np.float64) for own in matrices)
    y = first @ row.astype(np.float64)
    if not down:
        return y
    gate, up = np.split(y, 2, axis=-1)
    return np.einsum("thw,tw->h", down[0], weights[:, None] * gate / (1 + np.exp(-gate)) * up)
