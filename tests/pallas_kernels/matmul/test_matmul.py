"""Both routes of the projection against float64, with every part that a layer fuses into it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.matmul import Matmul, RowNorm
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_hopper

TOLERANCE = 6e-3  # up to four roundings to bfloat16 in a row, of 1.7e-3 each
EPS = 0.5  # large, so that leaving it out would show


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    inputs: int
    width: int
    parts: str = ""


SMALL = {
    "one-row-ragged-depth": Case(1, 2560, 16, "norm bias"),
    "one-row-gated": Case(1, 4608, 8, "norm gated bias"),
    "one-row-residual": Case(1, 6656, 16, "residual"),
    "three-rows-float32": Case(3, 512, 8, "norm float32"),
    "four-rows-in-fours": Case(4, 1280, 16, "norm gated residual"),
    "eight-rows-unfolded": Case(8, 576, 64, "norm residual"),
    "sixteen-rows": Case(16, 1152, 32, "norm gated"),
    "sigmoid-gate": Case(2, 256, 16, "bias values"),
}
REAL = {
    f"{name}-{rows}": Case(rows, *rest)
    for rows in (1, 2, 4, 8, 16)
    for name, rest in {
        "qkv": (4096, 6144, "norm"),
        "gate-up": (2560, 9728, "norm gated"),
        "down": (9728, 2560, "residual"),
        "attention-gate": (2048, 4096, "norm values"),
    }.items()
}


def build(case):
    """The call's arguments, and its result in float64."""
    rng, parts = np.random.default_rng(0), case.parts.split()

    def draw(*shape, scale=1.0):
        return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)

    outputs = case.width * (1 + ("gated" in parts))
    x = draw(case.rows, 1, case.inputs, scale=np.linspace(0.5, 2, case.rows)[:, None, None])
    weight, y = draw(outputs, case.inputs, scale=case.inputs**-0.5), x.astype(np.float64)
    arrays = {}
    if "norm" in parts:
        arrays["norm"] = RowNorm(draw(case.inputs), EPS)
        y = y / np.sqrt(np.mean(y**2, -1, keepdims=True) + EPS) * arrays["norm"].scale.astype(np.float64)
    y = y @ weight.astype(np.float64).T
    if "bias" in parts:
        arrays["bias"] = draw(outputs)
        y += arrays["bias"].astype(np.float64)
    if "gated" in parts:
        gate, up = np.split(y, 2, -1)
        y = gate / (1 + np.exp(-gate)) * up
    if "values" in parts:
        arrays["values"] = draw(*y.shape)
        y = arrays["values"].astype(np.float64) / (1 + np.exp(-y))
    if "residual" in parts:
        arrays["residual"] = draw(*y.shape)
        y += arrays["residual"].astype(np.float64)
    return jax.tree.map(jnp.asarray, (x, weight, arrays)), y


def program(route, case):
    if "values" in case.parts:
        return jax.jit(lambda x, weight, arrays: Matmul(route).gate(x=x, weight=weight, **arrays))
    dtype = jnp.float32 if "float32" in case.parts else None
    matmul = functools.partial(Matmul(route), gated="gated" in case.parts, dtype=dtype)
    return jax.jit(lambda x, weight, arrays: matmul(x, weight, **arrays))


def check(route, case):
    arguments, expected = build(case)
    out = program(route, case)(*arguments)
    assert (out.shape, out.dtype) == (expected.shape, jnp.float32 if "float32" in case.parts else jnp.bfloat16)
    assert relative_error(np.asarray(out), expected) < TOLERANCE


@pytest.mark.parametrize("case", SMALL)
def test_reference(case):
    check("reference", SMALL[case])


@pytest.mark.skipif(jax.__version_info__ < (0, 12) or on_hopper(), reason="the interpreter needs jax 0.12 and a CPU")
@pytest.mark.parametrize("case", SMALL)
def test_interpreted(case):
    jax.clear_caches()
    with interpreted(detect_races=SMALL[case].width == 8):  # it takes a scatter for a write of the whole output
        check("hopper", SMALL[case])
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.skipif(not on_hopper(), reason="needs a Hopper GPU")
@pytest.mark.parametrize("case", [*SMALL, *REAL])
def test_compiled(case):
    check("hopper", (SMALL | REAL)[case])


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("case", "kernels"),
    [*((case, 1) for case in SMALL.values()), (Case(32, 512, 64), 0), (Case(1, 576, 64), 0), (Case(1, 512, 12), 0)],
)
def test_lowers_for_cuda_and_leaves_other_shapes_to_xla(case, kernels):
    text = program("hopper", case).trace(*build(case)[0]).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == kernels
