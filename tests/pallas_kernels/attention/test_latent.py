"""The latent cache's pages and its reference route. `test_conformance.py` has its kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.attention import Attention, Batch, HeadNorm, Heads, PagedCache, PageLayout, Tiles, append
from pallas_kernels.attention.conformance import Problem, exact_attention
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, CacheFormat

RNG = np.random.default_rng(0)
Q, KEYS = (RNG.standard_normal((1, 400, heads, 96)).astype(np.float32) for heads in (3, 1))
BATCH = Batch(jnp.array([[1, 0]]), jnp.array([14]), jnp.array([3]))


def layout_of(name, page_size=16):
    return PageLayout(FORMATS[name], 1, 96, page_size, latent=64)


def problem(layout, lengths, width):
    """Every sequence has the same keys. The queries are those of the first one's last positions."""
    q, keys = Q[:, lengths[0] - width : lengths[0], :, : layout.head_dim], KEYS[..., : layout.head_dim]
    q, keys = (jnp.asarray(x.repeat(len(lengths), 0)) for x in (q, keys))
    return Problem.poisoned(layout, q, keys, None, lengths, scale=0.2)


@pytest.mark.parametrize(("name", "size"), [("bf16", 1152), ("int8", 594), ("fp8", 580), ("rk8v4", 354), ("rot4", 292)])
def test_the_latent_is_stored_once(name, size):
    layout = PageLayout(FORMATS[name], 1, 576, 32, latent=512)
    assert layout.token_bytes == size
    assert np.prod(layout.pool_shape(3)) * 2 == 3 * layout.page_bytes == 3 * 32 * size
    assert sorted(layout.offsets().ravel()) == list(range(layout.record_words))


def test_attention_sees_each_part_through_its_own_codec(quick_compiles):
    format, latent, dim = CacheFormat("mine", FORMATS["int8"].key, FORMATS["rot4"].value), 24, 32
    case = problem(PageLayout(format, 1, dim, 16, latent), (145,), 3)
    values = np.asarray(jax.jit(format.value.round_trip)(KEYS[0, :145, 0, :latent]))[None]
    rest = np.asarray(jax.jit(format.key.round_trip)(KEYS[0, :145, 0, latent:dim]))[None]
    wanted = exact_attention(Q[0, 142:145, :, :dim], np.concatenate([values, rest], -1), values, scale=0.2)
    assert relative_error(np.asarray(case.run(Attention("reference")))[0], wanted) < 1e-5
    assert relative_error(case.expected(0), wanted) < 1e-5


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="bits are promised on the CPU")
def test_reference_bits_ignore_batch_page_size_and_span():
    alone = problem(layout_of("rot4"), (250,), 1).run(Attention("reference"))[0, 0]
    within_a_span = problem(layout_of("rot4", 256), (260, 0, 399), 16).run(Attention("reference"))[0, 5]
    np.testing.assert_array_equal(alone, within_a_span)


def test_ingest_turns_and_appends():
    vectors, angles = jnp.concatenate([Q, KEYS], 2)[:, :3], RNG.uniform(0, 7, (1, 3, 16))
    heads, empty = Heads(vectors, jnp.cos(angles), jnp.sin(angles)), PagedCache.empty(layout_of("f32"), 2)
    q, cache = Attention("reference").ingest(heads, None, empty, BATCH)
    keys, values = cache.read(BATCH.tables[0], jnp.arange(2))
    wanted_q, wanted_keys = heads.split_latent(64)
    np.testing.assert_array_equal(q, wanted_q)
    np.testing.assert_array_equal(keys[0, 14:17], wanted_keys[0, :, 0])
    np.testing.assert_array_equal(values[0, 14:17], KEYS[0, :3, 0, :64])


@pytest.mark.parametrize("name", FORMATS)
def test_the_kernel_fits_every_format_and_names_itself(name):
    layout, attention = PageLayout(FORMATS[name], 1, 576, 64, latent=512), Attention("hopper")
    attention.check(layout, 40)
    assert {attention.name_for(layout, width) for width in (1, 4, 128)} == {"mgpu_latent_split"}


def empty(latent):
    return PagedCache.empty(PageLayout(FORMATS["f32"], 1, 96, 16, latent), 2)


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda: empty(96), "no latent of 96; give 1 to 95"),
        (lambda: empty(0), "no latent of 0"),
        (lambda: PageLayout(FORMATS["f32"], 2, 96, 16, 64), "1 KV head, not 2"),
        (lambda: append(empty(64), KEYS, KEYS, BATCH), "None for values"),
        (lambda: append(empty(64), KEYS[..., :64], None, BATCH), r"keys of shape \(1, 400, 1, 96\)"),
        (lambda: append(empty(None), KEYS, None, BATCH), "give values"),
        (lambda: Attention("reference").ingest(Heads(Q, Q, Q), HeadNorm(Q, Q, 1.0), empty(64), BATCH), "no norm"),
        (lambda: Attention("reference").ingest(Heads(Q[..., :64], Q, Q), None, empty(64), BATCH), "head dim 96"),
        (lambda: Attention("hopper").check(empty(80).layout, 4), "no latent of 80 with 16 rotary channels"),
        (lambda: Attention("hopper").check(empty(64).layout, 41), "up to 40 query heads"),
        (lambda: Attention("hopper", Tiles(block=256, stages=8)).check(empty(64).layout, 4), "shared memory"),
    ],
)
def test_bad_input_is_refused_by_name(refused, message):
    with pytest.raises(InputError, match=message):
        refused()
