"""Runs one job in this process. A sweep's processes import it, so it leaves out Hydra, pandas and matplotlib."""

import gc
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import jax

from experiments import (
    attention,
    calibrate,
    capacity,
    compare,
    concurrency,
    decode,
    gdn,
    generate,
    matmul,
    mixed,
    moe,
    needles,
    perplexity,
    prefill,
    quantize,
    search,
    sensitivity,
    speculation,
    train,
    unpaged,
)
from experiments.config import DRAFTING, Config, SpecChoice
from experiments.console import cause_of
from experiments.own import plain, run_own
from experiments.tracing import save_trace
from pallas_kernels.errors import InputError
from research.engine import DoesNotFit
from research.engine.device import claim_device, use_compilation_cache
from research.results import Row

EXPERIMENTS: Mapping[str, Callable[[Config], list[Row]]] = {
    "compare": compare.run,
    "perplexity": perplexity.run,
    "needles": needles.run,
    "sensitivity": sensitivity.run,
    "search": search.run,
    "generate": generate.run,
    "attention": attention.run,
    "gdn": gdn.run,
    "moe": moe.run,
    "matmul": matmul.run,
    "calibrate": calibrate.run,
    "decode": decode.run,
    "unpaged": unpaged.run,
    "mixed": mixed.run,
    "prefill": prefill.run,
    "concurrency": concurrency.run,
    "capacity": capacity.run,
    "speculation": speculation.run,
    "train": train.run,
    "quantize": quantize.run,
}


def start_jax() -> None:
    claim_device()  # Before any job starts JAX, since a later one may need the whole card.
    use_compilation_cache()


def run_job(config: Config, folder: Path, refuse: bool = False) -> list[Row]:
    """Its measurements, or a row that says why it failed. With `refuse`, bad input is raised."""
    try:
        config.check()
        rows = EXPERIMENTS.get(config.experiment, run_own)(config)
        if not config.trace:
            return rows
        free_arrays()
        trace = str(save_trace(config, folder / "trace"))
        return [{**row, "trace": trace} for row in rows]
    except InputError as error:
        if refuse:
            raise
        return failure(" ".join(str(error).split()), oom=isinstance(error, DoesNotFit))
    except Exception as error:
        write_text(folder / "traceback.txt", traceback.format_exc())
        oom = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        return failure(f"{cause_of(error)} (see {folder / 'traceback.txt'})", oom)


def free_arrays() -> None:
    jax.clear_caches()  # traced programs hold arrays as constants
    gc.collect()


def failure(cause: str, oom: bool) -> list[Row]:
    return [{"status": "oom" if oom else "error", "error": cause}]


def describe_job(config: Config) -> dict[str, object]:
    """What every row says of its job. An experiment puts the route and the kernel that ran in place of these."""
    return {
        "experiment": config.experiment,
        "model": config.model.name,
        "weights_origin": config.model.weights_origin,
        "weights": config.weights.name,
        "cache": config.cache.format.name,
        "page_size": config.cache.page_size,
        "route": config.route,
        "kernel": "",
        "status": "ok",
        "error": "",
        **config.kernel.columns,
        **(_drafter(config.spec) if config.experiment in DRAFTING or config.spec.name != "none" else {}),
        "memory": config.memory,
        "seed": config.seed,
        **{f"args.{name}": plain(value) for name, value in config.args.items()},
    }


def _drafter(spec: SpecChoice) -> dict[str, object]:
    arguments = ", ".join(f"{name}={value!r}" for name, value in spec.args.items())
    source = spec.source if spec._target_ is None else f"{spec._target_}({arguments})"
    length = " ".join(map(str, spec.lengths)) if isinstance(spec.draft_len, list) else spec.draft_len
    columns = {"spec": spec.name, "draft_len": length, "spec_source": source}
    return {name: value for name, value in columns.items() if value is not None}


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
