import jax
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.gdn import GdnInputs, GdnShape, gdn_sequences
from pallas_kernels.gdn.chunked import gdn_chunked
from pallas_kernels.gdn.conformance import exact, random_inputs, random_params

SHAPE = GdnShape(2, 4, 8, 12, taps=3)
WIDTH = 150  # Two chunks and part of a third.


def energy_of(form):
    def energy(params, inputs):
        out = form(SHAPE, params, inputs)
        return (out**2).sum(), out

    return jax.jit(jax.grad(energy, (0, 1), has_aux=True))


CHUNKED, BY_TOKEN = energy_of(gdn_chunked), energy_of(gdn_sequences)


@pytest.mark.parametrize("shift", [0, -30, 200], ids=["usual", "no decay", "total decay on some rows"])
def test_chunks_give_the_float64_output_and_the_gradient_of_the_recurrence(shift, quick_compiles):
    params, inputs = random_params(SHAPE, "float32"), random_inputs(SHAPE, (2, WIDTH), "float32")
    inputs = inputs._replace(a=inputs.a.at[:, :: 7 if shift > 0 else 1].add(shift))
    (gradient, out), (wanted, _) = CHUNKED(params, inputs), BY_TOKEN(params, inputs)
    assert relative_error(out[1], exact(SHAPE, params, GdnInputs(*(x[1] for x in inputs))).out) < 1e-5
    flat, flat_wanted = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(g)]) for g in (gradient, wanted))
    assert relative_error(flat, flat_wanted) < 1e-4
