import hashlib

import pytest
from omegaconf import OmegaConf

from experiments import compare
from pallas_kernels.attention import Attention
from pallas_kernels.formats import FORMATS
from research import Engine
from research.measure.quality import measure_baseline, measure_quality
from research.text import read_text

EVERY_ROW = "schema experiment model weights_origin cache page_size route kernel device status seed commit jax_version"


def test_compare_writes_rows_a_table_a_plot_and_its_configs(decodelab):
    run = decodelab("cache=int4", "cache.page_size=16")
    rows = run.rows
    assert run.status == 0
    assert rows[EVERY_ROW.split()].notna().all(axis=None)
    assert rows["error"].isna().all()
    assert list(rows["cache"]) == ["bf16", "int4"]
    assert list(rows["kv_bytes_per_token"]) == [2 * 2 * 256, 2 * 2 * 68]
    assert 0 < 100 * rows["kl"][0] < rows["kl"][1]
    assert set(rows["data_sha256"]) == {read_text().sha256}
    assert set(rows["weights_origin"]) == {"random"}
    assert "us_per_call" not in rows
    assert f"{rows['perplexity'][1]:.3f}" in run.stdout
    assert "The weights are random" in run.stdout
    assert (run.out / "compare.png").read_bytes().startswith(b"\x89PNG")
    saved = OmegaConf.load(run.out / "jobs" / rows["job"][1] / "config.yaml")
    assert (saved.cache.name, saved.cache.page_size, saved.data.window) == ("int4", 16, 32)


@pytest.mark.exhaustive
def test_compare_gives_each_formats_time_beside_bf16s_where_kernels_run(decodelab, monkeypatch):
    monkeypatch.setattr(compare, "resolve_route", lambda route: "hopper")
    rows = decodelab("cache=fp8", "lengths=2x64").rows
    assert list(rows["cache"]) == ["bf16", "fp8"]
    assert (rows["us_per_call"] > 0).all()
    assert rows["bytes"][1] < rows["bytes"][0]
    assert rows["kl"][1] > rows["kl"][0]


def test_perplexity_scores_the_first_windows_of_a_file_and_names_the_real_source(
    decodelab, tiny_checkpoint, tiny_engine, tmp_path
):
    content = "Une ligne, déjà.\nAnd another one.\n" * 4
    (tmp_path / "é (1).txt").write_bytes(content.replace("\n", "\r\n").encode("utf-16"))
    source = ["model=smollm2_135m", f"model.source={tiny_checkpoint}"]
    run = decodelab("experiment=perplexity", *source, "cache=rot4", "cache.page_size=16", "data.path=é (1).txt")
    [row] = run.rows.to_dict("records")

    ids, engine = tiny_engine.tokenizer.encode(content), tiny_engine.replace(cache="rot4")
    expected = measure_quality(engine, measure_baseline(engine, [ids[:32], ids[32:64]]))
    assert (row["perplexity"], row["kl"]) == pytest.approx((expected.perplexity, expected.kl), rel=1e-9)
    assert (row["model"], row["weights_origin"]) == (str(tiny_checkpoint), "checkpoint")
    assert row["data_sha256"] == hashlib.sha256(content.encode()).hexdigest()


def test_jobs_on_other_weights_do_not_share_a_baseline(decodelab):
    rows = decodelab("-m", "experiment=perplexity", "cache=f32", "seed=1,2").rows
    assert rows["baseline_perplexity"][0] != rows["baseline_perplexity"][1]


def test_generate_gives_the_engines_answer(decodelab, tiny_checkpoint):
    options = ["max_new_tokens=6", "chat=true", "temperature=0.8", "top_k=20", "seed=3"]
    rows = decodelab("experiment=generate", f"model.source={tiny_checkpoint}", "prompt==1+1, or?", *options).rows
    engine = Engine.load(tiny_checkpoint, dtype="float32", route="reference")
    [answer] = engine.generate(["=1+1, or?"], 6, chat=True, temperature=0.8, top_k=20, seed=3)
    assert [int(token) for token in rows["ids"][0].split()] == answer.ids
    assert (rows["prompt"][0], rows["prompt_tokens"][0]) == ("=1+1, or?", len(answer.prompt_ids))


def test_attention_takes_the_models_shape_but_for_what_is_asked(decodelab):
    shape = ["model=qwen3_14b", "attention.head_dim=64", "attention.rows=2", "attention.window=24"]
    run = decodelab("experiment=attention", *shape, "cache=int8", "lengths=[17,40]")
    [row] = run.rows.to_dict("records")
    assert [row[name] for name in ("heads", "kv_heads", "head_dim", "rows", "sliding_window")] == [40, 8, 64, 2, 24]
    assert (row["lengths"], row["batch"], row["route"]) == ("17 40", 2, "reference")
    assert row["relative_error"] < 1e-2
    assert "do not rank formats" in run.stdout


