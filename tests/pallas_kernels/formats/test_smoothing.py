import jax
import numpy as np
import pytest

from pallas_kernels.accuracy import relative_error
from pallas_kernels.attention.conformance import exact_attention
from pallas_kernels.formats import FORMATS
from pallas_kernels.formats.smoothing import Smoothing, Spread

HEADS, KV_HEADS, DIM, TOKENS = 4, 2, 16, 200
RNG = np.random.default_rng(0)
GAINS = np.exp(RNG.normal(size=(KV_HEADS, DIM)))
Q = RNG.normal(size=(TOKENS, HEADS, DIM)) / GAINS.repeat(2, 0)
KEYS = (RNG.normal(size=(TOKENS, KV_HEADS, DIM)) + 2) * GAINS
VALUES = np.einsum("thd,hde->the", RNG.normal(size=KEYS.shape) + 1, RNG.normal(size=(KV_HEADS, DIM, DIM)))


def square(x):
    x = x.reshape(len(x), KV_HEADS, -1, DIM)
    return np.einsum("thgd,thge->hde", x, x) / len(x)


def fitted(diagonal):
    keys = Spread(KEYS.mean(0), square(KEYS - KEYS.mean(0)), square(Q))
    values = Spread.neutral(KV_HEADS, DIM)._replace(mean=VALUES.mean(0), covariance=square(VALUES - VALUES.mean(0)))
    return Smoothing.fit(keys, values, HEADS, diagonal)


def error(smoothing, rows, store=lambda x: x):
    def attend(q, keys, values):
        return exact_attention(q[-rows:], keys.swapaxes(0, 1), values.swapaxes(0, 1), scale=DIM**-0.5)

    heads = jax.jit(smoothing.apply, static_argnums=1)(np.concatenate([Q, KEYS, VALUES], 1), "float32")
    q, keys, values = np.split(np.asarray(heads), [HEADS, HEADS + KV_HEADS], axis=1)
    out = attend(q, np.asarray(store(keys)), np.asarray(store(values)))
    return relative_error(np.asarray(jax.jit(smoothing.undo)(out)), attend(Q, KEYS, VALUES))


@pytest.mark.parametrize("diagonal", [False, True])
def test_smoothing_leaves_attention_as_it_is_and_lessens_a_codecs_error(diagonal, quick_compiles):
    smoothing, store = fitted(diagonal), jax.jit(FORMATS["rot4"].key.round_trip)
    assert max(error(smoothing, 3), error(smoothing, TOKENS)) < 1e-5
    assert error(smoothing, TOKENS, store) < 0.5 * error(Smoothing.neutral(HEADS, KV_HEADS, DIM, True), TOKENS, store)
    assert sum(x.nbytes for x in jax.tree.leaves(smoothing)) == Smoothing.bytes_for(HEADS, KV_HEADS, DIM, diagonal)


def test_constant_keys_and_an_outlier_channel_give_maps_that_still_invert(quick_compiles):
    neutral, outlier = Spread.neutral(KV_HEADS, DIM), np.zeros((KV_HEADS, DIM, DIM))
    outlier[0, 0, 0] = 1e8
    spread = neutral._replace(covariance=outlier, cost=0 * outlier)
    assert error(Smoothing.fit(spread, spread, HEADS, diagonal=False), 3) < 1e-4
