import re
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.attention import reference
from pallas_kernels.errors import InputError
from pallas_kernels.own import serves
from pallas_kernels.routes import card
from research import check_kernel
from tests.grids import some
from tests.own_kernel import EXAMPLE, blocks, edited, gathered, product, recurrent

pytestmark = pytest.mark.usefixtures("quick_compiles")
SMALL_GDN = {"key_heads": 1, "value_heads": 2, "key_dim": 16, "value_dim": 8}


@pytest.mark.skipif(card() is not None, reason="the page shows a CPU")
def test_the_check_prints_the_pages_report(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(gathered=gathered()))
    exec(blocks("python")[1])
    printed, shown = (re.sub(r"error \d\.\de-\d+", "", text) for text in (capsys.readouterr().out, blocks("text")[0]))
    assert printed == shown


def test_the_check_gives_the_pages_fault():
    with pytest.raises(InputError) as fault:
        check_kernel("attention", gathered("jnp.where(seen[:, None], values, 0)", "values"), head_dim=64)
    assert f"InputError: {fault.value}".split() == blocks("text")[1].split()


ATTENTION_FAULTS = {
    "own key": ("<= start", "< start", "'decode'.* is off by .* its own included"),
    "type": (".astype(q.dtype)", "", r"returns float32\[1, 1, 4, 64\], and this attention call needs bfloat16"),
    "branch": ("& (rows > 0)", "& bool(rows)", "cannot be traced .*TracerBool"),
    "serves": ("call.width", "call.rows", "`serves` of gathered fails .*AttributeError"),
    "nothing": ('"bf16"', '"fp8"', "serves none of the check's calls"),
    "dead": ("(rows > 0)", "(table[0] >= -1)", "'decode, an empty span'.* reads no page and gives zeros"),
    "window": (" and call.window is None", "", "'decode, a window'.* is off by"),
    "overflow": (
        "jax.nn.softmax(scale * scores, where=seen)",
        "(w := jnp.where(seen, jnp.exp(scale * scores), 0)) / (w.sum(-1, keepdims=True) + 1e-30)",
        "'decode, large scores'.* subtract the largest score",
    ),
}


@pytest.mark.parametrize("fault", some([(name,) for name in ATTENTION_FAULTS], *zip(list(ATTENTION_FAULTS)[:5])))
def test_a_fault_in_attention_is_explained(fault):
    *change, message = ATTENTION_FAULTS[fault]
    with pytest.raises(InputError, match=message):
        check_kernel("attention", gathered(*change), head_dim=64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [{"cache": "rot4", "page_size": 16}, {"kv_heads": 1, "head_dim": 96, "latent": 64}])
def test_the_reference_attention_passes_every_case(shape):
    assert check_kernel("attention", reference.attend, **shape).splitlines()[-1].startswith("prefill: lowers")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda old: {"carried": old.carried.at[::2].set(0)}, lambda _: {}, "'decode, after prefill'.* `carried` rows"),
        (lambda _: {}, lambda old: {"conv": old.conv}, "the state that it leaves in slot 2"),
        (lambda _: {}, lambda old: {"betas": jnp.zeros_like(old.betas)}, "changes a slot that no span names"),
    ],
    ids=["carry", "stale", "other slot"],
)
def test_a_fault_in_gdn_is_explained(before, after, message):
    def faulty(params, inputs, state, batch, *, shape):
        out, new = recurrent(params, inputs, state._replace(**before(state)), batch, shape=shape)
        return out, new._replace(**after(state))

    with pytest.raises(InputError, match=message):
        check_kernel("gdn", faulty, **SMALL_GDN)


@pytest.mark.exhaustive
@pytest.mark.parametrize("state_dtype", ["float32", "float16"])
def test_the_reference_gdn_passes_every_case(state_dtype):
    report = check_kernel("gdn", serves(lambda _: True)(partial(recurrent)), state_dtype=state_dtype, **SMALL_GDN)
    assert report.splitlines()[-1].startswith("prefill, two spans of a prompt: lowers")


def test_a_matmul_is_checked_with_all_that_surrounds_it():
    few = serves(lambda call: call.rows == 3)(partial(product))
    *_, last, left = check_kernel("matmul", few, inputs=64).splitlines()
    assert last.startswith("3 rows, all at once: lowers")
    assert left == "left to the built-in kernel: 1 row; 16 rows; 256 rows"
    with pytest.raises(InputError, match=r"'1 row, bias'.* `bias` is added"):
        check_kernel("matmul", lambda x, weight, *, bias, **rest: product(x, weight, bias=None, **rest), inputs=64)


@pytest.mark.exhaustive
def test_a_matmul_gets_packed_weights():
    def widened(x, weight, **around):
        return product(x, weight.dequantize(jnp.float32), **around)

    assert "all at once: lowers" in check_kernel("matmul", widened, weights="q4")


def test_a_shape_of_another_operation_is_refused():
    with pytest.raises(InputError, match="takes no 'heads'; choose from weights, inputs, outputs"):
        check_kernel("matmul", product, heads=4)


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.__version_info__ < (0, 12) or card() is not None, reason="needs the interpreter")
def test_a_mosaic_kernel_that_reads_before_its_copy_arrives_fails_and_the_next_check_is_unharmed():
    shape = {"heads": 2, "kv_heads": 1, "head_dim": 64}
    hasty = edited(EXAMPLE.read_text(), "paged_decode", "plgpu.barrier_wait(arrived.at[slot])", "")
    with pytest.raises(InputError, match=r"'decode', paged_decode fails in the interpreter"):
        check_kernel("attention", hasty, **shape)
    assert "in the interpreter" in check_kernel("attention", edited(EXAMPLE.read_text(), "paged_decode"), **shape)
