"""Training scores many rounds at once. A drafter only learns to draft if each is the round that it would run."""

from pathlib import Path

import jax
import numpy as np
import pytest

from models import load_model
from models.drafters.load import load_drafter
from research.training.contexts import Whole
from research.training.draft_loss import Rounds, draft_losses, draft_scores
from tests.grids import some
from tests.models.plain_drafting import drafted

pytestmark = pytest.mark.usefixtures("quick_compiles")

GOLDEN = Path(__file__).parents[2] / "golden"
TARGETS = {"mtp_dense": "qwen3_5_text", "mtp_glm": "glm4_moe_lite", "dflash": "qwen3_moe", "dflash2": "qwen3_moe"}
LENGTH, ANCHOR = 4, 21


def load(name):
    model = load_model(GOLDEN / TARGETS[name], "float32")
    source = GOLDEN / "drafters" / name
    return model.decoder, load_drafter(name.partition("_")[0], source, model.name, model.config, "float32")


@jax.jit
def scored(target, drafter, rounds):
    x, outputs = target.vocabulary.embed(rounds.ids), []
    for layer in target.layers:
        outputs.append(x := layer(x, None, Whole.over(x))[0])
    scores = draft_scores(drafter, target.vocabulary, [outputs[tap] for tap in drafter.taps], rounds, LENGTH)
    return scores, target.vocabulary.logits(x)


@pytest.mark.parametrize(
    ("name", "length"),
    some([(name, length) for name in TARGETS for length in (2, LENGTH)], ("mtp_dense", LENGTH), ("dflash2", 2)),
)
def test_a_round_in_training_has_the_logits_and_drafts_of_that_round_alone(name, length):
    target, drafter = load(name)
    ids = np.random.default_rng(0).integers(64, size=(2, 32), dtype=np.int32)
    drafts, logits = drafted(target, drafter, ids[:, :ANCHOR], ids[:, ANCHOR], length)
    ids[:, ANCHOR + 1 : ANCHOR + 1 + length] = drafts  # Training feeds the sequence's own tokens back.
    anchors = np.int32([[3, ANCHOR, 30]] * 2)
    scores, _ = scored(target, drafter, Rounds(ids, anchors, np.int32([[LENGTH, length, 1]] * 2)))
    np.testing.assert_allclose(scores.logits[1::3, :length], logits, atol=5e-5)
    np.testing.assert_array_equal(scores.drafts[1::3, :length], drafts)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_the_loss_scores_each_draft_against_the_token_that_it_stands_for(temperature):
    target, drafter = load("dflash")
    ids = np.random.default_rng(1).integers(64, size=(1, 16), dtype=np.int32)
    rounds = Rounds(ids, np.int32([[5, 9, 13]]), np.int32([[LENGTH, 1, LENGTH]]))
    scores, logits = jax.device_get(scored(target, drafter, rounds))
    terms, weights = [], []
    for round, (anchor, drafts) in enumerate([(5, LENGTH), (9, 1), (13, 2)]):  # The sequence's end cuts the last.
        for step in range(drafts):
            guess, place = jax.nn.log_softmax(scores.logits[round, step]), anchor + step
            label = jax.nn.softmax(logits[0, place] / temperature) if temperature else np.eye(64)[ids[0, place + 1]]
            terms.append(-label @ guess)
            weights.append(np.exp(-step / 2.875))
    loss, agreement = jax.jit(draft_losses, static_argnums=(3, 4))(target, drafter, rounds, LENGTH, temperature)
    assert loss[0] == pytest.approx(np.average(terms, weights=weights), rel=1e-5)
    assert agreement[0] == pytest.approx(np.mean(scores.drafts[:, 0] == logits[0, [5, 9, 13]].argmax(-1)))
