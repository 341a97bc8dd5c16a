"""The built-in drafters through the engine's pages."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.drafters import Drafter, Round
from models.drafters.load import load_drafter, new_shape, random_drafter
from models.drafters.ngram import NGram
from research import Engine, plan_memory
from tests.grids import some
from tests.models.plain_drafting import drafted
from tests.research.engine.speculation.helpers import CASES, GOLDEN, NEW, PROMPTS, WRONG, Oracle, plain

KINDS = ("ngram", "mtp", "dflash", "dflash2")


@pytest.mark.parametrize(
    ("kind", "case", "length"),
    some(
        itertools.product(KINDS, CASES, (1, 3, 15)),
        *[("ngram", "dense", 15), ("dflash2", "dense", 3), ("mtp", "hybrid", 3)],
    ),
)
def test_greedy_ids_are_those_of_plain_decoding(kind, case, length):
    engine, expected = plain(case)
    drafter = kind if kind == "ngram" else random_drafter(new_shape(kind, engine.model.config), "float32", 0)
    answers = engine.replace(spec=drafter, draft_len=length).generate(PROMPTS, NEW, ignore_end=True)
    assert answers == expected
    assert max(round.drafted for answer in answers for round in answer.rounds) == length


class Watched(Drafter):
    """Notes a drafter's logits in each round, but gives an oracle's drafts, so that many rows are accepted."""

    def __init__(self, inner, oracle, note):
        self.inner, self.oracle, self.note = inner, oracle, note

    taps = property(lambda self: self.inner.taps)
    attention = property(lambda self: self.inner.attention)
    reads_following = property(lambda self: self.inner.reads_following)

    def observe(self, seen, pages):
        return self.inner.observe(seen, pages)

    def draft(self, round, pages):
        _, logits, pages = (
            self.inner.unroll(round, pages) if self.inner.name == "mtp" else self.inner.block(round, pages)
        )
        jax.debug.callback(self.note, round.position, logits[:, -round.length :])
        return self.oracle.draft(round, pages)


@pytest.mark.parametrize(
    ("name", "target"),
    some(
        [
            ("mtp_dense", "qwen3_5_text"),
            ("mtp_glm", "glm4_moe_lite"),
            ("dflash", "qwen3_moe"),
            ("dflash2", "qwen3_moe"),
        ],
        ("mtp_dense", "qwen3_5_text"),
    ),
)
def test_a_drafter_has_the_logits_of_an_uncached_run_after_chunks_rejections_and_a_prompt_cache_hit(
    name, target, quick_compiles
):
    engine = Engine.load(GOLDEN / target, cache="f32", page_size=16, dtype="float32", route="reference", chunk=23)
    model, noted = engine.model, {}
    drafter = load_drafter(name.partition("_")[0], GOLDEN / "drafters" / name, model.name, model.config, "float32")
    prompt, answers = PROMPTS[1], engine.generate(PROMPTS, 24, ignore_end=True)
    watched = Watched(drafter, Oracle(answers, WRONG), lambda at, logits: noted.update({int(at[0]): logits[0]}))
    engine = engine.replace(spec=watched, draft_len=3)
    # These leave the same first two pages, but before different tokens. What MTP stores depends on the next token.
    for earlier in ([*prompt[:32], prompt[32] ^ 1], prompt[:33]):
        engine.generate([earlier], 1)
    [answer] = engine.generate([prompt], 24, ignore_end=True)
    jax.effects_barrier()
    assert (answer, answer.cached_tokens) == (answers[1], 32)
    ids = np.array([answer.prompt_ids + answer.ids])
    position = 54  # The anchor after rounds that kept none, some and all of their drafts.
    _, logits = drafted(model.decoder, drafter, ids[:, :position], ids[:, position], 3)
    np.testing.assert_allclose(noted[position], logits[0], atol=5e-5)


@pytest.mark.parametrize(
    ("history", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5, 6]),
        ([7, 1, 2, 3, 3, 3, 3, 1, 2, 4, 4, 4, 7, 1, 2], [3, 3, 3, 3]),
        ([1, 2, 3, 3, 3, 1, 2, 4, 4, 4, 4, 1, 2], [4, 4, 4, 4]),
        ([9, 1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([1, 2, 3, 4, 2], []),
        ([5], []),
    ],
    ids=["copy", "the longest", "the latest", "a period", "too short", "one token"],
)
def test_ngram_copies_what_followed_the_best_match(history, drafts):
    tokens, position = jnp.array([history + [-1] * (16 - len(history))]), jnp.array([len(history) - 1])
    given, _ = NGram().draft(Round(4, tokens[:, position[0]], position, *[None] * 4, lambda: tokens, None), ())
    assert given.tokens[0, : given.counts[0]].tolist() == drafts


@pytest.mark.parametrize("kind", KINDS)
def test_the_memory_plan_counts_a_drafters_weights_and_pages(kind, quick_compiles):
    engine = Engine.load("tiny_hybrid", cache="rk8v4", spec=kind, max_requests=2, max_tokens=256)
    state = jax.eval_shape(lambda: engine.speculation.layout.empty(engine.pages, 2))
    plan, without = (plan_memory("tiny_hybrid", cache="rk8v4", spec=spec, max_requests=2) for spec in (kind, None))

    def size(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    assert plan.weights == engine.memory.weights == size(engine.speculation.weights)
    assert (plan.page_bytes - without.page_bytes) * engine.pages == size(state[0])
    shorter = engine.replace(draft_len=1)
    assert shorter.drafter is engine.drafter and shorter.speculation.step is engine.speculation.step
    assert shorter.speculation.weights.drafter.structure is engine.speculation.weights.drafter.structure
    assert engine.replace(spec="none").draft_len is None
