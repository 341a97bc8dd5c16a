"""One HTML page of a run's tables and plots, which needs no other file and no network."""

import base64
import re
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from models.disk import write_whole
from pallas_kernels.errors import InputError
from research.results.differences import differences
from research.results.draft_plot import plot_draft_lengths
from research.results.frame import latest, read_results, results_path
from research.results.metric_plot import plot_metric, plotted_metrics
from research.results.plot import plot_formats
from research.results.table import constant_settings, metric_cells, notes, setting_text, with_speedup

_TEMPLATE = Path(__file__).with_name("report.html")
_RUN = ["started", "device", "commit", "code_hash", "jax_version"]
_MARK = b'<meta name="generator" content="decodelab'


class _Cell(NamedTuple):
    text: str
    number: float | None
    """What it sorts by, if not by its text."""


type _Table = dict[str, list[_Cell]]


def write_report(path: str | Path, folder: str | Path | None = None) -> Path:
    """Writes index.html, and each plot as PNG and PDF, and returns the page's path.

    Args:
        path: A results folder or file. Of a config that ran more than once, the last run is shown.
        folder: By default `report` beside results.csv, and `NAME-report` beside a file of another name.
    """
    source = results_path(path)
    everything = read_results(source)
    if everything.empty or not {"experiment", "status", "cache"} <= set(everything):
        raise InputError(f"{str(source)!r} has no rows of an experiment; run decodelab with this folder as `out` first")
    default = source.with_name("report" if source.name == "results.csv" else f"{source.stem}-report")
    page = (default if folder is None else Path(folder).expanduser()) / "index.html"
    if page.exists() and _MARK not in page.read_bytes():
        raise InputError(f"{str(page)!r} is not a report of decodelab; move it away")
    page.parent.mkdir(parents=True, exist_ok=True)

    frame = latest(everything)
    failed = frame.loc[frame["status"] != "ok"].reindex(columns=["experiment", "cache", "overrides", "status", "error"])
    groups = frame.loc[frame["status"] == "ok"].groupby("experiment", sort=False)
    runs = frame.reindex(columns=_RUN).value_counts(dropna=False, sort=False).reset_index(name="rows")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    html = template.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        name=source.resolve().parent.name if source.name == "results.csv" else source.stem,
        rows=len(frame),
        earlier=len(everything) - len(frame),
        sections=[_section(str(name), rows.dropna(axis="columns", how="all"), page.parent) for name, rows in groups],
        failures=len(failed),
        failed=_table(failed),
        runs=_table(runs),
        mixed=len(runs.drop_duplicates(_RUN[1:])) > 1,
    )
    write_whole(page, html.encode(errors="backslashreplace"))  # One cut short would no longer pass for ours.
    return page


def _section(experiment: str, frame: pd.DataFrame, folder: Path) -> dict[str, Any]:
    settings, timed = differences(frame), with_speedup(frame)
    table = _table(settings if "cache" in settings else pd.concat([frame[["cache"]], settings], axis="columns"))
    table |= {title: _cells(timed[name], texts) for name, (title, texts) in metric_cells(timed).items()}
    table |= _table(frame.reindex(columns=["us_spread", "spread_ms", "text"]).round(3))
    stem = re.sub(r"\W", "_", experiment)
    return {
        "name": experiment,
        "settings": constant_settings(frame),
        "notes": notes(timed),
        "table": table,
        "everything": _table(frame),
        "plots": [_save(figure, folder, f"{stem}-{name}") for name, figure in _figures(experiment, frame)],
    }


def _figures(experiment: str, frame: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    if experiment == "compare" and "kl" in frame:
        yield "formats", plot_formats(frame)
    if experiment == "speculation":
        if "draft_len" in frame and len(frame["draft_len"].dropna().unique()) > 1:
            yield "draft_lengths", plot_draft_lengths(frame)
        frame = frame.query("task == 'all'")
    for metric in plotted_metrics(frame):
        yield re.sub(r"\W", "_", metric), plot_metric(frame, metric)


def _save(figure: Figure, folder: Path, stem: str) -> dict[str, object]:
    figure.savefig(folder / f"{stem}.pdf")
    figure.savefig(png := folder / f"{stem}.png", dpi=150)
    return {"name": stem, "png": base64.b64encode(png.read_bytes()).decode(), "width": int(90 * figure.get_figwidth())}


def _table(frame: pd.DataFrame) -> _Table:
    def text(value: object) -> str:
        if isinstance(value, float) and value % 1 > 0:
            return f"{value:.6g}"
        return value if isinstance(value, str) else setting_text(value)

    frame = frame.dropna(axis="columns", how="all")
    return {str(name): _cells(frame[name], [text(value) for value in frame[name]]) for name in frame}


def _cells(values: Any, texts: Sequence[str]) -> list[_Cell]:
    numbers = [float(value) if isinstance(value, Real) and not pd.isna(float(value)) else None for value in values]
    return list(map(_Cell, texts, numbers))
