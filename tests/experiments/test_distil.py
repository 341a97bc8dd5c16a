from pathlib import Path

import pytest
from safetensors.numpy import load_file

from experiments import train
from research import Engine

SIZES = "batch=4", "train.prompts=8", "data.windows=2", "data.window=8", "max_new_tokens=16"
TRAIN = "experiment=train", "data.path=text.txt", *SIZES, "train.steps=60", "train.save_every=25"


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text("Pages hold keys and values. " * 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "dflash", "dflash2"])
@pytest.mark.exhaustive
def test_a_drafter_survives_an_interrupt_and_then_drafts_what_it_has_learned(
    kind, decodelab, write_checkpoint, tmp_path, monkeypatch, quick_compiles
):
    write_checkpoint(tmp_path / "target")
    write_checkpoint(tmp_path / "second", seed=1)
    command, show = (*TRAIN, "model.source=target", f"spec={kind}", "spec.draft_len=3"), train._show

    def die(progress, *others):
        show(progress, *others)
        if progress.step == 30:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train, "_show", die)
        assert decodelab(*command).status == 130
    for change, cause in {"model.source=second": "target_sha256", "max_new_tokens=17": "new_tokens is 16"}.items():
        refused = decodelab(*command, change)
        assert (refused.status, cause in refused.stderr) == (2, True), change
    resumed = decodelab(*command)
    assert ("step 25/60: resumed" in resumed.stderr, "continuations 0/" in resumed.stderr) == (True, False)
    row = resumed.rows.iloc[0]
    assert (row["spec"], row["spec_weights_origin"], row["draft_len"]) == (kind, "trained", 3)

    sequences = load_file(Path(row["folder"], "continuations.safetensors"))["array"][2:6]
    engine = Engine.load(
        "target", dtype="float32", route="reference", spec=kind, spec_source=row["folder"], draft_len=3
    )
    answers = engine.generate(sequences[:, :8].tolist(), 16, ignore_end=True)
    assert [answer.ids for answer in answers] == sequences[:, 8:].tolist()
    rounds = [round for answer in answers for round in answer.rounds]
    assert sum(round.accepted for round in rounds) > 0.8 * sum(round.drafted for round in rounds)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("spec=ngram", "spec=ngram cannot be trained"),
        ("spec=mtp spec.draft_len=auto", "cannot be trained for spec.draft_len=auto"),
        ("spec=mtp train.prompts=3", "cannot fill a batch of 4"),
        ("spec=mtp train.prompts=500", "112 tokens, too few"),
        ("spec=mtp max_new_tokens=1", "max_new_tokens"),
        ("spec=dflash max_new_tokens=9000", "9008 positions"),
        ("spec=dflash top_k=5", "leave chat, top_k and top_p unset"),
        ("spec=dflash2 model=qwen38_27b memory=24GiB", "parameters"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(decodelab, arguments, cause):
    run = decodelab(*TRAIN, *arguments.split())
    [line] = run.stderr.splitlines()
    assert (run.status, cause in line, run.out.exists()) == (2, True, False)