def test_a_capture_replays_without_its_model(decodelab, write_checkpoint, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    decodelab("experiment=attention", "model.source=model", "cache=rot4", "attention.capture=qkv.safetensors")
    folder.rename(tmp_path / "gone")
    rows = decodelab("experiment=attention", "cache=rot4", "attention.replay=qkv.safetensors").rows
    assert list(rows["layer"]) == [0, 1, 0, 1]
    assert set(zip(rows["model"], rows["weights_origin"], strict=True)) == {("model", "checkpoint")}
    assert list(rows["quantization_error"][:2]) == list(rows["quantization_error"][2:])
    assert rows["relative_error"].max() < 1e-2 < rows["quantization_error"].min()


def test_a_sweep_over_formats_and_page_sizes_writes_one_file(decodelab):
    run = decodelab("-m", "experiment=decode", "cache=bf16,rk8v4", "cache.page_size=16,64", "context=40", "batch=2")
    rows = run.rows
    assert run.status == 0
    assert list(run.out.rglob("*.csv")) == [run.out / "results.csv"]
    assert rows[["cache", "page_size"]].to_numpy().tolist() == [
        ["bf16", 16],
        ["bf16", 64],
        ["rk8v4", 16],
        ["rk8v4", 64],
    ]
    assert list(rows["kv_bytes"]) == [80 * 2 * 2 * FORMATS[name].bytes_per_token(64) for name in rows["cache"]]
    assert list(rows["tokens_per_s"]) == pytest.approx(list(2e3 / rows["ms_per_step"]))


def test_decode_refuses_a_batch_that_max_requests_would_cut(decodelab):
    assert "max_requests=2 cannot run 3" in decodelab("experiment=decode", "batch=3", "max_requests=2").stderr


@pytest.mark.exhaustive
def test_unpaged_times_both_steps_and_refuses_what_it_cannot_compare(decodelab):
    for wrong, cause in (
        ("batch=2", "one sequence, not 2"),
        ("cache=rot4", "choose cache=bf16"),
        ("model=glm47_flash", "no GDN, MLA"),
    ):
        assert cause in decodelab("experiment=unpaged", wrong).stderr
    paged, unpaged = decodelab("experiment=unpaged", "context=100").rows.to_dict("records")
    assert (paged["kernel"], unpaged["kernel"], paged["bytes"]) == ("xla_paged", "xla_unpaged", unpaged["bytes"])
    assert paged["time_over_unpaged"] == pytest.approx(paged["ms_per_step"] / unpaged["ms_per_step"])


@pytest.mark.exhaustive
def test_mixed_compares_filled_caches_and_mixed_limits_with_equal_ones(decodelab):
    run = decodelab("experiment=mixed", "context=256")
    rows = run.rows
    assert list(rows["workload"]) == ["mixed_filled", "equal_filled", "mixed_limits", "equal_limits"]
    assert list(rows["lengths"][:2]) == ["4 4 8 8 16 16 32 32 64 64 128 128 256 256", "14x72-73"]
    assert list(rows["kv_bytes"][:2]) == [1016 * 1024] * 2
    rates = rows["tokens_per_s"].to_numpy()
    assert list(rows["rate_over_equal"][::2]) == pytest.approx(rates[::2] / rates[1::2])
    assert "weights_origin=random" in run.stdout


@pytest.mark.exhaustive
def test_prefill_and_concurrency_double_up_to_their_sizes(decodelab):
    prefill = decodelab("experiment=prefill", "context=300").rows
    assert list(prefill["context"]) == [128, 256, 300]
    assert list(prefill["compile_s"] > 0) == [True, False, False]
    assert list(prefill["prompt_tokens_per_s"] * prefill["ttft_s"]) == pytest.approx([128, 256, 300])
    assert (prefill["matmul_fraction"] > 0).all()
    rows = decodelab("experiment=concurrency", "batch=3", "context=8", "max_new_tokens=4").rows[3:]
    assert list(rows["lengths"]) == ["1x8", "2x8", "3x8"]
    assert (rows[["tokens_per_s", "ms_per_step", "ttft_s", "roofline_fraction"]] > 0).all(axis=None)
    assert set(rows["weights_origin"]) == {"random"}


@pytest.mark.parametrize(("experiment", "kernel"), [("perplexity", "wide"), ("prefill", "wide"), ("decode", "narrow")])
def test_a_row_names_the_kernel_that_ran(decodelab, monkeypatch, experiment, kernel):
    monkeypatch.setattr(Attention, "name_for", lambda self, layout, width: "wide" if width > 1 else "narrow")
    monkeypatch.setattr(Attention, "prefill_width", lambda self, layout: 16)
    assert list(decodelab(f"experiment={experiment}", "context=32").rows["kernel"]) == [kernel]


def test_requests_that_cannot_all_run_at_once_get_no_roofline(decodelab):
    rows = decodelab("experiment=concurrency", "max_requests=1", "batch=2", "context=8", "max_new_tokens=4").rows
    assert list(rows["roofline_fraction"].notna()) == [True, False]


def test_capacity_plans_for_another_card_and_reads_a_trace(decodelab, tmp_path):
    (tmp_path / "trace.csv").write_text("id;Length\n1;17\n2;63\n")
    llama = ["model=llama31_8b", "model.dtype=bfloat16", "cache=rot4", "data.path=trace.csv"]
    rows = decodelab("-m", "experiment=capacity", *llama, "memory=24GiB,81559MiB", "cache.page_size=16,64").rows
    assert list(rows["sequences"]) == [1, 1, 14, 14]
    assert list(rows["reserved_over_used"]) == [96 / 80, 128 / 80] * 2
    small = rows.iloc[0]
    assert 0 <= small["pool_bytes"] / small["kv_bytes_per_token"] - small["largest_context"] < 4096
    assert (small["largest_context"] % 4096, rows["largest_context"][2]) == (0, 1_048_576)


def test_a_job_that_the_plan_refuses_is_an_oom_row(decodelab):
    run = decodelab("-m", "experiment=decode", "memory=128MiB", "context=1000000,40")
    assert (run.status, list(run.rows["status"])) == (1, ["oom", "ok"])
