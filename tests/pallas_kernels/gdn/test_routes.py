"""Every route against the float64 recurrence, with NaN in dead rows and in slots that no sequence has begun.

The kernels run compiled on a GPU that has their route, at a real model's head counts, and elsewhere in the interpreter.
"""

import contextlib
import functools
import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.gdn import Gdn, GdnBatch, GdnInputs, GdnShape, GdnState, GdnTiles, gdn_sequences
from pallas_kernels.gdn.conformance import exact, random_inputs, random_params
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_ampere_or_later
from tests.cards import needs_card, needs_hopper

EXACT = 1e-5
PREFILL_KERNEL = 2e-3  # a few roundings to float16, of 2.8e-4 each
BFLOAT16 = 3e-3  # rounding the output costs 1.7e-3
SLOTS, SPANS, WIDTH, LENGTH = 3, 3, 81, 100

needs_interpreter = pytest.mark.skipif(
    on_ampere_or_later() or jax.__version_info__ < (0, 12),
    reason="the interpreter needs jax 0.12, and stands in for a GPU",
)
REFERENCE = Gdn("reference", GdnShape(2, 4, 16, 24))
INTERPRETED = Gdn("hopper", GdnShape(1, 2), GdnTiles(64, stages=2))
PORTABLE = Gdn("portable", GdnShape(1, 2), GdnTiles(64, stages=2))
COMPILED = Gdn("hopper", GdnShape(16, 48))


ROUTES = {
    "reference": pytest.param(REFERENCE, id="reference"),
    "interpreted": pytest.param(INTERPRETED, id="interpreted", marks=[needs_interpreter, pytest.mark.slow]),
    "gpu": pytest.param(COMPILED, id="gpu", marks=needs_hopper),
    "other-tiles": pytest.param(
        Gdn("hopper", GdnShape(16, 32), GdnTiles(32, 2, 16)), id="gpu-tiles", marks=needs_hopper
    ),
    "clusters": pytest.param(Gdn("hopper", GdnShape(2, 6)), id="gpu-clusters", marks=needs_hopper),
    "portable-interpreted": pytest.param(
        PORTABLE, id="portable-interpreted", marks=[needs_interpreter, pytest.mark.exhaustive]
    ),
    "portable": pytest.param(Gdn("portable", GdnShape(16, 48)), id="portable", marks=needs_card),
    "portable-tiles": pytest.param(
        Gdn("portable", GdnShape(16, 32), GdnTiles(128, 2)), id="portable-tiles", marks=needs_card
    ),
}
INTERPRETED_ROUTES = "interpreted", "portable-interpreted"
GPU_ROUTES = "gpu", "other-tiles", "clusters", "portable", "portable-tiles"
on_gpu = pytest.mark.parametrize("gdn", [ROUTES[name] for name in GPU_ROUTES])
prefill_on_gpu = pytest.mark.parametrize("gdn", [ROUTES[name] for name in GPU_ROUTES if name != "clusters"])


@pytest.fixture(scope="module", params=[ROUTES[name] for name in (*INTERPRETED_ROUTES, "reference", *GPU_ROUTES)])
def gdn(request):
    """Route by route, since compiling the interpreter pushes all else out of JAX's caches."""
    return request.param


