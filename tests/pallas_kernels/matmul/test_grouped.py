"""The experts' products behind `Matmul`, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import Matmul
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_hopper

TOLERANCE = 3e-3  # two roundings to bfloat16, of 1.7e-3 each
HOPPER = Matmul("hopper")


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    experts: int
    top: int
    hidden: int
    width: int
    among: int | None = None
    """Rows choose among this many experts."""
    alone: bool = False
    """One projection, in place of the mixture."""


SMALL = {
    "one-row-folded": Case(1, 3, 2, 512, 64),
    "four-rows-folded": Case(4, 4, 2, 128, 64, among=3),
    "five-rows-padded-long": Case(5, 2, 1, 320, 64, among=1, alone=True),
    "sixteen-rows-two-tiles": Case(16, 4, 2, 128, 128, among=3),
    "sorted": Case(33, 4, 2, 128, 64, among=3),
    "sorted-crowded": Case(35, 8, 1, 64, 128, among=2, alone=True),
}
SHAPES = {
    "qwen36": (256, 8, 2048, 512),
    "qwen3": (128, 8, 2048, 768),
    "glm": (64, 4, 2048, 1536),
    "granite": (32, 8, 1024, 512),
}
REAL = {
    **{f"{name}-{rows}": Case(rows, *shape) for name, shape in SHAPES.items() for rows in (1, 16, 2048)},
    **{f"qwen36-{rows}": Case(rows, *SHAPES["qwen36"]) for rows in (2, 3, 4, 8, 32, 64)},
    **{f"qwen36-crowded-{rows}": Case(rows, *SHAPES["qwen36"], among=9) for rows in (16, 2048)},
    **{f"qwen36-alone-{rows}": Case(rows, *SHAPES["qwen36"], alone=True) for rows in (1, 16, 2048)},
}


def shapes(case, dtype=jnp.bfloat16):
    rows, experts, top, hidden, width = dataclasses.astuple(case)[:5]
    x, chosen = jax.ShapeDtypeStruct((rows, hidden), dtype), jax.ShapeDtypeStruct((rows, top), jnp.int32)
    if case.alone:
        return x, jax.ShapeDtypeStruct((experts, width, hidden), dtype), chosen
    matrices = (jax.ShapeDtypeStruct((experts, *sides), dtype) for sides in ((2 * width, hidden), (hidden, width)))
    return x, *matrices, chosen, jax.ShapeDtypeStruct((rows, top), jnp.float32)


def build(case):
    """The call's arguments, in which an expert that no row chose is NaN, and its result in float64."""
    rng = np.random.default_rng(0)
    offered = rng.permutation(case.experts)[: case.among]
    chosen = offered[rng.random((case.rows, len(offered))).argsort()[:, : case.top]].astype(np.int32)
    x, weights = rng.standard_normal((case.rows, case.hidden)).astype(jnp.bfloat16), rng.random(chosen.shape, "f4")
    matrices = [np.full(like.shape, np.nan, jnp.bfloat16) for like in shapes(case) if like.ndim == 3]
    results = np.zeros((*chosen.shape, matrices[-1].shape[1]))
    for expert in np.unique(chosen):
        for own in matrices:
            own[expert] = rng.standard_normal(own.shape[1:], "f4") * own.shape[2] ** -0.5
        rows, ranks = np.nonzero(chosen == expert)
        y = x[rows].astype(np.float64) @ matrices[0][expert].astype(np.float64).T
        if not case.alone:
            gate, up = np.split(y, 2, -1)
            y = (gate / (1 + np.exp(-gate)) * up) @ matrices[1][expert].astype(np.float64).T
        results[rows, ranks] = y
    if case.alone:
        return (x, *matrices, chosen), results
    return (x, *matrices, chosen, weights), (results * weights[..., None]).sum(1)


def program(matmul, case):
    return jax.jit(matmul.project_experts if case.alone else matmul.experts)


def check(matmul, case):
    arguments, expected = build(case)
    out = np.asarray(program(matmul, case)(*arguments))
    assert (out.shape, out.dtype) == (expected.shape, jnp.bfloat16)
    assert relative_error(out, expected) < TOLERANCE
    assert max(map(relative_error, out, expected)) < 2 * TOLERANCE  # one wrong row among thousands


@pytest.mark.parametrize("case", ["five-rows-padded-long", "four-rows-folded"])
def test_reference(case):
    check(Matmul("reference"), SMALL[case])


@pytest.mark.skipif(jax.__version_info__ < (0, 12) or on_hopper(), reason="the interpreter needs jax 0.12 and a CPU")
@pytest.mark.parametrize("case", SMALL)
def test_interpreted(case):
    jax.clear_caches()
    # The race detector takes a scatter for a write of the whole output, so it needs a case where one block writes.
    with interpreted(detect_races=SMALL[case].among == 1):
        check(HOPPER, SMALL[case])
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.skipif(not on_hopper(), reason="needs a Hopper GPU")
@pytest.mark.parametrize("case", [*SMALL, *REAL])
def test_compiled(case):
    check(HOPPER, (SMALL | REAL)[case])


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("case", "dtype", "name", "kernels"),
    [
        (REAL["qwen3-1"], jnp.bfloat16, "mgpu_experts_few_rows", 2),
        (REAL["qwen36-alone-16"], jnp.bfloat16, "mgpu_experts_few_rows", 1),
        (REAL["qwen36-2048"], jnp.bfloat16, "mgpu_experts_sorted", 2),
        (REAL["qwen36-1"], jnp.float32, "xla_experts", 0),
        (Case(1, 8, 2, 128, 96), jnp.bfloat16, "xla_experts", 0),
        (Case(2**17, *SHAPES["qwen36"]), jnp.bfloat16, "xla_experts", 0),
    ],
)
def test_lowers_for_cuda_and_names_what_runs(case, dtype, name, kernels):
    arguments = shapes(case, dtype)
    x, *_, matrices, chosen = arguments[:4]
    text = program(HOPPER, case).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert (HOPPER.experts_kernel(x, matrices, chosen), text.count("@mosaic_gpu")) == (name, kernels)
    assert Matmul("reference").experts_kernel(x, matrices, chosen) == "xla_experts"


@pytest.mark.parametrize(
    ("argument", "shape", "dtype", "message"),
    [
        (0, (4, 64), jnp.bfloat16, "cannot multiply experts"),
        (2, (4, 128, 128), jnp.bfloat16, "down is"),
        (2, (4, 128, 64), jnp.float32, "of one type"),
        (3, (4, 5), jnp.int32, "1 to 4 integers"),
        (3, (4, 2), jnp.float32, "choices are float32"),
        (4, (4, 1), jnp.float32, "shape of the choices"),
    ],
)
def test_operands_that_do_not_match_are_refused(argument, shape, dtype, message):
    arguments = list(shapes(SMALL["four-rows-folded"]))
    arguments[argument] = jax.ShapeDtypeStruct(shape, dtype)
    with pytest.raises(InputError, match=message):
        jax.eval_shape(HOPPER.experts, *arguments)
