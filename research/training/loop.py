"""Steps, saves and resumes. It knows nothing of what is learned."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from models.trained import Weights
from research.engine.device import Budget
from research.training.store import Store
from research.training.update import Loss, Recipe, State, compile_update


class Diverged(ArithmeticError):
    """A loss or a gradient is not finite."""


@dataclass(frozen=True)
class Task:
    loss: Loss
    batch: Callable[[int], Any]
    """The batch that follows so many steps. It must depend on nothing else, so that a resumed run sees the same."""
    held_out_loss: Callable[[Weights], float]
    prepare: Callable[[], None] = lambda: None
    """Slow work on the data, done once the step is known to fit and the folder is claimed.

    Before it, `batch` need only give the right shapes.
    """


@dataclass(frozen=True)
class Progress:
    step: int
    """The steps that are done."""
    resumed_step: int
    """The save that this call began from, or 0."""
    seconds: float = 0.0
    """In this call's steps, without compiling, scoring and saving."""
    loss: float | None = None
    """Of the last batch, if this call has run one."""
    held_out_loss: float | None = None
    """Only at a save."""
    held_out_agreement: float | None = None
    """Beside a drafter's held-out loss: how often its first draft is the target's likeliest token."""


def train(
    task: Task,
    weights: Weights,
    recipe: Recipe,
    store: Store,
    budget: Budget,
    save_every: int,
    report: Callable[[Progress], None],
) -> Progress:
    """Runs to `recipe.steps` from the store's save, or else from `weights`, whose arrays are used up either way.

    `report` is called once before the first step, and after each step.
    """
    store.saved_step()  # Refuses another run's folder before the wait for the compiler.
    update = compile_update(task.loss, recipe, weights, task.batch(0), budget)
    with store.claim() as first:
        task.prepare()
        state = _start(weights, store, first)
        saved, seconds = first, 0.0
        progress = Progress(first, first, held_out_loss=task.held_out_loss(state.weights) if first else None)
        report(progress)
        for step in range(first + 1, recipe.steps + 1):
            began = time.perf_counter()
            state, loss, finite = update(state, step - 1, task.batch(step - 1))
            if not finite:
                raise _diverged("the loss or its gradient", step, saved, store)
            seconds, held_out = seconds + time.perf_counter() - began, None
            if step % save_every == 0 or step == recipe.steps:
                # The step's own loss is of the weights before it, and says nothing of those to be saved.
                if not math.isfinite(held_out := task.held_out_loss(state.weights)):
                    raise _diverged("the held-out loss", step, saved, store)
                store.save(saved := step, state)
            report(progress := Progress(step, first, seconds, float(loss), held_out))
    return progress


def _start(weights: Weights, store: Store, step: int) -> State:
    if not step:
        return State(weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights))
    for weight in weights.values():
        weight.delete()  # Makes room for the saved ones. Its shape stays.
    return store.restore(step, weights)


def _diverged(what: str, step: int, saved: int, store: Store) -> Diverged:
    kept = f"{str(store.folder)!r} keeps the save of step {saved}" if saved else "nothing was saved"
    return Diverged(f"{what} is not finite at step {step}, and {kept}; try a lower train.learning_rate")
