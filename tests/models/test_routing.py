"""Which experts a step touches."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from models import PRESETS, Decoder
from models.config import MoeConfig
from models.context import Cacheless

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOKENS, MOE = 48, MoeConfig(experts=64, top=4, width=16)


@dataclass(frozen=True)
class Masked(Cacheless):
    mask: jax.Array | None = None

    @property
    def live(self):
        return self.mask


@jax.jit
def run(layer, x, live):
    out, _, touched = layer.run(x, None, Masked(jnp.arange(TOKENS)[None], mask=live[None]))
    return out, touched


def random_model(layers):
    """Its layers, and the embeddings of one sequence."""
    tiny = PRESETS["tiny_moe"].config
    config = replace(tiny, layers=(replace(tiny.layers[0], feed_forward=MOE),) * layers)
    decoder = Decoder(config, jnp.float32, nnx.Rngs(jax.random.key(0, impl="rbg")))
    return decoder.layers, decoder.vocabulary.embed(np.random.default_rng(0).permutation(256)[None, :TOKENS])


def test_consecutive_tokens_stay_spread_over_the_experts_of_a_deep_random_model():
    layers, x = random_model(24)
    counts, last_16 = [], np.arange(TOKENS) >= TOKENS - 16
    for layer in layers:
        counts.append(int(run(layer, x, last_16)[1]))
        x, _ = run(layer, x, np.ones(TOKENS, bool))
    uniform = MOE.experts * (1 - (1 - MOE.top / MOE.experts) ** 16)
    assert 0.87 * uniform < np.mean(counts[12:]) < 1.05 * uniform  # The trained granite is at 0.87.


def test_padding_neither_counts_nor_reads_experts():
    [layer, *_], x = random_model(24)
    first, everything = np.arange(TOKENS) == 0, np.ones(TOKENS, bool)
    expected, touched = run(layer, x, everything)
    assert touched > 40
    assert run(layer, x, ~everything)[1] == 0

    down, own = np.asarray(layer.feed_forward.down[...]), []
    for expert in range(MOE.experts):
        layer.feed_forward.down.set_value(np.where((np.arange(MOE.experts) == expert)[:, None, None], np.nan, down))
        out, touched = run(layer, x, first)
        if np.isnan(out).any():
            own.append(expert)
        else:
            np.testing.assert_array_equal(np.asarray(out)[0, 0], np.asarray(expected)[0, 0])
    assert len(own) == touched == MOE.top
