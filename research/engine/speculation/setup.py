"""From an engine's settings to its drafter, and to all that runs differently with one."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self

import jax

from models import Model, ModelConfig
from models.drafters import Drafter
from models.drafters.load import empty_drafter, load_drafter
from models.quantized.packing import Packing
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import Matmul
from research.engine.paged import Mixer
from research.engine.settings import Settings
from research.engine.speculation.length import AutoLength, DraftLength
from research.engine.speculation.scheduler import RoundScheduler
from research.engine.speculation.step import DraftingStep
from research.engine.states import Layout, empty_pool
from research.engine.step import Flat, State, Weights, for_device


def planned_drafter(
    settings: Settings, target: str, config: ModelConfig, dtype: str, packing: Packing | None = None
) -> Drafter | None:
    """It may have shapes in place of weights. One that does not match the target is refused."""
    if (drafter := settings.spec) is None:
        return None
    if isinstance(drafter, str):
        drafter = empty_drafter(drafter, settings.spec_source, target, config, dtype, packing)
    drafter.check(config)
    if outside := [layer for layer in drafter.taps if layer not in range(len(config.layers))]:
        raise InputError(f"{drafter.name} reads layer {outside[0]}, but {target} has 0 to {len(config.layers) - 1}")
    return drafter


def loaded_drafter(settings: Settings, model: Model) -> Drafter | None:
    if not isinstance(settings.spec, str):
        return settings.spec
    return load_drafter(
        settings.spec, settings.spec_source, model.name, model.config, model.dtype, settings.seed, model.packing
    )


class Speculation:
    """What takes the place of an engine's step, weights, state and scheduler."""

    def __init__(
        self,
        drafter: Drafter,
        model: Model,
        weights: Weights,
        settings: Settings,
        mixers: Sequence[Mixer],
        matmul: Matmul,
    ) -> None:
        self.parts = DraftingStep(tuple(mixers), matmul, tuple(sorted(model.end_tokens)), tuple(drafter.taps))
        self.layout = settings.draft_layout(drafter, model.config, model.dtype)
        for layout, config in zip(self.layout.caches, drafter.attention, strict=True):
            self.parts.operations.attention.check(layout, config.heads)
        self.step = for_device(self.parts)
        self.weights = weights._replace(drafter=Flat.of(drafter))
        length = settings.draft_len_for(drafter)
        self.length = AutoLength() if isinstance(length, str) else DraftLength(length)
        self.scheduler = partial(RoundScheduler, self.length, lookahead=int(drafter.reads_following))

    def share_programs(self, other: Self) -> None:
        """Takes the rounds that the other has compiled, if they are the same."""
        if self.parts == other.parts:
            self.step = other.step
            leaves, structure = jax.tree.flatten(self.weights)
            if structure == (theirs := jax.tree.structure(other.weights)):
                self.weights = theirs.unflatten(leaves)  # Each dispatch compares it, which is quicker by identity.

    def empty_state(self, layouts: Iterable[Layout], pages: int, slots: int) -> State:
        pool, progress = self.layout.empty(pages, slots)
        return State.of([*(empty_pool(layout, pages, slots) for layout in layouts), pool], progress)
