import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Batch, PagedCache, PageLayout, append
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS
from tests.grids import some

KEYS, VALUES = jnp.asarray(np.random.default_rng(0).standard_normal((2, 1, 48, 2, 64)), jnp.float32)


def batch(table, start, rows):
    return Batch(jnp.array([table]), jnp.array([start]), jnp.array([rows]))


@pytest.mark.parametrize("name", FORMATS)
def test_pages_give_back_what_the_codecs_stored(name, quick_compiles):
    layout, table = PageLayout(FORMATS[name], 2, 64, 32), [3, 1]
    cache = append(PagedCache.empty(layout, 4), KEYS, VALUES, batch(table, 0, 48))
    assert cache.words.nbytes == 4 * layout.page_bytes
    for side, stored, given in zip(
        layout.sides, cache.read(jnp.array(table), jnp.arange(3)), (KEYS, VALUES), strict=True
    ):
        wanted = side.codec.decode(*jax.jit(side.codec.quantize)(given[0]))
        np.testing.assert_array_equal(stored.swapaxes(0, 1), wanted)


@pytest.mark.parametrize("name", ["fp8", "rk4v4", "rk4v4_e8", "rot4"])
def test_stored_bits_do_not_depend_on_how_tokens_arrive(name):
    empty = PagedCache.empty(PageLayout(FORMATS[name], 2, 64, 16), 3)
    single = empty
    for i in range(48):
        single = append(single, KEYS[:, i : i + 1], VALUES[:, i : i + 1], batch([2, 0, 1], i, 1))
    np.testing.assert_array_equal(single.words, append(empty, KEYS, VALUES, batch([2, 0, 1], 0, 48)).words)


@pytest.mark.parametrize("padding", [-1, 2**30, 0])
def test_table_padding_and_dead_rows_write_nothing(padding, quick_compiles):
    layout = PageLayout(FORMATS["rk8v4"], 2, 64, 16)
    before = PagedCache.random(layout, 6, jax.random.key(0))
    after = append(before, KEYS, VALUES, batch([4, 2, padding, padding], 0, 17))
    changed = np.asarray(after.words != before.words)
    assert np.flatnonzero(changed.any((1, 2, 3))).tolist() == [2, 4]
    assert set(np.flatnonzero(changed[2, 0, 0])) <= set(layout.offsets()[0])


def test_append_is_in_place():
    cache = PagedCache.empty(PageLayout(FORMATS["rot4"], 2, 64, 64), 2000)
    arguments = KEYS, VALUES, batch([7], 3, 48)
    step = jax.jit(append, donate_argnums=0).lower(cache, *arguments).compile()
    memory = step.memory_analysis()
    assert memory.alias_size_in_bytes >= cache.words.nbytes > 4 * memory.temp_size_in_bytes
    address = cache.words.unsafe_buffer_pointer()
    assert step(cache, *arguments).words.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(("name",), some([("bf16",), ("fp8",), ("rk4v4",)], ("rk4v4",)))
def test_a_random_pool_holds_distinct_normal_vectors(name, quick_compiles):
    cache = PagedCache.random(PageLayout(FORMATS[name], 1, 64, 256), 67, jax.random.key(0))
    for stored in map(np.asarray, cache.read(jnp.arange(67), jnp.arange(67 * 16))):
        assert stored.std() == pytest.approx(1, abs=0.02)
        assert len(np.unique(stored[0], axis=0)) == 67 * 256


@pytest.mark.parametrize("page_size", [0, -16, 8, 24, 64.0])
def test_bad_page_sizes_are_refused(page_size):
    with pytest.raises(InputError, match=f"page size of {page_size}; choose a multiple of 16"):
        PageLayout(FORMATS["bf16"], 2, 64, page_size)


def test_misshapen_values_are_refused():
    with pytest.raises(InputError, match=r"values \(1, 48, 1, 64\) must both have the shape \(1, 48, 2, 64\)"):
        append(PagedCache.empty(PageLayout(FORMATS["bf16"], 2, 64, 64), 1), KEYS, VALUES[:, :, :1], batch([0], 0, 1))
