import sys
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from models import PRESETS
from pallas_kernels import routes
from pallas_kernels.errors import InputError
from research import Engine
from research.engine.batch import LATEST, Span, pack
from research.engine.settings import Settings
from research.engine.step import State
from research.measure.quality import measure_baseline, measure_quality
from tests.own_kernel import blocks, example, gathered, product, recurrent
from tests.research.engine.test_gpu_step import gpu_step, shapes_of

pytestmark = pytest.mark.usefixtures("quick_compiles")
PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [9, 8]]


def ids(engine):
    return [answer.ids for answer in engine.generate(PROMPTS, max_new_tokens=6, ignore_end=True)]


def test_attention_decodes_as_the_built_in_kernel_does_and_leaves_it_the_prompt(tiny_engine):
    plain = tiny_engine.replace(cache="bf16")
    right, negated = (plain.replace(kernels={"attention": f}) for f in (gathered(), gathered("jax.vmap", "-jax.vmap")))
    wanted, wrong = ids(plain), ids(negated)
    assert ids(right) == wanted != wrong
    assert [answer[0] for answer in wrong] == [answer[0] for answer in wanted]
    assert (right.kernel_name, right.prefill_kernel_name) == ("gathered", "xla_paged")
    assert right.replace(cache="int8").kernel_name == "xla_paged"
    assert right.replace(spec="ngram").kernel_name == "gathered xla_paged"


@pytest.mark.exhaustive
def test_the_pages_engine_runs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(gathered=gathered()))
    exec(blocks("python")[2])
    assert capsys.readouterr().out.startswith("gathered(precision=default) ")


@pytest.mark.exhaustive
@pytest.mark.parametrize("spec", [None, "ngram"])
def test_gdn_runs_in_a_hybrid(spec):
    plain = Engine.load("tiny_hybrid", dtype="float32", route="reference", max_tokens=256, spec=spec)
    right, wrong = (plain.replace(kernels={"gdn": partial(recurrent, gain=gain)}) for gain in (1.0, -9.0))
    assert ids(right) == ids(plain) != ids(wrong)
    assert [right.gdn_kernel_name(prefill) for prefill in (False, True)] == ["recurrent(gain=1.0)", "xla_gdn"]


@pytest.mark.exhaustive
def test_quality_is_measured_against_the_built_in_kernels(tiny_engine):
    engine = tiny_engine.replace(kernels={"matmul": partial(product, gain=0.0)})
    assert measure_quality(engine, measure_baseline(engine, np.arange(16)[None])).kl > 0.01


def test_a_gdn_kernel_for_a_model_without_gdn_is_refused(tiny_engine):
    with pytest.raises(InputError, match="no GDN layer for recurrent"):
        tiny_engine.replace(kernels={"gdn": recurrent})


@pytest.mark.exhaustive
@pytest.mark.lowering
def test_the_tutorials_kernel_lowers_within_a_gpus_step(monkeypatch):
    monkeypatch.setattr(routes, "on_hopper", lambda: True)
    settings = Settings("bf16", route="hopper", kernels={"attention": partial(example("tutorial"), step=4)})
    config, pages = PRESETS["llama31_8b"].config, 2048
    state = jax.eval_shape(lambda: State.empty(settings.layouts(config, "bfloat16"), pages, slots=1))
    batch = pack([Span([LATEST], 131071, np.arange(pages), 0)], 1, pages)
    traced = gpu_step(settings.mixers(config), monkeypatch).trace(shapes_of("llama31_8b"), state, batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "x8x16x4x128xf32" in text and text.count("tf.aliasing_output") == len(jax.tree.leaves(state))
