"""Which tokens `experiment=perplexity` scores and what it reports. A table of hidden states stands in for the model."""

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from experiments import baselines, perplexity, runner
from experiments.jobs import plan
from research.measure import quality
from research.results import summary

HIDDEN, NOISE = np.random.default_rng(0).normal(size=(2, 258, 128)).astype(np.float32)


@pytest.fixture
def score(tiny_engine, monkeypatch, tmp_path):
    """`score(*overrides)` gives the row, and the text of each window that the quantized cache read."""
    monkeypatch.chdir(tmp_path)
    engine, read = tiny_engine.replace(cache="int4"), []

    def hidden_states(runner, ids, progress):
        if runner is engine:
            read.append(engine.tokenizer.decode(ids.tolist()))
        return HIDDEN[ids] + 0.3 * NOISE[ids] * (runner is engine)

    monkeypatch.setattr(quality, "hidden_states", hidden_states)
    monkeypatch.setattr(perplexity, "load_engine", lambda *_: engine)
    monkeypatch.setattr(baselines, "_runs", {})

    def run(*overrides):
        read.clear()
        [job] = plan(["experiment=perplexity", "model=tiny", "data.window=4", *overrides])
        [row] = perplexity.run(job.config)
        return row | {"experiment": "perplexity", "cache": "int4", "status": "ok"}, list(read)

    return run


def test_the_first_windows_are_scored_or_spread_ones_or_all(score, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmn")
    choices = ["data.windows=1"], ["data.windows=1", "data.spread=true"], ["data.windows=all"]
    rows, read = zip(*(score("data.path=text.txt", *choice) for choice in choices), strict=True)
    assert read == (["abcd"], ["efgh"], ["abcd", "efgh", "ijkl"])
    assert [(row["windows"], row["kl_low"] is None) for row in rows] == [(1, True), (1, True), (3, False)]
    whole, table = rows[2], summary(pd.DataFrame(rows))
    assert whole["kl_low"] < whole["kl"] < whole["kl_high"]
    assert "{kl:.6f} [{kl_low:.6f}, {kl_high:.6f}]".format(**whole) in table
    assert whole["held_bytes"] == 16 * 2 * 68  # 4 tokens hold a page of 16 in both layers
    assert table.count("[") == 3
    assert "One window gives no interval" in table


def test_wikitext2_is_the_raw_test_split_joined_by_blank_lines(score, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    pd.DataFrame({"text": ["", " a\n", "bcdefg"]}).to_parquet(tmp_path / "blob")
    hub = {("dataset", "Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet"): tmp_path / "blob"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *file, repo_type, revision: hub[repo_type, *file])
    assert score("data=wikitext2")[1] == ["\n\n a", "\n\n\nb", "cdef"]
    assert plan(["data=wikitext2"])[0].config.data.window == 2048


def test_data_field_names_the_text_of_a_record(score, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "not this", "résumé": "but this"}', encoding="utf-8")
    assert score("data.path=a.jsonl", "data.field=résumé")[1] == ["but ", "this"]


def test_a_path_that_is_not_utf8_is_reported(decodelab, monkeypatch):
    monkeypatch.setitem(runner.EXPERIMENTS, "perplexity", lambda config: [{"data": config.data.path}])
    assert "data='caf\\udce9.txt'" in decodelab("experiment=perplexity", "data.path=caf\udce9.txt").stdout


def test_new_weights_in_the_same_folder_get_a_new_baseline(decodelab, tmp_path, write_checkpoint):
    weights = write_checkpoint(tmp_path / "w") / "model.safetensors"
    decodelab("experiment=perplexity", "model.source=w", "cache=f32")
    save_file({name: tensor * 2 for name, tensor in load_file(weights).items()}, weights)
    rows = decodelab("experiment=perplexity", "model.source=w", "cache=f32").rows
    assert rows["baseline_perplexity"][0] != rows["baseline_perplexity"][1]
