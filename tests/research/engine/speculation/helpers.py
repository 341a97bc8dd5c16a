"""Small targets with their plain answers, and a drafter that knows those."""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from models.drafters import Drafter, Drafts
from research import Engine

GOLDEN = Path(__file__).parents[3] / "golden"
CASES = {
    "dense": ("qwen3_sliding", "int4"),
    "moe": ("qwen3_moe", "int8"),
    "hybrid": ("qwen3_5_text", "rot4"),
    "mla": ("glm4_moe_lite", "bf16"),
}
RNG = np.random.default_rng(0)
PROMPTS = [[first, *RNG.integers(64, size=length).tolist()] for first, length in enumerate((15, 40))]
NEW = 40


@functools.cache
def plain(case):
    """An engine, and its answers."""
    folder, cache = CASES[case]
    options = {"page_size": 16, "dtype": "float32", "route": "reference", "max_tokens": 160, "chunk": 64}
    engine = Engine.load(GOLDEN / folder, cache=cache, max_requests=2, **options)
    return engine, engine.generate(PROMPTS, NEW, ignore_end=True)


class Oracle(Drafter):
    """Knows each answer by its prompt's first token, and is wrong at the given positions."""

    def __init__(self, answers, wrong=()):
        texts = np.zeros((len(answers), 128), np.int32)
        for text, answer in zip(texts, answers, strict=True):
            text[: len(answer.prompt_ids + answer.ids)] = answer.prompt_ids + answer.ids
        texts[:, list(wrong)] ^= 1
        self.texts = nnx.Param(jnp.asarray(texts))

    def draft(self, round, pages):
        positions = round.position[:, None] + 1 + jnp.arange(round.length)
        return Drafts(self.texts[round.history()[:, :1], positions]), pages


WRONG = (17, 19, 22, 26, 31, 42, 43, 46, 50, 70)
