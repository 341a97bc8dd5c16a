"""Any one measurement against the settings that vary, with its unit and its error bars."""

import textwrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from pallas_kernels.errors import InputError
from research.results.differences import count_distinct, differences, essential
from research.results.plot import literal
from research.results.table import has_random_weights, own_metrics, setting_text

_TITLES = {
    "us_per_call": "Time of a call (µs)",
    "ms_per_step": "Time of a step (ms)",
    "ms_per_round": "Time of a round (ms)",
    "ttft_s": "Time to the first token (s)",
    "tokens_per_s": "Rate (tokens/s)",
    "acceptance": "Drafts accepted (share)",
    "tokens_per_round": "Yield of a round (tokens)",
    "kl": "KL from the unquantized cache (nats)",
    "perplexity_change": "Rise in perplexity (share)",
    "retained": "Codes retained (share)",
    "held_out_loss": "Held-out loss (nats/token)",
    "sequences": "Capacity (sequences)",
    "reserved_over_used": "Memory reserved over used (ratio)",
    "quantization_error": "The format's error (relative)",
    "saved_bytes": "Size on disk (bytes)",
}
_UNITS = dict.fromkeys(("context", "page_size", "draft_len", "window", "chunk"), "tokens") | {"batch": "sequences"}
_MOST_LINES, _MOST_PANELS, _MOST_BARS, _PER_LINE = 10, 12, 100, 3
_WIDE = 50  # Values that span more than this factor get a logarithmic axis.


class _Points(NamedTuple):
    frame: pd.DataFrame
    """`value`, and `below` and `above` for the lengths of its error bar."""
    caption: str


def plotted_metrics(frame: pd.DataFrame) -> list[str]:
    """Those of one experiment's rows that the report draws."""
    return [name for name in (*_TITLES, *own_metrics(frame)) if name in frame and len(_numbers(frame[name]).dropna())]


def plot_metric(frame: pd.DataFrame, metric: str, x: str | None = None) -> Figure:
    """Lines over `x`, by default the numeric setting that gives the longest lines, or bars where none gives any."""
    frame = frame.loc[frame["status"] == "ok"].reset_index(drop=True)
    numeric = [str(name) for name in frame if len(_numbers(frame[name]).dropna())]
    for name in (metric, x or metric):
        if name not in numeric:
            raise InputError(f"these rows have no numbers in a column {name!r}; choose from {', '.join(numeric)}")
    frame = frame.loc[_numbers(frame[metric]).notna() & _numbers(frame[x or metric]).notna()]
    settings, points, title = differences(frame), _points(frame, metric), _TITLES.get(metric, metric)
    if x := x or _axis(settings):
        along = _numbers(settings[x] if x in settings else frame[x])
        others = essential(settings.drop(columns=x, errors="ignore"))
        figure, cut = _lines(points.frame.assign(x=along), others, x, title)
    else:
        figure, cut = _bars(
            points.frame, _labels(essential(settings) if len(settings.columns) else frame.loc[:, ["cache"]]), title
        )
    figure.suptitle(literal(textwrap.fill(_heading(frame), int(11 * figure.get_figwidth()))), fontsize=10)
    figure.supxlabel(f"{points.caption} {cut}".strip(), fontsize=8)
    return figure


def _heading(frame: pd.DataFrame) -> str:
    known = frame.reindex(columns=["experiment", "model", "device", "route", "memory"])
    about = {str(name): ", ".join(map(str, column.dropna().unique())) for name, column in known.items()}
    if about["experiment"] == "capacity":
        return f"capacity: {about['model']}, planned for {about['memory'] or about['device']}"
    return "{experiment}: {model} on {device}, route {route}".format(
        **about
    ) + " (random weights)" * has_random_weights(frame)


def _numbers(column: pd.Series | pd.DataFrame) -> pd.Series:
    """NaN for all that is not a finite number."""
    numbers = pd.Series(pd.to_numeric(column.map(str), errors="coerce"), dtype=float)
    return numbers.where(np.isfinite(numbers))


def _points(frame: pd.DataFrame, metric: str) -> _Points:
    value = _numbers(frame[metric])
    known = frame.reindex(columns=[f"{metric}_low", f"{metric}_high", "us_spread", "spread_ms"]).apply(_numbers)
    below, above = value - known[f"{metric}_low"], known[f"{metric}_high"] - value
    caption = "Error bars: 95% bootstrap interval over windows." if metric in _TITLES else "Error bars: low to high."
    if metric == "us_per_call":
        below = above = known["us_spread"] / 2
        caption = "Error bars: as long as the range of the samples, centred on their median."
    elif metric in ("ms_per_step", "ms_per_round"):
        below = above = known["spread_ms"] / 2
        caption = "Error bars: as long as the interquartile range, centred on the median."
    points = pd.DataFrame({"value": value, "below": np.maximum(below, 0), "above": np.maximum(above, 0)})
    return _Points(points, caption if len(points["below"].dropna()) else "No error bars: these rows hold no spread.")


