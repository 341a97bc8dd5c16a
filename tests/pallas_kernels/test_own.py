import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.attention import Attention, Batch, PagedCache, PageLayout
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS
from pallas_kernels.gdn import Gdn, GdnBatch, GdnShape, GdnState
from pallas_kernels.gdn.conformance import random_inputs, random_params
from pallas_kernels.matmul import Matmul
from pallas_kernels.own import OwnKernel, OwnKernels, serves
from tests.own_kernel import gathered, product


@dataclasses.dataclass
class Tiled:
    most: int = 16
    tile: tuple[int, int] = (8, 8)

    def serves(self, call):
        return call.rows <= self.most

    def __call__(self, x, weight, **around):
        return product(x, weight, **around)


def test_a_class_is_named_by_the_fields_that_are_not_its_defaults_and_says_what_it_serves():
    matmul, weight = Matmul("reference", own=OwnKernel("matmul", Tiled(tile=(8, 16)))), jnp.ones((8, 8))
    assert [matmul.kernel(jnp.ones((rows, 8)), weight) for rows in (16, 17)] == ["Tiled(tile=(8,16))", "xla"]
    assert matmul(jnp.ones((2, 3, 8)), weight, residual=jnp.ones((2, 3, 8))).tolist() == [[[9.0] * 8] * 3] * 2


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        (product, "give functions by operation"),
        ({"mlp": product}, "unknown operation 'mlp'; choose from attention, gdn, matmul"),
        ({"matmul": "mine.product"}, r"give a function \(x, weight, \*, norm"),
        ({"matmul": Tiled}, "the matmul kernel cannot be <class"),
        ({"attention": lambda q, cache, batch: q}, "unexpected keyword argument 'scale'"),
        ({"attention": partial(gathered(), tile=4)}, "unexpected keyword argument 'tile'"),
        ({"attention": partial(gathered(), scale=1.0)}, "cannot fix scale"),
        ({"matmul": lambda x, weight, *, tile, **around: x}, "missing a required .*argument: 'tile'"),
    ],
)
def test_what_is_no_kernel_is_refused(kernels, message):
    with pytest.raises(InputError, match=message):
        OwnKernels.of(kernels)


@pytest.mark.lowering
def test_on_a_gpu_route_the_calls_that_it_declines_run_on_the_built_in_kernel():
    attention = Attention("hopper", own=OwnKernel("attention", gathered()))
    cache = PagedCache.empty(PageLayout(FORMATS["bf16"], 1, 64, 64), 1)
    batch = Batch(jnp.zeros((1, 1), jnp.int32), jnp.zeros(1, jnp.int32), jnp.ones(1, jnp.int32))
    for width, built_in in ((1, False), (2, True)):
        traced = jax.jit(partial(attention, scale=1.0)).trace(jnp.ones((1, width, 1, 64), jnp.bfloat16), cache, batch)
        assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == built_in


def test_it_also_takes_the_product_of_a_gate_that_the_built_in_kernel_would_fuse():
    zeros = serves(lambda call: call.rows == 1)(lambda x, weight, **_: jnp.zeros((1, len(weight)), x.dtype))
    x, weight = jnp.ones((1, 1024), jnp.bfloat16), jnp.ones((1024, 1024), jnp.bfloat16)
    assert Matmul("hopper").kernel(x, weight) == "few_row_matmul"
    assert (Matmul("hopper", own=OwnKernel("matmul", zeros)).gate(x, x, weight) == 0.5).all()


def test_a_gdn_kernel_runs_the_steps_and_previews_that_it_serves():
    echo = serves(lambda call: not call.prefill)(lambda params, inputs, state, batch, *, shape: (inputs.z, state))
    gdn = Gdn("reference", shape := GdnShape(1, 1, 8, 8), own=OwnKernel("gdn", echo))
    params, inputs = random_params(shape, jnp.float32), random_inputs(shape, (1, 2), jnp.float32)
    operands = params, inputs, GdnState.empty(shape, 1, "float32", jnp.float32), GdnBatch(*jnp.array([[0], [0], [2]]))
    assert gdn(*operands)[0].tolist() == gdn.preview(*operands).tolist() == inputs.z.tolist()
    assert [gdn.kernel("float32", 1, 2, prefill) for prefill in (False, True)] == ["<lambda>", "xla_gdn"]
