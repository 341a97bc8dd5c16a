"""The cases that a GDN kernel of one's own must pass. The reference route makes its state, and goes on from it."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.errors import InputError
from pallas_kernels.gdn.conformance import exact, random_inputs, random_params
from pallas_kernels.gdn.operands import GdnBatch, GdnInputs, GdnParams, GdnShape
from pallas_kernels.gdn.select import Gdn, GdnCall
from pallas_kernels.gdn.state import GdnState
from pallas_kernels.own import OwnKernel
from pallas_kernels.trials import Measure, Setup, Trial

TOLERANCE = 4e-3  # rounding the output to bfloat16 costs 1.7e-3, and a chunk's float16 operands up to 2e-3
_SLOTS, _IDLE = (2, 0), 1  # of the two sequences, and of none
_AROUND = 20  # the width of the reference's calls
_AFTER = 3  # rows that it runs on the kernel's state


class _Case(NamedTuple):
    advice: str
    spans: tuple[tuple[int, int], ...]
    """Each one's sequence and live rows."""
    earlier: tuple[int, int] = (5, 7)
    """Each sequence's tokens before the call."""
    prefilled: bool = False
    width: int = 1
    prefill: bool = False


_BOTH = (0, 1), (1, 1)
_CASES = {
    "decode": _Case("`matrix` is [value_dim, key_dim], and `conv` has position p in row p % taps", _BOTH),
    "decode, after prefill": _Case(
        "prefill leaves its last `carried` rows out of `matrix`; apply them first, and set `carried` to 0",
        _BOTH,
        earlier=(19, 16),
        prefilled=True,
    ),
    "decode, a first token": _Case("a span that starts at 0 ignores its slot, which may hold NaN", _BOTH, (0, 7)),
    "decode, an empty span": _Case("a span with `rows` of 0 gives zeros and changes no slot", ((0, 0), (1, 1))),
    "verify": _Case("rows from `rows` on may hold NaN, give zeros and change nothing", ((0, 4), (1, 2)), width=4),
    "prefill": _Case(
        "prefill leaves the chunk of its last row in the carry", ((0, 32), (1, 21)), (0, 7), True, 32, True
    ),
    "prefill, two spans of a prompt": _Case(
        "the spans of one sequence share a slot, and run in order", ((0, 32), (0, 9)), (5, 7), True, 32, True
    ),
}


def trials(
    kernel: OwnKernel,
    *,
    key_heads: int = 2,
    value_heads: int = 4,
    key_dim: int = 128,
    value_dim: int = 128,
    state_dtype: str = "float32",
) -> list[Trial]:
    shape = GdnShape(key_heads, value_heads, key_dim, value_dim)
    stale = jax.tree.map(_spoiled, GdnState.empty(shape, 3, state_dtype, jnp.bfloat16))
    return [
        Trial(
            name,
            GdnCall(shape, state_dtype, case.width, case.prefill),
            functools.partial(_setup, kernel, shape, stale, case),
        )
        for name, case in _CASES.items()
    ]


def _spoiled(x: Array) -> Array:
    return jnp.full_like(x, jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 3)


def _setup(kernel: OwnKernel, shape: GdnShape, state: GdnState, case: _Case) -> Setup:
    params, reference = random_params(shape, jnp.bfloat16), Gdn("reference", shape)
    sequences, ends = jax.device_get(random_inputs(shape, (2, 64), jnp.bfloat16)), [0, 0]
    wanted = [exact(shape, params, GdnInputs(*(x[i] for x in sequences))).out for i in range(2)]

    def following(spans: tuple[tuple[int, int], ...], width: int) -> tuple[GdnInputs, GdnBatch, np.ndarray]:
        """The sequences' next rows, with NaN in the dead ones, and what they must give."""
        inputs = jax.tree.map(lambda x: np.full((len(spans), width, x.shape[-1]), np.nan, x.dtype), sequences)
        out, fields = np.zeros(inputs.z.shape), []
        for span, (sequence, rows) in enumerate(spans):
            for target, source in zip((*inputs, out), (*sequences, wanted), strict=True):
                target[span, :rows] = source[sequence][ends[sequence] :][:rows]
            fields.append((_SLOTS[sequence], ends[sequence], rows))
            ends[sequence] += rows
        return jax.device_put(inputs), GdnBatch(*jnp.array(fields, jnp.int32).T), out

    inputs, batch, _ = following(tuple(enumerate(case.earlier)), _AROUND)
    _, state = reference(params, inputs, state, batch._replace(prefill=case.prefilled))
    inputs, batch, expected = following(case.spans, case.width)
    later_inputs, later_batch, later = following(((0, _AFTER), (1, _AFTER)), _AROUND)

    def measures(result: tuple[Array, GdnState]) -> Iterator[Measure]:
        out, after = result
        for span, rows in enumerate(expected):
            yield Measure(f"the output of span {span}", out[span], rows, case.advice, case.advice)
        if not all(np.array_equal(x[_IDLE], y[_IDLE], equal_nan=True) for x, y in zip(state, after, strict=True)):
            raise InputError(f"{kernel.name} changes a slot that no span names; a span's state is in `batch.slots`")
        if case.prefill and not np.asarray(after.carried)[np.asarray(batch.slots)].all():
            raise InputError(f"{kernel.name} carries no row, which the prompt cache needs; {case.advice}")
        out, _ = reference(params, later_inputs, after, later_batch._replace(prefill=False))
        for sequence, rows in enumerate(later):
            yield Measure(
                f"the state that it leaves in slot {_SLOTS[sequence]}", out[sequence], rows, case.advice, case.advice
            )

    static = {"gdn": Gdn("reference", shape, own=kernel), "prefill": case.prefill}
    return Setup(_call, (params, inputs, state, batch), static, measures)


def _call(
    params: GdnParams, inputs: GdnInputs, state: GdnState, batch: GdnBatch, gdn: Gdn, prefill: bool
) -> tuple[Array, GdnState]:
    return gdn(params, inputs, state, batch._replace(prefill=prefill))
