"""Decides which rows each step runs. Host bookkeeping only: it never touches the device.

Steps are planned before earlier ones are read, and the device runs them in order. So a page may go to a new owner
while a step that uses it is still queued, but it is shared only once the step that filled it has been read.

In a hybrid model a token's bits depend on whether it came in a prompt or was decoded. So there only the pages of
prompts are shared, from a checkpoint's position, and a preempted answer is fed again as it was decoded.
Tokens kept in 16 bits are a state too, and their prompts are shared in the same way.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from research.engine.batch import LATEST, LATEST_UNLESS_END, NO_SLOT, SLOTS, SPAN_ROWS, Span
from research.engine.checkpoints import INTERVAL, Checkpoints, Copy
from research.engine.pages import PageAllocator, page_digest, pages_for
from research.engine.request import Request


@dataclass(eq=False)
class Seat:
    """What a running request holds. Preemption takes the seat, and the request later gets a new one."""

    request: Request
    slot: int
    pages: Int[np.ndarray, " pages"]
    digests: list[bytes]
    prompt: int
    """The prompt's tokens, but for the last if a decode step takes that."""
    prefill: int
    """The tokens that prefill steps feed: `prompt`, or after a preemption all that are known."""
    fed: int
    """Tokens that are in the pages, or will be once the planned steps have run."""
    published: int
    """Pages that came from the prompt cache or have been offered to it."""
    unsure: int = 0
    """Drafts of unread rounds. Those that are accepted come on top of `fed`."""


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
    restores: Sequence[Copy] = ()
    """Before the step."""
    saves: Sequence[Copy] = ()
    """After the step."""
    drafts: int | None = None
    """How many a round of speculation asks for."""


class Hybrid(NamedTuple):
    """What the scheduler must know of sequences that have a state: GDN's, or tokens kept in 16 bits."""

    checkpoints: int
    """How many the host keeps."""
    copies_per_step: int
    exact: bool
    """Whether a preempted answer is fed token by token, one span in a step. Otherwise it is prefilled."""


