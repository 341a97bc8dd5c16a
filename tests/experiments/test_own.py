"""A config folder and an experiment of the user's own, with the files and the commands of docs/own.md."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from experiments.cli import main
from experiments.jobs import plan
from experiments.overrides import CONF
from research import plot_metric, read_results
from tests.experiments.lab import PROBE
from tests.grids import some

PAGE = (CONF.parent / "docs" / "own.md").read_text(encoding="utf-8")


def test_the_pages_files_and_commands_work(lab, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ideas", raising=False)
    for name, content in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"\xef\xbb\xbf" + content.replace("\n", "\r\n").encode())
    first, second = (shlex.split(line)[1:] for line in re.findall(r"^decodelab .*=.*", PAGE, re.MULTILINE))
    [job] = plan(first[2:], folders=[Path(first[1])])
    assert (job.config.model.preset, job.config.context, job.config.cache.format.name) == ("qwen3_8b", 32768, "rot4")
    assert main([*second, "sweep.isolate=false"]) == 0
    assert re.search(r"args.hours +cache_gib", capsys.readouterr().out)
    rows = read_results("runs/talk")
    assert list(rows["cache_gib"][:2]) == pytest.approx([131072 * 12000 * hours / 2**30 for hours in (1, 8)], rel=1e-3)
    assert plot_metric(rows, "cache_gib").axes[0].get_xlabel() == "args.hours"


def test_their_options_are_in_the_help_and_in_a_glob(lab, capsys):
    (lab / "my_conf" / "cache").mkdir()
    (lab / "my_conf" / "cache" / "My-Pair.yaml").write_text("name: int8\nvalue: rot4\n")
    for choice in ("cache=my_pair", "cache=glob(My*)"):
        [job] = plan(["experiment=decode", choice], True, [lab / "my_conf"])
        assert job.config.cache.format.name == "int8+rot4"
    with pytest.raises(SystemExit, match="0"):
        main(["--help", *PROBE[:2]])
    assert re.search(r"probe +Your own.*My-Pair", capsys.readouterr().out, re.DOTALL)


MISTAKES = [
    ("my_conf/experiment/Decode.yaml", "", "experiment=Decode exists already"),
    ("my_conf/experiment/probe.yaml", "experiment: [", "not valid YAML"),
    ("my_conf/experiment/probe.yaml", "experiment: lab_probe.run", "@package _global_"),
    ("my_conf/experiment/probe.yaml", "# @package _global_\nexperiment: decode\ncolour: red", "colour"),
    ("my_conf/experiment/probe.yaml", "# @package _global_\nexperiment: probe", "module.function"),
    ("my_conf/experiment/probe.yaml", "# @package _global_\nexperiment: lab_probe.run", "argument: 'act'"),
    ("lab_probe.py", "", "no function named run"),
    ("lab_probe.py", "def run(config, act): return {'a': 1}", "return a list"),
    ("lab_probe.py", "def run(config, act): return [{'=a': 1}]", "cannot name a column '=a'"),
]


@pytest.mark.parametrize(("name", "content", "cause"), some(MISTAKES, *MISTAKES[::3]))
def test_a_mistake_in_their_files_gets_one_line(decodelab, lab, name, content, cause):
    (lab / name).write_text(content)
    run = decodelab(*PROBE)
    [line] = run.stderr.splitlines()
    assert (run.status, cause in line, run.out.exists()) == (2, True, False), line


@pytest.mark.exhaustive
def test_arrays_become_numbers_and_other_objects_text(decodelab, lab):
    rows = "[{'a': jnp.float32(0.5), 'b': Path('=1')}]"
    (lab / "lab_probe.py").write_text(f"from pathlib import Path\nimport jax.numpy as jnp\nrun = lambda _, act: {rows}")
    assert ",0.5,'=1," in (decodelab(*PROBE).out / "results.csv").read_text()
