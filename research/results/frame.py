"""A results file as a pandas DataFrame."""

import io
from pathlib import Path

import pandas as pd

from research.results.file import LEADING, TRAILING, read_cells, read_content

_TEXT = ["model", "error", "job", "commit", "data", "data_sha256", "folder", "prompt", "text", "ids", *TRAILING[-4:]]
_TEXT += ["profile", "spec_source", "acceptance_by_position", "given_acceptance"]
_TEXT += ["depths", "found_by_depth", "baseline_found_by_depth", "config_hash", "inputs_hash", "code_hash", "started"]


def read_results(path: str | Path) -> pd.DataFrame:
    """The rows of a results file, or of the one in a folder, with text as it was given."""
    path = results_path(path)
    text, _ = read_content(path)
    columns, _ = read_cells(path, text)
    if not columns:
        return pd.DataFrame(columns=[*LEADING, *TRAILING])
    source = io.StringIO(text, newline="")
    frame = pd.read_csv(
        source, dtype=dict.fromkeys(_TEXT, str), keep_default_na=False, na_values=[""], low_memory=False
    )
    frame = frame.dropna(how="all").reset_index(drop=True)  # A spreadsheet saves an empty line as commas.
    return frame.map(lambda cell: cell.removeprefix("'") if isinstance(cell, str) else cell)


def results_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / "results.csv" if path.is_dir() else path


def latest(frame: pd.DataFrame) -> pd.DataFrame:
    """Of each config that ran more than once on a device, the rows of its last run."""
    known = frame.reindex(columns=["config_hash", "job", "device", "started"]).astype(object)
    config = known["config_hash"].fillna(known["job"])  # for rows without that column
    run = known["job"].fillna("") + known["started"].fillna("")
    last = run.groupby([config.fillna(""), known["device"].fillna("")]).transform("last")
    return frame.loc[config.isna() | (run == last)]
