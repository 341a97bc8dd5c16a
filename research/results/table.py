"""The rows of one experiment as a table for the terminal."""

import json
import textwrap
from collections.abc import Callable
from typing import Any

import pandas as pd

BASELINE = "bf16"

# What a row was measured with. Those that differ between rows get a column, and the others a line above the table.
_SETTINGS = [
    *(
        "model",
        "weights_origin",
        "dtype",
        "state_dtype",
        "device",
        "memory",
        "route",
        "page_size",
        "data",
        "window",
        "windows",
    ),
    *("spec", "spec_source", "spec_weights_origin", "draft_len"),
    *("layer", "workload", "lengths", "rows", "heads", "kv_heads", "head_dim", "latent", "sliding_window"),
    *("key_heads", "value_heads"),
    *("block", "stages", "warpgroups", "ctas", "split", "chunk", "closing_call", "max_tokens"),
    *("prompt", "chat", "temperature", "top_k", "top_p", "seed"),
    *("steps", "learning_rate", "folder"),
]
_METRICS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "kv_bytes_per_token": ("bytes/token", "{:,.0f}".format),
    "state_bytes_per_sequence": ("state bytes", "{:,.0f}".format),
    "train_loss": ("loss", "{:.3f}".format),
    "held_out_loss": ("held-out loss", "{:.3f}".format),
    "perplexity": ("perplexity", "{:.3f}".format),
    "kl": ("KL (nats)", "{:.6f}".format),
    "top1_agreement": ("top-1", "{:.1%}".format),
    "new_tokens": ("new tokens", "{:.0f}".format),
    "us_per_call": ("us/call", "{:,.1f}".format),
    "ms_per_step": ("ms/step", "{:,.2f}".format),
    "ttft_s": ("first token (s)", "{:,.3f}".format),
    "speedup": (f"vs {BASELINE}", "{:.2f}x".format),
    "tokens_per_s": ("tokens/s", "{:,.1f}".format),
    "prompt_tokens_per_s": ("prompt tokens/s", "{:,.0f}".format),
    "rate_over_equal": ("vs equal", "{:.1%}".format),
    "time_over_unpaged": ("time vs unpaged", "{:.1%}".format),
    "experts_touched": ("experts", "{:.1f}".format),
    "tb_per_s": ("TB/s", "{:.3f}".format),
    "roofline_fraction": ("roofline", "{:.0%}".format),
    "matmul_fraction": ("matmul ceiling", "{:.0%}".format),
    "sequences": ("sequences", "{:,.0f}".format),
    "largest_context": ("largest context", "{:,.0f}".format),
    "reserved_over_used": ("reserved/used", "{:.3f}".format),
    "relative_error": ("kernel error", "{:.1e}".format),
    "quantization_error": ("format error", "{:.1e}".format),
}


def summary(frame: pd.DataFrame) -> str:
    done = frame.query("status == 'ok'").dropna(axis="columns", how="all")
    if done.empty:
        return f"{frame['experiment'].iloc[0]}: every job failed"
    varying = varying_settings(done)
    constant = [name for name in _settings(done) if name not in varying]
    heading = ", ".join(f"{name}={_setting(done[name].iloc[0])}" for name in constant)
    done = with_speedup(done)
    table = pd.DataFrame(
        {name: done[name].map(_setting) for name in ("cache", *varying)}
        | {title: _cells(done[name], show) for name, (title, show) in _METRICS.items() if name in done}
    )
    lines = [textwrap.fill(f"{done['experiment'].iloc[0]}: {heading}", 100), "", table.to_string(index=False), ""]
    if "text" in done:  # as JSON, which shows control characters and never sends them to the terminal
        for label, row in zip(setting_labels(done), done.fillna({"text": ""}).to_dict("records"), strict=True):
            text = json.dumps(row["text"], ensure_ascii=False)
            said = text if row["text"] or "ids" not in row else f"no text; ids {row['ids']}"
            lines += [f"{f'{row["cache"]} {label}'.strip()}: {said}", ""]
    if "random" in set(done["weights_origin"]) and ("kl" in done or "text" in done):
        lines.append("The weights are random: these figures say nothing of a trained model's quality.")
    if "reference" in set(done["route"]) and _time_column(done):
        lines.append("Times on the reference route are plain XLA's. They do not rank formats on the GPU kernels.")
    if "sequences" in done:
        lines.append("These sizes are planned from shapes: nothing was allocated or run.")
    if failed := len(frame) - len(done):
        lines.append(f"{failed} more failed: see the status and error columns.")
    return "\n".join(lines)


def varying_settings(frame: pd.DataFrame) -> list[str]:
    return [name for name in _settings(frame) if len(frame[name].drop_duplicates()) > 1]


def setting_labels(frame: pd.DataFrame) -> pd.Series:
    """For each row, what sets it apart from others of its format. Rows of one label can be compared."""
    varying = varying_settings(frame)
    labels = [", ".join(f"{name}={_setting(row[name])}" for name in varying) for _, row in frame.iterrows()]
    return pd.Series(labels, frame.index)


def with_speedup(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds the baseline's time over each row's, where a GPU kernel ran both with the same settings."""
    if (column := _time_column(frame)) is None:
        return frame
    times = frame[column].where(frame["route"] != "reference")
    speedup = times.where(frame["cache"] == BASELINE).groupby(setting_labels(frame)).transform("last") / times
    return frame.assign(speedup=speedup) if len(speedup.dropna()) else frame


def _settings(frame: pd.DataFrame) -> list[str]:
    sizes = [] if "lengths" in frame else ["context", "batch"]  # `lengths` says both
    return [name for name in (*_SETTINGS, *sizes) if name in frame]


def _time_column(frame: pd.DataFrame) -> str | None:
    names = "us_per_call", "ms_per_step", "ttft_s"
    return next((name for name in names if name in frame and len(frame[name].dropna())), None)


def _cells(column: Any, show: Callable[[Any], str]) -> list[str]:
    return ["-" if pd.isna(value) else show(value) for value in column]


def _setting(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    return "-" if pd.isna(value) else str(value).removesuffix(".0")
