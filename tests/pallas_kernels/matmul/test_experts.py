"""The reference products of a mixture of experts."""

import jax
import numpy as np
import pytest

from pallas_kernels.matmul.experts import mix_experts

EXPERTS, TOP, HIDDEN, WIDTH = 8, 3, 64, 24
mix = jax.jit(mix_experts)


def operands(rows, among=EXPERTS, seed=0):
    """Rows choose among the first experts. The experts' weights do not depend on the seed."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    gate_up, down = (fixed.normal(0, 0.2, (EXPERTS, *s)).astype("f4") for s in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)))
    chosen = rng.random((rows, among)).argsort()[:, :TOP].astype(np.int32)
    return rng.standard_normal((rows, HIDDEN), "f4"), gate_up, down, chosen, rng.random((rows, TOP), "f4")


def exact(x, gate_up, down, chosen, weights):
    gate, up = np.split(np.einsum("ri,rtoi->rto", x.astype(np.float64), gate_up[chosen]), 2, axis=-1)
    return np.einsum("rt,rtw,rthw->rh", weights, gate / (1 + np.exp(-gate)) * up, down[chosen])


@pytest.mark.parametrize(("rows", "among"), [(1, 8), (16, 8), (16, 3), (49, 8), (49, 4), (49, 3), (200, 8), (200, 4)])
def test_no_choice_is_dropped_and_no_other_expert_is_read(rows, among):
    x, gate_up, down, chosen, weights = operands(rows, among)
    unused = np.setdiff1d(np.arange(EXPERTS), chosen)
    gate_up[unused], down[unused] = np.nan, np.nan
    arguments = x, gate_up, down, chosen, weights
    np.testing.assert_allclose(mix(*arguments), exact(*arguments), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rows_bits_do_not_depend_on_its_place_or_on_the_other_rows(dtype):
    def run(x, gate_up, down, chosen, weights):
        return np.asarray(mix(x.astype(dtype), gate_up.astype(dtype), down.astype(dtype), chosen, weights))

    own = operands(16)
    expected = run(*own)[0]
    assert expected.dtype == dtype
    for place in range(16):
        x, gate_up, down, chosen, weights = operands(16, among=3 + place % 6, seed=place + 1)
        x[place - 1] = np.nan
        x[place], chosen[place], weights[place] = own[0][0], own[3][0], own[4][0]
        assert run(x, gate_up, down, chosen, weights)[place].tobytes() == expected.tobytes()


def test_the_gradient_is_the_slope():
    *arrays, chosen, weights = operands(5)
    point, step = [*arrays, weights], 1e-6
    gradients = jax.jit(jax.grad(lambda p: mix_experts(*p[:3], chosen, p[3]).sum()))(point)
    for i, gradient in enumerate(gradients):
        direction = np.random.default_rng(i).standard_normal(gradient.shape)
        moved = [x + step * direction if j == i else x for j, x in enumerate(point)]
        slope = (exact(*moved[:3], chosen, moved[3]) - exact(*point[:3], chosen, point[3])).sum() / step
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-3)