class Sequences:
    """A sequence for each slot, and the outputs and state after the spans fed so far."""

    def __init__(self, gdn, state_dtype="float32", dtype="float32", length=LENGTH, edit=lambda inputs: inputs):
        self.gdn, self.params = gdn, random_params(gdn.shape, dtype)
        self.inputs = edit(GdnInputs(*map(np.array, random_inputs(gdn.shape, (SLOTS, length), dtype))))
        self.out = np.full((SLOTS, length, gdn.shape.outputs), np.nan, np.float32)
        empty = GdnState.empty(gdn.shape, SLOTS, state_dtype, dtype)
        self.state = GdnState(
            *(jnp.asarray(np.full(x.shape, 11 if x.dtype == jnp.int32 else np.nan, x.dtype)) for x in empty)
        )

    def feed(self, spans, prefill, width, count=SPANS, preview=False):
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
            if self.gdn.route != "reference" and not on_ampere_or_later()
            else contextlib.nullcontext()
        ):
            operands = self.params, inputs, self.state, GdnBatch(slots, starts, ends - starts, prefill)
            out, self.state = (self.gdn.preview(*operands), self.state) if preview else self.gdn(*operands)
            out = np.asarray(out, np.float32)
        assert not out[np.arange(width) >= (ends - starts)[:, None]].any()
        for i, slot, start, end in live:
            self.out[slot, start:end] = out[i, : end - start]
        return self

    def prefill(self, *spans):
        return self.feed(spans, True, WIDTH)

    def step(self, *spans):
        return self.feed(spans, None, 1)

    def verify(self, *spans):
        """Each shape takes seconds to compile on a CPU, so there verify shares that of a mixed batch."""
        return self.feed(spans, None, 16) if on_ampere_or_later() else self.feed(spans, np.zeros(SPANS, bool), WIDTH)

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
def whole_prompt(gdn):
    return Sequences(gdn).prefill((1, 0, 81))


def assert_same_as_whole(run, start=0):
    whole = whole_prompt(run.gdn)
    assert np.isfinite(whole.out[1, :81]).all()
    assert_same_bits(*((x.out[1, start:], x.state.checkpoint(1)) for x in (run, whole)))


def test_ragged_prefill_then_decode_and_verify_equal_the_recurrence(gdn):
    run = Sequences(gdn).prefill((2, 0, 61), (0, 0, 32), (2, 61, 83))
    assert_same_bits(run.state.checkpoint(1), Sequences(gdn).state.checkpoint(1))
    run.step((0, 32, 33), (1, 0, 1), (2, 83, 84)).verify((1, 1, 3), (0, 33, 33), (2, 84, 100))
    errors = run.error(0, 33), run.error(2, 100), run.matrix_error(0, 33), run.matrix_error(2, 100)
    assert max(errors) < prefill_tolerance(gdn)
    assert max(run.error(1, 3), run.matrix_error(1, 3)) < EXACT


def test_prefill_goes_on_after_decode_and_beside_it(gdn):
    run = Sequences(gdn).verify((0, 0, 16), (1, 0, 5))
    run.feed([(0, 16, 30), (2, 0, 2), (1, 5, 40)], np.array([True, False, True]), WIDTH)
    assert max(run.error(0, 30), run.error(1, 40)) < prefill_tolerance(gdn)
    assert run.error(2, 2) < EXACT


def test_cuts_at_and_beside_a_chunks_edge_give_the_same_bits(gdn):
    run = Sequences(gdn).prefill((1, 0, 1), (0, 0, 20), (1, 1, 15))
    run.prefill((1, 15, 16)).prefill((1, 16, 17)).prefill((1, 17, 31), (1, 31, 81))
    assert_same_as_whole(run)


@pytest.mark.parametrize("gdn", [ROUTES[name] for name in ("reference", "gpu", "portable")])
def test_random_cuts_in_calls_of_any_width_give_the_bits_of_one_span(gdn):
    for seed in range(10):
        rng, run, start = np.random.default_rng(seed), Sequences(gdn), 0
        while start < 81:
            width = int(rng.choice([1, 16, WIDTH] if on_ampere_or_later() else [1, WIDTH]))
            end = min(start + int(rng.integers(width)) + 1, 81)
            run.feed([(1, start, end)], True, width)
            start = end
        assert_same_as_whole(run)


@pytest.mark.parametrize("gdn", [ROUTES[name] for name in ("reference", "gpu", "portable")])
def test_a_sealed_checkpoint_stands_just_before_the_last_token(gdn):
    for end in (1, 2, 31, 32, 33, 34):
        closed, run = Sequences(gdn).prefill((1, 0, end)), Sequences(gdn)
        run.state = run.state.restore(1, closed.state.seal(1))
        assert_same_as_whole(run.prefill((1, end - 1, 81)), start=end - 1)


