"""experiment=speculation"""

import dataclasses
import json
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from experiments.baselines import scope
from experiments.config import Config
from experiments.console import progress_bar
from experiments.engines import describe, load_engine
from experiments.workloads import Wave, Workload, workloads
from pallas_kernels.errors import InputError
from research import Engine
from research.engine.request import RoundCount
from research.measure.round import time_round
from research.measure.speculation import Acceptance, Decoded, repeated_share, time_answers
from research.measure.step import StepTiming, time_decode
from research.results import Row


class _Plain(NamedTuple):
    waves: list[Decoded]
    step: StepTiming


# The jobs of one process that differ only in their drafter share the runs without one.
_plains: dict[tuple[str, str, tuple[Wave, ...]], _Plain] = {}
_PLAINS_KEPT = 64


def run(config: Config) -> list[Row]:
    """Decode rate and acceptance with a drafter, against plain decoding, and what a round costs."""
    lengths = config.spec.lengths
    for length in lengths:
        if isinstance(length, int):
            _require_curve(config, length)
    loads = workloads(config)
    held = [[len(ids) + config.max_new_tokens - 1 for ids in wave.prompts] for load in loads for wave in load.waves]
    longest = "auto" if "auto" in lengths else max(lengths)  # It needs the most memory.
    planned = dataclasses.replace(config, spec=dataclasses.replace(config.spec, draft_len=longest))
    engine = load_engine(planned, *held, *(load.depths for load in loads))
    engines = [engine if length == longest else engine.replace(draft_len=length) for length in lengths]
    return [row for load in loads for row in _measure(engines, load, config)]


def _measure(engines: Sequence[Engine], load: Workload, config: Config) -> list[Row]:
    """The engines differ in their draft length."""
    plain, compile_s = _plain(engines[0], load, config)
    answered = [plain.waves] if engines[0].drafter is None else _answer(engines, load, config)
    return [
        row
        for engine, waves in zip(engines, answered, strict=True)
        for row in _rows(engine, load, waves, plain, config, compile_s if engine is engines[0] else 0.0)
    ]


def _rows(
    engine: Engine, load: Workload, waves: list[Decoded], plain: _Plain, config: Config, compile_s: float
) -> list[Row]:
    """A row for the whole workload, after one for each wave if it has several."""
    shared = {**describe(engine, batch=len(load.depths)), "workload": load.name, **load.columns}
    whole: dict[str, object] = {**shared, "task": "all"}
    total = Decoded.total(waves)
    if waves:
        whole |= _answers(load, load.waves, total, Decoded.total(plain.waves), engine.drafter is not None)
    whole |= {"plain_ms_per_step": plain.step.ms_per_step, "compile_s": compile_s}
    if engine.drafter is not None:
        length = _timed_length(engine, [count for answer in total.answers for count in answer.rounds])
        whole |= _round(engine, load, length, plain.step, config, compile_s + total.compile_s)
    parts = [
        {
            **shared,
            "task": ", ".join(dict.fromkeys(task.name for task in wave.tasks)),
            **_answers(load, [wave], ours, theirs, engine.drafter is not None),
        }
        for wave, ours, theirs in zip(load.waves, waves, plain.waves, strict=True)
    ]
    return [*parts, whole] if len(parts) > 1 else [whole]


def _plain(engine: Engine, load: Workload, config: Config) -> tuple[_Plain, float]:
    """The workload without a drafter, and what this job spent on compiling for it."""
    settings = dataclasses.asdict(config) | {"spec": None}
    key = json.dumps([scope(), settings]), load.name, load.waves
    if key in _plains:
        return _plains[key], 0.0
    twin = engine.replace(spec=None, draft_len=None)
    plain = _Plain(_answer([twin], load, config)[0], time_decode(twin, load.depths, seed=config.seed))
    if len(_plains) == _PLAINS_KEPT:
        del _plains[next(iter(_plains))]
    _plains[key] = plain
    return plain, Decoded.total(plain.waves).compile_s + plain.step.compile_s


