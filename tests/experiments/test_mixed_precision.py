"""cache.layers, cache.calibration, a format's file, and the experiments that write one."""

import os

import pytest

from experiments.cli import main
from experiments.jobs import plan
from models import load_config
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, get_format
from research.measure.sensitivity import is_exact
from research.results import read_results

SEARCH = "experiment=search", "cache=int4", "sensitivity.codecs=bf16", "data.windows=1"


def names(*arguments):
    return [job.config.cache.format.name for job in plan(arguments, multirun=True)]


def test_variants_go_to_the_formats_that_use_them_and_never_to_the_baseline():
    assert names("cache=bf16", "cache.layers={0:int8,1-2:int8+rot4}") == ["bf16", "bf16[0:int8,1-2:int8+rot4]"]
    assert names("cache=rot4,rot4_cal", "cache.calibration.tokens=99") == ["bf16", "rot4", "rot4_cal(tokens=99)"]
    assert names("cache=int4", "cache.calibrated=false,true") == ["bf16", "int4", "int4+cal"]


def test_a_file_is_the_job_that_its_keys_would_be(tmp_path):
    (path := tmp_path / "é 1.yaml").write_text("version: 1\nformat: rot4\nlayers: {-1: int8}\ncalibration: {}\nsink: 2")
    keys = "cache=rot4", "cache.layers={-1:int8}", "cache.calibrated=true", "cache.sink=3"
    assert plan([f"cache={path}", "cache.sink=3"])[1].id == plan(keys)[1].id
    assert names(f"cache=int8,{path}") == ["bf16", "int8", get_format(path).name]
    path.write_text("version: 1\nlayers: {0: int8+same}")
    own = "cache._target_=pallas_kernels.formats.nvfp4.Nvfp4"
    assert names(f"cache={path}", own) == ["bf16", "Nvfp4[0:int8+same]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cache=missing.yaml"], "cannot read the cache format 'missing.yaml'"),
        (["cache=rot4", "cache.calibration.text=a.txt"], "nothing is calibrated"),
        (["cache=rot4_cal", "cache.calibrated=false"], "always calibrated"),
        (["cache=rot4", "cache.layers=0:int8"], "give a mapping, in quotes for a shell"),
    ],
)
def test_keys_without_a_meaning_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        plan(arguments)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_search_spends_its_budget_and_saves_the_format(decodelab):
    refused = decodelab(*SEARCH, "search.budget=271")
    assert (refused.status, refused.out.exists()) == (2, False) and "give 272 or more" in refused.stderr
    uniform, searched = decodelab(*SEARCH, "search.budget=500").rows.to_dict("records")
    assert (uniform["kv_bytes_per_token"], searched["kv_bytes_per_token"]) == (272, 272 + 2 * (128 - 34))
    assert searched["kl"] < uniform["kl"] and searched["predicted_kl"] < uniform["predicted_kl"]
    assert get_format(searched["cache_file"]).name == searched["cache"]


@pytest.mark.exhaustive
def test_the_saved_format_gives_the_searchs_bytes_and_its_kl(decodelab):
    searched = decodelab(*SEARCH, "search.budget=500").rows.iloc[-1]
    again = decodelab("experiment=perplexity", f"cache={searched['cache_file']}", "data.windows=2").rows.iloc[-1]
    assert (again["cache"], again["kv_bytes_per_token"]) == (searched["cache"], searched["kv_bytes_per_token"])
    assert searched["kl"] in (pytest.approx(again["kl_low"]), pytest.approx(again["kl_high"]))  # of its second window


@pytest.mark.parametrize(
    ("model", "asked", "exact"),
    [("tiny", "null", False), ("tiny", "true", True), ("tiny_moe", "null", True), ("tiny_moe", "false", False)],
)
def test_sensitivity_is_exact_for_a_mixture_of_experts_unless_told_otherwise(model, asked, exact):
    [job] = plan(["experiment=sensitivity", f"model={model}", f"sensitivity.exact={asked}"])
    assert is_exact(load_config(model), job.config.sensitivity.exact) is exact


@pytest.mark.exhaustive
def test_sensitivity_has_a_row_for_each_layer_side_and_distinct_codec(decodelab):
    rows = decodelab("experiment=sensitivity", "cache=rk8v4", "sensitivity.codecs=int8").rows
    assert list(zip(rows["side"], rows["codec"], rows["side_bytes_per_token"], strict=True)) == 2 * [
        ("key", "rk8v4", 132),
        ("value", "rk8v4", 72),
        ("value", "int8", 132),
    ]
    assert rows["kl"][1] > 20 * rows["kl"][2] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("experiment", ["attention", "decode"])
def test_speed_counts_each_layers_bytes_and_gathers_nothing_for_random_weights(decodelab, caplog, experiment):
    row = decodelab(f"experiment={experiment}", "cache=rot4_cal", "cache.layers={0:int8}", "context=80").rows.iloc[0]
    plain = 80 * 2 * sum(FORMATS[name].bytes_per_token(64) for name in ("int8", "rot4"))
    assert row["status"] == "ok" and "gathering" not in caplog.text
    assert row["kv_bytes"] >= plain if experiment == "decode" else row["bytes"] >= plain / 2


def test_a_text_cannot_both_calibrate_and_score(decodelab, tmp_path):
    (tmp_path / "a.txt").write_text("The same words. " * 5)
    outcome = decodelab("experiment=perplexity", "cache=rot4_cal", "cache.calibration.text=a.txt", "data.path=a.txt")
    assert outcome.status == 2 and "a.txt cannot both calibrate the cache and score it" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["experiment=search", "cache=rot4_cal", "sensitivity.codecs=kivi2"], "codecs cannot have kivi2"),
        (["experiment=attention", "model=tiny_mla", "cache=rot4", "cache.calibrated=true"], "cannot be calibrated"),
    ],
)
def test_what_cannot_be_used_is_refused_before_it_is_measured(decodelab, arguments, message):
    outcome = decodelab(*arguments)
    assert outcome.status == 2 and message in outcome.stderr


@pytest.fixture
def wikitext(tmp_path, monkeypatch):
    """The overrides for SmolLM2-135M on the file that DECODELAB_WIKITEXT names, WikiText-2's wiki.test.raw."""
    if "DECODELAB_WIKITEXT" not in os.environ:
        pytest.skip("DECODELAB_WIKITEXT is not set")
    monkeypatch.chdir(tmp_path)
    return [f"data.path={os.environ['DECODELAB_WIKITEXT']}", "data.spread=true", "data.windows=2", "out=out"]


@pytest.mark.hub
def test_the_searched_format_beats_the_uniform_one_of_equal_bytes_on_held_out_text(wikitext):
    assert main(["experiment=search", "cache.key=int8", "cache.value=rot4", "data.window=512", *wikitext]) == 0
    uniform, searched = read_results("out").to_dict("records")
    assert searched["kv_bytes_per_token"] <= uniform["kv_bytes_per_token"] and searched["kl"] < uniform["kl"]


@pytest.mark.hub
def test_rot4_cal_is_far_closer_than_rk4v4_in_fewer_bytes(wikitext):
    for cache in ("rk4v4", "rot4_cal"):
        assert main(["experiment=perplexity", f"cache={cache}", "data.window=1024", *wikitext]) == 0
    theirs, ours = read_results("out").to_dict("records")
    assert ours["kv_bytes_per_token"] <= theirs["kv_bytes_per_token"] and ours["kl"] <= min(0.005, 0.15 * theirs["kl"])
