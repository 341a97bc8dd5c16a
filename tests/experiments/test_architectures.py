"""The experiments on hybrid, MoE and MLA models."""

from pathlib import Path

import jax
import pytest

from experiments.engines import describe, load_engine
from experiments.jobs import plan
from models import load_config, load_model
from pallas_kernels.errors import InputError
from research import Engine
from research.measure import roofline
from research.measure.attention import replay_error
from research.measure.capture import Capture, capture
from research.measure.work import prefill_flops, state_traffic_bytes, step_flops

HYBRID, MLA = (Path(__file__).parents[1] / "golden" / case for case in ("qwen3_5_moe_text", "glm4_moe_lite"))
"""The hybrid has one layer of GDN, with 6 matrices of 8 by 12 and 104 channels, and one of attention."""


@pytest.fixture(autouse=True)
def quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_the_states_follow_the_config_and_the_workload():
    options = [f"model.source={HYBRID}", "model.state_dtype=float16", "cache=f32", "route=reference"]
    [job] = plan(["experiment=prefill", *options, "closing_call=false"])
    engine = load_engine(job.config, [9] * 20, [100])
    row, state = describe(engine), engine.empty_state(1).pools[0]
    assert (engine.max_requests, state.matrix.dtype) == (20, "float16")
    assert row["state_bytes_per_sequence"] == sum(x.nbytes for x in state)
    assert (row["state_dtype"], row["gdn_kernel"], row["closing_call"]) == ("float16", "xla_gdn", False)
    assert state_traffic_bytes(engine, 1) == 2 * 6 * 8 * 12 * 2 + 4 * 104 * jax.numpy.dtype(engine.dtype).itemsize


def test_one_prompt_is_given_one_state():
    [job] = plan(["experiment=generate", f"model.source={HYBRID}", "route=reference"])
    assert load_engine(job.config).max_requests == 1


def test_a_dense_model_has_a_state_of_no_bytes_and_no_type(tiny_engine):
    columns = "weights_origin weights route kernel profile dtype kv_bytes_per_token matmul_kernel"
    row = describe(tiny_engine)
    assert row.pop("state_bytes_per_sequence") == 0
    assert list(row) == columns.split()


def test_mla_attends_with_whole_keys_and_mixes_latents():
    engine, mla = Engine.load(MLA, dtype="float32", route="reference"), load_config(MLA).layers[0].mixer
    per_key = 2 * 2 * mla.heads * (2 * mla.latent + mla.rotary_dim)
    assert step_flops(engine, [11]) - step_flops(engine, [10]) == per_key
    assert prefill_flops(engine, 3) - 2 * prefill_flops(engine, 2) + prefill_flops(engine, 1) == per_key


def test_capacity_names_the_state_of_a_hybrid_only(decodelab):
    options = ["model.dtype=bfloat16", "memory=81559MiB", "context=1024"]
    rows = decodelab("-m", "experiment=capacity", "model=qwen38_27b,glm47_flash", *options).rows
    assert list(rows["kv_bytes_per_token"]) == [16 * 4 * 1024, 47 * 1152]
    assert list(rows["state_bytes_per_sequence"] > 0) == [True, False]


def test_attention_times_a_latent_cache(decodelab, monkeypatch):
    monkeypatch.setattr(roofline, "roofline_fraction", lambda *_, **__: 1.0)  # Measuring the ceilings takes seconds.
    [row] = decodelab("experiment=attention", "model=tiny_mla", "context=40").rows.to_dict("records")
    assert (row["head_dim"], row["latent"], row["bytes"], row["flops"]) == (192, 128, 40 * 384, 2 * 40 * 4 * 320)
    assert row["relative_error"] < 1e-2


def test_a_capture_takes_a_hybrids_attention_layers_and_mlas_latents(tmp_path):
    hybrid, ids = load_model(HYBRID, "float32"), list(range(20))
    assert capture(hybrid, ids).layers == (1,)
    with pytest.raises(InputError, match=r"layer 0 is GDN.*choose from \[1\]"):
        capture(hybrid, ids, [0, 1])
    capture(load_model(MLA, "float32"), ids, [0]).save(tmp_path / "mla")
    loaded = Capture.load(tmp_path / "mla")
    [error] = replay_error(loaded, "bf16")
    assert loaded.latent == load_config(MLA).layers[0].mixer.latent
    assert error.quantization_error < 1e-12 < error.relative_error < 5e-3
