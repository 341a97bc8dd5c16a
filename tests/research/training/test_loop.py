"""The loop, on a loss that compiles at once."""

import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from pallas_kernels.errors import InputError
from research.engine import DoesNotFit
from research.engine.device import Budget
from research.training import Diverged, Recipe
from research.training.loop import Task, train
from research.training.store import Store

RECIPE = Recipe(6, 0.1, warmup_fraction=0.4)


def target(step):
    return np.random.default_rng(step).normal(size=(2, 3)).astype(np.float32) * (0.1 if step % 2 else 3)


def loss(weights, batch):
    return (jnp.sum((weights["matrix"] + weights["vector"] - batch) ** 2) / 2,) * 2


TASK = Task(loss, target, lambda weights: float(weights["vector"].sum()))


def run(folder, task=TASK, usable=2**30, settings=None):
    weights = {"matrix": jnp.full((2, 3), 0.5, jnp.float32), "vector": jnp.full(3, -0.5, jnp.float32)}
    store = Store(folder, {"model": "toy"}, settings or {"seed": 0}, {"notes.txt": "é"})
    return train(task, weights, RECIPE, store, Budget("the card", usable, False), 2, lambda progress: None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder)
    return folder


def test_the_steps_are_clipped_adamw_with_warm_up_and_cosine_decay(finished):
    weights, first, second = np.repeat([[0.5], [0.5], [-0.5]], 3, axis=1), 0, 0
    rates = [0.1 / 3, 0.2 / 3, *(0.01 + 0.09 * (1 + np.cos(np.pi * np.arange(4) / 4)) / 2)]
    for step, rate in enumerate(rates):
        error = weights[:2] + weights[2] - target(step)
        gradient = np.vstack([error, error.sum(axis=0)])
        gradient /= max(np.linalg.norm(gradient), 1)
        first, second = 0.9 * first + 0.1 * gradient, 0.95 * second + 0.05 * gradient**2
        change = first / (1 - 0.9 ** (step + 1)) / (np.sqrt(second / (1 - 0.95 ** (step + 1))) + 1e-8)
        weights = weights - rate * (change + 0.1 * weights * [[1], [1], [0]])
    saved = load_file(finished / "step-6" / "weights.safetensors")
    np.testing.assert_allclose(np.vstack([saved["matrix"], saved["vector"]]), weights, atol=1e-5)


@pytest.mark.parametrize(("killed", "resumed"), [(2, 0), (4, 2)])
def test_a_kill_inside_a_save_resumes_from_the_one_before(finished, tmp_path, monkeypatch, killed, resumed):
    commit = Store._commit

    def die(store, step):
        if step == killed:
            (tmp_path / f"step-{step}" / "weights.safetensors").write_bytes(b"half")
            raise KeyboardInterrupt
        commit(store, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "_commit", die)
        run(tmp_path)
    assert run(tmp_path).resumed_step == resumed
    name = "step-6/weights.safetensors"
    assert (tmp_path / name).read_bytes() == (finished / name).read_bytes()
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-6"]


def test_a_finished_run_is_left_as_it_is_and_another_run_is_refused(finished):
    before = contents(finished)
    assert (run(finished).resumed_step, contents(finished)) == (6, before)
    with pytest.raises(InputError, match="another run: its seed is 0, not 1"):
        run(finished, settings={"seed": 1})
    with pytest.raises(InputError, match="another run: its model differs"):
        Store(finished, {"model": "other"}, {"seed": 0}, {}).saved_step()
    assert contents(finished) == before


@pytest.mark.parametrize("name", ["thesis.txt", "config.json"])
def test_a_folder_of_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="no training run wrote"):
        run(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Store(tmp_path, {}, {}, {}).claim(), pytest.raises(InputError, match="another process"):
        run(tmp_path)


def test_a_damaged_optimizer_state_is_named(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "copy")
    shutil.rmtree(folder / "step-6" / "optimizer")
    with pytest.raises(InputError, match=r"cannot resume.*optimizer"):
        run(folder)


def test_a_loss_that_is_not_finite_keeps_the_last_good_save(tmp_path):
    spoiled = dataclasses.replace(TASK, batch=lambda step: target(step) * (np.nan if step == 2 else 1))
    with pytest.raises(Diverged, match=r"gradient is not finite at step 3.*save of step 2"):
        run(tmp_path, spoiled)
    before, scores = contents(tmp_path), iter([1.0, np.inf])
    with pytest.raises(Diverged, match=r"held-out loss is not finite at step 4.*save of step 2"):
        run(tmp_path, dataclasses.replace(TASK, held_out_loss=lambda weights: next(scores)))
    assert contents(tmp_path) == before


def test_a_step_that_does_not_fit_is_refused_and_writes_nothing(tmp_path):
    with pytest.raises(DoesNotFit, match="the card allows 100;"):
        run(tmp_path / "run", usable=100)
    assert not (tmp_path / "run").exists()
