"""Formats that keep their first and most recent tokens in 16 bits, on every route. Unwritten cells hold NaN."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Attention, Batch, Heads, PagedCache, PageLayout, Tiles, append, kept
from pallas_kernels.attention.conformance import KERNEL_TOLERANCE, REFERENCE_TOLERANCE, exact_attention
from pallas_kernels.errors import InputError
from pallas_kernels.mosaic.inline import interpreted
from tests.cards import CARDS, GPU_ROUTES, lowering_for
from tests.grids import some
from tests.pallas_kernels.attention.test_conformance import AHEAD_CASES, ALL, CASES, Case, build, needs_interpreter

FORMATS = {
    "rot4": ALL["rot4"].keeping(4, 32),
    "sinks": ALL["rk8v4"].keeping(70, 0),
    "recent": ALL["int8"].keeping(0, 150),
    "smoothed": ALL["int5-clip2"].keeping(1, 3),
}
SMALL = {  # Some rows see only sinks, some nothing packed, and some both.
    "decode": Case((2, 36, 37, 0, 200), 1, 1, 64, 16),
    "one-verify": Case((170,), 1, 1, 96, 32, width=3),
    "verify": Case((5, 38), 2, 2, 64, 16, width=3),
    "sliding": Case((45, 170), 2, 1, 64, 16, window=42),
    "prefill": Case((3, 40), 1, 1, 64, 16, width=17),
}
EVERY = CASES | AHEAD_CASES | SMALL
GRID = [(format, case) for format in FORMATS for case in EVERY]


@pytest.mark.parametrize(("format", "case"), some(GRID, ("rot4", "sliding")))
def test_reference(format, case, quick_compiles):
    problem = build(FORMATS[format], dataclasses.replace(EVERY[case], dtype="float32"))
    assert problem.error(problem.run(Attention("reference"))) < REFERENCE_TOLERANCE


@pytest.mark.parametrize(("route", "copy"), GPU_ROUTES)
@pytest.mark.parametrize(("format", "case"), GRID)
def test_compiled(format, case, route, copy):
    problem, tiles = build(FORMATS[format], EVERY[case]), dataclasses.replace(EVERY[case].tiles, copy=copy)
    outs = [problem.run(Attention(route, tiles)) for _ in range(3)]
    assert problem.error(outs[0]) < KERNEL_TOLERANCE
    assert all(np.array_equal(out, outs[0]) for out in outs), "a result that moves is a race"


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["hopper", "portable"])
@pytest.mark.parametrize("case", SMALL)
@pytest.mark.parametrize("format", FORMATS)
def test_interpreted(format, case, route, quick_compiles):
    problem = build(FORMATS[format], SMALL[case])
    with interpreted():
        out = problem.run(Attention(route, Tiles(ctas=2, warpgroups=1, stages=2, block=64)))
    assert problem.error(out) < KERNEL_TOLERANCE


def lowered(attention, format, case):
    """The append and attention, as a layer runs them."""
    layout, spans = PageLayout(FORMATS[format], case.kv_heads, case.dim, case.page), len(case.lengths)

    def arguments():
        vectors = jnp.zeros((spans, case.width, case.heads + 2 * case.kv_heads, case.dim), case.dtype)
        batch = Batch(jnp.zeros((spans, 9), int), *jnp.zeros((3, spans), int))
        return Heads(vectors, *jnp.zeros((2, spans, case.width, 8))), PagedCache.empty(layout, 9, spans), batch

    def layer(heads, cache, batch):
        q, cache = attention.ingest(heads, None, cache, batch)
        return attention(q, cache, batch, scale=0.1, window=case.window), cache.settled()

    return jax.jit(layer).trace(*jax.eval_shape(arguments)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.lowering
@pytest.mark.parametrize(("format", "case"), some(GRID, ("rot4", "page-edges")))
def test_lowers_for_cuda(format, case):
    attention, layout = Attention("hopper", EVERY[case].tiles), PageLayout(FORMATS[format], 1, EVERY[case].dim, 16)
    text = lowered(attention, format, EVERY[case])
    assert text.count("@mosaic_gpu") >= 2 + attention.fuses_append(layout)
    if EVERY[case].width == 1 and attention.fuses_append(layout):  # Decode has no launch more than without them.
        assert (text.count("@mosaic_gpu"), text.count("stablehlo.scatter")) == (3, 0)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("format", "case", "card"), some([(*pair, card) for pair in GRID for card in CARDS], ("sinks", "prefill", "sm_80"))
)
def test_portable_lowers_within_what_a_card_has(format, case, card):
    with lowering_for(card) as kernels:
        lowered(Attention("portable", EVERY[case].tiles), format, EVERY[case])
    assert "mma.sync" in kernels[-2]


def spans_of(slot, first, end, width):
    return [(slot, start, min(width, end - start)) for start in range(first, end, width)]


def batch_of(spans):
    slots, starts, rows = np.array(spans, np.int32).T
    return Batch(*map(jnp.asarray, (8 * slots[:, None] + np.arange(8), starts, rows, slots)))


@pytest.mark.parametrize(("width",), some([(7,), (16,), (40,)], (16,)))
def test_every_row_finds_its_own_tokens_however_prompts_are_cut_and_mixed(width):
    """A token's words are its slot and position. The second step also takes back rejected rows, which are 999."""
    format = ALL["int8"].keeping(3, 10)
    own = kept.Kept(jnp.zeros(PageLayout(format, 1, 1, 16).kept_shape(3), jnp.uint16), format)
    steps = [
        [*spans_of(2, 0, 45, width), (0, 0, 0), *spans_of(0, 0, 2, width)],
        [(2, 45, min(width, 16))],
        [*spans_of(0, 2, 50, width), *spans_of(2, 46, 90, width)],
    ]
    for step, spans in enumerate(steps):
        batch = batch_of(spans)
        tokens = np.array([[100 * slot + start + i for i in range(width)] for slot, start, _ in spans], np.uint16)
        tokens[:, 1:] = 999 if step == 1 else tokens[:, 1:]
        own = jax.jit(kept.Kept.append)(own, np.repeat(tokens[..., None, None, None], 2, axis=2), batch)
        cells, placed = jax.device_get(own.readable(batch, width))
        for (slot, start, rows), place in zip(spans, placed.slots, strict=True):
            for row in range(start, start + (1 if step == 1 else rows)):
                seen = np.array([token for token in range(row + 1) if token < 3 or token > row - 10])
                found = cells[place, np.where(seen < 3, seen, 3 + seen % (cells.shape[1] - 3))]
                assert found[:, 0, 0, 0].tolist() == (100 * slot + seen).tolist()


