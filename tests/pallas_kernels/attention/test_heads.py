import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import Heads
from pallas_kernels.errors import InputError


def heads_and_turned(pairs, first):
    """Four heads of 24, and the same with channels from `first` on turned as complex numbers."""
    rng = np.random.default_rng(0)
    vectors, angles = rng.standard_normal((3, 4, 24)), rng.uniform(0, 7, (3, pairs))
    real, imaginary, turned = slice(first, first + pairs), slice(first + pairs, first + 2 * pairs), vectors.copy()
    points = (vectors[..., real] + 1j * vectors[..., imaginary]) * np.exp(1j * angles)[:, None]
    turned[..., real], turned[..., imaginary] = points.real, points.imag
    return Heads(jnp.asarray(vectors), jnp.cos(angles), jnp.sin(angles)), turned


@pytest.mark.parametrize("pairs", [0, 3, 12])
def test_rope_turns_the_first_channels_of_queries_and_keys(pairs):
    heads, turned = heads_and_turned(pairs, 0)
    q, keys, values = heads.split(1, None)
    np.testing.assert_allclose(np.concatenate([q, keys], 1), turned[:, :3], atol=1e-5)
    np.testing.assert_array_equal(values, heads.vectors[:, 3:])


@pytest.mark.parametrize("pairs", [0, 4])
def test_rope_leaves_a_latent_alone(pairs):
    heads, turned = heads_and_turned(pairs, 16)
    q, key = heads.split_latent(16)
    np.testing.assert_allclose(q, turned[:, :3], atol=1e-5)
    np.testing.assert_allclose(key, turned[:, 3:], atol=1e-5)


def test_more_pairs_than_channels_are_refused():
    with pytest.raises(InputError, match="at most 4 pairs"):
        heads_and_turned(5, 0)[0].split_latent(16)
