import os
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from experiments.overrides import groups
from research.results import read_results
from tests.experiments.lab import PROBE
from tests.experiments.lab import set_up as set_up_lab

ROOT = Path(__file__).parents[1]


def run(*command, cwd=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_imports_keep_to_the_layers():
    """In a process of its own, since the linter turns off every logger, and other tests read JAX's."""
    pytest.importorskip("importlinter")
    script = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0


@pytest.fixture(scope="module")
def uv():
    if shutil.which("uv") is None:
        pytest.skip("needs uv")


@pytest.fixture(scope="module")
def wheel(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_excludes_the_python_that_hydra_cannot_run_on_and_needs_no_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = message_from_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA"))))
    pythons = SpecifierSet(metadata["Requires-Python"])
    assert list(pythons.filter(["3.11", "3.12", "3.13", "3.14"])) == ["3.12", "3.13"]
    assert not [name for name in metadata.get_all("Requires-Dist") if name.startswith(("torch", "transformers"))]


@pytest.mark.slow
def test_the_wheel_runs_in_a_clean_environment_outside_the_checkout(wheel, tmp_path):
    run("uv", "venv", "--python", sys.executable, tmp_path / "env")
    run("uv", "pip", "install", "--python", tmp_path / "env", wheel)
    newest = "jax==0.12.2", "jaxlib==0.12.2"  # Flax needs models/flax_repair.py with it.
    run("uv", "pip", "install", "--no-config", "--no-deps", "--python", tmp_path / "env", *newest)
    command = tmp_path / "env" / "bin" / "decodelab"
    for group, options in groups().items():
        [folder] = (tmp_path / "env").glob(f"lib/*/site-packages/conf/{group}")
        assert sorted(file.stem for file in folder.iterdir()) == options
    run(command, "model=tiny", "cache=bf16", "data.window=32", "out=here", cwd=tmp_path)
    rows = read_results(tmp_path / "here")
    assert (list(rows["status"]), rows["commit"][0]) == (["ok"], "unknown")
    assert (tmp_path / "here" / "compare.png").exists()
    assert list((tmp_path / "env").glob("lib/*/site-packages/research/results/report.html"))


@pytest.mark.exhaustive
def test_an_install_from_git_sweeps_a_users_experiment_and_reports_it(uv, tmp_path, monkeypatch):
    run("uv", "venv", "--python", sys.executable, tmp_path / "env")
    head = run("git", "rev-parse", "HEAD").strip()
    # Without the pins, as a user's installer works: the newest releases that the bounds allow.
    run("uv", "pip", "install", "--no-config", "--python", tmp_path / "env", f"decodelab @ git+{ROOT.as_uri()}@{head}")
    command, work = tmp_path / "env" / "bin" / "decodelab", tmp_path / "données 1"
    set_up_lab(work, monkeypatch)
    for ours in ("conf", "experiments", "models"):
        (work / ours).mkdir()
        (work / ours / "__init__.py").write_text("1 / 0")
    run(command, "-m", *PROBE, "model=tiny", "seed=1,2", "out=here", cwd=work)
    run(command, "--report", "here", cwd=work)
    rows = read_results(work / "here")
    assert (list(rows["ms_per_part"]), set(rows["commit"])) == ([1.5, 1.5, 3, 3], {head[:12]})
    assert (work / "here" / "report" / "lab_probe_run-ms_per_part.pdf").exists()
