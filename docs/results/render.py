"""Rewrites the tables of docs/results.md from the CSV files beside this one: `uv run docs/results/render.py`."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pandas import isna, read_csv

from pallas_kernels.formats.builtin import NAMED
from research.results import read_results

HERE = Path(__file__).parent
PAGE = HERE.with_suffix(".md")
BATCHES = ("1x131072", "16x8192", "mixed", "1x1024", "64x1024")
USUAL = {"page_size": 64, "heads": 32, "head_dim": 128}
PEERS = {"fa2": "FlashInfer `fa2`", "xqa": "FlashInfer `xqa`", "fa3": "FlashAttention-3", "sdpa": "cuDNN"}

type Record = dict[str, Any]
type Table = list[Sequence[str]]


def records(name: str, **wanted: object) -> list[Record]:
    frame = (read_csv if name.endswith("peers") else read_results)(HERE / f"{name}.csv")
    return [row for row in frame.to_dict("records") if all(row[key] == value for key, value in wanted.items())]


def fastest(rows: Iterable[Record], /, **wanted: object) -> Record | None:
    matching = (row for row in rows if all(row[key] == value for key, value in wanted.items()))
    return min(matching, key=lambda row: row["us_per_call"], default=None)


def formats(rows: Iterable[Record]) -> list[str]:
    return sorted({row["cache"] for row in rows}, key=list(NAMED).index)


def micros(row: Record, digits: int = 1) -> str:
    """With a mark if its samples are over 10% apart."""
    return f"{row['us_per_call']:,.{digits}f}" + "†" * (row.get("us_spread", 0) > 0.1 * row["us_per_call"])


def paced(rows: Iterable[Record]) -> list[Record]:
    """Each with its time as `ms`, and a mark if its quartiles are over 1% apart."""
    return [
        row | {"ms": f"{row['ms_per_step']:.2f}" + "†" * (row["spread_ms"] > 0.01 * row["ms_per_step"])} for row in rows
    ]


def decode(folder: str = "") -> Table:
    ours, peers = records(f"{folder}attention", rows=1, **USUAL), records(f"{folder}peers", status="ok")
    paged = [row for row in peers if " bf16 page" in row["peer"]]
    table: Table = [["", *BATCHES]]

    def line(label: str, rows: Iterable[Record | None]) -> None:
        best = (fastest(paged, case=f"decode {batch}") for batch in BATCHES)
        cells = (
            f"{micros(row)} ({base['us_per_call'] / row['us_per_call']:.2f}×)" if row and base else ""
            for row, base in zip(rows, best, strict=True)
        )
        table.append([label, *cells])

    for group, kind in (("fa2", "bf16"), ("xqa", "bf16"), ("fa2", "fp8"), ("xqa", "fp8"), ("sdpa", "cudnn")):
        own = [row for row in peers if row["peer"].startswith(f"{group} {kind}")]
        label = f"{PEERS[group]}, {'bf16, not paged' if group == 'sdpa' else kind}"
        line(label, (fastest(own, case=f"decode {batch}") for batch in BATCHES))
    for name in formats(ours):
        line(f"**`{name}`**", (fastest(ours, cache=name, lengths=batch) for batch in BATCHES))
    return table


def shapes() -> Table:
    rows, base = records("attention", lengths="1x131072"), {"rows": 1, **USUAL}
    changes = {
        "1 row": {},
        "4 rows": {"rows": 4},
        "16 rows": {"rows": 16},
        "pages of 16": {"page_size": 16},
        **{f"GQA {heads // 8}": {"heads": heads} for heads in (24, 40, 48)},
        "16/4 heads of 256": {"heads": 16, "head_dim": 256},
        "heads of 64": {"head_dim": 64},
    }
    table: Table = [["", *changes]]
    for name in formats(rows):
        found = (fastest(rows, cache=name, **base | change) for change in changes.values())
        table.append([f"`{name}`", *(f"{row['us_per_call']:.1f}" if row else "" for row in found)])
    return table


def prefill() -> Table:
    peers, lengths = records("peers"), (8192, 32768)
    ours = [row for length in lengths for row in records("attention", rows=length)]
    flops = {row["rows"]: row["flops"] for row in ours}
    lines = {
        f"{PEERS[group]}, bf16, not paged": [fastest(peers, group=group, case=f"prefill {n}") for n in lengths]
        for group in ("fa3", "sdpa")
    } | {f"**`{name}`**": [fastest(ours, cache=name, rows=n) for n in lengths] for name in formats(ours)}

    def cell(row: Record | None, length: int) -> str:
        return f"{micros(row, 0)} ({flops[length] / row['us_per_call'] / 1e6:.0f})" if row else ""

    return [["", *(f"{n:,} tokens" for n in lengths)], *([k, *map(cell, v, lengths)] for k, v in lines.items())]


def listing(rows: Iterable[Record], columns: dict[str, str]) -> Table:
    return [list(columns), *([cell.format(**row) for cell in columns.values()] for row in rows)]


def operations(folder: str = "") -> Table:
    peers, ours = records(f"{folder}peers"), records(f"{folder}operations")
    table: Table = [["operation", "ours", "peer", "speed over the peer", "roofline"]]

    def line(label: str, case: str | None, /, **wanted: object) -> None:
        row, peer = fastest(ours, **wanted), fastest(peers, case=case)
        assert row is not None
        beside = (
            (f"{peer['us_per_call']:,.1f}", f"{peer['us_per_call'] / row['us_per_call']:.2f}×") if peer else ("", "")
        )
        table.append([label, micros(row), *beside, f"{row['roofline_fraction']:.0%}"])

    for state, batch in (("float32", 1), ("float32", 16), ("float16", 1), ("float16", 16)):
        label = f"GDN, one token, batch {batch}, {state} state"
        line(label, f"step {batch}x1", experiment="gdn", workload=f"{batch}x1", state_dtype=state)
    line("GDN, prefill of 8,192", "prefill 1x8192", experiment="gdn", workload="1x8192")
    for tokens in (1, 16):
        line(f"Experts, one projection, batch {tokens}", f"projection {tokens}", workload="projection", batch=tokens)
        line(f"Experts, the routed layer, batch {tokens}", None, workload="layer", batch=tokens)
    for row in records(f"{folder}operations", experiment="attention"):
        line(f"MLA decode, `{row['cache']}`, {row['lengths']}", None, job=row["job"])
    return table


def portable() -> Table:
    rows, hopper = records("portable"), records("attention", rows=1, **USUAL)
    for row in rows:
        beside = fastest(hopper, cache=row["cache"], lengths=row["lengths"])
        assert beside is not None
        row["share"] = beside["us_per_call"] / row["us_per_call"]
    about = {"cache": "`{cache}`", "batch": "{lengths}", "copies": "`{copy}`"}
    return listing(rows, about | {"µs": "{us_per_call:.1f}", "speed over `hopper`": "{share:.2f}×"})


def lab() -> Table:
    peer = fastest([row for row in records("peers") if " bf16 page" in row["peer"]], case="decode 1x131072")
    assert peer is not None
    rows = [row | {"speed": peer["us_per_call"] / row["us_per_call"]} for row in records("lab")]
    about = {"cache": "`{cache}`", "kernel": "`{kernel}`", "µs": "{us_per_call:,.1f}"}
    return listing(rows, about | {"over FlashInfer's bf16": "{speed:.2f}×", "roofline": "{roofline_fraction:.0%}"})


def matmul(folder: str = "") -> Table:
    rows, peers = records(f"{folder}matmul"), records(f"{folder}peers", group="matmul")
    rows.sort(key=lambda row: (-row["inputs"], row["batch"]))
    for row in rows:
        case = "{batch}x{inputs}x{outputs}".format(**row)
        row |= {peer["peer"].split()[1]: peer["us_per_call"] for peer in peers if peer["case"] == case}
        row["speed"] = min(row["bf16"], row["bf16_us_per_call"]) / row["us_per_call"]
    about = {"matrix": "{inputs:,}×{outputs:,}", "rows": "{batch}", "our `q4`": "{us_per_call:.1f}"}
    others = {"our bf16": "{bf16_us_per_call:.1f}", "PyTorch, bf16": "{bf16:.1f}", "PyTorch, 4 bits": "{int4pack:.1f}"}
    return listing(rows, about | others | {"over the faster bf16": "{speed:.2f}×"})


def unpaged() -> Table:
    columns = {"model": "`{model}`", "context": "{context:,}", "ms per step, paged": "{ms}"}
    return listing(paced(records("engine", workload="paged")), columns | {"over unpaged": "{time_over_unpaged:.3f}×"})


def first_token() -> Table:
    rows = [
        row | {"ms": 1e3 * row["ttft_s"], "closing": "no" if row.get("closing_call") is False else "yes"}
        for name in ("engine", "studies/closing_call", "studies/depth")
        for row in records(name, experiment="prefill")
    ]
    about = {"model": "`{model}`", "weights": "`{weights}`", "cache": "`{cache}`", "prompt": "{context:,.0f}"}
    figures = {"ms to the first token": "{ms:,.0f}", "matmul ceiling": "{matmul_fraction:.0%}"}
    return listing(rows, about | {"closing call": "{closing}"} | figures)


def steps() -> Table:
    rows = paced(records("engine", experiment="decode") + records("studies/depth", experiment="decode"))
    rows.sort(key=lambda row: (row["model"], row["weights"], row["batch"], row["context"]))
    about = {"model": "`{model}`", "weights": "`{weights}`", "cache": "`{cache}`", "batch": "{lengths}"}
    figures = {"ms per step": "{ms}", "tokens/s": "{tokens_per_s:.0f}"}
    return listing(rows, about | figures | {"roofline": "{roofline_fraction:.0%}"})


def mixed() -> Table:
    columns = {"workload": "`{workload}`", "ms per step": "{ms}", "tokens/s": "{tokens_per_s:,.0f}"}
    return listing(paced(records("studies/paging", experiment="mixed")), columns)


def capacity() -> Table:
    columns = {"cache": "`{cache}`", "sequences of 131,072": "{sequences}", "largest context": "{largest_context:,}"}
    return listing(records("capacity"), columns)


def _change(row: Record) -> str:
    low, high = row["perplexity_change_low"], row["perplexity_change_high"]
    return f"{100 * row['perplexity_change']:+.2f} [{100 * low:+.2f}, {100 * high:+.2f}]"


_KL = "{kl:.4f} [{kl_low:.4f}, {kl_high:.4f}]"


def _scores(name: str, about: dict[str, str]) -> Table:
    rows = [
        row | {"change": _change(row), "name": re.sub(r".*/|-instruct", "", row["model"], flags=re.IGNORECASE)}
        for row in records(name)
        if row["experiment"] in ("perplexity", "search")
    ]
    return listing(
        rows, about | {"bytes per token": "{kv_bytes_per_token:,}", "perplexity, %": "{change}", "KL (nats)": _KL}
    )


def quality() -> Table:
    return _scores("quality", {"model": "{name}", "cache": "`{cache}`", "bytes held": "{held_bytes:,}"})


def calibrated() -> Table:
    return _scores("calibrated", {"model": "{name}", "cache": "`{cache}`", "windows": "{windows}×{window:,}"})


def search() -> Table:
    return _scores("search", {"text": "{data}", "cache": "`{cache}`", "windows": "{windows}×{window:,}"})


def needles() -> Table:
    counts = {"tokens": "context", "codes": "needles", "found": "found", "found unquantized": "baseline_found"}
    columns = {label: f"{{{column}:,.0f}}" for label, column in (counts | {"lost": "lost"}).items()}
    rows = records("needles") + records("studies/depth", experiment="needles")
    return listing(rows, {"cache": "`{cache}`"} | columns)


def routes() -> Table:
    reference = {row["cache"]: row["perplexity"] for row in records("routes", route="reference")}
    rows = [
        row | {"reference": reference[row["cache"]], "change": row["perplexity"] / reference[row["cache"]] - 1}
        for row in records("routes", route="hopper")
    ]
    scores = {"`hopper`": "{perplexity:.4f}", "`reference`": "{reference:.4f}", "difference": "{change:+.4%}"}
    return listing(rows, {"cache": "`{cache}`"} | scores)


def weights() -> Table:
    rows = records("weights")
    rows = [row | {"change": row["perplexity"] / rows[0]["perplexity"] - 1} for row in rows]
    rows = [row | {"change": f"{row['change']:+.2%}" if row["change"] < 100 else "ruined"} for row in rows]
    return listing(rows, {"weights": "`{weights}`", "perplexity": "{perplexity:.5g}", "change": "{change}"})


def replay() -> Table:
    rows = records("replay")
    table: Table = [["cache", "kernel's error", "format's error"]]
    for name in formats(rows):
        worst = (
            max(row[key] for row in rows if row["cache"] == name) for key in ("relative_error", "quantization_error")
        )
        table.append([f"`{name}`", *(f"{error:.1e}" for error in worst)])
    return table


_DRAFTING = {"tokens per round": "{tokens_per_round:.2f}", "repeated 4-grams": "{repeated_4grams:.0%}"}


def ngram() -> Table:
    rows = records("studies/draft_length", workload="chat")
    rows = [row for row in rows if row["draft_len"] == 7 or row["task"] == "all"]
    rows.sort(key=lambda row: row["task"] == "all")
    return listing(rows, {"task": "`{task}`", "drafts": "{draft_len}", "acceptance": "{acceptance:.0%}"} | _DRAFTING)


def rounds(folder: str = "") -> Table:
    times = {"plain step": "plain_ms_per_step", "round": "ms_per_round", "draft": "draft_ms", "verify": "verify_ms"}
    times |= {"rest": "rest_ms"}
    rows = [
        row | {column: "" if isna(row[column]) else f"{row[column]:.2f}" for column in times.values()}
        for row in records(f"{folder}rounds")
    ]
    about = {"weights": "`{weights}`", "drafter": "`{spec}`", "drafts": "{draft_len}", "context": "{context:,}"}
    figures = {label: f"{{{column}}}" for label, column in times.items()}
    return listing(rows, about | figures | {"round over step": "{round_over_step:.2f}×"})


def drafts() -> Table:
    batched = {(row["spec"], row["draft_len"]): row for row in records("lengths", batch=8)}
    rows = records("lengths", batch=1)
    for row in rows:
        first = float(row["acceptance_by_position"].split()[0])
        row |= {"first": first, "batched": batched[row["spec"], row["draft_len"]]}
    about = {"drafter": "`{spec}`", "drafts": "{draft_len}", "first accepted": "{first:.0%}"}
    speed = {"tokens/s": "{tokens_per_s:,.0f}", "speed-up": "{speedup_over_plain:.2f}×"}
    return listing(rows, about | _DRAFTING | speed | {"speed-up at batch 8": "{batched[speedup_over_plain]:.2f}×"})


def auto() -> Table:
    rows = records("lengths", draft_len="auto")
    for row in rows:
        fixed = [one for one in records("lengths", job=row["job"]) if one["draft_len"] != "auto"]
        best = max(fixed, key=lambda one: one["tokens_per_s"])
        held = next(one for one in fixed if one["timed_draft_len"] == row["timed_draft_len"])
        row |= {"best": best, "share": row["tokens_per_s"] / best["tokens_per_s"]}
        row |= {"held": held, "share_of_held": row["tokens_per_s"] / held["tokens_per_s"]}
    about = {"drafter": "`{spec}`", "batch": "{batch}", "best fixed length": "{best[draft_len]}"}
    shares = {"`auto` over it": "{share:.1%}", "length that `auto` held": "{held[draft_len]}"}
    return listing(rows, about | shares | {"`auto` over that length, fixed": "{share_of_held:.1%}"})


def study_rounds() -> Table:
    """A line for each job, which has both lengths."""
    rows = records("studies/ablation", workload="filled") + records("studies/draft_length", workload="filled")
    longer = {row["job"]: row for row in rows if row["draft_len"] == 7}
    rows = [row | {"longer": longer[row["job"]]} for row in rows if row["draft_len"] == 3]
    about = {"model": "`{model}`", "cache": "`{cache}`", "page": "{page_size}", "drafter": "`{spec}`"}
    costs = {"3 drafts": "{round_over_step:.2f}×", "7 drafts": "{longer[round_over_step]:.2f}×"}
    return listing(rows, about | {"context": "{context:,.0f}", "ms per plain step": "{plain_ms_per_step:.2f}"} | costs)


def study_split() -> Table:
    whole = {row["lengths"]: row["ms_per_step"] for row in records("studies/split_kv", split=False)}
    rows = [row | {"whole": whole[row["lengths"]]} for row in records("studies/split_kv", split=True)]
    return listing(rows, {"batch": "{lengths}", "ms per step, split": "{ms_per_step:.2f}", "not split": "{whole:.2f}"})


def study_steps() -> Table:
    parts = ("long_context", "decode"), ("paging", "decode"), ("depth", "concurrency")
    rows = [row | {"study": name} for name, kind in parts for row in records(f"studies/{name}", experiment=kind)]
    about = {"study": "`{study}`", "model": "`{model}`", "cache": "`{cache}`", "page": "{page_size}"}
    return listing(
        paced(rows), about | {"batch": "{lengths}", "ms per step": "{ms}", "tokens/s": "{tokens_per_s:,.0f}"}
    )


def study_choose() -> Table:
    rows = sorted(paced(records("studies/choose", experiment="decode")), key=lambda row: row["ms_per_step"])
    sizes = {"cache": "`{cache}`", "bytes per token": "{kv_bytes_per_token:,.0f}"}
    return listing(rows, sizes | {"ms per step": "{ms}", "tokens/s": "{tokens_per_s:,.0f}"})


def studies() -> Table:
    about = {"model": "{name}", "cache": "`{cache}`", "windows": "{windows:.0f}×{window:,.0f}"}
    head, *ablation = _scores("studies/ablation", about)
    return [head, *ablation, *_scores("studies/long_context", about)[1:]]


def published() -> Table:
    """Ours is `column` of the `rows` in `file`, divided by that of the row `over` if there is one."""
    table: Table = [["workload", "ours", "published", "by, and on"]]
    for entry in read_csv(HERE / "published.csv", dtype=str, keep_default_na=False).to_dict("records"):
        frame = read_results(HERE / f"{entry['file']}.csv")
        [divisor] = frame.query(entry["over"])[entry["column"]] if entry["over"] else [1]
        ours = [format(value / divisor, entry["format"]) for value in frame.query(entry["rows"])[entry["column"]]]
        table.append([entry["workload"], "; ".join(ours) or "not measured", entry["published"], entry["source"]])
    return table


_KERNELS = decode, shapes, portable, lab, prefill, operations, matmul
_ENGINE = steps, unpaged, first_token, mixed, capacity, rounds, drafts, auto, ngram, published
_STUDIES = study_rounds, study_split, study_steps, study_choose
_QUALITY = quality, calibrated, search, studies, needles, routes, replay, weights
TABLES: dict[str, Callable[[], Table]] = {make.__name__: make for make in (*_KERNELS, *_ENGINE, *_STUDIES, *_QUALITY)}
TABLES |= {f"h200_{make.__name__}": partial(make, "h200/") for make in (decode, operations, matmul, rounds)}


def rendered(page: str) -> str:
    """The page with a new table under each `<!-- table: name -->`."""

    def table(match: re.Match[str]) -> str:
        head, *body = TABLES[match[2]]()
        return match[1] + "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *body))

    return re.sub(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(rendered(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
