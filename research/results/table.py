"""The rows of one experiment as a table: its settings, its measurements and the notes below it."""

import json
import re
import textwrap
from collections.abc import Callable
from typing import Any

import pandas as pd

from research.results.file import BASELINE, LEADING, TRAILING

_ENOUGH_WINDOWS = 16  # A bootstrap over fewer gives intervals that are too narrow.

type _Metrics = dict[str, tuple[str, Callable[[Any], str]]]

# What a row was measured with. Those that differ between rows get a column, and the others a line above the table.
_SETTINGS = [
    *(
        "model",
        "weights_origin",
        "weights",
        "dtype",
        "state_dtype",
        "device",
        "memory",
        "route",
        "profile",
        "page_size",
        "data",
        "window",
        "windows",
        "spread",
    ),
    *("spec", "spec_source", "spec_weights_origin", "draft_len"),
    *("layer", "workload", "task", "lengths", "rows", "heads", "kv_heads", "head_dim", "latent", "sliding_window"),
    *("block", "stages", "warpgroups", "ctas", "split", "copy", "own_kernels"),
    *("chunk", "closing_call", "steps_per_dispatch", "max_tokens"),
    *("key_heads", "value_heads", "inputs", "outputs", "tiles", "splits", "teams", "depth", "ahead"),
    *("operation", "candidate", "verdict"),
    *("prompt", "chat", "temperature", "top_k", "top_p", "seed"),
    *("steps", "learning_rate", "folder"),
    *("trials", "depths"),
    *("side", "codec", "exact", "budget", "cache_file"),
]
_METRICS: _Metrics = {
    "kv_bytes_per_token": ("bytes/token", "{:,.0f}".format),
    "state_bytes_per_sequence": ("state bytes", "{:,.0f}".format),
    "side_bytes_per_token": ("bytes/token", "{:,.0f}".format),
    "train_loss": ("loss", "{:.3f}".format),
    "held_out_loss": ("held-out loss", "{:.3f}".format),
    "perplexity": ("perplexity", "{:.3f}".format),
    "perplexity_change": ("change", "{:+z.2%}".format),
    "kl": ("KL (nats)", "{:.6f}".format),
    "predicted_kl": ("predicted KL", "{:.6f}".format),
    "top1_agreement": ("top-1", "{:.1%}".format),
    "needles": ("codes", "{:.0f}".format),
    "found_by_depth": ("found", str),
    "baseline_found_by_depth": ("unquantized", str),
    "lost": ("lost", "{:.0f}".format),
    "in_order": ("in order", "{:.0f}".format),
    "baseline_in_order": ("unquantized in order", "{:.0f}".format),
    "new_tokens": ("new tokens", "{:.0f}".format),
    "us_per_call": ("us/call", "{:,.1f}".format),
    "ms_per_step": ("ms/step", "{:,.2f}".format),
    "ttft_s": ("first token (s)", "{:,.3f}".format),
    "speedup": (f"vs {BASELINE}", "{:.2f}x".format),
    "speedup_over_default": ("vs default", "{:.2f}x".format),
    "speedup_over_bf16": ("vs bf16 weights", "{:.2f}x".format),
    "tokens_per_s": ("tokens/s", "{:,.1f}".format),
    "speedup_over_plain": ("vs plain", "{:.2f}x".format),
    "acceptance": ("accepted", "{:.1%}".format),
    "tokens_per_round": ("tokens/round", "{:.2f}".format),
    "repeated_4grams": ("repeats", "{:.0%}".format),
    "prompt_tokens_per_s": ("prompt tokens/s", "{:,.0f}".format),
    "rate_over_equal": ("vs equal", "{:.1%}".format),
    "time_over_unpaged": ("time vs unpaged", "{:.1%}".format),
    "experts_touched": ("experts", "{:.1f}".format),
    "tb_per_s": ("TB/s", "{:.3f}".format),
    "roofline_fraction": ("roofline", "{:.0%}".format),
    "matmul_fraction": ("matmul ceiling", "{:.0%}".format),
    "saved_bytes": ("saved bytes", "{:,.0f}".format),
    "sequences": ("sequences", "{:,.0f}".format),
    "largest_context": ("largest context", "{:,.0f}".format),
    "reserved_over_used": ("reserved/used", "{:.3f}".format),
    "relative_error": ("kernel error", "{:.1e}".format),
    "quantization_error": ("format error", "{:.1e}".format),
}
_ROUND_METRICS: _Metrics = {
    "plain_ms_per_step": ("plain ms/step", "{:,.2f}".format),
    "ms_per_round": ("ms/round", "{:,.2f}".format),
    "draft_ms": ("draft", "{:,.2f}".format),
    "verify_ms": ("verify", "{:,.2f}".format),
    "rest_ms": ("rest", "{:,.2f}".format),
    "round_over_step": ("vs step", "{:.2f}x".format),
    "projected_speedup": ("projected speed-up", "{:.2f}x".format),
}


