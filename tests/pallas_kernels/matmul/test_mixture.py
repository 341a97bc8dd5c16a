"""An MoE branch from its norm to its residual, each stage against float64 on the stage before."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import XLA, Matmul, Routing, RowNorm
from pallas_kernels.matmul.job import run_alone
from pallas_kernels.matmul.routing import top
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.routes import on_hopper

ROUNDING = 2e-3  # to bfloat16, once
EPS = 0.5  # large, so that leaving it out would show
HOPPER = Matmul("hopper")
needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12) or on_hopper(), reason="the interpreter needs jax 0.12 and a CPU"
)
needs_hopper = pytest.mark.skipif(not on_hopper(), reason="needs a Hopper GPU")


@dataclasses.dataclass(frozen=True)
class Case:
    rows: int
    experts: int
    top: int
    hidden: int
    width: int
    parts: str = ""
    scale: float = 1.0


SMALL = {
    "gated": Case(2, 3, 2, 256, 256, "shared gate live", scale=0.5),
    "sigmoid": Case(5, 40, 3, 256, 512, "shared sigmoid live"),
    "unnormalized": Case(16, 8, 3, 128, 128, "shared unnormalized"),
}
FAMILIES = {
    "qwen36": (256, 8, 2048, 512, "shared gate live"),
    "qwen3": (128, 8, 2048, 768, "live"),
    "glm": (64, 4, 2048, 1536, "shared sigmoid live"),
    "granite": (32, 8, 1024, 512, "live", 0.22),
}
REAL = {
    **{f"{name}-{rows}": Case(rows, *family) for name, family in FAMILIES.items() for rows in (1, 4, 16)},
    **{f"qwen36-{rows}": Case(rows, *FAMILIES["qwen36"]) for rows in (2, 3, 8, 32)},
}


def operands(case, draw):
    """`draw(shape, scale, dtype)` makes each array."""
    rows, experts, choices, hidden, width = dataclasses.astuple(case)[:5]
    parts = case.parts.split()

    def matrices(*shape):
        return draw(shape, shape[-1] ** -0.5, jnp.bfloat16)

    rule = ("sigmoid", True, 1.8) if "sigmoid" in parts else ("softmax", "unnormalized" not in parts, 1.0)
    return {
        "x": draw((rows, 1, hidden), 1.0, jnp.bfloat16),
        "norm": RowNorm(draw((hidden,), 1.0, jnp.float32 if "gate" in parts else jnp.bfloat16), EPS),
        "router": matrices(experts + ("gate" in parts), hidden),
        "routing": Routing(experts, choices, *rule, draw((experts,), 0.3, jnp.float32) if "sigmoid" in parts else None),
        "live": np.arange(rows)[:, None] % 3 != 2 if "live" in parts else None,
        "residual": draw((rows, 1, hidden), 0.05, jnp.bfloat16),  # small, so that it hides no error of the branch
        "experts": (matrices(experts, 2 * width, hidden), matrices(experts, hidden, width)),
        "shared": (matrices(2 * width, hidden), matrices(hidden, width)) if "shared" in parts else None,
    }


def program(matmul, case):
    def branch(x, norm, router, routing, live, residual, experts, shared):
        gate_up, down = shared or (None, None)
        routed = matmul.choose_experts(x, norm, router, routing, live, gate_up)
        return routed, matmul.add_experts(residual, routed, *experts, down, case.scale)

    return jax.jit(branch)


def wide(x):
    return np.asarray(x).astype(np.float64)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swiglu(x, gate_up, down):
    gate, up = np.split(x @ wide(gate_up).T, 2, -1)
    return (gate * sigmoid(gate) * up) @ wide(down).T


def check(matmul, case):
    rng = np.random.default_rng(0)

    def draw(shape, scale, dtype):
        if len(shape) < 3 or shape[1] == 1:
            return (rng.standard_normal(shape, np.float32) * scale).astype(dtype)
        one = draw(shape[1:], scale, dtype)  # Drawing every expert would take most of the test's time.
        return np.stack([np.roll(one, expert, axis=1) for expert in range(shape[0])])

    given = operands(case, draw)
    routed, out = jax.device_get(program(matmul, case)(**given))
    x, routing, live = wide(given["x"])[:, 0], given["routing"], given["live"]
    live, rows, logits = np.ones(case.rows, bool) if live is None else live[:, 0], *map(wide, routed[:2])
    assert relative_error(rows, x / np.sqrt((x**2).mean(1, keepdims=True) + EPS) * wide(given["norm"].scale)) < ROUNDING
    assert relative_error(logits, rows @ wide(given["router"]).T) < 1e-5

    powers = np.exp(logits[:, : case.experts])
    scores = powers / (1 + powers if routing.scoring == "sigmoid" else powers.sum(1, keepdims=True))
    chosen = np.argsort(-scores - (0 if routing.bias is None else routing.bias), kind="stable")[:, : case.top]
    weights = np.take_along_axis(scores, chosen, 1)
    weights *= routing.scale / (weights.sum(1, keepdims=True) if routing.normalize else 1)
    np.testing.assert_array_equal(routed.chosen, np.where(live[:, None], chosen, chosen[0]))
    np.testing.assert_allclose(routed.weights[live], weights[live], rtol=1e-5)

    branch = np.zeros_like(rows)
    if given["shared"]:
        branch += swiglu(rows, *given["shared"]) * (sigmoid(logits[:, -1:]) if "gate" in case.parts else 1)
    for expert in np.unique(chosen):
        own, ranks = np.nonzero(chosen == expert)
        branch[own] += weights[own, ranks, None] * swiglu(rows[own], *(m[expert] for m in given["experts"]))
    expected = wide(given["residual"])[:, 0] + case.scale * branch
    assert (out.shape, out.dtype) == (given["x"].shape, jnp.bfloat16) and np.isfinite(wide(out)).all()
    assert max(map(relative_error, out[live, 0], expected[live])) < 3 * ROUNDING


def check_awkward_logits(experts, choices, scoring):
    rng = np.random.default_rng(0)
    logits = rng.integers(-3, 3, (9, experts)).astype(np.float32)  # many ties
    logits[1], logits[2], logits[3], logits[4] = 0, np.nan, -np.inf, -200
    logits[4, -1] = 0  # The other scores underflow.
    logits[5] *= 200  # Sigmoids saturate.
    logits[6, 5], logits[7, 5], logits[8, 1:] = np.nan, np.inf, -np.inf
    bias = rng.integers(-2, 1, experts).astype(np.float32) * 2 if scoring == "sigmoid" else None
    routing = Routing(experts, choices, scoring, True, 1.0, bias)
    (chosen, weights), (expected, expected_weights) = jax.device_get(
        (run_alone(top.Choosing(routing, logits, None)), jax.jit(Routing.__call__)(routing, logits))
    )
    assert all(len(set(row) & set(range(experts))) == choices for row in chosen)
    finite = [0, 1, 4, 5, 8]  # Where `top_k` puts a NaN depends on its sign, and so on the backend.
    np.testing.assert_array_equal(chosen[finite], expected[finite])
    np.testing.assert_allclose(weights[finite], expected_weights[finite], rtol=1e-5, atol=1e-12)


def test_reference():
    check(XLA, SMALL["gated"])


@needs_interpreter
def test_interpreted():
    jax.clear_caches()
    with interpreted(detect_races=False):  # it takes a scatter for a write of the whole output
        check(HOPPER, SMALL["gated"])
    jax.clear_caches()


@needs_interpreter
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_interpreted_choices_are_distinct_and_break_ties_as_top_k(scoring):
    jax.clear_caches()
    with interpreted(detect_races=False):
        check_awkward_logits(40, 3, scoring)
    jax.clear_caches()


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("case", [*SMALL, *REAL])
def test_compiled(case):
    check(HOPPER, (SMALL | REAL)[case])


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("rule", [(256, 8, "softmax"), (32, 32, "softmax"), (64, 4, "sigmoid"), (40, 3, "sigmoid")])
def test_compiled_choices_are_distinct_and_break_ties_as_top_k(rule):
    check_awkward_logits(*rule)


def abstract(case):
    return operands(case, lambda shape, _, dtype: jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.lowering
@pytest.mark.parametrize(("case", "kernels"), [("qwen36-16", 5), ("granite-4", 4)])
def test_lowers_for_cuda_with_no_product_or_sort_left_to_xla(case, kernels):
    text = program(HOPPER, REAL[case]).trace(**abstract(REAL[case])).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == kernels
    assert "dot_general" not in text and "top_k" not in text


def test_a_router_with_too_few_outputs_is_refused():
    given = abstract(SMALL["gated"]) | {"router": jax.ShapeDtypeStruct((2, 128), jnp.bfloat16)}
    with pytest.raises(InputError, match="cannot choose 2 of 3 experts"):
        program(HOPPER, SMALL["gated"]).trace(**given)


def test_half_of_a_shared_expert_is_refused():
    given = abstract(SMALL["gated"])
    with pytest.raises(InputError, match="or to neither"):
        program(XLA, SMALL["gated"]).trace(**given | {"shared": (given["shared"][0], None)})
