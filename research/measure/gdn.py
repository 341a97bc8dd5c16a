"""One Gated DeltaNet call alone: its time and error on a workload, and the drift of a float16 state."""

import dataclasses
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.accuracy import relative_error
from pallas_kernels.attention.batch import VERIFY_WIDTH
from pallas_kernels.errors import InputError
from pallas_kernels.gdn import Gdn, GdnBatch, GdnInputs, GdnParams, GdnShape, GdnState, GdnTiles, select_gdn
from pallas_kernels.gdn.conformance import exact, random_inputs, random_params
from pallas_kernels.own import OwnKernel
from pallas_kernels.profile import NO_PROFILE, Profile
from research.measure import timing
from research.measure.operation import OperationTiming, copies_for_cold_cache, repeats

_EARLIER_ROWS, _CHECKED_ROWS = 16, 256
_CALLS, _MOST_COPIES, _MOST_LAPS = 8, 64, 64
_STRETCH = 256

type _Layer = tuple[GdnParams, GdnInputs | Float[Array, "spans width projected"]]


@dataclasses.dataclass(frozen=True)
class Drift:
    """Relative errors of a float16 state against a float32 one, after this many decode steps."""

    tokens: int
    output_error: float
    """Over the last 256 tokens."""
    matrix_error: float
    """Of the worst head."""


def time_gdn(
    shape: GdnShape,
    batch: int = 1,
    rows: int = 1,
    state_dtype: str = "float32",
    route: str = "auto",
    tiles: GdnTiles | None = None,
    seed: int = 0,
    profile: Profile = NO_PROFILE,
    own: OwnKernel | None = None,
) -> OperationTiming:
    """Device time per call on random normal bfloat16 rows, with the convolution, the gates and the output norm.

    Up to 16 rows follow at least 16 earlier tokens, and more are whole prompts. One compiled chain hands a result of
    each call to the next, so that no two overlap, and takes copies of all else in turn, so that L2 is cold. That result
    is the output, as the next gate. The recurrent kernel reads its gate from one projection's rows, as in a model, so
    there it is the count of carried rows. As in a model's step, the chain plans its work once.

    `bytes` are the inputs, the output, and each matrix written and, unless its sequence begins, read. `flops` are the
    recurrence's three products with the matrix. The error is against the float64 recurrence: the worse of the first and
    the last sequence, in up to 256 first rows.
    """
    if batch < 1 or rows < 1:
        raise InputError(f"GDN cannot take {batch} sequences of {rows} rows; give at least 1 of each")
    prefill, dtype = rows > VERIFY_WIDTH, jnp.bfloat16
    gdn = select_gdn(route, shape, tiles, profile, own).calibrated(state_dtype, batch, rows, prefill)
    start, state = (
        0 if prefill else rows * math.ceil(_EARLIER_ROWS / rows),
        GdnState.empty(shape, batch, state_dtype, dtype),
    )
    params, sequences = random_params(shape, dtype, seed), random_inputs(shape, (batch, start + rows), dtype, seed)
    sequences = jax.device_get(sequences)

    def operands(start: int) -> tuple[GdnInputs, GdnBatch]:
        return GdnInputs(*(x[:, start : start + rows] for x in sequences)), _spans(batch, start, rows)

    for inputs, spans in map(operands, range(0, start, rows)):
        _, state = gdn(params, inputs, state, spans)
    inputs, spans = operands(start)

    moved = sum(x.nbytes for x in inputs) + inputs.z.nbytes + (1 if prefill else 2) * state.matrix.nbytes
    copies = min(copies_for_cold_cache(moved), _MOST_COPIES) if jax.default_backend() == "gpu" else 1
    calls, laps = (copies, 1) if gdn.route == "reference" else repeats(moved, copies, _CALLS, _MOST_LAPS)
    layer = params, np.concatenate(inputs, axis=-1) if gdn.route != "reference" and not prefill else inputs
    layers, states = ([jax.tree.map(jnp.array, x) for _ in range(copies)] for x in (layer, state))

    def chain(layers: list[_Layer], states: list[GdnState], spans: GdnBatch) -> tuple[Array, list[GdnState]]:
        return _chain(gdn, layers, states, spans._replace(prefill=True if prefill else None), calls, laps)

    def run() -> Array:
        out, states[:] = compiled(layers, states, spans)
        return out

    began = time.perf_counter()
    compiled = jax.jit(chain, donate_argnums=1).lower(layers, states, spans).compile()
    compile_s = time.perf_counter() - began
    timed = timing.seconds_per_run(run)
    out, _ = gdn(params, inputs, state, spans._replace(prefill=True if prefill else None))
    flops = 6 * batch * rows * shape.outputs * shape.key_dim
    return OperationTiming.of(
        timed,
        laps * calls,
        route=gdn.route,
        kernel=gdn.kernel(state_dtype, batch, rows, prefill),
        compile_s=compile_s,
        bytes=moved,
        flops=flops,
        relative_error=max(_error(shape, params, sequences, out, span, start) for span in {0, batch - 1}),
    )