@pytest.mark.parametrize("end", [1, 2, 16, 17, 18, 33])
def test_a_step_from_a_sealed_checkpoint_is_one_after_the_shorter_prompt(end):
    sealed, shorter = Sequences(REFERENCE).prefill((1, 0, end)), Sequences(REFERENCE).prefill((1, 0, end - 1))
    sealed.state = sealed.state.restore(1, sealed.state.seal(1))
    runs = [run.step((1, end - 1, end)) for run in (sealed, shorter)]
    assert_same_bits(*((run.out[1], run.state.matrix[1], run.state.conv[1]) for run in runs))


@pytest.mark.parametrize("state_dtype", ["float32", pytest.param("float16", marks=needs_hopper)])
def test_on_the_reference_route_verify_has_the_bits_of_decode(state_dtype):
    together, apart = (Sequences(REFERENCE, state_dtype).prefill((1, 0, 13)) for _ in range(2))
    together.verify((1, 13, 20))
    for position in range(13, 20):
        apart.step((1, position, position + 1))
    assert_same_bits(*((run.out[1], run.state.checkpoint(1)) for run in (together, apart)))
    assert together.error(1, 20) < (EXACT if state_dtype == "float32" else PREFILL_KERNEL)


@pytest.mark.parametrize("state_dtype", ["float32", pytest.param("float16", marks=pytest.mark.exhaustive)])
def test_a_preview_and_a_replay_of_its_first_rows_have_the_bits_of_decode(state_dtype):
    apart, previewed = (Sequences(REFERENCE, state_dtype).prefill((1, 0, 13)) for _ in range(2))
    before = previewed.feed([(1, 13, 29), (0, 0, 2)], None, 16, preview=True).state
    seen = previewed.out.copy()
    for end in range(14, 30):
        previewed.state = before
        previewed.verify((1, 13, end))
        apart.step((1, end - 1, end))
        assert_same_bits(*((run.out[1, :end], run.state.checkpoint(1)) for run in (previewed, apart)))
    assert_same_bits(seen, apart.verify((0, 0, 2)).out)


@pytest.mark.parametrize("gdn", [ROUTES[name] for name in (*INTERPRETED_ROUTES, *GPU_ROUTES)])
def test_a_preview_in_the_kernel_reads_the_carry_and_changes_nothing(gdn):
    run = Sequences(Gdn("reference", gdn.shape)).prefill((1, 0, 13))
    run.gdn, before = gdn, jax.tree.map(np.array, run.state)
    run.feed([(1, 13, 16)], None, 4, count=1, preview=True)
    assert run.error(1, 16) < EXACT
    assert_same_bits(run.state, before)


@on_gpu
@pytest.mark.parametrize("state_dtype", ["float32", "float16"])
def test_a_preview_in_the_kernel_has_the_bits_of_verify(gdn, state_dtype):
    previewed, verified = (Sequences(gdn, state_dtype, "bfloat16").prefill((1, 0, 13)) for _ in range(2))
    spans = (1, 13, 29), (0, 0, 2)
    assert_same_bits(previewed.feed(spans, None, 16, preview=True).out, verified.verify(*spans).out)


def test_decay_near_one_and_near_zero_on_repeated_keys(gdn):
    def edit(inputs):
        inputs.qkv[:, 20:40], inputs.b[:] = inputs.qkv[:, 20:21], 9
        inputs.a[0], inputs.a[1, :35], inputs.a[1, 41:] = -60, 1e30, 1e4
        return inputs

    run = Sequences(gdn, edit=edit).prefill((0, 0, 45), (1, 0, 45)).step((0, 45, 46), (1, 45, 46))
    assert max(error(slot, 46) for slot in (0, 1) for error in (run.error, run.matrix_error)) < prefill_tolerance(gdn)


