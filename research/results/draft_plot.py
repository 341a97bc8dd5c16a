"""What the draft length buys, in each workload and at each depth."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from research.results.plot import literal
from research.results.table import has_random_weights, setting_labels

_PANEL = ["workload", "lengths"]
_PER_LINE = 3


def plot_draft_lengths(frame: pd.DataFrame) -> Figure:
    """From rows of `speculation`: the decode rate, or for `filled` a round's cost, with a line for each drafter."""
    frame = frame.query("status == 'ok' and task == 'all' and spec != 'none'")
    panels = list(frame.groupby(_PANEL, sort=False))
    lines, columns = -(-len(panels) // _PER_LINE), min(len(panels), _PER_LINE)
    figure = Figure(figsize=(4.6 * columns + 1, 3.8 * lines + 0.5), layout="constrained")
    for number, (_, rows) in enumerate(panels, 1):
        _draw(figure.add_subplot(lines, columns, number), rows)
    about = [", ".join(frame[name].unique()) for name in ("model", "device", "route")]
    random = "\nrandom weights: acceptance and rates mean nothing" * has_random_weights(frame)
    figure.suptitle(literal("{} on {}, route {}".format(*about) + random), fontsize=10)
    return figure


def _draw(ax: Axes, rows: pd.DataFrame) -> None:
    workload, lengths = rows[_PANEL].iloc[0]
    column = "round_over_step" if workload == "filled" else "tokens_per_s"
    others = setting_labels(rows.drop(columns=["spec", "draft_len", "spec_weights_origin"], errors="ignore"))
    labels = rows["spec"] + (" " + rows["cache"] if len(set(rows["cache"])) > 1 else "") + " " + others
    plain = []
    for number, (label, own) in enumerate(rows.groupby(labels.str.strip(), sort=False)):
        own, color = own.drop_duplicates("draft_len", keep="last"), f"C{number}"
        values = np.asarray(own[column], float)
        length = np.asarray(pd.to_numeric(own["draft_len"], errors="coerce"), float)
        fixed = np.argsort(length)[: np.isfinite(length).sum()]
        ax.plot(length[fixed], values[fixed], "o-", color=color, label=literal(label))
        if column == "tokens_per_s":
            for rate in values[np.isnan(length)]:
                ax.axhline(rate, color=color, linestyle=":", label=literal(f"{label}, auto"))
        plain.append((1.0 if workload == "filled" else own["plain_tokens_per_s"].iloc[-1], color))
    shared = len({value for value, _ in plain}) == 1
    for number, (value, color) in enumerate(plain[:1] if shared else plain):
        ax.axhline(value, color="gray" if shared else color, linestyle="--", label=None if number else "plain")
    title = "A round's time over a plain step's" if workload == "filled" else "Decode rate (tokens/s)"
    ax.set(title=f"{workload}, {lengths}", xlabel="Draft length", ylabel=title, ylim=(0, 1.1 * ax.get_ylim()[1]))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(fontsize=8, frameon=False)
