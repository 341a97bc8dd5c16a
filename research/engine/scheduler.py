"""Decides which rows each step runs. Host bookkeeping only: it never touches the device."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from research.engine.batch import LATEST, NO_SLOT, SLOTS, SPAN_ROWS, Span
from research.engine.pages import PageAllocator, pages_for
from research.engine.sampling import Sampling


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    answer: list[int] = field(default_factory=list)
    finish: Literal["end", "length"] | None = None
    fed: int = 0
    """Tokens given to steps so far. It runs ahead of `answer`."""
    slot: int = NO_SLOT
    pages: Int[np.ndarray, " pages"] = field(default_factory=lambda: np.empty(0, np.int32))

    @property
    def tokens_needed(self) -> int:
        """The answer's last token is never fed back, so it needs no place in the cache."""
        return len(self.prompt) + self.max_new_tokens - 1


class Plan(NamedTuple):
    spans: list[Span]
    width: int
    samples: dict[int, Request]
    """The request that receives each span's sampled token, by the span's index."""


class Scheduler:
    """First come, first served. A request starts once all the pages that it may need are free."""

    def __init__(
        self, requests: Iterable[Request], pages: int, page_size: int, chunk: int, end_tokens: Collection[int] = ()
    ) -> None:
        """`chunk` is the most prompt tokens in one step. Each request must fit the empty pool."""
        self.allocator = PageAllocator(pages)
        self._page_size, self._chunk, self._end_tokens = page_size, chunk, end_tokens
        self._waiting = deque(requests)
        self._running: list[Request] = []
        self._slots = list(range(SLOTS))

    def plan(self) -> Plan | None:
        """The next step, prompts before answers, or None when nothing is left to run."""
        self._admit()
        if not self._running:
            return None
        prefilling = [request for request in self._running if request.fed < len(request.prompt)]
        plan = self._prefill(prefilling) if prefilling else self._decode()
        # Steps run in order, so a later one may take these pages before this one has finished.
        for request in plan.samples.values():
            if request.fed == request.tokens_needed:
                self._retire(request)
        return plan

    def record(self, plan: Plan, tokens: Sequence[int]) -> None:
        """Takes in what a step sampled. Later steps may have been planned since; what follows an end is dropped."""
        for index, request in plan.samples.items():
            if request.finish is not None:
                continue
            request.answer.append(tokens[index])
            if tokens[index] in self._end_tokens:
                request.finish = "end"
                if request.slot != NO_SLOT:
                    self._retire(request)
            elif len(request.answer) == request.max_new_tokens:
                request.finish = "length"

    def _admit(self) -> None:
        while self._waiting and self._slots:
            pages = pages_for(self._waiting[0].tokens_needed, self._page_size)
            if pages > self.allocator.free:
                return
            request = self._waiting.popleft()
            request.slot, request.pages = self._slots.pop(), np.array(self.allocator.take(pages), np.int32)
            self._running.append(request)

    def _retire(self, request: Request) -> None:
        self._running.remove(request)
        self.allocator.release(request.pages.tolist())
        self._slots.append(request.slot)
        request.slot = NO_SLOT

    def _prefill(self, requests: Sequence[Request]) -> Plan:
        plan, room = Plan([], SPAN_ROWS, {}), self._chunk
        for request in requests:
            while room > 0 and request.fed < len(request.prompt):
                start = request.fed
                tokens = request.prompt[start : start + min(room, SPAN_ROWS)]
                request.fed += len(tokens)
                room -= SPAN_ROWS  # A short span takes a whole one's place.
                slot = NO_SLOT
                if request.fed == len(request.prompt):
                    plan.samples[len(plan.spans)], slot = request, request.slot
                plan.spans.append(Span(tokens, start, request.pages, slot, request.sampling))
        return plan

    def _decode(self) -> Plan:
        spans = [Span([LATEST], r.fed, r.pages, r.slot, r.sampling) for r in self._running]
        for request in self._running:
            request.fed += 1
        return Plan(spans, 1, dict(enumerate(self._running)))
