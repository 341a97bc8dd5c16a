"""Every route against the float64 recurrence, with NaN in dead rows and in slots that no sequence has begun.

The Hopper kernels run compiled on a Hopper GPU, at a real model's head counts, and elsewhere in the interpreter.
"""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gdn import Gdn, GdnBatch, GdnInputs, GdnShape, GdnState, GdnTiles
from pallas_kernels.gdn.conformance import exact, random_inputs, random_params, relative_error
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_hopper

EXACT = 1e-5
PREFILL_KERNEL = 2e-3  # a few roundings to float16, of 2.8e-4 each
BFLOAT16 = 3e-3  # rounding the output costs 1.7e-3
SLOTS, SPANS, WIDTH, LENGTH = 3, 4, 80, 100

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not on_hopper(), reason="needs a Hopper GPU")]
needs_interpreter = pytest.mark.skipif(
    on_hopper() or jax.__version_info__ < (0, 12), reason="the interpreter needs jax 0.12, and stands in for a GPU"
)
REFERENCE = Gdn("reference", GdnShape(2, 4, 16, 24))
INTERPRETED = Gdn("hopper", GdnShape(1, 2), GdnTiles(stages=2))
COMPILED = Gdn("hopper", GdnShape(16, 48))


def on(*extra):
    routes = [
        pytest.param(REFERENCE, id="reference"),
        pytest.param(INTERPRETED, id="interpreted", marks=needs_interpreter),
    ]
    return pytest.mark.parametrize(
        "gdn", [*routes, *(pytest.param(x, id="gpu", marks=needs_gpu) for x in (COMPILED, *extra))]
    )


class Sequences:
    """A sequence for each slot, and the outputs and state after the spans fed so far."""

    def __init__(self, gdn, state_dtype="float32", dtype="float32", length=LENGTH, edit=lambda inputs: inputs):
        self.gdn, self.params = gdn, random_params(gdn.shape, dtype)
        self.inputs = edit(GdnInputs(*map(np.array, random_inputs(gdn.shape, (SLOTS, length), dtype))))
        self.out = np.full((SLOTS, length, gdn.shape.outputs), np.nan, np.float32)
        empty = GdnState.empty(gdn.shape, SLOTS, state_dtype, dtype)
        self.state = jax.tree.map(lambda x: jnp.full_like(x, 11 if x.dtype == jnp.int32 else jnp.nan), empty)

    def feed(self, spans, prefill, width, count=SPANS):
        """Each span is a slot, a start and an end."""
        spans = [*spans, *[(10**6, -7, -7)] * (count - len(spans))]
        inputs = GdnInputs(*(np.full((count, width, x.shape[-1]), np.nan, x.dtype) for x in self.inputs))
        live = [(i, slot, start, end) for i, (slot, start, end) in enumerate(spans) if end > start]
        for (i, slot, start, end), (given, whole) in itertools.product(live, zip(inputs, self.inputs, strict=True)):
            given[i, : end - start] = whole[slot, start:end]
        slots, starts, ends = np.array(spans, np.int32).T
        # The twin of a store rewrites a whole array, which the race detector would report.
        with (
            interpreted(detect_races=False)
            if self.gdn.route == "hopper" and not on_hopper()
            else contextlib.nullcontext()
        ):
            out, self.state = self.gdn(self.params, inputs, self.state, GdnBatch(slots, starts, ends - starts, prefill))
            out = np.asarray(out, np.float32)
        assert not out[np.arange(width) >= (ends - starts)[:, None]].any()
        for i, slot, start, end in live:
            self.out[slot, start:end] = out[i, : end - start]
        return self

    def prefill(self, *spans):
        return self.feed(spans, True, WIDTH)

    def step(self, *spans, width=1):
        return self.feed(spans, None, width)

    def exact(self, slot, end):
        return exact(self.gdn.shape, self.params, GdnInputs(*(x[slot, :end] for x in self.inputs)))

    def error(self, slot, end, start=0):
        return relative_error(self.out[slot, start:end], self.exact(slot, end).out[start:])

    def matrix_error(self, slot, end):
        """Of the worst head. The carry must be empty."""
        return max(map(relative_error, self.state.matrix[slot], self.exact(slot, end).matrix))