def test_a_row_sees_the_first_and_its_own_recent_tokens_exactly_and_the_others_packed(quick_compiles):
    """Against the tokens as they were given, where `Problem` trusts the cache."""
    format, rng = ALL["int4"].keeping(2, 5), np.random.default_rng(0)
    q, keys, values = rng.standard_normal((3, 20, 1, 8)).astype(jnp.bfloat16).astype(np.float32)
    batch = batch_of([(0, 0, 20)])
    cache = append(PagedCache.empty(PageLayout(format, 1, 8, 16), 2), keys[None], values[None], batch)
    [out] = np.asarray(Attention("reference")(jnp.asarray(q[None]), cache, batch, scale=1.0))
    packed, position = (
        np.asarray(jax.jit(format.key.round_trip)(np.stack([keys, values]))),
        np.arange(20)[:, None, None],
    )
    for row in range(20):
        seen = np.where((position < 2) | (position > row - 5), [keys, values], packed)[:, : row + 1].swapaxes(1, 2)
        np.testing.assert_allclose(out[row], exact_attention(q[row : row + 1], *seen, scale=1.0)[0], atol=1e-5)


def check_append(attention, format, spans, width, running):
    layout, rng = PageLayout(FORMATS[format], 2, 64, 16), np.random.default_rng(0)
    angles = rng.uniform(0, 7, (len(spans), width, 32))
    heads = Heads(jnp.asarray(rng.normal(0, 3, (len(spans), width, 6, 64))), jnp.cos(angles), jnp.sin(angles))
    before, batch = PagedCache.random(layout, 16, jax.random.key(0), slots=2), batch_of(spans)
    with running:
        _, ours = attention.ingest(heads, None, before, batch)
    _, wanted = Attention("reference").ingest(heads, None, before, batch)
    assert not np.array_equal(wanted.kept.words, before.kept.words)
    for got, expected in zip(*(jax.tree.leaves(cache.kept) for cache in (ours, wanted)), strict=True):
        got, expected = (np.asarray(kept.from_words(words)) for words in (got, expected))
        np.testing.assert_allclose(got, expected, rtol=2**-7, atol=1e-5)  # Another order of sums can flip a last bit.


APPENDS = {"decode": ([(1, 60, 1), (0, 0, 0), (0, 2, 1)], 1), "prompt": ([(1, 2, 9), (1, 11, 2)], 9)}


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.parametrize("call", APPENDS)
def test_the_interpreted_append_keeps_what_xla_keeps(call, quick_compiles):
    check_append(Attention("hopper"), "rot4", *APPENDS[call], interpreted(detect_races=False))


@pytest.mark.parametrize(("route", "copy"), GPU_ROUTES)
@pytest.mark.parametrize("format", ["rot4", "sinks", "recent"])
@pytest.mark.parametrize("call", APPENDS)
def test_the_compiled_append_keeps_what_xla_keeps(call, format, route, copy):
    check_append(Attention(route, Tiles(copy=copy)), format, *APPENDS[call], contextlib.nullcontext())


@pytest.mark.parametrize(("sink", "recent"), [(0, 0), (4, 0), (0, 8), (4, 8)])
def test_the_bytes_read_are_those_of_each_token_in_each_form_that_a_row_sees(sink, recent):
    layout = PageLayout(ALL["rot4"].keeping(sink, recent), 2, 64, 16)
    for length, rows, window in [(n, r, w) for n in (3, 11, 40) for r in (1, 3) for w in (None, 5, 10, 39)]:
        pairs = [(t, row) for row in range(length - rows, length) for t in range(row + 1) if row - t < (window or 99)]
        forms = {(token, token < sink or token > row - recent) for token, row in pairs}
        assert layout.bytes_read(length, rows, window) == sum(512 if exact else 136 for _, exact in forms)


def test_what_cannot_be_served_is_refused_by_name():
    with pytest.raises(InputError, match=r"latent \(MLA\) cache .* rot4\+sink4\+recent32"):
        PageLayout(FORMATS["rot4"], 1, 576, 64, latent=512)
    cache, batch = PagedCache.empty(PageLayout(FORMATS["rot4"], 1, 64, 16), 8), batch_of([(0, 0, 1)])
    attend = functools.partial(Attention("reference"), cache=cache, scale=1.0)
    with pytest.raises(InputError, match="needs causal attention"):
        attend(jnp.zeros((1, 2, 1, 64)), batch=batch, causal=False)
    with pytest.raises(InputError, match="give the batch `slots`"):
        attend(jnp.zeros((1, 1, 1, 64)), batch=batch._replace(slots=None))
    with pytest.raises(InputError, match="1 spans of 17 rows must be those that were appended last"):
        attend(jnp.zeros((1, 17, 1, 64)), batch=batch)
    with pytest.raises(InputError, match="recent cannot be -1"):
        ALL["rot4"].keeping(recent=-1)
