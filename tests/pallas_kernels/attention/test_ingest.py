"""The fused kernel against XLA's norms, RoPE and append."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.attention import Attention, Batch, HeadNorm, Heads, PagedCache, PageLayout, Tiles
from pallas_kernels.attention.mgpu.ingest import obstacle
from pallas_kernels.formats import FORMATS, CacheFormat
from pallas_kernels.formats.absmax import AbsMax
from pallas_kernels.mosaic.groupwise import _to_e4m3_by_bits
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_ampere_or_later, on_hopper
from tests.cards import CARDS, lowering_for
from tests.grids import some

SHAPES = [
    (64, 3, 9, False, "float32"),
    (96, 2, 2, True, "bfloat16"),
    (128, 5, 10, True, "bfloat16"),
    (256, 1, 6, False, "bfloat16"),
]
GRID = [(name, shape) for name in FORMATS for shape in SHAPES]
SHARE = [(name, SHAPES[i % len(SHAPES)]) for i, name in enumerate(FORMATS)]
# Partial RoPE and latent caches: a shape goes on with the pairs that turn, and the latent.
PARTIAL, LATENT = (256, 1, 6, True, "bfloat16", 32), (96, 1, 5, False, "bfloat16", 8, 64)
SHARE = [(name, PARTIAL if name == "rk4v4" else shape) for name, shape in SHARE] + [("int8", LATENT)]
GRID += [("bf16", PARTIAL), ("rot4", PARTIAL), ("bf16", (64, 1, 2, False, "float32", 0))]
GRID += [("rot4", (128, 2, 8, False, "bfloat16", 0))]  # as a calibrated format calls it
GRID += [("int8", LATENT), ("f32", (192, 1, 4, False, "float32", 0, 128))]
GRID += [(name, (576, 1, 20, False, "bfloat16", 32, 512)) for name in FORMATS]
FP8 = next(case for case in SHARE if case[0] == "fp8")  # the one format that the portable route encodes otherwise
TABLE = jnp.array([2, 0])


def arguments(name, shape):
    """Three rows across a page edge, then a span that is all padding."""
    dim, kv_heads, heads, normed, dtype, pairs, latent = shape + (shape[0] // 2, None)[len(shape) - 5 :]
    rng = np.random.default_rng(0)
    vectors, angles = (
        rng.normal(0, 3, (2, 4, heads + (1 if latent else 2 * kv_heads), dim)),
        rng.uniform(0, 7, (2, 4, pairs)),
    )
    norm = HeadNorm(*jnp.asarray(rng.normal(1, 0.3, (2, dim)), dtype), eps=0.5) if normed else None
    cache = PagedCache.random(PageLayout(FORMATS[name], kv_heads, dim, 32, latent), 3, jax.random.key(0))
    batch = Batch(jnp.stack([TABLE, jnp.array([1, 1])]), jnp.array([30, 5]), jnp.array([3, 0]))
    return Heads(jnp.asarray(vectors, dtype), jnp.cos(angles), jnp.sin(angles)), norm, cache, batch


@pytest.mark.skipif(on_ampere_or_later() and not on_hopper(), reason="this GPU has only the portable route")
@pytest.mark.skipif(not on_hopper() and jax.__version_info__ < (0, 12), reason="needs a Hopper GPU or the interpreter")
@pytest.mark.parametrize(("name", "shape"), GRID if on_hopper() else some(SHARE, *SHARE[1::2], SHARE[-1]))
def test_the_kernel_stores_what_xla_stores(name, shape, quick_compiles):
    check(Attention("hopper"), name, shape, compiled=on_hopper())


@pytest.mark.skipif(
    not on_ampere_or_later() and jax.__version_info__ < (0, 12), reason="needs a GPU or the interpreter"
)
@pytest.mark.parametrize(("name", "shape"), GRID if on_ampere_or_later() else some(SHARE))
@pytest.mark.parametrize("copy", ["async", None] if on_hopper() else [None])
def test_the_portable_kernel_stores_what_xla_stores(name, shape, copy, quick_compiles):
    check(Attention("portable", Tiles(copy=copy)), name, shape, compiled=on_ampere_or_later())


def test_fp8_without_a_conversion_instruction_has_the_same_rounding():
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)  # every tie, up to infinity
    x = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, 0)])
    x = np.concatenate([x, -x])
    wanted = np.clip(x, -448, 448).astype(jnp.float8_e4m3fn)
    np.testing.assert_array_equal(np.asarray(jax.jit(_to_e4m3_by_bits)(x)).view(np.uint8), wanted.view(np.uint8))


def check(attention, name, shape, compiled):
    heads, norm, before, batch = arguments(name, shape)
    assert attention.fuses_append(before.layout)
    # The twin of a scatter rewrites a whole page, which the race detector would report.
    with contextlib.nullcontext() if compiled else interpreted(detect_races=False):
        q, after = attention.ingest(heads, norm, before, batch)
    # Not under one jit, where XLA may skip rounding the keys to bfloat16.
    wanted_q, wanted = Attention("reference").ingest(heads, norm, before, batch)
    assert relative_error(np.asarray(q), np.asarray(wanted_q, np.float64)) < 1e-3

    written = np.zeros(before.words.shape, bool)
    for page, record, token in [(2, 1, 14), (2, 1, 15), (0, 0, 0)]:
        written[page, :, record, before.layout.offsets()[token]] = True
    np.testing.assert_array_equal(np.asarray(after.words)[~written], np.asarray(before.words)[~written])
    # Sums in another order can flip a last bit, and with it a code that lay on a boundary.
    for ours, theirs in zip(*(cache.read(TABLE, jnp.arange(3)) for cache in (after, wanted)), strict=True):
        ours, theirs = np.asarray(ours)[:, 30:33], np.asarray(theirs)[:, 30:33]
        assert np.isclose(ours, theirs, rtol=2e-3, atol=1e-5).mean() > 0.99


@pytest.mark.lowering
@pytest.mark.parametrize(("name", "shape"), SHARE)
def test_lowers_to_one_kernel_that_updates_the_pool_in_place(name, shape):
    traced = jax.jit(Attention("hopper").ingest).trace(*jax.eval_shape(lambda: arguments(name, shape)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count("@mosaic_gpu"), text.count("output_operand_alias<"), text.count("stablehlo.scatter")) == (
        1,
        1,
        0,
    )


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("name", "shape", "card"), some([(*case, card) for case in SHARE for card in CARDS], (*FP8, "sm_80"))
)
def test_portable_lowers_within_what_a_card_has(name, shape, card):
    with lowering_for(card) as kernels:
        shapes = jax.eval_shape(lambda: arguments(name, shape))
        jax.jit(Attention("portable").ingest).trace(*shapes).lower(lowering_platforms=("cuda",))
    assert len(kernels) == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Median(AbsMax):
    def encode(self, x):
        return super().encode(x - jnp.sort(x)[..., 5:6])


@pytest.mark.parametrize(
    ("codec", "cause"), [(Median(bits=4), "sort in Median.encode"), (AbsMax(bits=3), "3-bit codes")]
)
def test_a_codec_that_the_kernel_cannot_run_is_appended_by_xla(codec, cause):
    layout = PageLayout(CacheFormat("mine", FORMATS["bf16"].key, codec), 1, 64, 16)
    assert obstacle(layout) == cause
    assert not Attention("hopper").fuses_append(layout)
