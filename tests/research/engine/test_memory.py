"""The memory plan, and what is set before JAX starts."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from models import PRESETS, Decoder
from pallas_kernels.attention.hopper import prefill
from pallas_kernels.errors import InputError
from research import Engine, plan_memory
from research.engine import DoesNotFit, device
from research.engine.batch import SLOTS, SPAN_ROWS, Span, pack
from research.engine.device import GIB, MIB, card_budget, claim_device, use_compilation_cache
from research.engine.memory import plan_pool, step_scratch
from research.engine.sampling import Sampling
from research.engine.settings import Settings
from research.engine.step import State

H100 = "81559MiB"
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def test_an_h100_holds_14_four_bit_sequences_of_131072_beside_llama31_8b():
    plan = plan_memory("llama31_8b", cache="rot4", memory=H100)
    assert (plan.weights, plan.page_bytes) == (2 * 8_030_261_248, 64 * 32 * 8 * 132)
    assert plan.sequences(131072) == 14
    assert plan.require([131072] * 14) == 14 * 2048
    assert plan_memory("llama31_8b", cache="fp16", memory=H100).sequences(131072) == 3


def test_a_refusal_gives_the_bytes_needed_and_the_largest_context_which_does_fit():
    plan = plan_memory("llama31_8b", memory="24GiB")
    largest, needed = plan.largest_context(2), plan.fixed + 2 * 16 * GIB
    with pytest.raises(DoesNotFit, match=f"need {needed:,} bytes.*24GiB.*fits is {largest:,} for each of 2"):
        plan.require([131072] * 2)
    assert plan.fixed + plan.require([largest] * 2) * plan.page_bytes <= plan.budget.usable < 24 * GIB
    with pytest.raises(DoesNotFit):
        plan.require([largest + 1] * 2)


def test_each_sequence_of_a_hybrid_takes_a_state_beside_its_pages():
    full, half = (plan_memory("qwen38_27b", cache="rk8v4", memory=H100, state_dtype=t) for t in ("float32", "float16"))
    assert full.page_bytes == 64 * 16 * 4 * 408
    assert full.sequence_bytes - half.sequence_bytes == 48 * 48 * 128 * 128 * 2
    count = full.sequences(1024)
    assert count < half.sequences(1024) < full.pages // 16
    assert full.require([1024] * count) == 16 * count
    with pytest.raises(DoesNotFit, match=f"GiB of states for max_requests={count + 1}, "):
        full.require([1024] * (count + 1))
    assert full.largest_context(count + 1) < 1024 <= full.largest_context(count)


def test_a_hybrid_gets_16_states_or_as_many_as_fit():
    def slots(**settings):
        plan, pages = plan_pool(PRESETS["tiny_hybrid"].config, "float32", Settings(**settings))
        assert pages <= plan.pages
        return plan.slots

    plan = plan_memory("tiny_hybrid", dtype="float32")
    tight = {"memory": (plan.fixed + plan.page_bytes + 5 * plan.sequence_bytes // 2) * 8 // 7, "max_tokens": 64}
    assert (slots(), slots(max_requests=40), slots(**tight)) == (16, 40, 3)
    with pytest.raises(DoesNotFit, match="max_requests=4"):
        slots(max_requests=4, **tight)


@pytest.mark.parametrize("preset", ["tiny_hybrid", "tiny_mla"])
def test_the_plan_counts_states_latent_pages_and_weights_of_both_types(preset):
    config, settings = PRESETS[preset].config, Settings("rot4", state_dtype="float16", max_requests=3)
    plan, _ = plan_pool(config, "bfloat16", settings)
    weights = nnx.eval_shape(lambda: Decoder(config, jnp.bfloat16, nnx.Rngs(0)))
    state = jax.eval_shape(lambda: State.empty(settings.layouts(config, "bfloat16"), 5, 3))
    sizes = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in (weights, state)]
    assert sizes == [plan.weights, 5 * plan.page_bytes + plan.states]


def test_a_model_with_no_attention_layer_is_refused():
    config = PRESETS["tiny_hybrid"].config
    with pytest.raises(InputError, match="all 3 layers are GDN"):
        plan_pool(replace(config, layers=config.layers[:3]), None, Settings())


def test_planning_and_refusing_do_not_start_jax():
    script = """
