"""docs/examples/paged_decode.py"""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.attention import Batch, PagedCache, PageLayout
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS
from pallas_kernels.routes import card
from research import check_kernel
from tests.cards import needs_hopper
from tests.grids import some
from tests.own_kernel import example

STEPS = [(1,), (2,), (3,), (4,)]
interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12) or card() is not None, reason="needs the interpreter")


@pytest.mark.lowering
@pytest.mark.parametrize("step", some(STEPS, (4,)))
def test_a_step_lowers_at_the_size_that_it_is_measured_at(step):
    layout, shaped = PageLayout(FORMATS["bf16"], 8, 128, 64), jax.ShapeDtypeStruct
    cache = PagedCache(shaped(layout.pool_shape(2048), jnp.uint16), layout)
    batch = Batch(*(shaped(shape, jnp.int32) for shape in ((1, 2049), (1,), (1,))))
    attend = jax.jit(partial(example("tutorial"), step=step, scale=0.1, window=None, causal=True))
    lowered = attend.trace(shaped((1, 1, 32, 128), jnp.bfloat16), cache, batch).lower(lowering_platforms=("cuda",))
    assert f"1x8x{1 if step == 1 else 16}x4x128xf32" in lowered.as_text()


@interpreter
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ctas", "stages", "block", "page_size"),
    some([(1, 1, 64, 64), (3, 2, 64, 64), (1, 3, 64, 16), (12, 3, 128, 64), (6, 3, 64, 128)], (3, 2, 64, 64)),
)
def test_it_passes_the_check_in_the_interpreter(ctas, stages, block, page_size, quick_compiles):
    kernel = partial(example("paged_decode"), ctas=ctas, stages=stages, block=block)
    report = check_kernel("attention", kernel, heads=2, kv_heads=1, head_dim=64, page_size=page_size)
    assert report.count("in the interpreter") == 4


@pytest.mark.lowering
def test_the_check_finds_tiles_that_overflow_shared_memory(quick_compiles):
    with pytest.raises(InputError, match=r"does not lower for CUDA .*shared memory"):
        check_kernel("attention", partial(example("paged_decode"), stages=16), heads=2, kv_heads=1, head_dim=64)


@pytest.mark.parametrize("step", [pytest.param(*step, marks=needs_hopper) for step in STEPS])
def test_a_step_passes_the_check_compiled(step):
    report = check_kernel("attention", partial(example("tutorial"), step=step), heads=32, kv_heads=8)
    assert report.count("on the GPU") == 5
