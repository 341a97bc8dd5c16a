"""What each cache format costs in quality, against the memory that it holds and, where it was measured, its speed."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from research.results.file import BASELINE
from research.results.labels import name_points
from research.results.table import setting_labels, with_speedup

type _Values = Float[np.ndarray, " formats"]

_KL_FLOOR = 1e-6  # On the logarithmic axis, a smaller divergence is drawn here.
_INCHES = 5.0  # about the side of a panel
_MOST_FRONTS = 10  # as many as there are colours
_MOST_NAMES = 40


def plot_formats(frame: pd.DataFrame) -> Figure:
    """From rows of `compare`: a point for each format. Each combination of the other settings has its own front."""
    frame = with_speedup(frame.query("status == 'ok'"))
    frame = frame.assign(label=setting_labels(frame), mib=_held_bytes(frame) / 2**20)
    frame = frame.drop_duplicates(["cache", "label"], keep="last")
    labels = list(frame["label"].unique())
    frame = frame.loc[frame["label"].isin(labels[:_MOST_FRONTS])]
    cut = f"\nThe first {_MOST_FRONTS} of {len(labels)} settings" * (len(labels) > _MOST_FRONTS)
    series = [rows for _, rows in frame.groupby("label", sort=False)]
    panels = {"mib": "MiB held for one window, in whole pages"}
    if "speedup" in frame:
        panels["speedup"] = f"Speed of attention, over {BASELINE}'s"

    legend = _legend(frame)
    figure = Figure(
        figsize=((_INCHES + 0.5) * len(panels) + 0.8, _INCHES + 1.3 + 0.2 * len(legend)), layout="constrained"
    )
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    highest = frame.reindex(columns=["kl", "kl_high"]).max().max()
    axes[0].set(yscale="log", ylim=(_KL_FLOOR / 2, 3 * np.fmax(highest, 10 * _KL_FLOOR)))
    axes[0].set_ylabel(f"KL from the unquantized cache (nats; at least {_KL_FLOOR:g})")
    for ax, (column, title) in zip(axes, panels.items(), strict=True):
        for number, rows in enumerate(series):
            _draw(ax, rows, column, f"C{number}")
        _finish(ax, frame, column, title)
    figure.legend(handles=legend, loc="outside lower center", fontsize=8, frameon=False)
    figure.suptitle(literal(_title(frame) + cut), fontsize=9, wrap=True)
    return figure


def _held_bytes(frame: pd.DataFrame) -> pd.Series:
    """A row without the column is charged for its pages and its states."""
    known = frame.reindex(columns=["held_bytes", "state_bytes_per_sequence"])
    tokens = np.ceil(frame["window"] / frame["page_size"]) * frame["page_size"]
    paged = tokens * frame["kv_bytes_per_token"] + known["state_bytes_per_sequence"].fillna(0)
    return pd.Series(known["held_bytes"].fillna(pd.Series(paged)))


def _draw(ax: Axes, rows: pd.DataFrame, column: str, color: str) -> None:
    rows = rows.reindex(columns=[column, "kl", "kl_low", "kl_high"]).dropna(subset=[column, "kl"]).sort_values(column)
    x, kl, low, high = rows.to_numpy(float).T
    y, front = np.maximum(kl, _KL_FLOOR), _on_front(-x if column == "speedup" else x, kl)
    bars = ~np.isnan(low)
    low, high = np.maximum([low[bars], high[bars]], _KL_FLOOR)
    ax.vlines(x[bars], low, high, color, linewidth=0.8, gid="intervals")
    for ends in (low, high):
        ax.scatter(x[bars], ends, 90, color, marker="_", linewidths=0.8)
    # Between two formats of the front, only the loss of the smaller or the faster one can be had.
    steps = "steps-pre" if column == "speedup" else "steps-post"
    ax.plot(x[front], y[front], "o--", color=color, drawstyle=steps, linewidth=0.8, markersize=4.5, gid="front")
    ax.plot(x[~front], y[~front], "o", color=color, markerfacecolor="white", markersize=4.5, gid="others")


def _on_front(cost: _Values, loss: _Values) -> Bool[np.ndarray, " formats"]:
    """Whether no other format is as good in both and better in one."""
    points = np.column_stack([cost, loss])
    return ~((points <= points[:, None]).all(axis=-1) & (points < points[:, None]).any(axis=-1)).any(axis=1)


def _finish(ax: Axes, frame: pd.DataFrame, column: str, title: str) -> None:
    frame = frame.dropna(subset=[column])
    x, y = np.asarray(frame[column], float), np.maximum(np.asarray(frame["kl"], float), _KL_FLOOR)
    ax.set(xlabel=title, xscale="log", xlim=(x.min() / 1.5, x.max() * 1.5))
    ax.xaxis.set_major_locator(LogLocator(base=2))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(NullLocator())
    ax.spines[["top", "right"]].set_visible(False)
    drawn = np.isfinite(y)
    if drawn.sum() > _MOST_NAMES:  # Then a format is named only once.
        drawn &= ~frame["cache"].duplicated().to_numpy()
        drawn &= np.cumsum(drawn) <= _MOST_NAMES
    name_points(ax, [literal(name) for name in frame["cache"][drawn]], np.column_stack([x, y])[drawn], _INCHES)


def _legend(frame: pd.DataFrame) -> list[Line2D]:
    def entry(label: str, color: str = "gray", marker: str = "o", line: Any = "", **style: Any) -> Line2D:
        return Line2D([], [], label=label, color=color, marker=marker, linestyle=line, **style)

    entries = [entry("Pareto front", line="--"), entry("beaten by another format", markerfacecolor="white")]
    if "kl_low" in frame and len(frame["kl_low"].dropna()):
        entries.append(entry("95% bootstrap interval over windows", marker="|", markersize=10))
    labels = list(frame["label"].unique())
    return entries + [entry(literal(label), f"C{number}") for number, label in enumerate(labels) if len(labels) > 1]


def _title(frame: pd.DataFrame) -> str:
    def values(column: str) -> str:
        return ", ".join(str(value).removesuffix(".0") for value in frame[column].dropna().unique())

    random = " (random weights)" if "random" in set(frame["weights_origin"]) else ""
    speed = f"; attention at {values('lengths')} on {values('device')}" if "speedup" in frame else ""
    return f"{values('model')}{random}\n{values('windows')} x {values('window')} tokens of {values('data')}{speed}"


def literal(text: object) -> str:
    return str(text).replace("$", r"\$")  # a pair of dollar signs would start a formula