import pytest
from jax._src.xla_bridge import backends_are_initialized
from pallas_kernels.formats.builtin import NAMED
from research import Engine, plan_memory

for cache in NAMED:
    assert plan_memory("qwen3_8b", cache=cache, memory="24GiB").sequences(4096) > 0
assert plan_memory("qwen38_27b", weights="ternary", spec="mtp", memory="32GiB").sequences(4096) > 0
with pytest.raises(ValueError, match="largest context that fits is 0"):
    Engine.load("qwen3_14b", memory="24GiB")
with pytest.raises(ValueError, match="this computer allows"):
    Engine.load("qwen3_14b", max_tokens=10**9)
assert not backends_are_initialized()
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], env=environment, check=True)


def test_the_plan_counts_the_bytes_that_the_engine_allocates(tiny_engine):
    def size(tree):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    engine = tiny_engine.replace(cache="rk8v4")
    plan, state = engine.memory, engine.empty_state(3)
    assert (plan.weights, 3 * plan.page_bytes, plan.states) == tuple(map(size, (engine.weights, *state[:2])))
    assert state.progress is None


@pytest.mark.parametrize(("spans", "width"), [(SLOTS, 1), (32, SPAN_ROWS)], ids=["decode", "prefill"])
def test_scratch_bounds_what_xla_needs_for_the_largest_steps(tiny_engine, spans, width):
    engine = tiny_engine
    batch = pack([Span([1] * width, 0, np.arange(1), 0, Sampling(1.0, top_p=0.5))] * spans, width, engine.table_pages)
    step = jax.jit(engine.step, donate_argnums=1).lower(engine.weights, engine.empty_state(engine.pages), batch)
    used = step.compile().memory_analysis()
    scratch = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    assert 0 < scratch <= step_scratch(engine.model.config, 512, engine.page_size)


def test_scratch_counts_the_rows_that_pad_a_small_chunk():
    config = replace(PRESETS["llama2_7b"].config, vocab=256)  # So that the layers, not the logits, set the bound.
    assert pack([Span([1], 0, np.arange(1))], prefill.WIDTH, 1).tokens.size == 512
    assert step_scratch(config, 16, 64) == step_scratch(config, 512, 64) < step_scratch(config, 513, 64)


def test_scratch_counts_the_blocks_that_prefill_widens_ahead():
    packed, plain = (plan_memory("llama31_8b", cache=cache, memory=H100, chunk=4096) for cache in ("int8", "bf16"))
    assert packed.scratch - plain.scratch == 128 * MIB


def test_memory_sizes_the_pool_unless_max_tokens_does(tiny_engine):
    engine = tiny_engine.replace(memory="128MiB", max_tokens=None)
    plan = engine.memory
    assert 0 <= 112 * MIB - plan.fixed - engine.max_tokens * engine.kv_bytes_per_token < plan.page_bytes
    assert engine.replace(max_tokens=100).max_tokens == 112
    with pytest.raises(DoesNotFit, match=f"fits is {engine.max_tokens:,}$"):
        engine.replace(max_tokens=engine.max_tokens + 1)


