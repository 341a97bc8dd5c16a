import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, CacheFormat, Codec, Hadamard, get_format, packing
from pallas_kernels.formats.absmax import AbsMax
from pallas_kernels.formats.e8 import E8, nearest_e8
from pallas_kernels.formats.floats import Fp8
from pallas_kernels.formats.lloyd_max import LloydMax

NORMAL = np.random.default_rng(0).standard_normal((4000, 128)).astype(np.float32)
CODECS = {f"{name}-{side}": getattr(format, side) for name, format in FORMATS.items() for side in ("key", "value")}


def squared_error(codec, x=NORMAL):
    return float(((jax.jit(codec.round_trip)(x) - x) ** 2).mean())


@pytest.mark.parametrize(
    ("name", "at_64", "at_128", "at_256"),
    [
        ("f32", 512, 1024, 2048),
        ("bf16", 256, 512, 1024),
        ("fp16", 256, 512, 1024),
        ("fp8", 132, 260, 516),
        ("int8", 132, 264, 528),
        ("int4", 68, 136, 272),
        ("rk8v4", 102, 204, 408),
        ("rk4v4", 70, 140, 280),
        ("rk4v4_e8", 70, 140, 280),
        ("rot4", 68, 132, 260),
    ],
)
def test_bytes_per_token_are_the_published_ones(name, at_64, at_128, at_256):
    assert [FORMATS[name].bytes_per_token(dim) for dim in (64, 128, 256)] == [at_64, at_128, at_256]


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        (FORMATS["rk4v4"].key, 0.0089),
        (FORMATS["rk4v4"].value, 0.0094),
        (FORMATS["int4"].key, 0.0116),
        (FORMATS["rk4v4_e8"].key, 0.0271),
    ],
)
def test_error_on_normal_data_is_the_recipes(codec, expected):
    assert squared_error(codec) == pytest.approx(expected, rel=0.02)


def test_rot4_search_beats_the_unclipped_scale():
    step = np.abs(NORMAL).max(-1, keepdims=True) / 7.5
    unclipped = (np.clip(np.round(NORMAL / step + 7.5), 0, 15) - 7.5) * step
    assert squared_error(FORMATS["rot4"].key) < 0.9 * ((unclipped - NORMAL) ** 2).mean()


def test_absmax_rounds_ties_to_even():
    x = jnp.array([[7, 0.5, 1.5, -2.5, -7, 0, 3.49, 6.5]])
    np.testing.assert_array_equal(AbsMax(bits=4).round_trip(x), [[7, 0, 2, -2, -7, 0, 3, 6]])


def test_lloyd_max_codes_are_sign_and_magnitude():
    sizes = np.array([0.1, 0.4, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5])
    filler = np.sqrt((64 - 2 * (sizes**2).sum()) / 48)  # brings the rms to 1
    x = np.concatenate([sizes, -sizes, np.full(48, filler)])
    codes, scales = LloydMax(group=64).quantize(jnp.asarray(3 * x[None]))
    np.testing.assert_array_equal(codes[0, :16], np.arange(16))
    levels = np.array([6, 18, 31, 44, 58, 75, 96, 127] * 2)[codes[0]] * np.sign(x)
    assert scales[0, 0] == np.float16(3 * x @ levels / (levels @ levels))


def test_e8_finds_the_nearest_lattice_point():
    y = 2 * NORMAL[:200, :8]
    points = np.asarray(nearest_e8(jnp.asarray(y)))
    assert (points.sum(-1) % 2 == 0).all() and (np.ptp(points % 1, axis=-1) == 0).all()
    # A lattice point is nearest when none of its 240 neighbours is nearer.
    grid = np.stack(np.meshgrid(*[[-1, 0, 1]] * 8), -1).reshape(-1, 8)
    halves = grid[(np.abs(grid).sum(-1) == 8) & (grid.sum(-1) % 4 == 0)] / 2
    roots = np.concatenate([grid[np.abs(grid).sum(-1) == 2], halves])
    assert len(roots) == 240
    assert ((y - points) @ roots.T <= 1 + 1e-5).all()


def test_e8_gives_the_same_codes_compiled_as_step_by_step():
    codec, x = FORMATS["rk4v4_e8"].key, jnp.asarray(np.random.default_rng(0).standard_normal((48, 2, 64)), jnp.float32)
    np.testing.assert_array_equal(jax.jit(codec.quantize)(x)[0], codec.quantize(x)[0])


