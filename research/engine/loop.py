"""Keeps the device fed: the host dispatches each step before it reads the tokens of the one before."""

import time
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Int

from research.engine import states
from research.engine.batch import pack
from research.engine.request import Request
from research.engine.scheduler import Plan, Scheduler
from research.engine.speculation.batch import pack_drafting
from research.engine.step import State, Step, Weights


class Loop:
    """An engine's unfinished requests, and the pool that they run in."""

    def __init__(
        self, new_scheduler: Callable[[], Scheduler], new_state: Callable[[], State], table_pages: int
    ) -> None:
        self._new_scheduler, self._new_state, self._table_pages = new_scheduler, new_state, table_pages
        self.requests: dict[Request, None] = {}  # In order of arrival.
        self.compile_s: dict[object, float] = {}  # By the batch's shape, or the kind of copy.
        self.restart()

    def restart(self) -> None:
        """Drops the pool and all that is known of it. The requests keep their tokens, and queue again."""
        self._state: State | None = None
        self._unread: tuple[Plan, Int[Array, " spans"]] | None = None
        self.scheduler = self._new_scheduler()
        self.requests = dict.fromkeys(request for request in self.requests if not request.finish)
        for request in self.requests:
            self.scheduler.add(request)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)
        self.requests[request] = None

    def cancel(self, request: Request) -> None:
        if request in self.requests:
            request.cancelled = True
            del self.requests[request]
            self.scheduler.remove(request)

    def advance(self, step: Step, weights: Weights) -> list[Request]:
        try:
            plan = self.scheduler.plan()
            before, self._unread = self._unread, plan and (plan, self._dispatch(step, weights, plan))
            advanced = self.scheduler.record(before[0], before[1].tolist()) if before else []
            for request in advanced:
                if request.finish:
                    del self.requests[request]
        except BaseException:  # An interrupt can leave the state half donated and the pages half counted.
            self.restart()
            raise
        return advanced

    def _dispatch(self, step: Step, weights: Weights, plan: Plan) -> Int[Array, " spans"]:
        state = self._state or self._new_state()
        for checkpoint, slot, page in plan.restores:
            state = state._replace(pools=self._copy(states.restore, state.pools, slot, page, checkpoint.arrays))
        pages = self._table_pages
        batch: Any = pack(plan.spans, plan.width, pages) if state.progress is None else pack_drafting(plan, pages)
        start = time.perf_counter()
        outputs, self._state = step(weights, state, batch)
        self.compile_s.setdefault(batch.shape, time.perf_counter() - start)
        outputs.tokens.copy_to_host_async()
        for checkpoint, slot, page in plan.saves:
            checkpoint.arrays = self._copy(states.save, self._state.pools, slot, page)
        return outputs.tokens

    def _copy[T](self, function: Callable[..., T], *arguments: object) -> T:
        start = time.perf_counter()
        result = function(*arguments)
        self.compile_s.setdefault(function, time.perf_counter() - start)
        return result