def test_what_does_not_fit_is_refused_before_weights_are_read(write_checkpoint, tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(DoesNotFit, match="memory=1MiB"):
        Engine.load(tmp_path, memory="1MiB")


def test_sizes_have_several_spellings():
    assert {card_budget(size).usable for size in ("24GiB", " 24 gib", "24576MiB", "24.0GiB", 24 * GIB)} == {21.5 * GIB}
    assert card_budget("24GB").usable == 24 * 10**9 - 2.5 * GIB


@pytest.mark.parametrize("size", ["24", "GiB", "-1GiB", "0GiB", "24 gigs", "1,5GiB", 0, 2.5, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InputError, match=r"memory cannot be.*24GiB"):
        card_budget(size)


@pytest.fixture
def card(tmp_path, monkeypatch):
    """`card(used)` makes this a process that has not started JAX, beside an H100 with so many MiB in use."""
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(device, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(device, "_may_use_gpu", lambda: True)

    def install(used=0):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f'#!/bin/sh\n[ "$1" = --id=0 ] && echo "NVIDIA H100, 81559, {used}, {81090 - used}"\n')
        tool.chmod(0o755)
        device._claim_card.cache_clear()

    yield install
    device._claim_card.cache_clear()


@pytest.mark.parametrize("used", [0, 30_000])
def test_jax_is_given_what_is_free_of_the_card(card, used):
    card(used)
    budget = claim_device()
    assert budget.usable == card_budget(H100).usable - used * MIB
    assert float(os.environ[FRACTION]) * 81090 * MIB == pytest.approx(budget.usable, rel=1e-4)
    assert claim_device() == budget


@pytest.mark.parametrize(("short", "kept"), [(4 * MIB, True), (-4 * MIB, True), (None, True), (GIB, False)])
def test_the_budget_is_the_same_once_jax_has_started_unless_jax_got_less(card, monkeypatch, short, kept):
    card(used=500)
    before = claim_device()
    stats = None if short is None else {"bytes_limit": before.usable - short}
    gpu = SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=lambda: stats)
    monkeypatch.setattr(device, "backends_are_initialized", lambda: True)
    monkeypatch.setattr(jax, "devices", lambda: [gpu])
    assert claim_device().usable == (before.usable if kept else before.usable - short)


def test_a_refusal_says_what_other_processes_hold(card):
    card(used=70 * 1024)
    with pytest.raises(DoesNotFit, match=r"H100, of which other processes hold 70\.0 GiB, allows"):
        plan_memory("llama31_8b").require([1])


def test_a_budget_above_the_real_card_fills_the_card(card):
    card(used=1000)
    plan, pages = plan_pool(PRESETS["llama31_8b"].config, None, Settings(memory="80GiB"))
    assert (plan.budget.name, pages) == ("the NVIDIA H100", plan_memory("llama31_8b").pages)


@pytest.mark.parametrize("variable", [FRACTION, "XLA_CLIENT_MEM_FRACTION"])
def test_the_users_memory_fraction_stands_and_limits_the_plan(card, variable):
    card()
    os.environ[variable] = ".5"
    with pytest.raises(DoesNotFit, match=f"{variable}=.5 allows {81090 * MIB // 2:,}"):
        plan_memory("llama31_8b", cache="rot4").require([131072] * 14)
    assert {name: value for name, value in os.environ.items() if "FRACTION" in name} == {variable: ".5"}


def test_a_card_that_cannot_be_queried_leaves_jax_as_it_is(card):
    card()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert claim_device().gpu == (jax.default_backend() == "gpu")
    assert FRACTION not in os.environ


@pytest.mark.parametrize(
    ("home", "settings", "expected"),
    [
        ("cache", {}, "cache/decodelab/jax"),
        ("cache", {"jax_compilation_cache_dir": "theirs"}, None),
        ("cache", {"jax_enable_compilation_cache": False}, None),
        ("file/cache", {}, None),
    ],
    ids=["default", "the user's folder", "turned off", "cannot be written"],
)
def test_the_compilation_cache_is_on_unless_the_user_or_the_disk_says_otherwise(
    tmp_path, monkeypatch, home, settings, expected
):
    class Config(dict):
        values = {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True} | settings
        update = dict.__setitem__

    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
    with monkeypatch.context() as patch:
        patch.setattr(jax, "config", updates := Config())
        use_compilation_cache()
    assert updates == ({"jax_compilation_cache_dir": str(tmp_path / expected)} if expected else {})


@pytest.mark.parametrize(("method", "name"), [("sequences", "context"), ("largest_context", "sequences")])
def test_a_plan_refuses_a_count_of_zero(method, name):
    with pytest.raises(InputError, match=f"{name} must be a whole number, 1 or more"):
        getattr(plan_memory("tiny", memory="24GiB"), method)(0)
