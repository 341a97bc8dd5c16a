"""Products with packed weights, on every route, against float64 on the dequantized weights."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import WEIGHT_FORMATS, Matmul, PackedTiles, PackedWeight, RowNorm, WeightFormat
from pallas_kernels.matmul.quantized import dense
from pallas_kernels.matmul.quantized.device import Device
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.mosaic.target import shared_bytes
from pallas_kernels.routes import on_ampere_or_later
from research.measure.matmul import Product
from tests.cards import CARDS, GPU_ROUTES, lowering_for, pretending

TOLERANCE = 6e-3  # as for plain weights
EPS = 0.5  # large, so that leaving it out would show
FORMATS = WEIGHT_FORMATS | {
    format.name: format
    for format in (
        WeightFormat("gptq", 4, 128, zeros=True),
        WeightFormat("fine", 4, 32, zeros=True),
        WeightFormat("row8", 8, None, zeros=True),
    )
}
SCALES = {"fine": jnp.bfloat16, "row8": np.float32}
INTERPRETS = pytest.mark.skipif(
    jax.__version_info__ < (0, 12) or on_ampere_or_later(), reason="needs jax 0.12 and a CPU"
)


@dataclasses.dataclass(frozen=True)
class Case:
    format: str
    rows: int
    inputs: int
    width: int
    parts: str = ""
    tiles: PackedTiles | None = None
    experts: int = 0
    """Each row then chooses two, and `width` is theirs."""


SMALL = {  # Tiles are `tiles, splits, teams, depth, ahead`.
    "one-row-fused": Case("q4", 1, 640, 16, "norm centered gated bias residual", PackedTiles(2, 4, 1, 2)),
    "ragged-everywhere": Case("q5", 11, 576, 40, "norm bias float32", PackedTiles(2, 2, 2, 1, 2)),
    "raised-q5": Case("q5", 16, 384, 64, "gated", PackedTiles(4, 2, 2, 2)),
    "norm-in-pieces": Case("q4", 4, 1088, 40, "norm", PackedTiles(3, 4, 1, 1)),
    "three-warpgroups": Case("q8", 3, 1536, 24, "norm values", PackedTiles(1, 6, 2, 2, 0)),
    "rotated": Case("ternary", 2, 256, 32, "norm residual", PackedTiles(2, 1, 4, 2)),
    "rotated-in-pieces": Case("ternary", 1, 2048, 32, "", PackedTiles(2, 4, 2, 4)),
    "rotated-beforehand": Case("ternary", 5, 768, 16, "norm", PackedTiles(1, 4, 1, 3)),
    "rotated-in-short-blocks": Case("ternary", 8, 192, 16, "norm"),
    "short-last-group": Case("gptq", 16, 576, 32, "gated"),
    "groups-of-32": Case("fine", 1, 256, 48, "", PackedTiles(3, 2, 2, 2)),
    "row-scales-in-chunks": Case("row8", 35, 384, 16, "norm residual", PackedTiles(1, 4, 1, 2)),
    "most-rows": Case("q8", 128, 128, 32, "residual"),
    "widened": Case("q4", 129, 192, 24, "norm gated bias"),
    "widened-groups-of-32": Case("fine", 129, 576, 16, "values"),
    "widened-rotated": Case("ternary", 129, 128, 16, "residual"),
    "widened-q5": Case("q5", 2, 128, 20, "gated"),
    "experts-projection": Case("q8", 3, 64, 64, "projection", experts=2),
    "experts-by-choice": Case("q4", 2, 128, 64, experts=4),
    "rotated-experts-by-choice": Case("ternary", 2, 128, 64, experts=4),
    "experts-by-block": Case("ternary", 18, 128, 64, experts=3),
}
REAL = {
    "plain-1": Case("q4", 1, 4096, 12288),
    "plain-16": Case("q4", 16, 4096, 12288),
    "wide-1": Case("q4", 1, 5120, 17408, "residual"),
    "wide-16": Case("q4", 16, 5120, 17408, "residual"),
    "gate-up-1": Case("q4", 1, 5120, 2176, "norm centered gated"),
    "gate-up-4": Case("q4", 4, 5120, 2176, "norm gated"),
    "gate-up-16": Case("q4", 16, 5120, 2176, "norm gated"),
    "down-1": Case("q4", 1, 17408, 1024, "residual"),
    "down-128": Case("q5", 128, 4096, 2560, "residual"),
    "ternary-1": Case("ternary", 1, 5120, 2048, "norm"),
    "ternary-down-1": Case("ternary", 1, 17408, 1024, "residual"),
    "ternary-8": Case("ternary", 8, 5120, 2048, "norm"),
    "prefill": Case("q8", 512, 2048, 1024, "norm gated"),
    "experts-1": Case("q4", 1, 2048, 512, experts=8),
    "experts-32": Case("q4", 32, 2048, 512, experts=8),
}

ON_CARDS = "ragged-everywhere", "widened-rotated", "experts-projection", "groups-of-32", "gate-up-4", "down-128"
"""Each card has one of the first in the default run."""


def some(*usual):
    return [name if name in usual else pytest.param(name, marks=pytest.mark.exhaustive) for name in SMALL]


def draw_weight(rng, name, *shape, abstract):
    """Every code, under scales that differ by group, and the matrix in float64."""
    format, groups = FORMATS[name], (*shape[:-1], FORMATS[name].groups(shape[-1]))
    half = 2 ** (format.bits - 1)
    codes, zeros = (rng.integers(-half, half, own, np.int8) for own in (shape, groups))
    scales = (rng.uniform(0.5, 2, groups) / half * shape[-1] ** -0.5).astype(SCALES.get(name, np.float16))
    pack = functools.partial(PackedWeight.of_codes, format, codes, scales, zeros if format.zeros else None)
    if abstract:
        return jax.eval_shape(pack), np.zeros(shape)
    weight = pack()
    return weight, np.asarray(weight.dequantize(jnp.float32), np.float64)


def swiglu(y):
    gate, up = np.split(y, 2, -1)
    return gate / (1 + np.exp(-gate)) * up


def build(route, case, abstract=False):
    """A program, its arguments, and its result in float64."""
    rng, parts, matmul = np.random.default_rng(0), case.parts.split(), Matmul(route, case.tiles)

    def draw(*shape, scale=1.0):
        return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)

    x, arrays = draw(case.rows, case.inputs, scale=np.linspace(0.5, 2, case.rows)[:, None]), {}
    y, matrix = x.astype(np.float64), functools.partial(draw_weight, rng, case.format, abstract=abstract)
    if case.experts:
        gate_up, first = matrix(case.experts, 2 * case.width, case.inputs)
        down, second = matrix(case.experts, case.inputs, case.width)
        chosen, weights = rng.random((case.rows, case.experts)).argsort()[:, :2], rng.random((case.rows, 2), np.float32)
        if "projection" in parts:
            return jax.jit(matmul.project_experts), (x, gate_up, chosen), np.einsum("rtoi,ri->rto", first[chosen], y)
        y = np.einsum("rthw,rtw,rt->rh", second[chosen], swiglu(np.einsum("rtoi,ri->rto", first[chosen], y)), weights)
        return jax.jit(matmul.experts), (x, gate_up, down, chosen, weights), y
    weight, exact = matrix(case.width * (1 + ("gated" in parts)), case.inputs)
    if "norm" in parts:
        arrays["norm"] = RowNorm(draw(case.inputs).astype(np.float32 if "centered" in parts else jnp.bfloat16), EPS)
        y = y / np.sqrt(np.mean(y**2, -1, keepdims=True) + EPS) * arrays["norm"].scale.astype(np.float64)
    y = y @ exact.T
    if "bias" in parts:
        arrays["bias"] = draw(len(exact))
        y += arrays["bias"].astype(np.float64)
    y = swiglu(y) if "gated" in parts else y
    if "values" in parts:
        values = draw(*y.shape)
        return (
            jax.jit(lambda *all: matmul.gate(*all[:3], **all[3])),
            (values, x, weight, arrays),
            values.astype(np.float64) / (1 + np.exp(-y)),
        )
    if "residual" in parts:
        arrays["residual"] = draw(*y.shape)
        y += arrays["residual"].astype(np.float64)
    call = functools.partial(matmul, gated="gated" in parts, dtype=jnp.float32 if "float32" in parts else None)
    return jax.jit(lambda x, weight, arrays: call(x, weight, **arrays)), (x, weight, arrays), y


def check(route, case):
    program, arguments, expected = build(route, case)
    out = program(*arguments)
    assert (out.shape, out.dtype) == (expected.shape, jnp.float32 if "float32" in case.parts else jnp.bfloat16)
    assert relative_error(np.asarray(out), expected) < TOLERANCE


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("case", some("one-row-fused"))
def test_reference(case):
    check("reference", SMALL[case])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMATS)
def test_inputs_that_are_no_whole_blocks_are_padded_and_left_to_xla(name):
    check("hopper", Case(name, 2, 100, 20, "norm"))


@INTERPRETS
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("case", some("one-row-fused"))
def test_interpreted(case):
    jax.clear_caches()
    one_block = case in ("one-row-fused", "three-warpgroups")  # The twin of a scatter writes the whole output.
    with interpreted(detect_races=one_block):
        check("hopper", SMALL[case])
    jax.clear_caches()


@INTERPRETS
@pytest.mark.exhaustive
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("case", ["ragged-everywhere", "rotated-beforehand", "widened", "experts-by-choice"])
def test_interpreted_without_bulk_prefetch(case):
    jax.clear_caches()
    with pretending(CARDS["sm_86"]), interpreted(detect_races=False):
        check("portable", SMALL[case])
    jax.clear_caches()


@pytest.mark.parametrize("case", [*SMALL, *REAL])
@pytest.mark.parametrize(("route", "copy"), GPU_ROUTES)
def test_compiled(route, copy, case):
    with pretending(CARDS["sm_86"]) if copy == "async" else contextlib.nullcontext():
        check(route, (SMALL | REAL)[case])


def lowered(route, case):
    program, arguments, _ = build(route, case, abstract=True)
    return program.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.lowering
@pytest.mark.parametrize("case", some("rotated"))
def test_lowers_for_cuda(case):
    assert "@mosaic_gpu" in lowered("hopper", SMALL[case])


@pytest.mark.lowering
@pytest.mark.exhaustive
@pytest.mark.parametrize("case", REAL)
def test_real_shapes_lower_for_cuda(case):
    assert "@mosaic_gpu" in lowered("hopper", REAL[case])


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("card", "case"),
    [
        pytest.param(card, case, marks=[] if case == usual else pytest.mark.exhaustive)
        for card, usual in zip(CARDS, ON_CARDS, strict=False)
        for case in ON_CARDS
    ],
)
def test_lowers_for_the_portable_cards(card, case):
    with lowering_for(card):
        assert "@mosaic_gpu" in lowered("portable", (SMALL | REAL)[case])


@pytest.mark.parametrize(("outputs", "gated"), [(6144, False), (16384, False), (34816, True)])
def test_the_rows_of_a_verify_are_staged_only_once_on_each_sm(outputs, gated):
    x, norm, weight = Product(4, 5120, outputs, "q4", norm=True, gated=gated).shapes()
    best, *_ = dense.shapes_for(x, weight, norm, gated, Device.of("hopper"), None)
    assert best.staged and best.ctas <= best.device.sms


@pytest.mark.parametrize("rows", [1, 4, 32])
def test_every_cut_on_the_portable_route_fits_an_rtx_cards_shared_memory(rows):
    weight, _ = draw_weight(np.random.default_rng(0), "ternary", 16, 5120, abstract=True)
    x = jax.ShapeDtypeStruct((rows, 5120), jnp.bfloat16)
    for shape in dense.shapes_for(x, weight, None, False, Device.of("portable"), None):
        assert shared_bytes([shape.shared_bytes, 1]) <= 99 * 1024
    if rows == 32:
        tiles = PackedTiles(8, 4, 2, 1, 1)
        assert Matmul("hopper", tiles).packed_tiles(x, weight) == [tiles]
        with pytest.raises(InputError, match="the sums must fit shared memory"):
            Matmul("portable", tiles).packed_tiles(x, weight)


@pytest.mark.parametrize(
    ("route", "rows", "inputs", "dtype", "name"),
    [
        ("hopper", 128, 576, jnp.bfloat16, "packed_matmul"),
        ("hopper", 129, 576, jnp.bfloat16, "widen_weights+xla"),
        ("portable", 1, 576, jnp.bfloat16, "packed_matmul"),
        ("hopper", 1, 96, jnp.bfloat16, "xla_dequantized"),
        ("hopper", 1, 576, jnp.float32, "xla_dequantized"),
        ("reference", 1, 576, jnp.bfloat16, "xla_dequantized"),
    ],
)
def test_names_what_runs(route, rows, inputs, dtype, name):
    weight, _ = draw_weight(np.random.default_rng(0), "q4", 16, inputs, abstract=True)
    assert Matmul(route).kernel(jax.ShapeDtypeStruct((rows, inputs), dtype), weight) == name
