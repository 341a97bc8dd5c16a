"""experiment=mixed"""

import dataclasses
from typing import cast

from experiments import decode
from experiments.config import Config, describe_lengths
from experiments.engines import describe, load_engine
from research import Engine
from research.measure.serving import time_requests
from research.results import Row

_PROMPT = 64


def run(config: Config) -> list[Row]:
    """Streams of mixed lengths, up to `context`, against as many equal streams that hold as many tokens."""
    pairs = tuple(max(config.context >> halvings, 1) for halvings in range(6, -1, -1) for _ in range(2))
    mixed = pairs if config.lengths is None else config.sequence_lengths()
    mean, longer = divmod(sum(mixed), len(mixed))
    equal = (mean,) * (len(mixed) - longer) + (mean + 1,) * longer
    engine = load_engine(config, mixed, equal)

    # The published form: the lengths are only limits, and every stream has a short prompt and a short answer.
    shortest = min(*mixed, engine.model.config.max_positions)
    prompt = min(_PROMPT, (shortest + 1) // 2)
    new_tokens = min(config.max_new_tokens, shortest - prompt + 1)
    return [
        *_compared("filled", *(decode.measure(engine, lengths, config.seed) for lengths in (mixed, equal))),
        *_compared("limits", *(_serve(engine, limits, prompt, new_tokens, config.seed) for limits in (mixed, equal))),
    ]


def _serve(engine: Engine, lengths: tuple[int, ...], prompt: int, new_tokens: int, seed: int) -> Row:
    lengths = tuple(min(length, engine.model.config.max_positions) for length in lengths)
    limits = [length - prompt + 1 for length in lengths]
    timing = time_requests(engine, [prompt] * len(lengths), new_tokens, limits=limits, seed=seed)
    about = {"prompt_tokens": prompt, "new_tokens": new_tokens}
    return {
        **describe(engine, batch=min(len(lengths), engine.max_requests)),
        **describe_lengths(lengths),
        **about,
        **dataclasses.asdict(timing),
    }


def _compared(form: str, mixed: Row, equal: Row) -> list[Row]:
    ratio = cast(float, mixed["tokens_per_s"]) / cast(float, equal["tokens_per_s"])
    return [{**mixed, "workload": f"mixed_{form}", "rate_over_equal": ratio}, {**equal, "workload": f"equal_{form}"}]
