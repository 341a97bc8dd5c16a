import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from models.drafters import Proposal
from research.engine.sampling import SamplingRows
from research.engine.speculation.accept import NO_DRAFT, judge

DRAWS = 100_000
P = np.array([0.4, 0.3, 0.15, 0.1, 0.05], np.float32)
CANDIDATES, Q = np.array([4, 1, 2]), np.array([0.6, 0.1, 0.3], np.float32)


def judged(drafts, proposal, temperature=1.0, top_k=5):
    keys = np.random.default_rng(0).integers(2**32, size=(DRAWS, 2), dtype=np.uint32)
    rows = SamplingRows(np.full(DRAWS, temperature, np.float32), keys, (np.full(DRAWS, top_k), np.ones(DRAWS)))
    proposal = proposal and Proposal(*(np.tile(x, (DRAWS, 1)) for x in proposal))
    return np.asarray(jax.jit(judge)(np.tile(np.log(P), (DRAWS, 1)), jnp.arange(DRAWS), rows, drafts, proposal))


def drawn_from(q):
    return np.random.default_rng(1).choice(CANDIDATES, DRAWS, p=q)


def fit(tokens, p):
    p = np.float64(p)
    return chisquare(np.bincount(tokens, minlength=len(p)), len(tokens) * p / p.sum()).pvalue


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, 5), (0.5, 3)])
def test_tokens_follow_the_target_and_drafts_stand_as_often_as_they_can(temperature, top_k):
    p = np.where(np.arange(5) < top_k, P ** (1 / temperature), 0)
    drafts = drawn_from(Q)
    tokens = judged(drafts, (CANDIDATES, Q), temperature, top_k)
    assert fit(tokens, p[:top_k]) > 0.01
    assert np.mean(tokens == drafts) == pytest.approx(np.minimum(p[CANDIDATES] / p.sum(), Q).sum(), abs=0.005)


def test_drafts_judged_by_another_distribution_than_their_own_fail_that_test():
    assert fit(judged(drawn_from([0.55, 0.15, 0.3]), (CANDIDATES, Q)), P) < 1e-6


@pytest.mark.parametrize("draft", [NO_DRAFT, 0], ids=["no draft", "not a candidate"])
def test_a_row_whose_draft_was_not_drawn_gets_the_token_of_plain_decoding(draft):
    drafts = np.full(DRAWS, draft)
    assert np.mean(judged(drafts, (CANDIDATES, Q)) == judged(drafts, None)) > 0.9999  # Near ties may flip.


def test_a_greedy_row_ignores_the_proposal():
    assert not judged(drawn_from(Q), (CANDIDATES, Q), temperature=0).any()
