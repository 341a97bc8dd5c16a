"""Draws the README's plot from the CSV files beside this one: `uv run docs/results/headline.py`."""

from pathlib import Path

from matplotlib.figure import Figure
from pandas import read_csv

from research import read_results

HERE = Path(__file__).parent
FORMATS = ["bf16", "fp8", "int8", "rk8v4", "rk4v4", "rot4", "rot4_cal"]
OURS, THEIRS = "#2b6ca3", "#a6a6a6"


def draw() -> Figure:
    peers = read_csv(HERE / "peers.csv").query("status == 'ok' and case == 'decode 1x131072'")
    usual = "lengths == '1x131072' and rows == 1 and page_size == 64 and heads == 32 and head_dim == 128"
    times = {
        f"FlashInfer, {kind}": min(peers.loc[peers["peer"].str.contains(f" {kind} page"), "us_per_call"])
        for kind in ("bf16", "fp8")
    }
    for name in FORMATS:
        rows = read_results(HERE / ("lab.csv" if name == "rot4_cal" else "attention.csv")).query(usual)
        times[name] = min(rows.loc[rows["cache"] == name, "us_per_call"])
    scores = read_results(HERE / "quality.csv").query("model == 'HuggingFaceTB/SmolLM2-360M-Instruct'")
    kl, low, high = scores.set_index("cache").loc[FORMATS, ["kl", "kl_low", "kl_high"]].to_numpy(float).T

    figure = Figure(figsize=(8.4, 2.9), layout="constrained")
    speed, loss = figure.subplots(1, 2, sharey=True, width_ratios=[5, 4])
    bars = speed.barh(list(times), list(times.values()), color=[OURS if name in FORMATS else THEIRS for name in times])
    speed.bar_label(bars, fmt="%.0f", padding=3)
    speed.set_xlabel("Decode attention over 131,072 tokens (µs)\nH100, Llama-3.1-8B's heads, random data")
    speed.invert_yaxis()
    loss.errorbar(kl, FORMATS, xerr=[kl - low, high - kl], fmt="o", color=OURS, markersize=4, capsize=2)
    loss.set(xscale="log", xlabel="KL from float32 (nats, 95% interval)\nSmolLM2-360M, WikiText-2")
    loss.grid(color="0.92")
    for ax in (speed, loss):
        ax.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    draw().savefig(HERE / "headline.png", dpi=110)
