import re
import sys
from types import SimpleNamespace

import pytest

from experiments import speculation
from experiments.jobs import plan
from experiments.workloads import workloads
from pallas_kernels.errors import InputError
from research.engine import Answer
from research.engine.request import RoundCount
from research.measure.round import RoundTiming
from research.measure.speculation import Decoded
from research.results import plot_draft_lengths

PARROT = """
import jax.numpy as jnp
from models.drafters import Drafter, Drafts

class Parrot(Drafter):
    def __init__(self, token):
        self.token = token

    def draft(self, round, pages):
        return Drafts(jnp.full((len(round.anchor), round.length), self.token)), pages
"""


@pytest.fixture
def timed(monkeypatch):
    """A plain step takes 2 ms, and a round 1 ms more for each draft. The list gets each timing's depths and length."""
    calls = []

    def time_decode(engine, depths, seed):
        calls.append((depths, engine.draft_len))
        return SimpleNamespace(ms_per_step=2.0, compile_s=0.0)

    def time_round(engine, depths, length, seed, breakdown):
        calls.append((depths, length))
        return RoundTiming(2.0 + length, 0.0, *((length, 1.5, 0.5) if breakdown else [None] * 3), 0.0)

    monkeypatch.setattr(speculation, "time_decode", time_decode)
    monkeypatch.setattr(speculation, "time_round", time_round)
    monkeypatch.setattr(speculation, "_plains", {})
    return calls


def planned(*arguments):
    [job] = plan(["experiment=speculation", *arguments])
    return {load.name: load for load in workloads(job.config)}


def test_a_users_prompts_and_drafter_are_measured_against_plain_decoding(
    decodelab, timed, tiny_checkpoint, tmp_path, monkeypatch, quick_compiles
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "parrots.py").write_text(PARROT)
    (tmp_path / "mine.TXT").write_text("=1+1\r\n\r\n007\r\n")
    own = "spec._target_=parrots.Parrot", "+spec.token=5", "spec.draft_len=2", "prompts=mine.TXT"
    run = decodelab("experiment=speculation", f"model.source={tiny_checkpoint}", *own, "chat=false", "max_new_tokens=6")
    rows = run.rows
    assert (run.status, list(rows["task"]), list(rows["prompt"][:2])) == (
        0,
        ["line 1", "line 3", "all"],
        ["=1+1", "007"],
    )
    assert ",'=1+1," in (run.out / "results.csv").read_text()
    assert set(rows["spec_source"]) == {"parrots.Parrot(token=5)"}
    whole = rows.iloc[2]
    assert (whole["new_tokens"], whole["rounds"], whole["same_as_plain"]) == (12, 10, 1)
    assert (whole["acceptance"], whole["tokens_per_round"], whole["acceptance_by_position"]) == (0, 1, "0.000 0.000")
    assert whole["speedup_over_plain"] == pytest.approx(whole["tokens_per_s"] / whole["plain_tokens_per_s"])
    assert whole["tokens_per_s"] != whole["plain_tokens_per_s"]
    assert re.search(r"bf16 +1x4-5 +2.00 +4.00 +2.00 +1.50 +0.50 +2.00x", run.stdout)
    assert "projected" not in run.stdout


def test_a_sweep_times_rounds_at_each_depth_and_keeps_the_projection_apart(decodelab, timed):
    sweep = "spec.draft_len=1,2", "context=64,4096", "speculation.acceptance=[1,0.5]", "speculation.breakdown=false"
    run = decodelab("-m", "experiment=speculation", "speculation.workloads=filled", *sweep)
    rows = run.rows
    assert timed == [((64,), None), ((64,), 1), ((4096,), None), ((4096,), 1), ((64,), 2), ((4096,), 2)]
    assert list(rows["projected_speedup"]) == pytest.approx([2 / 1.5, 2 / 1.5, 2.5 / 2, 2.5 / 2])
    assert not {"speedup_over_plain", "acceptance", "tokens_per_s", "verify_ms"} & set(rows)
    assert "It was not measured" in run.stdout
    assert (run.out / "speculation.png").exists()
    panels = {ax.get_title(): ax.lines[0].get_xydata().tolist() for ax in plot_draft_lengths(rows).axes}
    assert panels == {"filled, 1x64": [[1, 1.5], [2, 2]], "filled, 1x4096": [[1, 1.5], [2, 2]]}


def test_a_list_of_lengths_takes_turns_on_each_prompt_in_one_job(decodelab, timed, monkeypatch, tmp_path):
    turns = []

    def time_answers(engine, prompts, tokens, **options):
        turns.append((prompts[0][0], engine.draft_len, engine))
        length = {None: 0, "auto": 3}.get(engine.draft_len, engine.draft_len)
        answer = Answer("", [1] * tokens, list(prompts[0]), "length", 0, 0, [RoundCount(length, length, length)])
        return Decoded([answer], 100 * (1 + length), 1.0, 0.0)

    monkeypatch.setattr(speculation, "time_answers", time_answers)
    (tmp_path / "ids.jsonl").write_text("[5]\n[6]")
    run = decodelab("experiment=speculation", "spec.draft_len=[1,7,auto]", "prompts=ids.jsonl", "seed=1")
    assert [turn[0] for turn in turns] == [5, 6, 5, 5, 5, 6, 6, 6]
    plain, first, second = ([turn[1] for turn in turns[i:j]] for i, j in [(0, 2), (2, 5), (5, 8)])
    assert plain == [None, None] and first != second and set(first) == set(second) == {1, 7, "auto"}
    assert len({(id(engine.model), id(engine.speculation.step)) for *_, engine in turns[2:]}) == 1
    whole = run.rows.query("task == 'all'")
    assert (list(whole["draft_len"]), whole["job"].nunique()) == (["1", "7", "auto"], 1)
    assert (list(whole["speedup_over_plain"]), list(whole["ms_per_round"])) == ([2, 8, 4], [3, 9, 5])
    assert (run.out / "speculation.png").exists()


def test_random_weights_at_a_real_shape_are_never_prefilled():
    [load] = planned("model=qwen38_27b", "cache=rk8v4", "context=131072").values()
    assert (load.name, load.waves, load.depths) == ("filled", (), (131072,))


def test_a_checkpoint_gets_five_chats_and_a_document_in_whole_batches(tiny_checkpoint):
    chat, document = planned(f"model.source={tiny_checkpoint}", "batch=3", "context=100").values()
    assert [[task.name for task in wave.tasks] for wave in chat.waves] == [
        ["essay", "code", "math"],
        ["french", "quote", "essay"],
    ]
    [wave] = document.waves
    assert len(set(wave.prompts)) == 3
    assert all(len(ids) > 100 and ids.count(256) == 2 for ids in wave.prompts)  # The template's two start tokens.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("speculation.workloads=[chat,poem]", "choose from chat, document, filled"),
        ("speculation.acceptance=[80,60]", "a share from 0 to 1"),
        ("speculation.workloads=filled prompts=ids.jsonl", "prompts is for the workload chat"),
        ("data.path=ids.jsonl", "write prompts=ids.jsonl"),
        ("prompts=ids.jsonl", "line 2 of 'ids.jsonl' has id 256, outside the vocabulary"),
        ("speculation.workloads=document context=8192", "more than the 8192 positions"),
    ],
)
def test_bad_workloads_are_refused_before_weights_load(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids.jsonl").write_text("[1]\n[256]")
    with pytest.raises(InputError, match=cause):
        planned("model=tiny", *arguments.split())
