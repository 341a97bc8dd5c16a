import jax
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.gdn import GdnInputs, GdnShape, gdn_sequences
from pallas_kernels.gdn.conformance import exact, random_inputs, random_params

SHAPE = GdnShape(2, 4, 8, 12, taps=3)


def test_whole_sequences_and_their_derivative_equal_float64():
    params = random_params(SHAPE, "float32")
    inputs, direction = (random_inputs(SHAPE, (2, 20), "float32", seed) for seed in (0, 1))

    def energy(inputs):
        out = gdn_sequences(SHAPE, params, inputs)[1]
        return (out**2).sum(), out

    def moved(step):
        rows = (np.float64(x[1]) + step * np.float64(d[1]) for x, d in zip(inputs, direction, strict=True))
        return exact(SHAPE, params, GdnInputs(*rows)).out

    gradient, out = jax.jit(jax.grad(energy, has_aux=True))(inputs)
    assert relative_error(out, moved(0)) < 1e-5
    slope = ((moved(1e-6) ** 2).sum() - (moved(-1e-6) ** 2).sum()) / 2e-6
    assert sum(map(np.vdot, gradient, direction)) == pytest.approx(slope, rel=1e-3)