def summary(frame: pd.DataFrame) -> str:
    done = frame.query("status == 'ok'").dropna(axis="columns", how="all")
    if done.empty:
        return f"{frame['experiment'].iloc[0]}: every job failed"
    failed, speculation = len(frame) - len(done), "plain_ms_per_step" in done
    if speculation:
        done = _speculation_rows(done)
    varying = varying_settings(done)
    lines = [textwrap.fill(f"{done['experiment'].iloc[0]}: {constant_settings(done)}", 100), ""]
    done = with_speedup(done)
    lines += _speculation_lines(done, varying) if speculation else [_table(done, varying, _metrics(done)), ""]
    if "text" in done:  # as JSON, which shows control characters and never sends them to the terminal
        for label, row in zip(setting_labels(done), done.fillna({"text": ""}).to_dict("records"), strict=True):
            text = json.dumps(row["text"], ensure_ascii=False)
            said = text if row["text"] or "ids" not in row else f"no text; ids {row['ids']}"
            lines += [f"{f'{row["cache"]} {label}'.strip()}: {said}", ""]
    lines += notes(done)
    if failed:
        lines.append(f"{failed} more failed: see the status and error columns.")
    return "\n".join(lines)


def notes(done: pd.DataFrame) -> list[str]:
    """What a reader of these rows must know."""
    lines, speculation = [], "plain_ms_per_step" in done
    if "perplexity_change" in done and "windows" in done:
        lines += _interval_notes(done["windows"].dropna().tolist())
    if "baseline_found" in done:
        lines.append("Found codes are counted by depth. Lost ones are those that only the unquantized cache found.")
        if 0 in set(done["baseline_found"]):
            lines.append("Where the unquantized cache found no code, the row says nothing of the format.")
    if "random" in set(done["weights_origin"]) and ("kl" in done or "text" in done):
        lines.append("The weights are random: these figures say nothing of a trained model's quality.")
    if "kl" in done and "weights" in done and set(done["weights"].dropna()) - {"none"}:
        lines.append(
            "KL and top-1 are against the same quantized weights with an f32 cache, so they show the cache's cost "
            "alone. For the weights' cost, compare the perplexity with that of weights=none."
        )
    if "acceptance" in done and has_random_weights(done):
        lines.append("With random weights, acceptance and the rates that follow from it mean nothing.")
    if "reference" in set(done["route"]) and (speculation or _time_column(done)):
        lines.append("Times on the reference route are plain XLA's. They do not rank formats on the GPU kernels.")
    if "roofline_fraction" in done and any(done["roofline_fraction"] > 1):
        lines.append("The roofline is the rate of a copy. A call that mostly reads can pass 100% of it.")
    if any(any(done[part] < 0) for part in ("draft_ms", "rest_ms") if part in done):
        lines.append("A round's parts are differences between timed programs. A negative one is lost in their noise.")
    if "projected_speedup" in done:
        lines.append("The projected speed-up is worked out from the acceptance that you gave. It was not measured.")
    if "capacity" in set(done["experiment"]):
        lines.append("These sizes are planned from shapes: nothing was allocated or run.")
    return lines


def constant_settings(frame: pd.DataFrame) -> str:
    varying = varying_settings(frame)
    return ", ".join(f"{name}={setting_text(frame[name].iloc[0])}" for name in _settings(frame) if name not in varying)


def metric_cells(frame: pd.DataFrame) -> dict[str, tuple[str, list[str]]]:
    """For each column that is a measurement, its title and its cells."""
    metrics = {name: shown for name, shown in (_metrics(frame) | _ROUND_METRICS).items() if name in frame}
    return {name: (title, _measured_cells(frame, name, show)) for name, (title, show) in metrics.items()}


def own_metrics(frame: pd.DataFrame) -> list[str]:
    """The numbers that an experiment of the user's own adds, less the ends of their intervals."""
    names = [name for name in _own_columns(frame) if frame[name].dtype.kind in "iuf"]
    return [name for name in names if name not in {f"{other}_{end}" for other in names for end in ("low", "high")}]


def has_random_weights(frame: pd.DataFrame) -> bool:
    """In a model or in a drafter."""
    return any("random" in set(frame[name]) for name in ("weights_origin", "spec_weights_origin") if name in frame)


def varying_settings(frame: pd.DataFrame) -> list[str]:
    return [name for name in _settings(frame) if len(frame[name].drop_duplicates()) > 1]


def setting_labels(frame: pd.DataFrame) -> pd.Series:
    """For each row, what sets it apart from others of its format. Rows of one label can be compared."""
    varying = varying_settings(frame)
    labels = [", ".join(f"{name}={setting_text(row[name])}" for name in varying) for _, row in frame.iterrows()]
    return pd.Series(labels, frame.index)


