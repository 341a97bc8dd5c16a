"""The decode rate of real answers, and what their rounds of speculation accepted."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from pallas_kernels.errors import InputError
from research.engine import Answer, Engine, Request
from research.engine.pages import pages_for
from research.engine.program import programs_compiled
from research.engine.request import RoundCount
from research.engine.sampling import require_count

_WARM_UP_TOKENS = 4
_programs_at_last_run: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class Decoded:
    answers: list[Answer]
    tokens: int
    """Those that came after every request had its first."""
    seconds: float
    """From then until the last."""
    compile_s: float

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        answers = [answer for part in parts for answer in part.answers]
        tokens, seconds = sum(part.tokens for part in parts), sum(part.seconds for part in parts)
        return cls(answers, tokens, seconds, sum(part.compile_s for part in parts))

    @property
    def tokens_per_s(self) -> float | None:
        """None if every answer ended at its first token."""
        return self.tokens / self.seconds if self.tokens else None


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    acceptance: float | None
    """Accepted over drafted. None if nothing was drafted."""
    by_position: tuple[float, ...]
    """The same for first drafts, second drafts and so on. A draft after a rejected one counts as rejected."""
    tokens_per_round: float | None
    mean_draft_len: float | None
    """The length that was asked for."""

    @classmethod
    def of(cls, rounds: Iterable[RoundCount]) -> Self:
        length, drafted, accepted = np.array(list(rounds), int).reshape(-1, 3).T
        if not len(length):
            return cls(0, None, (), None, None)
        by_position = tuple(float((accepted > i).sum() / (drafted > i).sum()) for i in range(drafted.max()))
        overall = float(accepted.sum() / drafted.sum()) if by_position else None
        return cls(len(length), overall, by_position, 1 + float(accepted.mean()), float(length.mean()))


def repeated_share(answers: Iterable[Sequence[int]], n: int = 4) -> float | None:
    """Of the runs of `n` tokens, those that came earlier in the same answer. None if no answer is that long."""
    runs = [[tuple(ids[i : i + n]) for i in range(len(ids) - n + 1)] for ids in answers]
    count = sum(map(len, runs))
    return 1 - sum(len(set(own)) for own in runs) / count if count else None


def time_answers(
    engine: Engine, prompts: Sequence[Sequence[int]], new_tokens: int, *, runs: int = 1, seed: int = 0, **sampling: Any
) -> Decoded:
    """Sends prompts together, and gives the run of median rate. `sampling` is as for `Engine.submit`.

    Short answers come first. They leave the prompts in the prompt cache, so that in a timed run all requests begin to
    decode together. A run in which a step compiled is not counted. Nor is an engine's first after any program has
    compiled, since that records its CUDA graphs again.
    """
    require_count("runs", runs)
    require_count("new_tokens", new_tokens)
    if engine.busy:
        raise InputError("the engine has unfinished requests, which would be timed too; finish or cancel them")
    if not 1 <= len(prompts) <= engine.max_requests:
        raise InputError(f"{len(prompts)} requests cannot run together with max_requests={engine.max_requests}")
    if (pages := sum(pages_for(len(ids) + new_tokens - 1, engine.page_size) for ids in prompts)) > engine.pages:
        raise InputError(f"these requests need max_tokens={pages * engine.page_size} together, not {engine.max_tokens}")
    compiled_before = engine.compile_s

    def counted_run() -> Decoded:
        while True:
            before, _programs_at_last_run[engine] = _programs_at_last_run.get(engine, 0), programs_compiled()
            run = _serve(engine, prompts, new_tokens, seed, sampling)
            if before == programs_compiled() and not run.compile_s:
                return run

    _serve(engine, prompts, 1, seed, sampling)
    while _serve(engine, prompts, min(new_tokens, _WARM_UP_TOKENS), seed, sampling).compile_s:
        pass
    timed = sorted((counted_run() for _ in range(runs)), key=lambda run: run.tokens_per_s or 0)
    median = timed[(runs - 1) // 2]
    return Decoded(median.answers, median.tokens, median.seconds, engine.compile_s - compiled_before)


def _serve(
    engine: Engine, prompts: Sequence[Sequence[int]], limit: int, seed: int, sampling: dict[str, Any]
) -> Decoded:
    requests: list[Request] = []
    compiled = engine.compile_s
    try:
        for i, prompt in enumerate(prompts):  # Equal prompts get other samples.
            requests.append(engine.submit(prompt, limit, seed=seed ^ i, **sampling))
        while not all(request.ids for request in requests):
            engine.advance()
        start, early = time.perf_counter(), sum(len(request.ids) for request in requests)
        while engine.busy:
            engine.advance()
        seconds = time.perf_counter() - start
    finally:
        for request in requests:
            engine.cancel(request)
    engine.advance()  # Waits for a step that was dispatched before the last answer's end was read.
    tokens = sum(len(request.ids) for request in requests) - early
    return Decoded(list(map(engine.answer, requests)), tokens, seconds, engine.compile_s - compiled)