def test_e8_refuses_a_head_that_it_cannot_tile():
    with pytest.raises(InputError, match="multiple of 8"):
        E8().quantize(jnp.ones((1, 12)))


@pytest.mark.parametrize("dim", [64, 96, 128])
def test_hadamard_is_the_sylvester_matrix_and_keeps_scores(dim):
    sylvester = np.ones((1, 1))
    while len(sylvester) < Hadamard.block(dim):
        sylvester = np.block([[sylvester, sylvester], [sylvester, -sylvester]]) / np.sqrt(2)
    np.testing.assert_allclose(Hadamard().matrix(dim)[-len(sylvester) :, -len(sylvester) :], sylvester, atol=1e-12)
    q, k = NORMAL[:2, :dim]
    assert float((Hadamard().match(jnp.asarray(q)) * Hadamard().apply(jnp.asarray(k))).sum()) == pytest.approx(
        q @ k, abs=1e-4
    )


def test_fp8_saturates():
    # The scale rounds down to the smallest float16, which pushes these past e4m3's largest value.
    x = jnp.array([[464, 465, -600, 100, 0, 0, 0, 0]]) * 2.0**-24
    np.testing.assert_array_equal(Fp8().round_trip(x)[0, :4] * 2**24, [448, 448, -448, 96])


@pytest.mark.parametrize("name", CODECS)
def test_zeros_and_huge_values_read_back_finite(name):
    x = np.random.default_rng(0).uniform(-1, 4, (3, 64)).astype(np.float32)
    x[0], x[1, 5], x[2, 5] = 0, -125_000, 1e12
    back = np.asarray(CODECS[name].round_trip(jnp.asarray(x)))
    assert np.isfinite(back).all() and not back[0].any()
    assert back[1, 5] == pytest.approx(-65_504 if name.startswith("fp16") else -125_000, rel=0.02)


def test_codes_are_chosen_for_the_scale_as_stored():
    x = NORMAL[:50, :64] * 1e-5  # the scale is a float16 subnormal of two or three bits
    codes, scales = AbsMax(bits=8).quantize(jnp.asarray(x))
    unclipped = np.abs(np.asarray(codes, int) - 128) < 127
    error = np.abs(AbsMax(bits=8).decode(codes, scales) - x) / np.maximum(np.asarray(scales, float), 1e-30)
    assert error[unclipped & (scales > 0)].max() <= 0.501


def test_outlier_keys_are_mended_by_more_key_bits():
    keys = NORMAL[:500] + 60 * (np.arange(128) == 3)  # as from a large key bias
    mixed = CacheFormat("k8v4", FORMATS["int8"].key, FORMATS["int4"].value)
    assert squared_error(FORMATS["int4"].key, keys) > 30 * squared_error(FORMATS["int4"].key)
    assert squared_error(mixed.key, keys) < squared_error(FORMATS["int4"].key)
    assert mixed.bytes_per_token(128) == 132 + 68


@settings(deadline=None, max_examples=25, derandomize=True)
@given(bits=st.sampled_from([1, 2, 3, 4, 5, 8, 16, 32]), dim=st.integers(1, 130))
def test_packing_round_trips(bits, dim):
    codes = np.random.default_rng(dim).integers(2**bits, size=(2, dim), dtype=np.uint32)
    words = jax.jit(packing.pack, static_argnums=1)(codes, bits)
    assert words.shape == (2, packing.word_count(dim, bits))
    np.testing.assert_array_equal(jax.jit(packing.unpack, static_argnums=(1, 2))(words, bits, dim), codes)


def test_formats_are_found_by_name():
    assert get_format("RK4V4-E8") is FORMATS["rk4v4_e8"]
    with pytest.raises(InputError, match=r"unknown cache format 'int3'; choose from f32, bf16.*rot4"):
        get_format("int3")


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (lambda: AbsMax(bits=12), "codes of 12 bits; choose from 1 to 8"),
        (lambda: AbsMax(bits=4, group=0), "groups of 0 channels"),
        (lambda: LloydMax(bits=3), "16 levels; 3 bits need 8"),
        (lambda: type("Blind", (Codec,), {"encode": None})(bits=4), "Blind has no `widen`"),
    ],
)
def test_a_codec_that_breaks_the_contract_is_refused(refused, message):
    with pytest.raises(InputError, match=message):
        refused()