def _chain(
    gdn: Gdn, layers: list[_Layer], states: list[GdnState], spans: GdnBatch, calls: int, laps: int
) -> tuple[Array, list[GdnState]]:
    edges, first = np.cumsum([gdn.shape.channels, gdn.shape.outputs, gdn.shape.value_heads]), layers[0][1]

    def lap(_: Array, carry: tuple[Array, list[GdnState]]) -> tuple[Array, list[GdnState]]:
        link, states = carry[0], list(carry[1])
        for i in (call % len(layers) for call in range(calls)):
            params, rows = layers[i]
            if isinstance(rows, GdnInputs):
                link, states[i] = gdn(params, rows._replace(z=link), states[i], spans)
            else:
                inputs = GdnInputs(*jnp.split(rows, edges, axis=-1))
                _, after = gdn(params, inputs, states[i]._replace(carried=link), spans)
                link, states[i] = after.carried, after._replace(carried=states[i].carried)
        return link, states

    link = first.z if isinstance(first, GdnInputs) else states[0].carried
    return lax.fori_loop(0, laps, lap, (link, states))


def state_drift(
    shape: GdnShape, tokens: int = 32768, beta_bias: float = 0.0, route: str = "auto", seed: int = 0
) -> list[Drift]:
    """Decodes one random sequence with both types of state, and reports at 256 tokens, at each doubling and at the end.

    Rows are float32, so that all the error is the state's. Beta is the sigmoid of a normal variate plus `beta_bias`.
    """
    if tokens < 1 or tokens % _STRETCH:
        raise InputError(f"drift cannot be measured over {tokens} tokens; give a multiple of {_STRETCH}")
    gdn, params, found = select_gdn(route, shape), random_params(shape, "float32", seed), []
    wide, narrow = (GdnState.empty(shape, 1, dtype) for dtype in ("float32", "float16"))
    for start in range(0, tokens, _STRETCH):
        inputs, end = random_inputs(shape, (_STRETCH, 1, 1), "float32", seed + start), start + _STRETCH
        inputs = inputs._replace(b=inputs.b + beta_bias)
        (wide, wanted), (narrow, got) = (_decode(gdn, params, inputs, state, start) for state in (wide, narrow))
        if end.bit_count() == 1 or end == tokens:
            worst = max(map(relative_error, narrow.matrix[0], wide.matrix[0]))
            found.append(Drift(end, relative_error(got, wanted), worst))
    return found


@jax.jit(static_argnums=0)
def _decode(
    gdn: Gdn, params: GdnParams, tokens: GdnInputs, state: GdnState, start: int
) -> tuple[GdnState, Float[Array, "tokens 1 1 outputs"]]:
    def step(state: GdnState, token: tuple[GdnInputs, Array]) -> tuple[GdnState, Array]:
        out, state = gdn(params, token[0], state, _spans(1, token[1], 1))
        return state, out

    return lax.scan(step, state, (tokens, start + jnp.arange(len(tokens.qkv))))


def _spans(count: int, start: Array | int, rows: int) -> GdnBatch:
    return GdnBatch(jnp.arange(count), jnp.full(count, start, jnp.int32), jnp.full(count, rows, jnp.int32))


def _error(shape: GdnShape, params: GdnParams, sequences: GdnInputs, out: Array, span: int, start: int) -> float:
    wanted = exact(shape, params, GdnInputs(*(x[span, : start + _CHECKED_ROWS] for x in sequences))).out
    return relative_error(out[span, :_CHECKED_ROWS], wanted[start:])
