"""Zero vectors, outliers and values past float16's range, in every built-in format."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Attention, PageLayout, Tiles
from pallas_kernels.attention.conformance import Problem
from pallas_kernels.formats import FORMATS
from pallas_kernels.formats.builtin import NAMED
from pallas_kernels.formats.faults import hard_vectors
from pallas_kernels.mosaic.inline import interpreted
from tests.cards import GPU_ROUTES
from tests.grids import some
from tests.pallas_kernels.attention.test_conformance import needs_interpreter

ON_KERNELS = [*FORMATS, "turbo_mse2", "turbo_mse4"]
HARD = np.stack([x[:40] for x in hard_vectors(64).values()])
CODECS = {
    codec: f"{name}-{side}"
    for name, format in NAMED.items()
    for side in ("value", "key")
    for codec in [getattr(format, side)]
}


@pytest.mark.parametrize("codec", CODECS, ids=CODECS.values())
def test_any_finite_vector_reads_back_finite(codec, quick_compiles):
    """Squares overflow float32 from 2e19 on, and a rotation's sums near its largest value."""
    sizes = [1e-40, 1e20, 1e30, np.finfo(np.float32).max]
    signs = [np.sign(HARD[0]), np.ones_like(HARD[0]), np.eye(40, 64), -np.eye(40, 64)]
    x = np.stack([*HARD, *(size * sign for size in sizes for sign in signs)]).astype(np.float32)
    back = np.asarray(jax.jit(codec.round_trip)(x))
    assert np.isfinite(back).all(), np.unique(np.nonzero(~np.isfinite(back))[0])
    assert not back[1].any()


def attend(name, attention, width, running=contextlib.nullcontext):
    """A sequence of each kind of vector, as keys and as values, and one that mixes them."""
    mixed = HARD[np.arange(40) % len(HARD), np.arange(40)]
    x = jnp.asarray(np.stack([*HARD[1:], mixed]), jnp.bfloat16)[:, :, None]
    q = jnp.asarray(np.random.default_rng(1).standard_normal((len(x), width, 1, 64)), jnp.bfloat16)
    layout = PageLayout(NAMED[name].keeping(recent=min(NAMED[name].recent, 32)), 1, 64, 32)  # Some tokens are packed.
    problem = Problem.poisoned(layout, q, x, x, (40,) * len(x), scale=0.125)
    with running():
        out = np.asarray(problem.run(attention), np.float32)
    assert np.isfinite(out).all(), np.unique(np.nonzero(~np.isfinite(out))[0])
    assert np.abs(out[0]).max() <= 8 * 2.0**-40  # the kernels take a value scale of 0 for 2**-40
    assert out[2:, 0].any(axis=(1, 2)).all()


@pytest.mark.parametrize(("name",), some([(name,) for name in NAMED], ("rk4v4",)))
def test_attention_is_finite_on_the_reference_route(name, quick_compiles):
    attend(name, Attention("reference"), 1)


@needs_interpreter
@pytest.mark.exhaustive
@pytest.mark.parametrize("width", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", ON_KERNELS)
def test_attention_is_finite_in_the_interpreter(name, width, quick_compiles):
    attend(name, Attention("hopper", Tiles(ctas=1, warpgroups=1, stages=2, block=64)), width, interpreted)


@pytest.mark.parametrize(("route", "copy"), GPU_ROUTES)
@pytest.mark.parametrize("width", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", ON_KERNELS)
def test_attention_is_finite_compiled(name, width, route, copy):
    attend(name, Attention(route, Tiles(copy=copy)), width)
