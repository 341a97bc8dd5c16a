"""experiment=search"""

import itertools
from pathlib import Path

from filelock import FileLock

from experiments import sensitivity
from experiments.config import Config
from experiments.perplexity import load_for_text, score
from models.disk import write_whole
from pallas_kernels.errors import InputError
from pallas_kernels.formats import with_layers
from pallas_kernels.formats.compose import SAME
from research import Engine
from research.measure.search import choose_codecs
from research.measure.sensitivity import Sensitivity, is_exact, plan_trials
from research.results import Row
from research.text import cut_windows


def run(config: Config) -> list[Row]:
    """The best codecs per layer for a budget of bytes, saved for `cache=`, and scored beside `cache` on other text."""
    formats, data, count = sensitivity.candidates(config), config.data, config.data.count()
    engine, text = load_for_text(config)
    budget = engine.kv_bytes_per_token if config.search.budget is None else config.search.budget
    choose_codecs(plan_trials(engine, formats), budget)  # Refuses too small a budget before anything is measured.
    ids = engine.tokenizer.encode(text.content)
    windows = cut_windows(ids, data.window, 2 * (count or max(len(ids) // data.window // 2, 1)), data.spread)
    tuning, held_out = windows[: len(windows) // 2], windows[len(windows) // 2 :]

    exact = is_exact(engine.model.config, config.sensitivity.exact)
    measured = sensitivity.measure(engine, tuning, formats, exact)
    chosen = choose_codecs(measured, budget)
    layers = _layers(chosen)
    path = _save(config.cache.file()._replace(layers=layers).text(), Path(config.out).expanduser())

    def row(engine: Engine, sides: list[Sensitivity]) -> Row:
        found = {"predicted_kl": sum(one.kl for one in sides), "exact": exact, "budget": budget}
        return {**score(engine, text, data, held_out), "cache": engine.cache_name, **found}

    searched = engine.replace(cache=with_layers(engine.format, layers))
    uniform = [one for one in measured if one.codec == SAME]
    return [row(engine, uniform), {**row(searched, chosen), "cache_file": str(path)}]


def _layers(chosen: list[Sensitivity]) -> dict[int, str]:
    """Those that differ from the cache's own codecs."""
    names = {(one.layer, one.side): one.codec for one in chosen}
    pairs = {layer: (names[layer, "key"], names[layer, "value"]) for layer, _ in names}
    return {layer: "+".join(dict.fromkeys(pair)) for layer, pair in pairs.items() if pair != (SAME, SAME)}


def _save(text: str, folder: Path) -> Path:
    """Under the first name that no other result has."""
    paths = (folder / f"searched{f'-{n}' * (n > 1)}.yaml" for n in itertools.count(1))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".searched.lock"):
            path = next(path for path in paths if not path.exists() or path.read_bytes() == text.encode())
            write_whole(path, text.encode())
    except OSError as error:
        raise InputError(f"cannot save the format in {folder}: {error.strerror}; give `out` another folder") from None
    return path
