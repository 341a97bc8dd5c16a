"""KIVI through the pages, against its recipe in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Attention, Batch, PagedCache, PageLayout, append
from pallas_kernels.attention.conformance import REFERENCE_TOLERANCE
from pallas_kernels.errors import InputError
from pallas_kernels.formats import Hadamard, get_format
from pallas_kernels.formats.kivi import MinMax, PerChannel
from tests.grids import some
from tests.pallas_kernels.attention.test_conformance import Case, build


def by_recipe(x, bits, axis):
    """Each 32 along the axis get even levels from their least to their greatest."""
    groups = np.moveaxis(x, axis, -1).reshape(-1, 32)
    least = groups.min(-1, keepdims=True)
    scale = ((groups.max(-1, keepdims=True) - least) / (2**bits - 1)).astype(np.float16).astype(np.float32)
    back = np.clip(np.round((groups - least) * (1 / scale)), 0, 2**bits - 1) * scale + least
    return np.moveaxis(back.reshape(np.moveaxis(x, axis, -1).shape), -1, axis)


def test_scales_and_zero_points_count_as_a_bit_for_each_channel():
    layouts = [PageLayout(get_format(name), 8, 128, 64) for name in ("kivi2", "kivi4")]
    assert [8 * layout.token_bytes / (8 * 2 * 128) for layout in layouts] == [3, 5]
    assert [layout.slot_bytes for layout in layouts] == [(128 + 15) * 8 * 512] * 2


@pytest.mark.parametrize(("bits", "width"), some([(2, 1), (4, 13), (2, 50), (4, 100)], (4, 13)))
def test_keys_are_quantized_by_channel_and_values_by_token_however_they_are_appended(bits, width, quick_compiles):
    layout, rng = PageLayout(get_format(f"kivi{bits}").keeping(2, 32), 2, 64, 32), np.random.default_rng(0)
    keys, values = (rng.normal(0, 1, (2, 200, 2, 64)) * rng.uniform(1, 9, 64)).astype(jnp.bfloat16).astype(np.float32)
    cache, table = PagedCache.empty(layout, 4), jnp.array([2, 0, 3, 1])
    for start in range(0, 100, width):
        batch = Batch(table[None], *jnp.array([[start], [min(width, 100 - start)], [0]]))
        cache = append(cache, keys[None, start : start + width], values[None, start : start + width], batch).settled()
    stored = jax.jit(PagedCache.read)(cache, table, jnp.arange(1, 6))  # It begins inside a group.
    for ours, x, axis in zip(stored, (keys, values), (0, 2), strict=True):
        np.testing.assert_allclose(np.swapaxes(ours, 0, 1), by_recipe(x[:96], bits, axis)[16:], atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 128, 129, 0, 160, 161, 700), 4, 2, 64, 64, dtype="float32"),
        Case((40, 300), 2, 1, 96, 32, width=200, window=150, dtype="float32"),
    ],
    ids=["decode", "prefill"],
)
def test_attention_reads_no_unfinished_group(case):
    problem = build(get_format("kivi2"), case)
    assert problem.error(problem.run(Attention("reference"))) < REFERENCE_TOLERANCE


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda kivi: PageLayout(kivi.keeping(recent=31), 1, 64, 64), "needs recent=32 or more"),
        (lambda kivi: PageLayout(kivi, 1, 64, 48), "32 keys at a time; choose a page size"),
        (lambda kivi: PageLayout(get_format(PerChannel(bits=2)), 1, 64, 64), "cannot group values by channel"),
        (lambda kivi: Attention("hopper").check(PageLayout(kivi, 1, 64, 64), 1), "kivi2 has; use route=reference"),
        (lambda kivi: MinMax(bits=2, transform=Hadamard()), "leave out any other field"),
    ],
)
def test_what_kivi_cannot_do_is_refused(refused, message):
    with pytest.raises(InputError, match=message):
        refused(get_format("kivi2"))