def _axis(settings: pd.DataFrame) -> str | None:
    numeric = [str(name) for name in settings if name != "seed" and all(_numbers(settings[name]).notna())]
    lines = {name: count_distinct(settings.drop(columns=name)) for name in numeric}
    best = min(lines, key=lambda name: (lines[name], name not in _UNITS), default=None)
    return best if best and 1.5 * lines[best] <= len(settings) else None


def _is_wide(values: Any) -> bool:
    return 0 < _WIDE * min(values) < max(values)


def _labels(settings: pd.DataFrame) -> pd.Series:
    def part(name: object, value: object) -> str:
        return setting_text(value) if name == "cache" else f"{name}={setting_text(value)}"

    rows = (row.dropna().items() for _, row in settings.astype(object).iterrows())
    return pd.Series([literal(", ".join(part(*item) for item in row)) for row in rows], settings.index, object)


def _lines(points: pd.DataFrame, others: pd.DataFrame, x: str, title: str) -> tuple[Figure, str]:
    """Too many lines for one panel are told apart by their first setting, with a panel for each of the rest."""
    first = len(others.columns) if _labels(others).nunique() <= _MOST_LINES else 1
    points = points.assign(line=_labels(others.iloc[:, :first]), panel=_labels(others.iloc[:, first:]))
    names, panels = list(points["line"].unique()), list(points.groupby("panel", sort=False))
    shown = panels[:_MOST_PANELS]
    down, across = -(-len(shown) // _PER_LINE), min(len(shown), _PER_LINE)
    figure = Figure(figsize=(3.6 * across + 3.6, 3.2 * down + 1.2), layout="constrained")
    legend = {}
    for number, (panel, rows) in enumerate(shown, 1):
        ax = figure.add_subplot(down, across, number)
        for name, line in rows.sort_values("x").groupby("line", sort=False):
            if (place := names.index(name)) < 3 * _MOST_LINES:
                style = {"color": f"C{place}", "marker": "os^"[place // _MOST_LINES], "markersize": 4, "capsize": 3}
                legend[place] = ax.errorbar(line["x"], line["value"], line[["below", "above"]].T.to_numpy(), **style)
        ax.set_title(textwrap.fill(str(panel), 50, max_lines=4), fontsize=8)
        ax.set(xlabel=literal(f"{x} ({_UNITS[x]})" if x in _UNITS else x), ylabel=literal(title))
        _mark(ax, np.unique(points["x"]))
        if _is_wide(rows["value"]):
            ax.set_yscale("log")
        elif min(rows["value"]) >= 0 < max(rows["value"]):
            ax.set_ylim(0, 1.08 * ax.get_ylim()[1])
    if len(names) > 1:
        labels = [textwrap.fill(names[place], 40, max_lines=4) for place in sorted(legend)]
        figure.legend([legend[place] for place in sorted(legend)], labels, loc="outside right center", fontsize=8)
    whole = len(shown) == len(panels) and len(legend) == len(names)
    return figure, "" if whole else "Not every row is drawn: plot a selection."


def _mark(ax: Axes, values: np.ndarray) -> None:
    if values[0] > 0 and values[-1] >= 8 * values[0]:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
        ax.xaxis.set_minor_locator(NullLocator())
    places = np.log(values) if ax.get_xscale() == "log" else values
    if all(np.diff(places) > np.ptp(places) / 7.5):  # Closer labels would overlap.
        ax.set_xticks(values)
    ax.xaxis.set_major_formatter("{x:,.7g}")
    ax.tick_params(labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)


def _bars(points: pd.DataFrame, labels: pd.Series, title: str) -> tuple[Figure, str]:
    shown = points.iloc[:_MOST_BARS]
    names = [textwrap.fill(label, 100, max_lines=3) for label in labels.iloc[:_MOST_BARS]]
    width = 6.5 + 0.06 * max(len(line) for name in names for line in name.split("\n"))
    height = 0.08 + 0.14 * max(name.count("\n") + 1 for name in names)
    figure = Figure(figsize=(width, 1.5 + height * len(shown)), layout="constrained")
    ax = figure.add_subplot()
    places, errors = range(len(shown)), shown[["below", "above"]].T.to_numpy()
    if _is_wide(shown["value"]):  # A bar's length would mean nothing.
        ax.errorbar(shown["value"], places, xerr=errors, fmt="o", markersize=4, capsize=2)
        ax.set_xscale("log")
        ax.grid(color="0.92")
    else:
        ax.barh(places, shown["value"], xerr=errors, capsize=2, color="#6fa3d0")
    for place, value in enumerate(shown["value"]):
        number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        ax.text(1.01, place, number, transform=ax.get_yaxis_transform(), fontsize=8, va="center")
    ax.set_yticks(places, names, fontsize=8)
    ax.set(xlabel=literal(title), ylim=(len(shown) - 0.4, -0.6))
    ax.spines[["top", "right"]].set_visible(False)
    return figure, "" if len(shown) == len(points) else f"The first {len(shown)} of {len(points)} rows."
