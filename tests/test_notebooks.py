"""Each notebook runs from its first cell to its last, with tiny values in place of its parameters."""

import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
TINY = {
    "MODEL": "model=tiny max_new_tokens=4",
    "FORMATS": "bf16",
    "TEXT": "data.window=32 data.windows=2",
    "PAGES": "16,64",
    "LENGTHS": "3",
    "STEPS": "0.3",
    "SHAPE": "model=tiny context=64",
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_a_notebook_is_stored_as_one_clean_run_with_its_plots(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not re.search(r"/(root|home|Users|tmp|opt)/", str([output.get("text") for output in outputs(notebook)]))
    assert plots(notebook) and "error" not in [output.output_type for output in outputs(notebook)]


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_draws_its_plots_again(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (work := tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(path, 4)
    stored = plots(notebook)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source = re.sub(r"%env (\w+)=.*", lambda line: f"%env {line[1]}={TINY[line[1]]}", parameters.source)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(work)}}).execute()
    assert plots(notebook) == stored
