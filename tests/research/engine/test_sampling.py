import jax
import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research.engine.sampling import Sampling, SamplingRows, request_key, sample

P = np.array([0.15, 0.5, 0.05, 0.3])
DRAWS = 4000


def draw(settings, positions):
    logits = np.tile(np.log(P, dtype=np.float32), (len(settings), 1))
    return np.asarray(jax.jit(sample)(logits, np.asarray(positions), SamplingRows.stack(settings)))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (Sampling(1.0), P),
        (Sampling(0.5), P**2),
        (Sampling(1.0, top_k=3), P * [1, 1, 0, 1]),
        (Sampling(1.0, top_k=10**12, top_p=1.0), P),
        (Sampling(1.0, top_p=0.7), P * [0, 1, 0, 1]),
        (Sampling(1.0, top_p=0.82), P * [1, 1, 0, 1]),
        (Sampling(1.0, top_k=3, top_p=0.82), P * [0, 1, 0, 1]),  # Of the best three's mass, two hold 0.84.
        (Sampling(1.0, top_p=1e-60), P * [0, 1, 0, 0]),
        (Sampling(1e-30), P * [0, 1, 0, 0]),
        (Sampling(0.0, top_k=3), P * [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    counts = np.bincount(draw([settings] * DRAWS, np.arange(DRAWS)), minlength=len(P))
    expected, possible = DRAWS * weights / weights.sum(), weights > 0
    assert not counts[~possible].any()
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 16.3  # χ², 3 degrees, p = 0.001


def test_a_row_ignores_its_neighbours():
    ours, positions = Sampling(1.0, key=(1, 2)), np.arange(99)
    mixed = draw([Sampling(), ours, Sampling(2.0, top_k=2)] * 33, positions)
    np.testing.assert_array_equal(mixed[1::3], draw([ours] * 99, positions)[1::3])
    assert (mixed[0::3] == P.argmax()).all()


def test_keys_differ_by_seed_and_by_prompt():
    assert len({request_key(0, [1]), request_key(1, [1]), request_key(0, [2]), request_key(0, [1, 0])}) == 4


@pytest.mark.parametrize(
    "fields",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_k": 1.5}, {"top_p": 0}, {"top_p": 1.1}],
    ids=str,
)
def test_bad_settings_are_named(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Sampling(**fields)
