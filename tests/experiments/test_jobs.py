import subprocess
import sys

import pytest

from experiments.config import MIXED
from experiments.jobs import plan
from experiments.overrides import CONF, groups, keys
from experiments.runner import EXPERIMENTS
from models import PRESETS
from pallas_kernels.attention import Tiles
from pallas_kernels.formats import FORMATS
from pallas_kernels.formats.builtin import NAMED


def formats(*arguments, multirun=False):
    return [job.config.cache.format.name for job in plan(arguments, multirun)]


def config(*arguments):
    [job] = plan(["experiment=generate", *arguments])
    return job.config


def test_the_groups_offer_all_that_the_code_has():
    assert set(groups()["experiment"]) == set(EXPERIMENTS)
    assert [job.config.model.preset for job in plan(["experiment=decode", "model=glob(*)"], True)] == sorted(PRESETS)
    assert formats("experiment=decode", "cache=glob(*,exclude=all)", multirun=True) == sorted(NAMED)


def test_every_key_is_documented():
    pages = "experiments", "sweeps", "report", "own"
    page = "".join((CONF.parent / "docs" / f"{name}.md").read_text(encoding="utf-8") for name in pages)
    assert [key for key in keys() if f"`{key}`" not in page] == []


def test_the_default_compares_every_format_on_a_real_model():
    assert formats() == list(FORMATS)
    model = plan([])[0].config.model
    assert (model.name, model.weights_origin) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "checkpoint")


def test_compare_runs_its_baseline_once():
    assert formats("cache=rot4") == ["bf16", "rot4"]
    assert formats("cache=bf16") == ["bf16"]
    assert formats("cache=rot4,bf16,int8,rot4", multirun=True) == ["bf16", "rot4", "int8"]


def test_codecs_combine_freely():
    mixed = config("cache=int8", "cache.value=rot4").cache.format
    assert (mixed.name, mixed.key, mixed.value) == ("int8+rot4", FORMATS["int8"].key, FORMATS["rot4"].value)
    assert formats("cache.key=fp8", "cache.value=int4") == ["bf16", "fp8+int4"]
    assert config("cache.key=rot4", "cache.value=rot4").cache.format == FORMATS["rot4"]


def test_a_job_is_named_by_its_config_and_not_by_its_spelling_or_folder():
    def name(*arguments):
        return plan(["experiment=decode", *arguments])[0].id

    assert name("cache=RK4V4-E8", "seed=0", "out=a") == name("cache.key=rk4v4_e8", "cache.value=rk4v4_e8", "out=b")
    assert len({name(), name("seed=1"), name("kernel.split=false"), name("cache.page_size=16")}) == 4


def test_kernel_keys_become_tiles():
    tiles = config("kernel.block=128", "kernel.stages=3", "kernel.ctas=2", "kernel.split=false").kernel.tiles
    assert tiles == Tiles(block=128, stages=3, ctas=2, split=False)


@pytest.mark.parametrize(
    "text",
    ["2+2=?", "Hello, world", "1.50", "null", "true", "l'été (1) [a]", '"a" or "b"', "${HOME} \\${x}", "a\\", "a\nb"],
)
def test_a_prompt_is_taken_as_typed(text):
    assert config(f"prompt={text}").prompt == text


def test_text_keys_keep_hydras_quotes_lists_and_sweeps():
    assert config("prompt='a, b'").prompt == "a, b"
    assert config("prompt=[1, 2]").prompt == [1, 2]
    assert config("out=runs/${experiment}").out == "runs/generate"
    jobs = plan(["cache=bf16", "data.path=données/é 1.txt,007,null"], multirun=True)
    assert [job.config.data.path for job in jobs] == ["données/é 1.txt", "007", None]


def test_lengths_have_several_spellings():
    assert config("batch=2", "context=5").sequence_lengths() == (5, 5)
    jobs = plan(["experiment=attention", "lengths=3x7,[1,2],mixed"], multirun=True)
    assert [job.config.sequence_lengths() for job in jobs] == [(7, 7, 7), (1, 2), MIXED]
    assert (len(MIXED), min(MIXED), max(MIXED)) == (14, 1024, 65536)


def test_the_module_is_the_command_and_a_conf_in_the_working_folder_does_not_shadow_ours(tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "__init__.py").touch()
    (tmp_path / "conf" / "config.yaml").write_text("seed: 99\n")
    monkeypatch.setenv("PYTHONPATH", str(CONF.parent), prepend=":")
    command = [sys.executable, "-m", "experiments", "--dry-run", "experiment=decode"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed == plan(["experiment=decode"])[0].yaml