def _answer(engines: Sequence[Engine], load: Workload, config: Config) -> list[list[Decoded]]:
    """Each engine's waves. They take turns on each, in a new order, so that a host whose speed drifts favours none."""
    options = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
    options |= {"runs": config.speculation.runs, "seed": config.seed}
    answered: list[list[Decoded]] = [[] for _ in engines]
    drafter, rng = engines[0].drafter, random.Random(config.seed)
    with progress_bar(f"{load.name}, {drafter.name if drafter else 'plain'}", len(load.waves)) as advance:
        for wave in load.waves:
            for engine, waves in rng.sample(list(zip(engines, answered, strict=True)), len(engines)):
                waves.append(time_answers(engine, wave.prompts, config.max_new_tokens, **options))
                if len(engines) > 1:  # One pool at a time.
                    engine.free_pool()
            advance(1)
    return answered


def _answers(load: Workload, waves: Sequence[Wave], ours: Decoded, plain: Decoded, drafted: bool) -> Row:
    lengths, batch = [len(ids) for wave in waves for ids in wave.prompts], len(waves[0].prompts)
    rate, plain_rate = ours.tokens_per_s, plain.tokens_per_s
    row: dict[str, object] = {
        "lengths": f"{batch}x" + "-".join(map(str, dict.fromkeys([min(lengths), max(lengths)]))),
        "batch": batch,
        "context": max(lengths),
        "new_tokens": sum(len(answer.ids) for answer in ours.answers),
        "tokens_per_s": rate,
        "plain_tokens_per_s": plain_rate,
        "speedup_over_plain": rate / plain_rate if rate and plain_rate else None,
        "repeated_4grams": repeated_share(answer.ids for answer in ours.answers),
    }
    if len(ours.answers) == 1:
        prompt = waves[0].tasks[0].prompt if load.name == "chat" else None
        row |= {"prompt": str(list(prompt)) if isinstance(prompt, tuple) else prompt, "text": ours.answers[0].text}
    if not drafted:
        return row
    counted = dataclasses.asdict(Acceptance.of(count for answer in ours.answers for count in answer.rounds))
    counted["acceptance_by_position"] = " ".join(f"{share:.3f}" for share in counted.pop("by_position")) or None
    if not load.columns["temperature"]:
        same = [a.ids == b.ids for a, b in zip(ours.answers, plain.answers, strict=True)]
        counted["same_as_plain"] = sum(same) / len(same)
    return row | counted


def _timed_length(engine: Engine, rounds: Sequence[RoundCount]) -> int:
    """Under `auto` the length that it drafted most often, or else the drafter's own."""
    assert engine.drafter is not None
    if isinstance(engine.draft_len, int):
        return engine.draft_len
    chosen = Counter(count.length for count in rounds if count.length)
    return chosen.most_common(1)[0][0] if chosen else engine.drafter.draft_len


def _round(engine: Engine, load: Workload, length: int, step: StepTiming, config: Config, compile_s: float) -> Row:
    _require_curve(config, length)
    timing = time_round(engine, load.depths, length, seed=config.seed, breakdown=config.speculation.breakdown)
    cost = timing.ms_per_round / step.ms_per_step
    times = {name: value for name, value in dataclasses.asdict(timing).items() if value is not None}
    row = {"timed_draft_len": length, **times, "round_over_step": cost}
    row["compile_s"] = compile_s + timing.compile_s
    if (curve := config.speculation.acceptance) is not None:
        row["given_acceptance"] = " ".join(map(str, curve[:length]))
        row["projected_speedup"] = (1 + sum(curve[:length])) / cost
    return row


def _require_curve(config: Config, length: int) -> None:
    if (curve := config.speculation.acceptance) is not None and len(curve) < length:
        raise InputError(f"speculation.acceptance has {len(curve)} positions, too few for a round of {length} drafts")
