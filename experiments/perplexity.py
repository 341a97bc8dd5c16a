"""experiment=perplexity"""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from experiments.baselines import describe_baseline, shared_baseline
from experiments.config import Config, DataChoice
from experiments.console import progress_bar
from experiments.engines import describe, load_engine
from models import load_config
from pallas_kernels.errors import InputError
from research import Engine
from research.engine.pages import pages_for
from research.measure.quality import Baseline, measure_baseline, measure_quality, unquantized
from research.results import Row
from research.text import Text, cut_windows, read_text


def run(config: Config) -> list[Row]:
    """Perplexity of a text through the paged cache, and its KL divergence from the unquantized cache."""
    engine, text = load_for_text(config)
    data = config.data
    windows = cut_windows(engine.tokenizer.encode(text.content), data.window, data.count(), data.spread)
    return [score(engine, text, data, windows)]


def load_for_text(config: Config) -> tuple[Engine, Text]:
    """An engine for one window. It must not be calibrated on the text that it is to score."""
    text, window = read_text(config.data.path, config.data.field), config.data.window
    if window > (positions := load_config(config.model.name).max_positions):
        raise InputError(f"data.window cannot be {window}; {config.model.name} serves 2 to {positions} positions")
    engine = load_engine(config, [window])
    if engine.calibrated.about and engine.calibrated.about.text_sha256 == text.sha256:
        raise InputError(f"{text.name} cannot both calibrate the cache and score it; give data.path another text")
    return engine, text


def score(engine: Engine, text: Text, data: DataChoice, windows: Int[np.ndarray, "windows tokens"]) -> Row:
    baseline = _baseline(engine, windows)
    with progress_bar(f"tokens with {engine.cache_name}", windows.size) as advance:
        quality = measure_quality(engine, baseline, advance)
    held = pages_for(data.window, engine.page_size) * engine.memory.page_bytes + engine.memory.sequence_bytes
    about = describe_windows(text, data, len(windows)) | describe_baseline(baseline.engine)
    return {**describe(engine, prefill=True), "held_bytes": held, **about, **dataclasses.asdict(quality)}


def describe_windows(text: Text, data: DataChoice, count: int) -> dict[str, object]:
    return {
        "data": text.name,
        "data_sha256": text.sha256,
        "window": data.window,
        "windows": count,
        "spread": data.spread,
    }


def _baseline(engine: Engine, windows: Int[np.ndarray, "windows tokens"]) -> Baseline:
    def measure() -> list[Float[np.ndarray, "tokens hidden"]]:
        with progress_bar("tokens with the unquantized cache", windows.size) as advance:
            return measure_baseline(engine, windows, advance).hidden

    hidden = shared_baseline(engine, (windows.shape, windows.tobytes()), measure)
    return Baseline(unquantized(engine, windows.shape[1]), windows, hidden)
