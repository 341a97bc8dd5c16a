"""Decides which rows each step runs. Host bookkeeping only: it never touches the device.

Steps are planned before earlier ones are read, and the device runs them in order. So a page may go to a new owner
while a step that uses it is still queued, but it is shared only once the step that filled it has been read.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from research.engine.batch import LATEST, LATEST_UNLESS_END, NO_SLOT, SLOTS, SPAN_ROWS, Span
from research.engine.pages import PageAllocator, page_digest, pages_for
from research.engine.request import Request


@dataclass(eq=False)
class Seat:
    """What a running request holds. Preemption takes the seat, and the request later gets a new one."""

    request: Request
    slot: int
    pages: Int[np.ndarray, " pages"]
    digests: list[bytes]
    prefill: int
    """The tokens that were known on admission: the prompt, and after a preemption the answer so far."""
    fed: int
    """Tokens that are in the pages, or will be once the planned steps have run."""
    published: int
    """Pages that came from the prompt cache or have been offered to it."""


class Share(NamedTuple):
    """One seat's part in a step."""

    seat: Seat
    fed: int
    sample: int | None
    """The span whose sampled token is the request's next."""


class Plan(NamedTuple):
    spans: list[Span]
    width: int
    shares: list[Share]


class Scheduler:
    """First come, first served. A request starts with pages for its prompt, and takes more as its answer grows."""

    def __init__(
        self, pages: int, page_size: int, chunk: int, prompt_cache: bool = True, width: int = SPAN_ROWS
    ) -> None:
        """A prefill step has at most `chunk` tokens, in spans of `width`."""
        self.allocator = PageAllocator(pages)
        self.waiting: deque[Request] = deque()
        self.seats: dict[Request, Seat] = {}  # The oldest first.
        self._page_size, self._chunk, self._prompt_cache, self._width = page_size, chunk, prompt_cache, width
        self._slots = list(range(SLOTS))
        self._digests: dict[Request, list[bytes]] = {}
        self._dry = False  # The first in line did not fit, and no pages have come back since.
        self._decode_next = False

    def add(self, request: Request) -> None:
        """The request must fit the empty pool."""
        self._digests[request] = []
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        del self._digests[request]
        if request in self.seats:
            self._unseat(request)
        else:
            self.waiting.remove(request)
            self._dry = False

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a step is read. Prompts and answers take turns."""
        answering = self._grow()
        plan = None if answering and self._decode_next else self._prefill()
        self._decode_next = plan is not None
        return plan or self._decode(answering)

    def record(self, plan: Plan, tokens: list[int]) -> list[Request]:
        """Takes in what a step sampled, and returns the requests that got a token. Steps are read in order."""
        advanced = []
        for seat, fed, sample in plan.shares:
            request = seat.request
            if self.seats.get(request) is not seat:  # It ended, or was cancelled or preempted, since the plan.
                continue
            if fed // self._page_size > seat.published:
                self._publish(seat, fed // self._page_size)
            if sample is not None:
                request.ids.append(tokens[sample])
                advanced.append(request)
                if request.finish:
                    self.remove(request)
        return advanced

    def _grow(self) -> list[Seat]:
        """The seats that can decode, each with a page for its next token. In a dry pool the youngest gives way."""
        ready = []
        for request, seat in list(self.seats.items()):
            if request not in self.seats or not seat.prefill <= seat.fed < request.tokens_needed:
                continue
            if seat.fed == len(seat.pages) * self._page_size:
                while (page := self.allocator.take(1)) is None and self._preempt_for(request):
                    pass
                if page is None:
                    continue
                seat.pages = np.append(seat.pages, np.array(page, np.int32))
            ready.append(seat)
        return ready

    def _preempt_for(self, request: Request) -> bool:
        """False if the request should wait instead: it is the youngest, or another's last step is under way."""
        youngest = next(reversed(self.seats))
        if youngest is request or any(seat.fed == seat.request.tokens_needed for seat in self.seats.values()):
            return False
        self._unseat(youngest)
        youngest.preemptions += 1
        self.waiting.appendleft(youngest)
        return True

    def _unseat(self, request: Request) -> None:
        seat = self.seats.pop(request)
        self.allocator.release(seat.pages.tolist())
        self._slots.append(seat.slot)
        self._dry = False

    def _admit(self) -> Seat | None:
        if self._dry or not self.waiting or not self._slots:
            return None
        request = self.waiting[0]
        # The last token always runs, for its logits, so its page is never a shared one.
        digests = self._digest(request, (request.length - 1) // self._page_size)
        shared = self.allocator.find(digests)
        if (n := len(shared)) < len(digests) and any(
            seat.published <= n < len(seat.digests) and seat.digests[n] == digests[n] for seat in self.seats.values()
        ):
            return None  # Another request is filling the next page, which can be shared in a step or two.
        pages = self.allocator.take(pages_for(request.length, self._page_size) - n, shared)
        if pages is None:
            self._dry = True
            return None
        if not (request.preemptions or request.ids):
            request.cached_tokens = n * self._page_size
        seat = Seat(
            request, self._slots.pop(), np.array(pages, np.int32), digests, request.length, n * self._page_size, n
        )
        self.seats[self.waiting.popleft()] = seat
        return seat

    def _digest(self, request: Request, pages: int) -> list[bytes]:
        """Extends the request's digests to this many pages. Without a prompt cache there are none."""
        digests, size = self._digests[request], self._page_size
        for page in range(len(digests), pages if self._prompt_cache else 0):
            digests.append(page_digest(digests[-1] if page else b"", request.tokens(page * size, (page + 1) * size)))
        return digests

    def _publish(self, seat: Seat, pages: int) -> None:
        for index, digest in enumerate(self._digest(seat.request, pages)[seat.published : pages], seat.published):
            self.allocator.publish(int(seat.pages[index]), digest)
        seat.published = pages

    def _prefill(self) -> Plan | None:
        plan, room = Plan([], self._width, []), self._chunk
        begun = (seat for seat in list(self.seats.values()) if seat.fed < seat.prefill)
        while room > 0 and (seat := next(begun, None) or self._admit()):
            request = seat.request
            while room > 0 and seat.fed < seat.prefill:
                start, seat.fed = seat.fed, min(seat.fed + min(room, plan.width), seat.prefill)
                room -= plan.width  # A short span takes a whole one's place.
                slot = seat.slot if seat.fed == seat.prefill else NO_SLOT
                plan.spans.append(Span(request.tokens(start, seat.fed), start, seat.pages, slot, request.sampling))
            plan.shares.append(Share(seat, seat.fed, len(plan.spans) - 1 if seat.fed == seat.prefill else None))
        return plan if plan.spans else None

    def _decode(self, seats: list[Seat]) -> Plan | None:
        plan = Plan([], 1, [])
        for index, seat in enumerate(seats):
            token = LATEST_UNLESS_END if seat.request.end_tokens else LATEST
            plan.spans.append(Span([token], seat.fed, seat.pages, seat.slot, seat.request.sampling))
            seat.fed += 1
            plan.shares.append(Share(seat, seat.fed, index))
        return plan if plan.spans else None