def prefill_tolerance(gdn):
    return EXACT if gdn.route == "reference" else PREFILL_KERNEL


def assert_same_bits(got, wanted):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{theirs.itemsize}"))


@functools.cache
def uncut(gdn, end):
    return Sequences(gdn).prefill((1, 0, end))


@on()
def test_ragged_prefill_then_decode_and_verify_equal_the_recurrence(gdn):
    run = Sequences(gdn).prefill((2, 0, 70), (0, 0, 32), (2, 70, 70), (2, 70, 83))
    assert_same_bits(run.state.checkpoint(1), Sequences(gdn).state.checkpoint(1))
    run.step((0, 32, 33), (1, 0, 1), (2, 83, 84)).step((1, 1, 3), (2, 84, 100), width=16)
    assert max(
        run.error(0, 33), run.error(2, 100), run.matrix_error(0, 33), run.matrix_error(2, 100)
    ) < prefill_tolerance(gdn)
    assert max(run.error(1, 3), run.matrix_error(1, 3)) < EXACT


@on()
def test_prefill_goes_on_after_decode_and_beside_it(gdn):
    run = Sequences(gdn).step((0, 0, 16), (1, 0, 5), width=16)
    run.feed([(0, 16, 30), (2, 0, 2), (1, 5, 40)], np.array([True, False, True, False]), WIDTH)
    assert max(run.error(0, 30), run.error(1, 40)) < prefill_tolerance(gdn)
    assert run.error(2, 2) < EXACT


@on()
@pytest.mark.parametrize("cuts", [(1, 2, 15, 16, 17), (31, 48, 64, 65)], ids=str)
def test_any_cuts_of_a_prompt_give_the_same_bits(gdn, cuts):
    whole, by_call = uncut(gdn, 75), Sequences(gdn)
    for start, end in itertools.pairwise((0, *cuts, 75)):
        by_call.prefill((1, start, end))
    by_span = Sequences(gdn).prefill((1, 0, cuts[1]), (0, 0, 20), (1, cuts[1], cuts[2]), (1, cuts[2], 75))
    assert np.isfinite(whole.out[1, :75]).all()
    for run in (by_call, by_span):
        assert_same_bits((run.out[1], run.state.checkpoint(1)), (whole.out[1], whole.state.checkpoint(1)))


@on()
@pytest.mark.parametrize("end", [32, 33])
def test_a_sealed_checkpoint_stands_just_before_the_last_token(gdn, end):
    whole, again = uncut(gdn, end), Sequences(gdn)
    again.state = again.state.restore(1, whole.state.seal(1))
    again.prefill((1, end - 1, 75))
    longer = uncut(gdn, 75)
    assert_same_bits(
        (again.out[1, end - 1 :], again.state.checkpoint(1)), (longer.out[1, end - 1 :], longer.state.checkpoint(1))
    )


@on()
@pytest.mark.parametrize("a", [-60.0, 1e4])
def test_decay_near_one_or_zero_on_repeated_keys(gdn, a):
    def edit(inputs):
        inputs.qkv[:, 20:40], inputs.b[:] = inputs.qkv[:, 20:21], 9
        inputs.a[:, :30] = inputs.a[:, 37:] = a
        return inputs

    run = Sequences(gdn, edit=edit).prefill((0, 0, 45)).step((0, 45, 46))
    assert max(run.error(0, 46), run.matrix_error(0, 46)) < prefill_tolerance(gdn)


@on()
def test_a_float16_state_with_bfloat16_rows(gdn):
    run = Sequences(gdn, "float16", "bfloat16").prefill((2, 0, 19)).prefill((2, 19, 50))
    run.step((2, 50, 51)).step((2, 51, 52))
    assert run.error(2, 52) < BFLOAT16
    assert run.matrix_error(2, 52) < PREFILL_KERNEL