def with_speedup(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds the baseline's time over each row's, where a GPU kernel ran both with the same settings."""
    if (column := _time_column(frame)) is None or {"speedup_over_bf16", "verdict"} & set(frame):  # Their own baseline.
        return frame
    times = frame[column].where(frame["route"] != "reference")
    speedup = times.where(frame["cache"] == BASELINE).groupby(setting_labels(frame)).transform("last") / times
    return frame.assign(speedup=speedup) if len(speedup.dropna()) else frame


def _table(frame: pd.DataFrame, varying: list[str], metrics: _Metrics) -> str:
    if "own_kernels" in frame:  # What ran, in place of what was asked for.
        ran = [name for name in ("kernel", "gdn_kernel", "matmul_kernel") if name in frame]
        varying = [*(name for name in varying if name != "own_kernels"), *ran]
        if frame.duplicated(["cache", *varying]).any():  # It declined the call, so only the request differs.
            varying.append("own_kernels")
    return pd.DataFrame(
        {name: frame[name].map(setting_text) for name in ("cache", *varying)}
        | {title: _measured_cells(frame, name, show) for name, (title, show) in metrics.items() if name in frame}
    ).to_string(index=False)


def _measured_cells(frame: pd.DataFrame, name: str, show: Callable[[Any], str]) -> list[str]:
    """Each value, and in brackets its interval where it has one."""
    values = _cells(frame[name], show)
    if not {f"{name}_low", f"{name}_high"} <= set(frame):
        return values
    lows, highs = (_cells(frame[f"{name}_{end}"], show) for end in ("low", "high"))
    brackets = ["" if low == "-" else f" [{low}, {high}]" for low, high in zip(lows, highs, strict=True)]
    width = max(map(len, brackets))
    return [value + bracket.rjust(width) for value, bracket in zip(values, brackets, strict=True)]


def _interval_notes(windows: list[int]) -> list[str]:
    notes = ["Brackets hold 95% bootstrap intervals over windows, against the unquantized cache."] * (max(windows) > 1)
    if 1 in windows:
        notes.append("One window gives no interval.")
    if min(windows) < _ENOUGH_WINDOWS:
        notes.append(f"Few windows understate the uncertainty: use data.windows={_ENOUGH_WINDOWS} or more.")
    return notes


def _speculation_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """A sweep shows only whole workloads. A setting that is the same wherever it applies gets no column."""
    if len(set(frame["job"])) > 1:
        frame = frame.query("task == 'all'").drop(columns="task")
    hidden = ["prompt", "text", "data", "new_tokens", "kv_bytes_per_token", "state_bytes_per_sequence"]
    if len(set(frame["job"])) > 1 and "data" in frame and max(frame.groupby("workload")["data"].nunique()) > 1:
        hidden.remove("data")
    frame = frame.drop(columns=hidden, errors="ignore")
    for name in ("chat", "temperature", "top_k", "top_p"):
        if name in frame and len(values := frame[name].dropna().unique()) == 1:
            frame = frame.assign(**{name: values[0]})
    return frame


def _speculation_lines(frame: pd.DataFrame, varying: list[str]) -> list[str]:
    """The answers' rates, then the rounds' costs."""
    lines = []
    if len(answered := frame.query("workload != 'filled'")):
        lines += [_table(answered, varying, _METRICS), ""]
    whole = frame.dropna(subset="plain_ms_per_step")
    timed = ["timed_draft_len"] if "timed_draft_len" in frame and "auto" in set(frame["draft_len"]) else []
    lines += [_table(whole, [name for name in varying if name != "task"] + timed, _ROUND_METRICS), ""]
    if "acceptance_by_position" in whole and len(set(frame["job"])) == 1:
        for workload, shares in whole[["workload", "acceptance_by_position"]].dropna().to_numpy():
            lines.append(f"Acceptance by position, {workload}: {shares}")
    if "same_as_plain" in frame and min(frame["same_as_plain"].dropna()) < 1:
        lines.append("Some greedy answers differ from plain decoding's: see the same_as_plain column.")
    return lines


def _settings(frame: pd.DataFrame) -> list[str]:
    sizes = [] if "lengths" in frame else ["context", "batch"]  # `lengths` says both
    own = [name for name in frame.columns if name.startswith("args.")]
    own += [name for name in _own_columns(frame) if frame[name].dtype.kind not in "iuf"]
    return [name for name in (*_SETTINGS, *sizes, *own) if name in frame]


def _metrics(frame: pd.DataFrame) -> _Metrics:
    metrics = _METRICS | {name: (name, "{:,.6g}".format) for name in own_metrics(frame)}
    states = "state_bytes_per_sequence"
    if states in frame and not any(frame[states].dropna()):
        del metrics[states]
    return metrics


def _own_columns(frame: pd.DataFrame) -> list[str]:
    if not any("." in str(name) for name in set(frame["experiment"])):  # It is named `module.function`.
        return []
    known = {*LEADING, *TRAILING, *_SETTINGS, *_METRICS, "context", "batch", "overrides", "text"}
    return [name for name in frame.columns if name not in known and not re.fullmatch(r"args\..*|.*_hash", name)]


def _time_column(frame: pd.DataFrame) -> str | None:
    names = "us_per_call", "ms_per_step", "ttft_s"
    return next((name for name in names if name in frame and len(frame[name].dropna())), None)


def _cells(column: Any, show: Callable[[Any], str]) -> list[str]:
    return ["-" if pd.isna(value) else value if isinstance(value, str) else show(value) for value in column]


def setting_text(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    return "-" if pd.isna(value) else str(value).removesuffix(".0")
