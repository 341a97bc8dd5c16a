"""The `spec` group, and a drafter of the user's own."""

import sys

import pytest

from experiments.drafters import drafter_options
from experiments.jobs import plan
from experiments.overrides import groups
from models.drafters.load import KINDS
from pallas_kernels.errors import InputError

OWN = """
from models.drafters import Drafter

class Bare(Drafter):
    pass

class Echo(Drafter):
    def __init__(self, back, label="x"):
        self.back, self.label = back, label
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    (tmp_path / "own_drafts.py").write_text(OWN)
    (tmp_path / "broken_drafts.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("own_drafts", None)


def specs(arguments):
    return [job.config.spec for job in plan(["experiment=generate", *arguments.split()], multirun=True)]


def test_a_sweep_gives_each_drafter_the_keys_that_it_uses():
    assert set(groups()["spec"]) == {"none", *KINDS}
    found = specs("spec=none,ngram,MTP spec.draft_len=1,auto spec.source=été")
    assert [(spec.name, spec.draft_len, spec.source) for spec in found] == [
        ("none", None, None),
        ("ngram", 1, None),
        ("ngram", "auto", None),
        ("mtp", 1, "été"),
        ("mtp", "auto", "été"),
    ]


def test_a_class_in_the_working_folder_gets_its_arguments():
    plain, *own = specs("spec._target_=null,own_drafts.Echo +spec.back=1,2 spec.args.label=mine")
    drafters = [drafter_options(spec)["spec"] for spec in own]
    assert [spec.name for spec in (plain, *own)] == ["none", "custom", "custom"]
    assert [(drafter.back, drafter.label) for drafter in drafters] == [(1, "mine"), (2, "mine")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("spec=ngram spec.draft_len=3,16", "draft_len cannot be 16; give 1 to 15, or auto"),
        ("experiment=speculation spec.draft_len=[3,[7]]", "draft_len cannot be .7.; give 1 to 15, or auto"),
        ("experiment=speculation spec.draft_len=[3,3]", "one or more lengths, each once"),
        ("experiment=speculation spec.draft_len=[]", "one or more lengths, each once"),
        ("experiment=prefill spec=ngram spec.draft_len=[3,7]", "takes one spec.draft_len"),
        ("spec.draft_len=3", "no effect; it needs a drafter"),
        ("spec=ngram spec.source=folder", "no effect; it needs spec=mtp"),
        ("spec=ngram +spec.shortest=3", "no effect; it needs spec._target_"),
        ("experiment=generate,decode spec=ngram", "experiment=decode uses no drafter"),
        ("spec._target_=./own_drafts.py", "not of the form module.Class"),
        ("spec._target_=broken_drafts.Echo", "does not import: ZeroDivisionError"),
        ("spec._target_=pathlib.Path", "no subclass of models.drafters.Drafter named Path"),
        ("spec._target_=own_drafts.Echo", "missing a required argument: 'back'"),
        ("spec._target_=own_drafts.Bare +spec.back=1", "unexpected keyword argument 'back'"),
    ],
)
def test_a_bad_value_anywhere_in_a_sweep_is_refused_before_it_runs(arguments, cause):
    with pytest.raises(InputError, match=cause):
        specs(arguments)
