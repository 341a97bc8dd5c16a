"""experiment=calibrate"""

import dataclasses

from experiments import attention
from experiments.config import Config, describe_lengths
from experiments.console import cause_of, log, progress_bar
from models import load_config
from models.config import GdnConfig
from models.model import load_packing
from pallas_kernels.attention.batch import VERIFY_WIDTH
from pallas_kernels.errors import InputError
from pallas_kernels.routes import resolve_route
from research.engine.batch import padded_spans
from research.engine.profiles import profile_path, update_profile
from research.measure import candidates
from research.measure.calibrate import Operation, Trial, calibrate
from research.measure.products import packed_products
from research.results import Row


def run(config: Config) -> list[Row]:
    """Times other routes and tiles for a step of `batch` x `attention.rows` rows, and writes the card's profile."""
    if resolve_route(config.route) == "reference":
        raise InputError("route 'reference' has nothing to calibrate; run on an NVIDIA card, with another route")
    if config.profile == "none":
        raise InputError("experiment=calibrate writes a profile; give profile=auto, or a file")
    if not (operations := _operations(config)):
        raise InputError(
            f"nothing of {', '.join(config.calibrate.names())} has tiles here; attention needs up to 16 rows, "
            "gdn a hybrid model, and matmul packed weights and up to 128 rows"
        )
    update_profile(config.profile, {})  # Refuses a file that is no profile, or cannot be written, before any timing.
    rows: list[Row] = []
    for operation in operations:
        try:
            rows += _calibrate(operation, config)
        except Exception as error:
            if not rows:
                raise
            return [{"status": "error", "error": cause_of(error), "operation": operation.key}, *rows]
    log.print(f"Wrote {profile_path(config.profile)}")
    return rows


def _calibrate(operation: Operation, config: Config) -> list[Row]:
    """Another route goes last, since it is the likeliest to fault."""
    likeliest = operation.candidates[: config.calibrate.candidates]
    ordered = sorted(likeliest, key=lambda choice: choice.route != operation.default.route)
    with progress_bar(operation.key[:32], len(ordered)) as advance:
        default, *others = trials = calibrate(operation._replace(candidates=ordered), advance)
    chosen = next((trial for trial in others if trial.verdict == "chosen"), None)
    update_profile(config.profile, {operation.key: chosen and _entry(chosen, default)})
    return [{**describe_lengths(config.sequence_lengths()), **_row(operation.key, trial, default)} for trial in trials]


def _operations(config: Config) -> list[Operation]:
    """At the sizes of the engine's step, which pads its batch."""
    model, names, rows = load_config(config.model.name), config.calibrate.names(), config.attention.rows
    batch, common, found = padded_spans(len(config.sequence_lengths()), 1), (config.route, config.seed), []
    if "attention" in names and rows <= VERIFY_WIDTH:
        work, formats = attention.workload(config), dict.fromkeys(attention.layer_formats(config))
        found += [candidates.for_attention(work, format, config.cache.page_size, *common) for format in formats]
    if "gdn" in names:
        shapes = dict.fromkeys(layer.mixer for layer in model.layers if isinstance(layer.mixer, GdnConfig))
        found += [candidates.for_gdn(shape, batch, rows, config.model.state_dtype, *common) for shape in shapes]
    if "matmul" in names:
        products = packed_products(model, load_packing(config.model.name, config.weights.name), batch * rows)
        found += [candidates.for_product(product, *common) for product in products]
    return [operation for operation in found if operation]


def _entry(chosen: Trial, default: Trial) -> dict[str, object]:
    assert chosen.timing and default.timing
    times = {"us_per_call": chosen.timing.us_per_call, "default_us_per_call": default.timing.us_per_call}
    return {"route": chosen.choice.route, "tiles": dict(chosen.choice.tiles), **times}


def _row(key: str, trial: Trial, default: Trial) -> Row:
    tiles = " ".join(f"{name}={size}" for name, size in trial.choice.tiles) or "default"
    verdict, _, cause = trial.verdict.partition(": ")
    row = {"weights_origin": "random", "operation": key, "route": trial.choice.route, "candidate": tiles}
    if trial.timing and default.timing:
        measured = {name: value for name, value in dataclasses.asdict(trial.timing).items() if name != "tiles"}
        row |= measured | {"speedup_over_default": default.timing.us_per_call / trial.timing.us_per_call}
    return row | {"verdict": verdict, "cause": cause}
