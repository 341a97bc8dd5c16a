"""Speculation through the engine, on the reference route."""

import dataclasses
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.stats import chisquare

from models.drafters import Drafter, Drafts, Proposal
from pallas_kernels.errors import InputError
from pallas_kernels.gdn import GdnState
from research import Engine
from research.engine.speculation.accept import judge
from research.measure.round import time_round
from tests.grids import some
from tests.research.engine.speculation.helpers import CASES, GOLDEN, NEW, PROMPTS, WRONG, Oracle, plain


@pytest.mark.parametrize(
    ("case", "length"), some(itertools.product(CASES, (1, 3, 15)), ("dense", 3), ("dense", 15), ("hybrid", 3))
)
def test_right_drafts_stand_wrong_ones_fall_and_the_ids_are_those_of_plain_decoding(case, length):
    engine, expected = plain(case)
    answers = engine.replace(spec=Oracle(expected, WRONG), draft_len=length).generate(PROMPTS, NEW, ignore_end=True)
    assert answers == expected
    for answer in answers:
        anchor, last = len(answer.prompt_ids), len(answer.prompt_ids) + NEW - 1
        for round in answer.rounds:
            drafted = min(length, last - anchor - 1)
            assert round == (length, drafted, min([drafted, *(p - anchor - 1 for p in WRONG if p > anchor)]))
            anchor += round.accepted + 1
        assert anchor == last


def held(engine, tokens):
    """The GDN states and the packed keys and values of the one request that ran in a new pool."""
    for pool in engine._loop._state.pools[: len(engine.layouts)]:
        if isinstance(pool, GdnState):
            yield from jax.tree.leaves(pool)
        else:
            words = np.asarray(pool.words)[..., pool.layout.offsets()].swapaxes(0, 1)
            yield words.reshape(len(words), -1, words.shape[-1])[:, :tokens]


