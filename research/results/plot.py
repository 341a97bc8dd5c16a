"""Cache formats side by side: size, quality and, where it was measured, speed."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from research.results.table import BASELINE, setting_labels, with_speedup

_KL_FLOOR = 1e-6  # the logarithmic axis starts here


def plot_formats(frame: pd.DataFrame) -> Figure:
    """From rows of `compare`: a line for each format, and a bar in it for each combination of the other settings."""
    frame = with_speedup(frame.query("status == 'ok'"))
    frame = frame.assign(label=setting_labels(frame), kib=frame["kv_bytes_per_token"] / 1024)
    frame = frame.drop_duplicates(["cache", "label"], keep="last")
    panels = [
        ("kib", "Size: KiB per token, all layers", "{:.3g}"),
        ("kl", "Loss: KL from the unquantized cache (nats)", "{:.2g}"),
    ]
    if "speedup" in frame:
        panels.append(("speedup", f"Speed of attention, over {BASELINE}'s", "{:.2f}x"))
    formats = list(frame.sort_values(["kib", "kl"], ascending=[False, True])["cache"].unique())
    series = list(frame.groupby("label", sort=False))
    height = 0.75 / len(series)

    size = 4.4 * len(panels) + 1, min(1.8 + len(formats) * (0.17 + 0.2 * len(series)), 40)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for ax, (column, title, style) in zip(axes, panels, strict=True):
        logarithmic = column == "kl"
        floor = _KL_FLOOR if logarithmic else 0
        for number, (label, rows) in enumerate(series):
            y = np.array([formats.index(name) for name in rows["cache"]]) + height * (number - (len(series) - 1) / 2)
            values = np.asarray(rows[column], float)
            bars = ax.barh(y, np.fmax(values - floor, 0), height, left=floor, label=literal(label))
            ax.bar_label(bars, ["" if np.isnan(x) else style.format(x) for x in values], padding=3, fontsize=8)
        largest = np.nanmax([*frame[column], 10 * floor])
        ax.set(xlabel=title, xscale="log" if logarithmic else "linear")
        ax.set_xlim(floor, largest * (8 if logarithmic else 1.15))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(formats)), formats)
    axes[0].invert_yaxis()
    if len(series) > 1:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", fontsize=8, frameon=False)
    figure.suptitle(literal(_title(frame)), fontsize=10)
    return figure


def _title(frame: pd.DataFrame) -> str:
    def values(column: str) -> str:
        return ", ".join(str(value).removesuffix(".0") for value in frame[column].dropna().unique())

    random = " (random weights)" if "random" in set(frame["weights_origin"]) else ""
    speed = f"; attention at {values('lengths')} on {values('device')}" if "speedup" in frame else ""
    return f"{values('model')}{random}\n{values('windows')} x {values('window')} tokens of {values('data')}{speed}"


def literal(text: object) -> str:
    return str(text).replace("$", r"\$")  # a pair of dollar signs would start a formula
