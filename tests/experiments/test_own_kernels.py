import shlex
import sys

import pytest

from experiments.jobs import plan
from research.measure import roofline
from tests.own_kernel import blocks, save_kernels

LINES = [shlex.split(line) for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
COMMANDS = [words[1:] for words in LINES if words[0] == "decodelab"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    save_kernels(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(roofline, "copy_bandwidth", lambda: 1e12)  # Measuring the ceilings takes seconds.
    monkeypatch.setattr(roofline, "matmul_rate", lambda: 1e15)


def test_a_sweep_of_arguments_is_timed_beside_the_built_in_kernel(decodelab):
    outcome = decodelab(*COMMANDS[1], "context=64")
    names = ["xla_paged", "gathered(precision=default)", "gathered(precision=highest)"]
    assert list(outcome.rows["kernel"]) == names and all(name in outcome.stdout for name in names)
    assert (outcome.rows["roofline_fraction"] > 0).all() and (outcome.rows["relative_error"] < 5e-3).all()


def test_the_tutorials_sweep_has_each_step_and_the_built_in_kernel_at_both_lengths():
    jobs = plan(COMMANDS[3][1:], multirun=True)
    assert [(job.config.lengths, job.config.kernel.attention.args.get("step")) for job in jobs] == [
        (lengths, step) for lengths in ("1x131072", "16x8192") for step in (None, 1, 2, 3, 4)
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("operation", "name", "built_in", "more"),
    [
        ("gdn", "recurrent", "xla_gdn", "model=tiny_hybrid"),
        ("matmul", "product", "xla", "weights=none matmul.inputs=64 matmul.outputs=64"),
    ],
)
def test_the_row_shows_the_error_of_the_users_kernel(decodelab, operation, name, built_in, more):
    own = f"kernel.{operation}._target_=tests.own_kernel.{name}", f"+kernel.{operation}.gain=2.0"
    rows = decodelab(f"experiment={operation}", *own, *more.split()).rows
    assert list(rows["kernel"]) == [built_in, f"{name}(gain=2.0)"]
    assert list(rows["relative_error"]) == pytest.approx([0, 1], abs=0.01)


@pytest.mark.exhaustive
def test_an_engines_row_names_what_ran_the_prompt(decodelab):
    [row] = decodelab(*COMMANDS[2], "prompt=[1,2,3]", "max_new_tokens=2").rows.to_dict("records")
    assert (row["own_kernels"], row["kernel"], row["prefill_kernels"]) == ("mine.gathered", "gathered", "xla_paged xla")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernel.attention._target_=gathered", "not of the form module.function"),
        ("kernel.attention._target_=mine.absent", "mine.py has no function or class named absent"),
        ("kernel.attention._target_=mine.gathered +kernel.attention.tile=4", "unexpected keyword argument 'tile'"),
        ("kernel.matmul._target_=mine.gathered", "cannot be called for matmul"),
        ("kernel.gdn.args.tile=4", "kernel.gdn.args would have no effect"),
        ("experiment=gdn kernel.attention._target_=mine.gathered", "does not run kernel.attention._target_"),
    ],
)
def test_a_mistake_is_refused_in_one_line(decodelab, arguments, message):
    outcome = decodelab(*arguments.split())
    assert outcome.status == 2 and message in outcome.stderr and outcome.stderr.count("\n") == 1
    assert not outcome.out.exists()
