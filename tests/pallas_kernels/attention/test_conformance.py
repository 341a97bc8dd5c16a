"""Every format on every route against float64, in shuffled pages whose unwritten slots hold NaN.

The reference route runs anywhere. The kernels run compiled on a GPU that has their route; elsewhere they are lowered
for CUDA and, on a share of the cases that covers every format and every case, run in the interpreter.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Attention, Batch, PagedCache, PageLayout, Tiles
from pallas_kernels.attention.batch import at_width
from pallas_kernels.attention.conformance import KERNEL_TOLERANCE, REFERENCE_TOLERANCE, Problem
from pallas_kernels.attention.hopper import prefill
from pallas_kernels.attention.hopper.ahead import Room
from pallas_kernels.formats import FORMATS, CacheFormat, Codec, Lookup, Transform, in_steps, stored_scale
from pallas_kernels.formats.absmax import AbsMax
from pallas_kernels.formats.clipped import Clipped
from pallas_kernels.formats.floats import Fp8
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_ampere_or_later, on_hopper
from tests.cards import CARDS, GPU_ROUTES, lowering_for, needs_card, needs_hopper
from tests.grids import some

needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12) or on_ampere_or_later(), reason="the interpreter needs jax 0.12 and a CPU"
)


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    page: int
    width: int = 1
    window: int | None = None
    tiles: Tiles = dataclasses.field(default_factory=Tiles)
    dtype: str = "bfloat16"
    latent: int | None = None
    causal: bool = True


CASES = {
    "page-edges": Case((1, 63, 64, 0, 65, 127, 128, 129, 192, 2500), 8, 2, 128, 64),
    "small-pages-gqa3": Case((13, 17, 5, 9, 3, 0, 16, 700), 9, 3, 64, 16, dtype="float32"),
    "dim96-mha": Case((2, 31, 33, 450), 2, 2, 96, 32, width=3),
    "dim256-gqa6": Case((255, 256, 257, 0, 900), 12, 2, 256, 256, width=2),
    "verify4": Case((2, 4, 65, 130, 1500), 8, 2, 128, 128, width=4),
    "verify16": Case((7, 16, 70, 0, 1030), 4, 1, 128, 64, width=16),
    "verify16-gqa5": Case((9, 16, 136, 400), 5, 1, 64, 48, width=16),
    "gqa16-dim256": Case((3, 66, 300), 16, 1, 256, 16, width=5),
    "window-gqa7": Case((40, 100, 101, 229, 0, 1200), 7, 1, 128, 16, width=2, window=100),
    "window-of-one": Case((1, 64, 200), 2, 1, 96, 64, width=11, window=1),
    "few-workers": Case((300, 0, 0, 5, 1000, 64), 4, 2, 64, 64, tiles=Tiles(ctas=1, warpgroups=2, stages=2)),
    "unsplit": Case((700, 0, 129), 4, 1, 128, 32, width=2, tiles=Tiles(split=False)),
    "prefill-gqa3": Case((128, 0, 77, 257, 1100), 6, 2, 128, 64, width=200),
    "prefill-window-dim96": Case((30, 129, 900), 2, 1, 96, 16, width=128, window=150, dtype="float32"),
    "prefill-dim64": Case((1, 192, 640), 1, 1, 64, 48, width=17),
    "prefill-dim256": Case((5, 40, 300), 1, 1, 256, 64, width=40),
}
LATENT_CASES = {
    "latent-page-edges": Case((1, 63, 64, 0, 65, 127, 128, 129, 192, 2500), 20, 1, 576, 64, latent=512),
    "latent-long": Case((20_000,), 20, 1, 576, 16, latent=512),
    "latent-few-workers": Case((300, 0, 5, 1000), 20, 1, 576, 256, tiles=Tiles(ctas=3), latent=512),
    "latent-verify3": Case((2, 3, 66, 0, 700), 20, 1, 576, 48, width=3, latent=512),
    "latent-prefill": Case((77, 0, 400), 20, 1, 576, 32, width=128, latent=512),
    "latent-small-window": Case((9, 101, 450), 4, 1, 96, 16, width=11, window=100, dtype="float32", latent=64),
}
SMALL_LATENT_CASES = {  # for the interpreter: a merge in runs of 128 channels, and a span cut in two
    "latent-runs": Case((65, 0, 330), 1, 1, 288, 48, latent=256),
    "latent-pieces": Case((129,), 14, 1, 96, 16, width=3, latent=64),
}
BLOCK_CASES = {  # not causal. The last two are cut into pieces, and the window also hides keys ahead of a row.
    "block-dflash": Case((2, 16, 70, 0, 2100), 32, 8, 128, 64, width=16, window=2048, causal=False),
    "block-pieces": Case((3, 12, 0, 133), 12, 1, 64, 16, width=16, causal=False),
    "block-pieces-window": Case((2, 0, 66), 7, 1, 256, 16, width=5, window=3, causal=False),
}
AHEAD_CASES = {  # Packed blocks are widened ahead.
    "prefill-ahead": Case((700, 0, 90, 1500), 16, 2, 128, 64, width=600),
    "prefill-ahead-window": Case((2000, 520), 8, 1, 96, 48, width=520, window=400),
}
EVERY_CASE = CASES | LATENT_CASES | SMALL_LATENT_CASES | BLOCK_CASES | AHEAD_CASES


@dataclasses.dataclass(frozen=True)
class Smoothing(Transform):
    """Not orthogonal, and unknown to the kernels."""

    def matrix(self, dim):
        return np.diag(np.linspace(0.5, 2, dim))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cubic(Codec):
    """Levels from plain elementwise code, or from a table of fractions."""

    tabled: bool = False

    @property
    def widen(self):
        def level(codes):
            even = codes.astype(jnp.float32) * (2 / (2**self.bits - 1)) - 1
            return (even * even * even + even) * 0.5

        return Lookup(tuple(((e**3 + e) / 2).item() for e in np.linspace(-1, 1, 16))) if self.tabled else level

    def encode(self, x):
        scale = stored_scale(jnp.abs(x).max(-1, keepdims=True))
        return jnp.abs(in_steps(x, scale)[..., None] - self.widen(jnp.arange(2**self.bits))).argmin(-1), scale


OTHERS = {
    format.name: format
    for format in (
        CacheFormat("bf16-rot4", FORMATS["bf16"].key, FORMATS["rot4"].value),
        CacheFormat("rk4-fp8", FORMATS["rk4v4"].key, Fp8(group=32)),
        CacheFormat("cubic3-table4", Cubic(bits=3, transform=Smoothing()), Cubic(bits=4, group=16, tabled=True)),
        CacheFormat("int5-clip2", AbsMax(bits=5, group=32), Clipped(bits=2, group=32, transform=Smoothing())),
    )
}
ALL = {**FORMATS, **OTHERS}
GRID = [(format, case) for format in FORMATS for case in CASES] + [
    (format, case) for format in OTHERS for case in ("page-edges", "small-pages-gqa3", "dim96-mha")
]
GRID += [(format, case) for format in ("bf16", "int8", "rot4") for case in LATENT_CASES]
GRID += [(format, "latent-page-edges") for format in ALL if format not in ("bf16", "int8", "rot4")]
GRID += [(format, case) for format in FORMATS for case in BLOCK_CASES]
GRID += [(format, case) for format in ("fp8", "int8", "rk4v4", "rot4", "bf16-rot4") for case in AHEAD_CASES]


def share(step):
    """Every format and every case, but only a few of their pairs."""
    formats, cases = list(FORMATS), list(CASES)
    pairs = [(formats[(3 * i + step) % len(formats)], case) for i, case in enumerate(cases)]
    return pairs + [(format, cases[(i + step) % 3]) for i, format in enumerate(OTHERS)]


def and_exhaustively(usual, others):
    return some(sorted(usual | others), *usual)


# Each built-in format once, a codec of one's own, and prefill with and without a window.
BRIEF = {
    *share(0)[: len(FORMATS)],
    ("cubic3-table4", "dim96-mha"),
    ("fp16", "prefill-dim64"),
    ("rot4", "prefill-window-dim96"),
}


def build(format, case, **options):
    """Keys that grow along the sequence keep raising the largest score; values span three orders of magnitude."""
    rng = np.random.default_rng(0)
    shape = (len(case.lengths), max(case.lengths), case.kv_heads, case.dim)
    q = rng.standard_normal((len(case.lengths), case.width, case.heads, case.dim))
    keys = rng.standard_normal(shape) * np.linspace(0.5, 6, shape[1])[:, None, None]
    values = rng.standard_normal(shape) * 10 ** rng.uniform(-1.5, 1.5, (*shape[:3], 1))
    q, keys, values = (x.astype(jnp.bfloat16).astype(case.dtype) for x in (q, keys, values))
    for span, length in enumerate(case.lengths):
        q[span, length:] = np.nan
    layout = PageLayout(ALL.get(format, format), case.kv_heads, case.dim, case.page, case.latent)
    arrays = jnp.asarray(q), jnp.asarray(keys), None if case.latent else jnp.asarray(values)
    options |= {"scale": case.dim**-0.5, "window": case.window, "causal": case.causal}
    return Problem.poisoned(layout, *arrays, case.lengths, **options)


def shapes(format, case):
    """Those of `build`, which takes longer than a lowering."""
    layout, spans = PageLayout(ALL[format], case.kv_heads, case.dim, case.page, case.latent), len(case.lengths)
    q, pages = (
        jax.ShapeDtypeStruct((spans, case.width, case.heads, case.dim), case.dtype),
        max(case.lengths) // case.page + 1,
    )
    batch = Batch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((spans, pages), (spans,), (spans,))))
    cache = jax.eval_shape(lambda: PagedCache.empty(layout, spans * pages))
    return Problem(q, cache, batch, case.dim**-0.5, case.window, case.causal)


@pytest.mark.parametrize(
    ("format", "case"),
    and_exhaustively(
        {*BRIEF, ("bf16", "block-pieces"), ("bf16", "block-pieces-window")}, {*share(0), *share(3), *share(7)}
    ),
)
def test_reference(format, case, quick_compiles):
    problem = build(format, dataclasses.replace(EVERY_CASE[case], dtype="float32"))
    assert problem.error(problem.run(Attention("reference"))) < REFERENCE_TOLERANCE


@pytest.mark.parametrize(("route", "copy"), GPU_ROUTES)
@pytest.mark.parametrize(("format", "case"), GRID)
def test_compiled(format, case, route, copy):
    problem, tiles = build(format, EVERY_CASE[case]), dataclasses.replace(EVERY_CASE[case].tiles, copy=copy)
    outs = [problem.run(Attention(route, tiles)) for _ in range(3)]
    assert problem.error(outs[0]) < KERNEL_TOLERANCE
    assert all(np.array_equal(out, outs[0]) for out in outs), "a result that moves is a race"


@pytest.mark.parametrize(
    ("format", "route", "copy"),
    [
        *(pytest.param(format, "hopper", None, marks=needs_hopper) for format in ("bf16", "rot4")),
        *(pytest.param("rot4", *way, marks=needs_card) for way in [("reference", None), ("portable", "async")]),
    ],
)
def test_pages_past_32_bit_offsets(format, route, copy):
    case, attention = CASES["page-edges"], Attention(route, Tiles(copy=copy))
    page_bytes = PageLayout(ALL[format], case.kv_heads, case.dim, case.page).page_bytes
    near, far = build(format, case), build(format, case, first_page=2**33 // page_bytes + 1)
    assert far.cache.words.size > 2**32
    out = far.run(attention)
    assert far.error(out) < KERNEL_TOLERANCE
    np.testing.assert_array_equal(out, near.run(attention))


def shortened(case):
    """The longest and shortest spans, since the interpreter takes a tenth of a second for each query row and head."""
    lengths = (*sorted(case.lengths)[:-1][:2], min(max(case.lengths), 700))
    return dataclasses.replace(case, lengths=lengths, heads=case.heads // case.kv_heads, kv_heads=1)


@needs_interpreter
@pytest.mark.parametrize(("format", "case"), and_exhaustively(BRIEF, set(share(0))))
def test_interpreted(format, case, quick_compiles):
    case = shortened(CASES[case])
    problem = build(format, case)
    stages = 2 if ALL[format].bytes_per_token(case.dim) <= 512 else 1  # what fits shared memory
    tiles = dataclasses.replace(case.tiles, ctas=2, warpgroups=2, stages=stages, block=64)
    with interpreted():
        out = problem.run(Attention("hopper", tiles))
    assert problem.error(out) < KERNEL_TOLERANCE


@needs_interpreter
@pytest.mark.parametrize(("format", "case"), [("rot4", "latent-runs"), ("bf16", "latent-pieces")])
def test_latent_interpreted(format, case, quick_compiles):
    problem = build(format, SMALL_LATENT_CASES[case])
    with interpreted():
        out = problem.run(Attention("hopper", Tiles(ctas=2, warpgroups=1, stages=2)))
    assert problem.error(out) < KERNEL_TOLERANCE


@needs_interpreter
def test_a_block_in_pieces_interpreted(quick_compiles):
    problem = build("bf16", dataclasses.replace(BLOCK_CASES["block-pieces-window"], lengths=(66,)))
    with interpreted():
        out = problem.run(Attention("hopper", Tiles(ctas=2, warpgroups=1, stages=2)))
    assert problem.error(out) < KERNEL_TOLERANCE


PORTABLE_CASES = (
    CASES
    | SMALL_LATENT_CASES
    | {
        "block": dataclasses.replace(BLOCK_CASES["block-pieces-window"], lengths=(66,)),
        "blocks-of-32": Case((150,), 2, 1, 256, 48),  # where 16-bit keys fill the shared memory
        "blocks-of-16": Case((17, 50), 1, 1, 576, 16, latent=512),  # and float32 ones
        "short-prefill": Case((20, 130), 1, 1, 64, 48, width=40),
    }
)
PORTABLE_SHARE = [*share(2), ("rot4", "latent-runs"), ("bf16", "latent-pieces"), ("bf16", "block")]
PORTABLE_SHARE += [("bf16", "blocks-of-32"), ("f32", "blocks-of-16"), ("fp8", "short-prefill")]
PORTABLE_SHARE += [(format, "short-prefill") for format in ("f32", "rot4", *OTHERS)]


@needs_interpreter
@pytest.mark.parametrize(
    ("format", "case", "copy"),
    some(
        [
            (format, case, copy)
            for format, case in PORTABLE_SHARE
            for copy in (["async"] if "prefill" in case else ["async", "bulk"])
        ],
        ("bf16", "blocks-of-32", "async"),
        ("fp8", "short-prefill", "async"),
    ),
)
def test_portable_interpreted(format, case, copy, quick_compiles):
    case = shortened(PORTABLE_CASES[case])
    problem = build(format, case)
    with interpreted():
        out = problem.run(Attention("portable", dataclasses.replace(case.tiles, ctas=2, copy=copy)))
    assert problem.error(out) < KERNEL_TOLERANCE


def prefill_in(slots, problem):
    """With a scratch of this many blocks, which runs of two spans or more may use."""
    layout, heads = problem.cache.layout, problem.q.shape[2]
    room = Room(slots * 4 * 128 * layout.kv_heads * layout.head_dim, readers=2 * heads // layout.kv_heads)

    def pieces(q, batch):
        return prefill.prefill(q, problem.cache, batch, scale=problem.scale, window=problem.window, room=room)

    return jax.jit(functools.partial(at_width, prefill.WIDTH, pieces))(problem.q, problem.batch)


@pytest.mark.gpu
@pytest.mark.skipif(not on_hopper(), reason="needs a Hopper GPU")
@pytest.mark.parametrize("case", AHEAD_CASES)
@pytest.mark.parametrize("format", ["int8", "rk4v4"])
def test_compiled_prefill_is_the_same_in_any_scratch(format, case, monkeypatch):
    problem = build(format, AHEAD_CASES[case])
    alone = prefill_in(0, problem)
    assert problem.error(alone) < KERNEL_TOLERANCE
    monkeypatch.setattr(prefill, "_L2_BYTES", 0)  # And in any order of heads.
    for slots in (1, 8, 64):
        np.testing.assert_array_equal(prefill_in(slots, problem), alone)


@needs_interpreter
@pytest.mark.parametrize(
    ("format", "case", "slots"),
    [
        ("int8", Case((140, 60, 660), 2, 2, 64, 48, width=150), 6),
        ("bf16-rot4", Case((600,), 1, 1, 64, 16, width=200, window=130), 8),
    ],
    ids=["scratch-runs-out", "window"],
)
def test_prefill_ahead_interpreted(format, case, slots, quick_compiles, monkeypatch):
    monkeypatch.setattr(prefill, "_L2_BYTES", 0)  # One KV head at a time, as at a long context.
    problem = build(format, case)
    with interpreted():
        out = prefill_in(slots, problem)
    assert problem.error(out) < KERNEL_TOLERANCE


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("format", "case"),
    [
        *and_exhaustively({*share(1), *((name, "page-edges") for name in FORMATS)}, set(share(5))),
        ("int8", "latent-verify3"),
        ("bf16", "block-pieces-window"),
        ("int8", "prefill-ahead"),
        ("bf16-rot4", "prefill-ahead-window"),
    ],
)
def test_lowers_for_cuda(format, case):
    problem, attention = shapes(format, EVERY_CASE[case]), Attention("hopper", EVERY_CASE[case].tiles)
    attend = jax.jit(functools.partial(attention, scale=problem.scale, window=problem.window, causal=problem.causal))
    text = attend.trace(problem.q, problem.cache, problem.batch).lower(lowering_platforms=("cuda",)).as_text()
    prefills = attention.name_for(problem.cache.layout, EVERY_CASE[case].width) == "mgpu_paged_prefill"
    assert text.count("@mosaic_gpu") == (1 if prefills and case not in AHEAD_CASES else 2)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("format", "case", "card"),
    some(
        [(format, case, card) for format, case in GRID for card in CARDS],
        ("fp8", "page-edges", "sm_80"),
        ("bf16", "prefill-dim256", "sm_86"),
        ("bf16", "latent-small-window", "sm_89"),
        ("bf16", "verify4", "sm_120"),
    ),
)
def test_portable_lowers_within_what_a_card_has(format, case, card):
    case = EVERY_CASE[case]
    spans, layout = len(case.lengths), PageLayout(ALL[format], case.kv_heads, case.dim, case.page, case.latent)
    q = jax.ShapeDtypeStruct((spans, case.width, case.heads, case.dim), case.dtype)
    batch = Batch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(spans, 9), (spans,), (spans,)]))
    attention = Attention("portable", case.tiles)
    with lowering_for(card) as kernels:
        attend = jax.jit(functools.partial(attention, scale=0.1, window=case.window, causal=case.causal))
        attend.trace(q, jax.eval_shape(lambda: PagedCache.empty(layout, 9)), batch).lower(lowering_platforms=("cuda",))
        name = attention.name_for(layout, case.width)
    assert len(kernels) == (1 if name == "mma_paged_prefill" else 2)
    assert "mma.sync" in kernels[0]
    assert ("cp.async.bulk" in kernels[0], "cp.async.cg" in kernels[0]) == ("bulk" in name, "bulk" not in name)
