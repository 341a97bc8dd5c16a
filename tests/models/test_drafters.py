"""The neural drafters against z-lab's DFlash and transformers' MTP. tests/golden/regenerate_drafters.py ran those."""

import functools
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from models import load_model
from models.drafters.load import load_drafter
from models.trained import weights_of, with_weights
from tests.models.plain_drafting import Plain, begin_round, drafted

pytestmark = pytest.mark.usefixtures("quick_compiles")

GOLDEN = Path(__file__).parents[1] / "golden"
TARGETS = {
    "mtp_dense": "qwen3_5_text",
    "mtp_moe": "qwen3_5_moe_text",
    "mtp_next": "qwen3_next",
    "mtp_glm": "glm4_moe_lite",
    "dflash": "qwen3_moe",
    "dflash2": "qwen3_moe",
}
TOLERANCE = 5e-5


@functools.cache
def case(name):
    model, folder = load_model(GOLDEN / TARGETS[name], "float32"), GOLDEN / "drafters" / name
    drafter = load_drafter(name.partition("_")[0], folder, model.name, model.config, "float32")
    return model.decoder, drafter, load_file(folder / "expected.safetensors")


def run(name, length, drafter=None):
    """The drafts, and the largest error of their logits."""
    decoder, loaded, expected = case(name)
    tokens, logits = drafted(decoder, drafter or loaded, expected["ids"][None], expected["anchor"], length)
    return np.asarray(tokens[0]), np.abs(np.asarray(logits[0]) - expected[f"logits_{length}"]).max()


def edited(drafter, name, change):
    weights = weights_of(drafter)
    return with_weights(drafter, weights | {name: change(np.asarray(weights[name]))})


def halves_swapped(weight):
    return np.roll(weight, weight.shape[1] // 2, axis=1)


@pytest.mark.parametrize("name", [name for name in TARGETS if name.startswith("mtp")])
def test_mtp_feeds_back_as_transformers_does(name):
    _, drafter, expected = case(name)
    tokens, error = run(name, 5)
    assert error < TOLERANCE and drafter.weights_origin == "checkpoint"
    np.testing.assert_array_equal(tokens, expected["logits_5"].argmax(-1))
    assert run(name, 5, edited(drafter, "combine.weight", halves_swapped))[1] > 0.1
    assert run(name, 5, edited(drafter, "hidden_norm.scale", lambda scale: scale - 1))[1] > 0.1


@pytest.mark.parametrize(("name", "length"), [("dflash", 1), ("dflash", 15), ("dflash2", 7), ("dflash2", 15)])
def test_dflash_drafts_a_block_as_z_labs_does(name, length):
    _, drafter, expected = case(name)
    tokens, error = run(name, length)
    assert error < TOLERANCE
    if name == "dflash":
        np.testing.assert_array_equal(tokens, expected[f"logits_{length}"].argmax(-1))
    else:  # The path is not the rows' argmax, so the selector had a say.
        assert length < 15 or tokens.tolist() == expected["greedy"].tolist() != expected["logits_15"].argmax(1).tolist()
    assert run(name, length, edited(drafter, "combine.weight", halves_swapped))[1] > 0.1


def test_the_golden_files_tell_a_miswired_dflash2():
    _, drafter, expected = case("dflash2")
    for name, axis in (("layers.0.mixer_conv.base", 0), ("layers.1.feed_forward_conv.base", 1)):
        assert run("dflash2", 15, edited(drafter, name, functools.partial(np.flip, axis=axis)))[1] > 0.1
    successors = weights_of(drafter)["selector.successors"]
    tokens, error = run("dflash2", 15, edited(drafter, "selector.predecessors", lambda _: successors))
    assert error < TOLERANCE and tokens.tolist() != expected["greedy"].tolist()


@pytest.mark.parametrize("fault", ["window", "causal"])
def test_the_golden_files_tell_a_wrong_mask(fault):
    drafter = nnx.clone(case("dflash")[1])
    assert drafter.config.causal == (True, False)
    if fault == "window":
        drafter.layers[0].config = replace(drafter.layers[0].config, window=20)
    else:
        drafter.config = replace(drafter.config, causal=(False, False))
    assert run("dflash", 15, drafter)[1] > 0.01


def test_dflash2_reports_the_distribution_that_it_draws_from():
    """A row's distribution depends on the draft before it, so z-lab's is compared where the two paths meet."""
    (decoder, drafter, expected), draws = case("dflash2"), 4000

    @jax.jit
    def sample(decoder, drafter):
        round, pages = begin_round(decoder, drafter, expected["ids"][None], expected["anchor"], 15)
        hidden, logits, anchor = (jnp.repeat(x, draws, 0) for x in (*drafter.block(round, pages)[:2], round.anchor))
        temperature, keys = jnp.full(draws, 0.7).at[0].set(0), jax.random.split(jax.random.key(0), draws)
        round = replace(round, anchor=anchor, temperature=temperature, keys=keys)
        return drafter.selector(hidden, logits, round, Plain(0, draws, 16))

    tokens, _, (candidates, probabilities) = jax.device_get(sample(decoder, drafter))
    chosen = candidates == tokens[..., None]
    np.testing.assert_array_equal(tokens[0], expected["greedy"])
    np.testing.assert_array_equal(probabilities[0], chosen[0])

    compared = 0
    for row in range(15):
        ours, theirs = np.argsort(candidates[0, row]), np.argsort(expected["candidates"][row])
        np.testing.assert_array_equal(candidates[0, row, ours], expected["candidates"][row, theirs])
        met = 1 + np.flatnonzero(tokens[1:, row - 1] == expected["sampled"][row - 1] if row else np.ones(draws - 1))
        wanted = expected["probabilities"][row, theirs]
        np.testing.assert_allclose(probabilities[met, row][:, ours] - wanted, 0, atol=TOLERANCE)
        spread = np.sqrt(len(met) * wanted * (1 - wanted))
        assert (np.abs(chosen[met, row][:, ours].sum(0) - len(met) * wanted) <= 4 * spread + 1).all()
        compared += len(met) > 200
    assert compared >= 10
