"""experiment=sensitivity"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from experiments.config import Config
from experiments.console import progress_bar
from experiments.engines import describe
from experiments.perplexity import describe_windows, load_for_text
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat
from pallas_kernels.formats.compose import SAME
from research import Engine
from research.measure.sensitivity import Sensitivity, is_exact, measure_sensitivity, plan_trials
from research.results import Row
from research.text import cut_windows


def run(config: Config) -> list[Row]:
    """The KL that each layer's keys, and its values, cost when they alone are quantized."""
    formats = candidates(config)
    engine, text = load_for_text(config)
    data = config.data
    windows = cut_windows(engine.tokenizer.encode(text.content), data.window, data.count(), data.spread)
    about = {**describe(engine, prefill=True), **describe_windows(text, data, len(windows))}
    del about["kv_bytes_per_token"]  # No row is of the whole format.
    exact = is_exact(engine.model.config, config.sensitivity.exact)
    return [
        {**about, "exact": exact, **one._asdict()} | ({"codec": engine.cache_name} if one.codec == SAME else {})
        for one in measure(engine, windows, formats, exact)
    ]


def candidates(config: Config) -> dict[str, CacheFormat]:
    """The cache's own codecs, and those of `sensitivity.codecs`."""
    if (format := config.cache.format).layers:
        raise InputError(f"experiment={config.experiment} tries every layer itself; give a cache without layers")
    return {SAME: format, **config.sensitivity.formats()}


def measure(
    engine: Engine, windows: Int[np.ndarray, "windows tokens"], formats: Mapping[str, CacheFormat], exact: bool
) -> list[Sensitivity]:
    with progress_bar("trials of one codec in one layer", len(windows) * len(plan_trials(engine, formats))) as advance:
        return measure_sensitivity(engine, windows, formats, exact, advance)
