import jax
import numpy as np
import pytest
from flax import nnx

from models import PRESETS, Decoder, ModelConfig, load_config
from models.config import AttentionConfig, LayerConfig, MoeConfig
from models.presets import Preset
from models.rope import Rope
from models.trained import weights_of, with_weights
from research.text import Text
from research.training import Recipe, pretrain
from research.training.next_token import next_token_losses
from research.training.windows import Windows


def test_each_pass_takes_every_window_once_but_none_that_is_held_out():
    windows = Windows(np.arange(47), window=4, held_out=2, batch=2, seed=2**40)
    assert windows.held_out.ravel().tolist() == list(range(8))
    first, second = np.concatenate([windows.batch(step) for step in range(9)]).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(8, 44))
    assert first != second
    assert not np.array_equal(windows.batch(0), Windows(np.arange(47), 4, 2, 2, seed=0).batch(0))


def test_the_imbalance_is_one_for_even_scores_and_its_gradient_evens_a_skewed_load():
    layer = LayerConfig(AttentionConfig(1, 1, 8, Rope(1e3)), MoeConfig(4, 2, 4))
    shape = nnx.eval_shape(lambda: Decoder(ModelConfig("", 4, 8, (layer,), 1e-6, True, 8), np.float32, nnx.Rngs(0)))
    weights = {name: np.full(like.shape, 0.1, np.float32) for name, like in weights_of(shape).items()}

    @jax.jit
    @jax.value_and_grad
    def imbalance(router):
        decoder = with_weights(shape, weights | {"layers.0.feed_forward.router.weight": router})
        return next_token_losses(decoder, np.arange(4)[None])[1]

    assert imbalance(np.zeros((4, 8), np.float32))[0] == pytest.approx(1)
    value, gradient = imbalance(np.repeat(np.float32([[1], [1], [0], [0]]), 8, axis=1))
    assert value == pytest.approx(2 / (1 + np.exp(-0.8)), rel=1e-3)  # A normed row is 0.1 in all 8 channels.
    assert np.sign(gradient[:, 0]).tolist() == [1, 1, -1, -1]


@pytest.mark.slow
def test_a_folder_of_version_1_resumes_to_the_loss_of_the_run_that_wrote_it(golden, monkeypatch, quick_compiles):
    """It has GDN, attention, MLA and experts, and stopped after two steps of four."""
    folder, _, _ = golden("trained_v1")
    monkeypatch.setitem(PRESETS, "renamed", Preset(load_config(folder)))
    text = Text("fox", "The quick brown fox jumps over the lazy dog. " * 4)
    end = pretrain("renamed", text, folder, Recipe(4, 0.02), batch=2, window=12, held_out_windows=3, save_every=2)
    assert (end.resumed_step, end.step) == (2, 4)
    assert end.held_out_loss == pytest.approx(5.87045, abs=1e-4)
