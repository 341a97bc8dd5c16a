"""The cacheless decoder against transformers, and the presets against published sizes."""

from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from models import PRESETS, Decoder, load_model
from tests.models.logits import logits_of

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("case", ["llama_tied", "llama3_sharded", "qwen2_yarn", "qwen3_sliding"])
def test_logits_equal_those_of_transformers(golden, case):
    folder, ids, expected = golden(case)
    np.testing.assert_allclose(logits_of(load_model(folder, "float32").decoder, ids), expected, atol=2e-5)


def test_bfloat16_stays_near_float32(golden):
    folder, ids, expected = golden("qwen3_sliding")
    decoder = load_model(folder, "bfloat16").decoder
    assert {leaf.dtype.name for leaf in jax.tree.leaves(decoder)} == {"bfloat16"}
    assert np.linalg.norm(logits_of(decoder, ids) - expected) < 0.03 * np.linalg.norm(expected)


def test_every_weight_gets_a_finite_gradient(golden):
    folder, ids, _ = golden("qwen3_sliding")
    gradient = jax.jit(jax.grad(lambda decoder: jnp.square(decoder(ids[None])).mean()))
    leaves = jax.tree.leaves(gradient(load_model(folder, "float32").decoder))
    assert all(0 < np.linalg.norm(leaf) < np.inf for leaf in leaves)


@pytest.mark.parametrize(
    ("preset", "billions"),
    {
        "smollm2_135m": 0.135,
        "smollm2_360m": 0.362,
        "llama2_7b": 6.738,
        "llama31_8b": 8.030,
        "llama32_3b": 3.213,
        "qwen3_4b": 4.022,
        "qwen3_8b": 8.191,
        "qwen3_14b": 14.768,
        "granite_1b_a400m": 1.335,
        "qwen3_30b_a3b": 30.532,
        "qwen35_08b": 0.752,
        "qwen38_27b": 26.896,
        "qwen36_35b_a3b": 34.661,
        "glm47_flash": 29.943,
    }.items(),
)
def test_presets_have_the_published_parameter_count(preset, billions):
    config = PRESETS[preset].config
    kinds = Counter(config.layers)  # Tracing one layer of each kind is far quicker than tracing all.
    decoder = nnx.eval_shape(lambda: Decoder(replace(config, layers=tuple(kinds)), jnp.bfloat16, nnx.Rngs(0)))
    parts = [(decoder.vocabulary, 1), *zip(decoder.layers, kinds.values(), strict=True)]
    assert round(sum(leaf.size * count for part, count in parts for leaf in jax.tree.leaves(part)) / 1e9, 3) == billions


def test_random_weights_follow_the_seed():
    first, again, other = (load_model("tiny", "float32", seed) for seed in (0, 0, 1))
    ids = np.arange(8)
    assert first.weights_origin == "random"
    np.testing.assert_array_equal(logits_of(first.decoder, ids), logits_of(again.decoder, ids))
    assert not np.allclose(logits_of(first.decoder, ids), logits_of(other.decoder, ids))
    assert not np.allclose(*(layer.mixer.qkv.weight[...] for layer in first.decoder.layers))
