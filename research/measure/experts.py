"""How many routed experts a decode step touches. A step of its own counts them, so the timed one does no more work."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from models.feed_forwards import Moe
from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.batch import StepBatch
from research.engine.step import Outputs, State, Step, Weights, make_step


class ExpertCounter:
    """Runs in the place of an engine's step."""

    def __init__(self, engine: Engine) -> None:
        self._plain: Step = engine.step
        steps = engine.settings.steps_per_dispatch
        self._counting = make_step(engine.mixers, engine.model.end_tokens, engine.matmul, steps, count_experts=True)
        self._counts: dict[int, list[int]] = {}  # By the step's sequences.

    def __call__(self, weights: Weights, state: State, batch: StepBatch) -> tuple[Outputs, State]:
        if batch.tokens.shape[1] > 1:
            return self._plain(weights, state, batch)
        outputs, state = self._counting(weights, state, batch)
        self._counts.setdefault(int(np.count_nonzero(batch.spans.rows)), []).extend(map(int, outputs.experts))
        return outputs, state

    @property
    def mean(self) -> float:
        """Over the MoE layers, and the decode steps that had the most sequences."""
        return float(np.mean(self._counts[max(self._counts)]))


def experts_kernel(engine: Engine, rows: int) -> str | None:
    """What multiplies by the experts in a step of this many rows. None without experts."""
    names = set()
    for moe in (layer.feed_forward for layer in engine.model.decoder.layers):
        if isinstance(moe, Moe):
            shapes = (rows, engine.model.config.hidden), (rows, moe.config.top)
            x, chosen = cast(list[Any], [jax.ShapeDtypeStruct(shape, engine.dtype) for shape in shapes])
            names.add(engine.matmul.experts_kernel(x, moe.down.get_value(), chosen))
    return "+".join(sorted(names)) or None


def has_experts(engine: Engine) -> bool:
    return engine.model.config.has_experts


def served_experts(engine: Engine, prompts: Sequence[int], new_tokens: int, seed: int = 0) -> float | None:
    """The experts per MoE layer in the greedy answers to random prompts of these lengths. None without experts."""
    if not has_experts(engine):
        return None
    if new_tokens < 2:
        raise InputError(f"an answer of {new_tokens} token has no decode step to count experts in; give 2 or more")
    engine.free_pool()
    twin, rng = engine.replace(), np.random.default_rng(seed)
    twin.step = counter = ExpertCounter(engine)
    twin.generate([rng.integers(engine.model.config.vocab, size=n) for n in prompts], new_tokens, ignore_end=True)
    twin.free_pool()
    return counter.mean