class Scheduler:
    """First come, first served. A request starts with pages for its prompt, and takes more as its answer grows."""

    def __init__(
        self,
        pages: int,
        page_size: int,
        chunk: int,
        prompt_cache: bool = True,
        width: int = SPAN_ROWS,
        slots: int = SLOTS,
        closing_call: bool = True,
        hybrid: Hybrid | None = None,
        lookahead: int = 0,
    ) -> None:
        """A prefill step has at most `chunk` tokens, in spans of `width`.

        What a page holds for a token may depend on the next `lookahead` tokens, 0 or 1, which then join its name.
        """
        self._lookahead = lookahead
        self.allocator = PageAllocator(pages)
        self.waiting: deque[Request] = deque()
        self.seats: dict[Request, Seat] = {}  # The oldest first.
        self._page_size, self._chunk, self._prompt_cache, self._width = page_size, chunk, prompt_cache, width
        self._slots, self._closing_call, self._hybrid = list(range(slots)), closing_call, hybrid
        self._checkpoints = Checkpoints(hybrid.checkpoints) if hybrid and prompt_cache else None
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

    def record(self, plan: Plan, tokens: list[Any]) -> list[Request]:
        """Takes in what a step sampled, and returns the requests that got a token. Steps are read in order."""
        advanced = []
        for seat, fed, sample in plan.shares:
            request = seat.request
            if self.seats.get(request) is not seat:  # It ended, or was cancelled or preempted, since the plan.
                continue
            if sample is not None:
                self._take(plan, seat, tokens[sample])
                advanced.append(request)
                fed = request.length - 1
            if fed // self._page_size > seat.published:
                self._publish(seat, (min(fed, seat.prompt) if self._hybrid else fed) // self._page_size)
            if request.finish:
                self.remove(request)
        return advanced

    def _take(self, plan: Plan, seat: Seat, output: Any) -> None:
        seat.request.ids.append(output)

    def _reach(self, seat: Seat) -> int:
        """The tokens that the seat's pages must hold for its next decode step."""
        return seat.fed + 1

    def _grow(self) -> list[Seat]:
        """The seats that can decode, each with the pages for that. In a dry pool the youngest gives way."""
        ready = []
        for request, seat in list(self.seats.items()):
            if request not in self.seats or not seat.prefill <= seat.fed < request.tokens_needed:
                continue
            if (missing := pages_for(self._reach(seat), self._page_size) - len(seat.pages)) > 0:
                while (pages := self.allocator.take(missing)) is None and self._preempt_for(request):
                    pass
                if pages is None:
                    continue
                seat.pages = np.append(seat.pages, np.array(pages, np.int32))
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
        if self._hybrid:  # For want of a checkpoint it may have made second copies of pages, which outlast the first.
            for page, digest in zip(seat.pages[: seat.published].tolist(), seat.digests, strict=False):
                self.allocator.renew(page, digest)
        self.allocator.release(seat.pages.tolist())
        self._slots.append(seat.slot)
        self._dry = False

    def _admit(self, restores: list[Copy]) -> Seat | None:
        if self._dry or not self.waiting or not self._slots:
            return None
        request, size = self.waiting[0], self._page_size
        prompt = len(request.prompt_ids) if self._closing_call else max(len(request.prompt_ids) - 1, 1)
        prefill = request.length if request.ids else prompt
        # The last token always runs, for its logits, so its page is never a shared one.
        limit = (prompt if self._hybrid else prefill) - 1
        digests = self._digest(request, limit // size)
        shared = self.allocator.find(wanted := digests[: limit // size])
        if (n := len(shared)) < len(wanted) and any(
            seat.published <= n < len(seat.digests) and seat.digests[n] == digests[n] for seat in self.seats.values()
        ):
            return None  # Another request is filling the next page, which can be shared in a step or two.
        fed, checkpoint = n * size, None
        if self._checkpoints:  # A checkpoint brings its unfinished page, and needs the full ones before it.
            checkpoint = self._checkpoints.find(partial(self._digest_at, request), min(limit, fed + size - 1))
            fed = checkpoint.position if checkpoint else 0
            n = fed // size
        pages = self.allocator.take(pages_for(request.length, size) - n, shared[:n])
        if pages is None:
            self._dry = True
            return None
        if not (request.preemptions or request.ids):
            request.cached_tokens = fed
        seat = Seat(request, self._slots.pop(), np.array(pages, np.int32), digests, prompt, prefill, fed, n)
        if checkpoint:
            restores.append(Copy(checkpoint, seat.slot, pages[n]))
        self.seats[self.waiting.popleft()] = seat
        return seat

    def _digest(self, request: Request, pages: int) -> list[bytes]:
        """Extends the request's digests to this many pages. Without a prompt cache there are none."""
        digests, size = self._digests[request], self._page_size
        for page in range(len(digests), pages if self._prompt_cache else 0):
            tokens = request.tokens(page * size, (page + 1) * size + self._lookahead)
            digests.append(page_digest(digests[-1] if page else b"", tokens))
        return digests

    def _digest_at(self, request: Request, position: int) -> bytes:
        """Names all the request's tokens before this position."""
        full = position // self._page_size
        previous = self._digest(request, full)[full - 1] if full else b""
        return page_digest(previous, request.tokens(full * self._page_size, position + self._lookahead))

    def _publish(self, seat: Seat, pages: int) -> None:
        for index, digest in enumerate(self._digest(seat.request, pages)[seat.published : pages], seat.published):
            self.allocator.publish(int(seat.pages[index]), digest)
        seat.published = pages

    def _prefill(self) -> Plan | None:
        spans, shares, restores, saves = [], [], [], []
        copies = self._hybrid.copies_per_step if self._hybrid else 1
        begun = (seat for seat in list(self.seats.values()) if seat.fed < seat.prefill)
        # A short span takes a whole one's place.
        while (room := self._chunk - len(spans) * self._width) > 0 and len(restores) + len(saves) < copies:
            if (seat := next(begun, None) or self._admit(restores)) is None:
                break
            first = seat.fed
            spans += self._feed(seat, room)
            shares.append(Share(seat, seat.fed, None if spans[-1].slot == NO_SLOT else len(spans) - 1))
            saves += self._save(seat, first)
        return Plan(spans, self._width, shares, restores, saves) if spans else None

    def _feed(self, seat: Seat, room: int) -> list[Span]:
        """The seat's next spans, with at most `room` tokens. If they end on its last known token, that is sampled."""
        request, spans, stop, prefill = seat.request, [], min(seat.fed + room, seat.prefill), True
        if self._hybrid and self._hybrid.exact:
            prefill = seat.fed < seat.prompt
            stop = min(stop, seat.prompt if prefill else seat.fed + self._width)
        state = seat.slot if self._hybrid else None
        for start in range(seat.fed, stop, self._width):
            seat.fed = min(start + self._width, stop)
            slot = seat.slot if seat.fed == request.length else NO_SLOT
            tokens, [following] = request.tokens(start, seat.fed), request.tokens(seat.fed, seat.fed + 1) or [LATEST]
            spans.append(Span(tokens, start, seat.pages, slot, request.sampling, state, prefill, following))
        return spans

    def _save(self, seat: Seat, first: int) -> list[Copy]:
        """The checkpoint, if one is due, of a step that fed the seat from `first`. It leaves out the last token."""
        due = seat.fed == seat.prompt or seat.fed // INTERVAL > (first + 1) // INTERVAL
        if not (self._checkpoints and due and 1 < seat.fed <= seat.prompt):
            return []
        position = seat.fed - 1
        checkpoint = self._checkpoints.add(self._digest_at(seat.request, position), position)
        return [Copy(checkpoint, seat.slot, int(seat.pages[position // self._page_size]))] if checkpoint else []

    def _decode(self, seats: list[Seat]) -> Plan | None:
        plan = Plan([], 1, [])
        for index, seat in enumerate(seats):
            request, state = seat.request, seat.slot if self._hybrid else None
            token = LATEST_UNLESS_END if request.end_tokens else LATEST
            if seat.fed < len(request.prompt_ids):  # There was no closing call.
                token = request.prompt_ids[-1]
            plan.spans.append(Span([token], seat.fed, seat.pages, seat.slot, request.sampling, state))
            seat.fed += 1
            plan.shares.append(Share(seat, seat.fed, index))
        return plan if plan.spans else None
