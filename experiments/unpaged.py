"""experiment=unpaged"""

from typing import cast

from experiments import decode
from experiments.config import Config
from experiments.engines import load_engine
from models import load_config
from pallas_kernels.errors import InputError
from research.measure.unpaged import library, unpaged, unpaged_layers
from research.results import Row


def run(config: Config) -> list[Row]:
    """One sequence's decode step on shuffled pages, against the same step with cuDNN's unpaged attention."""
    lengths = config.sequence_lengths()
    if len(lengths) != 1:
        raise InputError(f"experiment=unpaged times one sequence, not {len(lengths)}; give only `context`")
    if (name := config.cache.format.name) != "bf16":
        raise InputError(f"experiment=unpaged compares 16-bit caches, not {name}; choose cache=bf16")
    unpaged_layers(config.model.name, load_config(config.model.name), *lengths)
    engine = load_engine(config, lengths)
    paged, baseline = (
        decode.measure(e, lengths, config.seed) for e in (engine, unpaged(engine, *lengths, config.seed))
    )
    ratio = cast(float, paged["ms_per_step"]) / cast(float, baseline["ms_per_step"])
    return [
        {**paged, "workload": "paged", "time_over_unpaged": ratio},
        {**baseline, "workload": "unpaged", "kernel": f"{library()}_unpaged"},
    ]