@pytest.mark.parametrize("accepted", [0, 1, 2, 3])
def test_after_a_rejection_pages_and_states_are_those_of_plain_decoding(accepted):
    engine, expected = plain("hybrid")
    start = len(PROMPTS[0])
    slow, fast = engine.replace(), engine.replace(spec=Oracle(expected, [start + accepted + 1]), draft_len=3)
    slow.generate(PROMPTS[:1], accepted + 2, ignore_end=True)
    request = fast.submit(PROMPTS[0], NEW, ignore_end=True)
    fast.advance(), fast.advance()  # The prefill, and one round.
    states = [list(held(each, start + accepted + 1)) for each in (slow, fast)]
    for ours, theirs in zip(*states, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    fast.advance()
    assert request.rounds == [(3, 3, accepted)]


def test_an_end_token_or_the_limit_inside_an_accepted_block_ends_the_answer_there():
    engine, expected = plain("dense")
    ids, oracle = expected[0].ids, Oracle(expected)
    [short] = engine.replace(spec=oracle, draft_len=15).generate(PROMPTS[:1], 3, ignore_end=True)
    assert (short.ids, short.finish) == (ids[:3], "length")

    cut = next(i for i in range(3, 12) if ids[i] not in ids[:i])
    model = dataclasses.replace(engine.model, end_tokens=frozenset([ids[cut]]))
    stopping = Engine(model, dataclasses.replace(engine.settings, spec=oracle, draft_len=15))
    [answer] = stopping.generate(PROMPTS[:1], NEW)
    assert (answer.ids, answer.finish, answer.rounds) == (ids[: cut + 1], "end", [(15, 15, cut - 1)])
    assert stopping.generate(PROMPTS[:1], NEW, ignore_end=True) == expected[:1]


@pytest.mark.parametrize(("case", "length"), some([("dense", 3), ("hybrid", 3), ("hybrid", 15)], ("hybrid", 3)))
def test_preemption_the_prompt_cache_and_a_decoded_last_prompt_token_change_nothing(case, length):
    engine, expected = plain(case)
    fast = engine.replace(spec=Oracle(expected, WRONG), draft_len=length)
    prompts = [PROMPTS[1], PROMPTS[0]]
    answers, [again] = fast.generate(prompts, 60, ignore_end=True), fast.generate(prompts[1:], 60, ignore_end=True)
    assert answers == engine.generate(prompts, 60, ignore_end=True) and answers[1].preemptions
    assert again == answers[1]
    turn = [[*again.prompt_ids, *again.ids[:20]]]
    [second] = fast.generate(turn, 8, ignore_end=True)
    assert [second] == engine.generate(turn, 8, ignore_end=True) and second.cached_tokens
    late = [each.replace(closing_call=False).generate(PROMPTS, 12, ignore_end=True) for each in (engine, fast)]
    assert late[0] == late[1]


def test_copied_drafts_leave_a_sampled_answer_as_it_is():
    engine, _ = plain("dense")
    options = {"temperature": 0.8, "top_p": 0.9, "ignore_end": True}
    expected = engine.generate(PROMPTS, NEW, **options)
    answers = engine.replace(spec=Oracle(expected, WRONG), draft_len=3).generate(PROMPTS, NEW, **options)
    assert answers == expected
    assert len(answers[0].rounds) < NEW / 2


class Bigrams(Drafter):
    """Draws each draft from the row of `q` that the token before it names."""

    def __init__(self, q):
        self.q = nnx.Param(jnp.asarray(q))

    def draft(self, round, pages):
        def draw(previous, i):
            keys, q = jax.vmap(jax.random.fold_in, (0, None))(round.keys, i), self.q[previous]
            token = jax.vmap(jax.random.categorical)(keys, jnp.log(q))
            return token, (token, q)

        tokens, q = (x.swapaxes(0, 1) for x in jax.lax.scan(draw, round.anchor, jnp.arange(round.length))[1])
        return Drafts(tokens, proposal=Proposal(jnp.broadcast_to(jnp.arange(q.shape[-1]), q.shape), q)), pages


def biased(logits, positions, sampling, drafts, proposal):
    """After a rejection it draws from the target's distribution, and not from its excess over the drafter's."""
    accepted = judge(logits, positions, sampling, drafts, proposal) == drafts
    return jnp.where(accepted, drafts, judge(logits, positions, sampling, drafts, None))


def test_sampled_answers_fit_the_targets_distribution_and_not_under_a_biased_rule(monkeypatch, quick_compiles):
    monkeypatch.setattr("research.engine.batch.padded_spans", lambda count, width: 64)  # One shape compiles.
    options = {"cache": "f32", "page_size": 16, "dtype": "float32", "route": "reference", "max_requests": 64}
    engine, prompt, samples = Engine.load(GOLDEN / "llama_tied", **options), [1, 2, 3], 512
    chances, q = {(): 1.0}, np.full((64, 64), 0.01, np.float32)
    for _ in range(4):  # Every answer of four tokens, each one of its two likeliest.
        logits = np.float64(engine.model.decoder(jnp.array([[*prompt, *answer] for answer in chances]))[:, -1]) / 2
        best = np.argsort(logits)[:, -2:]
        p = np.exp(np.take_along_axis(logits, best, 1))
        np.add.at(q, ([[*prompt, *answer][-1] for answer in chances], best[:, 0]), 3)  # It prefers the second.
        chances = {
            (*answer, int(token)): chance * share / p[i].sum()
            for i, (answer, chance) in enumerate(chances.items())
            for token, share in zip(best[i], p[i], strict=True)
        }
    engine = engine.replace(spec=Bigrams(q / q.sum(axis=1, keepdims=True)), draft_len=2)

    def fit():
        answers = engine.generate([prompt] * samples, 4, temperature=2, top_k=2, seed=range(samples), ignore_end=True)
        assert {round.accepted for answer in answers for round in answer.rounds} == {0, 1, 2}
        counts = Counter(tuple(answer.ids) for answer in answers)
        return chisquare([counts[answer] for answer in chances], [samples * p for p in chances.values()]).pvalue

    assert fit() > 0.01
    engine.speculation.step = dataclasses.replace(engine.speculation.parts, rule=biased)
    assert fit() < 1e-6


def test_auto_tries_drafting_and_not_drafting_and_gives_the_same_ids(monkeypatch):
    monkeypatch.setattr("research.engine.speculation.length.LENGTHS", (0, 3, 15))
    engine, expected = plain("dense")
    answers = engine.replace(spec=Oracle(expected, WRONG), draft_len="auto").generate(PROMPTS, NEW, ignore_end=True)
    assert answers == expected
    assert {0, 3} <= {round.length for round in answers[0].rounds}


class Says(Drafter):
    def __init__(self, drafts, taps=()):
        self.drafts, self.layers = drafts, taps

    @property
    def taps(self):
        return self.layers

    def draft(self, round, pages):
        return self.drafts(round), pages


def test_drafts_outside_the_vocabulary_are_not_verified():
    engine, expected = plain("dense")
    drafter = Says(lambda round: Drafts(jnp.tile(jnp.array([1, 10**6, -1]), (len(round.anchor), 1))))
    answers = engine.replace(spec=drafter).generate(PROMPTS, NEW, ignore_end=True)
    assert answers == expected
    assert max(round.drafted for round in answers[0].rounds) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec": "eagle"}, "unknown spec 'eagle'"),
        ({"spec": "ngram", "draft_len": 16}, "draft_len cannot be 16"),
        ({"spec": "ngram", "draft_len": True}, "draft_len cannot be True"),
        ({"spec_source": "somewhere"}, "needs a spec"),
        ({"spec": Says(None, taps=(9,))}, "Says reads layer 9"),
        ({"spec": Says(lambda round: round.anchor)}, r"must return \(Drafts, pages\)"),
        ({"spec": Says(lambda round: Drafts(round.anchor))}, r"tokens of shape \(1,\), and this round needs \(1, 3\)"),
    ],
)
def test_a_bad_drafter_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        plain("dense")[0].replace(**settings).generate(PROMPTS[:1], 4)


def test_a_timed_round_verifies_and_accepts_every_draft_at_the_depth_asked(monkeypatch):
    engine, calls = plain("dense")[0].replace(spec="ngram"), []

    def noting(program):
        def step(weights, state, batch):
            outputs, state = program(weights, state, batch)
            calls.append((np.asarray(outputs.tokens), np.asarray(state.progress.position)))
            return outputs, state

        return step

    monkeypatch.setattr("research.measure.round.for_device", noting)
    timing = time_round(engine, [70, 20], 3, steps=2, warmup=1)
    assert timing.ms_per_round == pytest.approx(timing.draft_ms + timing.verify_ms + timing.rest_ms)
    assert len(calls) == 15 and calls[-1][0].shape == (2, 4)
    for report, reached in calls[:10]:
        assert (report[:, :2].tolist(), reached.tolist()) == ([[3, 4], [3, 4]], [70, 20])
    whole = time_round(engine, [70, 20], 3, steps=2, warmup=1, breakdown=False)
    assert (whole.verify_ms, len(calls), calls[-1][0].tolist()) == (None, 20, calls[4][0].tolist())
