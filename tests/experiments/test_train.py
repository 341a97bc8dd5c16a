import math
from pathlib import Path

import pytest

from experiments import train
from experiments.jobs import plan
from models import load_model
from research.training import Diverged

TRAIN = "experiment=train", "batch=2", "data.windows=3", "data.path=text.txt", "train.steps=12", "train.save_every=5"


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text("Pages hold keys and values. " * 30)
    (tmp_path / "other.txt").write_text("Pages hold values and keys. " * 30)


@pytest.mark.slow
def test_a_checkpoint_trains_on_resumes_and_loads_with_the_reported_loss(
    decodelab, write_checkpoint, tmp_path, monkeypatch, quick_compiles
):
    write_checkpoint(tmp_path / "start")
    write_checkpoint(tmp_path / "second", seed=1)
    command, show = (*TRAIN, "model.source=start"), train._show

    def die(progress, *others):
        show(progress, *others)
        if progress.step == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train, "_show", die)
        assert decodelab(*command).status == 130
    for change, cause in {
        "data.path=other.txt": "data_sha256",
        "model.source=second": "its start",
        "model.source=out/model": "its start",
        "train.steps=13": "steps is 12, not 13",
        "batch=3": "batch is 2, not 3",
        "seed=1": "seed is 0, not 1",
    }.items():
        refused = decodelab(*command, change)
        assert (refused.status, cause in refused.stderr) == (2, True), change
    assert "step 5/12: resumed" in decodelab(*command).stderr
    assert decodelab(*command, "train.folder=whole", "train.save_every=100").status == 0
    name = "step-12/weights.safetensors"
    assert Path("out/model", name).read_bytes() == Path("whole", name).read_bytes()

    scoring = "experiment=perplexity", "model.source=out/model", "cache=f32", "data.path=text.txt", "data.windows=3"
    rows = decodelab(*scoring).rows
    assert (list(rows["weights_origin"]), list(rows["resumed_step"][:2])) == (["trained"] * 3, [5, 0])
    assert rows["held_out_loss"][0] == pytest.approx(math.log(rows["perplexity"][2]), abs=1e-4)
    assert rows["held_out_loss"][0] < math.log(258) / 2
    assert plan(["experiment=capacity", "model.source=out/model"])[0].config.model.weights_origin == "trained"
    assert load_model("out/model").end_tokens == {257}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train.steps=0", "train.steps"),
        ("train.save_every=0", "train.save_every"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.folder=text.txt/model", "is a file"),
        ("data.windows=30", "840 tokens, too few"),
        ("data.window=9000", "8192"),
        ("model.dtype=bfloat16", "float32"),
        ("route=hopper", "no gradients"),
        ("model=qwen3_4b memory=24GiB", "4,022,468,096 parameters"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(decodelab, arguments, cause):
    run = decodelab(*TRAIN, *arguments.split())
    [line] = run.stderr.splitlines()
    assert (run.status, cause in line, run.out.exists()) == (2, True, False)


def test_a_run_that_diverges_is_a_failed_row(decodelab, monkeypatch):
    def diverge(*arguments, **options):
        raise Diverged("not finite")

    monkeypatch.setattr(train, "pretrain", diverge)
    run = decodelab(*TRAIN)
    assert (run.status, run.rows["status"][0], run.rows["error"][0]) == (1, "error", "not finite")
