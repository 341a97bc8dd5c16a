"""Prompts cut from a text, and the target's continuations of them, which a run keeps in its folder."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.sampling import Sampling, require_count
from research.training.windows import random_state

_WAVES = 4
"""Of requests, between two reports."""


@dataclass(frozen=True)
class Continuations:
    prompts: int
    """To train on."""
    held_out: int
    window: int
    """The tokens of a prompt."""
    new_tokens: int
    temperature: float = 0.0

    def __post_init__(self) -> None:
        for name, count in {"train.prompts": self.prompts, "data.windows": self.held_out}.items():
            require_count(name, count)
        require_count("data.window", self.window)
        require_count("max_new_tokens", self.new_tokens, least=2)
        Sampling(self.temperature)

    @property
    def shape(self) -> tuple[int, int]:
        """Of all the sequences, of which the held-out ones come first."""
        return self.held_out + self.prompts, self.window + self.new_tokens

    def cut(self, ids: Int[np.ndarray, " tokens"], seed: int) -> Int[np.ndarray, "sequences window"]:
        """The text's first windows are held out. The others begin at distinct places after them, and may overlap."""
        first = self.held_out * self.window
        if (places := len(ids) - self.window + 1 - first) < self.prompts:
            raise InputError(
                f"the text has {len(ids)} tokens, too few for {self.held_out} held-out prompts and {self.prompts} "
                f"others, each of {self.window}; use a longer text, or a smaller train.prompts, data.windows or "
                "data.window"
            )
        starts = first + random_state(seed).choice(places, self.prompts, replace=False)
        return ids[np.append(np.arange(0, first, self.window), starts)[:, None] + np.arange(self.window)]

    def generate(
        self, engine: Engine, prompts: Int[np.ndarray, "sequences window"], seed: int, report: Callable[[int], None]
    ) -> Int[np.ndarray, "sequences tokens"]:
        """Past any end token. `report` is given the number of sequences that are done."""
        answers, wave = [], _WAVES * engine.max_requests
        seeds = random_state(seed, 0, 0).randint(2**31 - 1, size=len(prompts)).tolist()  # Equal prompts part ways.
        for start in range(0, len(prompts), wave):
            report(start)
            some, their_seeds = prompts[start : start + wave].tolist(), seeds[start : start + wave]
            done = engine.generate(
                some, self.new_tokens, temperature=self.temperature, seed=their_seeds, ignore_end=True
            )
            answers += [np.asarray(answer.ids, np.int32) for answer in done]
        report(len(prompts))
        engine.free_pool()
        return np.hstack([prompts, answers], dtype=np.int32)