@pytest.mark.parametrize("gdn", [ROUTES[name] for name in (*INTERPRETED_ROUTES, *GPU_ROUTES)])
def test_decode_with_a_float16_state_and_bfloat16_rows(gdn):
    run = Sequences(gdn, "float16", "bfloat16")
    for position in range(5):
        run.feed([(2, position, position + 1)], None, 1, count=1)
    assert run.error(2, 5) < BFLOAT16
    assert run.matrix_error(2, 5) < PREFILL_KERNEL


@needs_interpreter
@pytest.mark.slow
def test_a_head_shared_among_warpgroups_takes_the_carry_and_its_rows(monkeypatch):
    kernel = importlib.import_module("pallas_kernels.gdn.mgpu.recurrent")
    monkeypatch.setattr(kernel, "_BLOCKS", 2)  # Each warpgroup takes one of the CPU's few threads.
    monkeypatch.setattr(kernel, "_SHARES", 1)
    run = Sequences(Gdn("reference", INTERPRETED.shape)).prefill((1, 0, 2))
    run.gdn = Gdn("hopper", INTERPRETED.shape)
    run.feed([(1, 2, 5)], None, 4, count=1).feed([(1, 5, 6)], None, 4, count=1)
    assert max(run.error(1, 6), run.matrix_error(1, 6)) < EXACT


@needs_interpreter
@pytest.mark.slow
def test_the_portable_scan_goes_round_its_stages(quick_compiles):
    run = Sequences(Gdn("portable", GdnShape(1, 1), PORTABLE.tiles)).feed([(1, 0, 55)], True, 55, count=1)
    assert max(run.error(1, 55), run.matrix_error(1, 48)) < PREFILL_KERNEL  # The last 7 rows are in the carry.


@on_gpu
def test_prefill_with_a_float16_state_and_bfloat16_rows(gdn):
    run = Sequences(gdn, "float16", "bfloat16").prefill((2, 0, 19)).prefill((2, 19, 50)).verify((2, 50, 55))
    assert run.error(2, 55) < BFLOAT16
    assert run.matrix_error(2, 55) < PREFILL_KERNEL


@prefill_on_gpu
def test_long_prompts_equal_the_recurrence_and_have_the_same_bits_in_any_spans(gdn):
    whole, cut = (Sequences(gdn, dtype="bfloat16", length=4100) for _ in range(2))
    whole.feed([(0, 0, 4100), (2, 0, 3001)], True, 4100, count=2)
    edges = {0: [*range(0, 4100, 127), 4100], 2: [*range(0, 3001, 128), 3001]}
    spans = sorted(((slot, *pair) for slot in edges for pair in itertools.pairwise(edges[slot])), key=lambda x: x[1])
    for group in itertools.batched(spans, 15):
        cut.feed(group, True, 128, count=16)
    assert_same_bits((cut.out, cut.state), (whole.out, whole.state))
    wanted = gdn_sequences(gdn.shape, whole.params, GdnInputs(*(x[:1].astype(np.float32) for x in whole.inputs)))
    assert relative_error(whole.out[0, -256:], wanted[0, -256:]) < BFLOAT16


@on_gpu
@pytest.mark.parametrize("state_dtype", ["float32", "float16"])
def test_several_waves_of_decode_equal_the_reference_route(gdn, state_dtype):
    count, params = 40, random_params(gdn.shape, "float32")
    slots, rows = np.random.default_rng(0).permutation(count).astype(np.int32), np.ones(count, np.int32)
    ours = theirs = GdnState.empty(gdn.shape, count, state_dtype)
    for position in range(6):
        inputs, batch = (
            random_inputs(gdn.shape, (count, 1), "float32", position),
            GdnBatch(slots, rows * position, rows),
        )
        got, ours = gdn(params, inputs, ours, batch)
        wanted, theirs = Gdn("reference", gdn.shape)(params, inputs, theirs, batch)
        # A last bit in float32 now and then flips a rounding to float16.
        assert relative_error(got, wanted) < (EXACT if state_dtype == "float32" else 1e-4)
    assert_same_bits(ours.conv, theirs.conv)
