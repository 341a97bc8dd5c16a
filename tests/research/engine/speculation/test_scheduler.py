"""The scheduler of rounds against a toy device, whose pages hold each token with the one that follows it."""

from collections import Counter

import numpy as np

from research.engine.batch import LATEST_UNLESS_END, NO_SLOT
from research.engine.speculation.batch import REACHED
from research.engine.speculation.length import DraftLength
from research.engine.speculation.scheduler import RoundScheduler
from tests.research.engine.toy import END, PAGE, alone, maybe_cancel, next_token, random_request


class Fickle(DraftLength):
    def choose(self, load):
        self.length = (7 * self.length + 3) % 16
        return self.length


class Toy:
    def __init__(self, rng, pages, closing_call):
        self.scheduler = RoundScheduler(Fickle(0), pages, PAGE, 32, closing_call=closing_call, lookahead=1)
        self.rng, self.pages, self.pool, self.reached, self.unread = rng, pages, {}, {}, None

    def advance(self):
        plan = self.scheduler.plan()
        self.users = Counter(page for seat in self.scheduler.seats.values() for page in seat.pages.tolist())
        assert self.scheduler.allocator.free == self.pages - len(self.users), "a page leaked"
        assert plan or self.unread or not (self.scheduler.waiting or self.users), "the scheduler is stuck"
        before, self.unread = self.unread, plan and (plan, [self._run(span, plan.drafts) for span in plan.spans])
        if before:
            self.scheduler.record(*before)

    def _run(self, span, drafts):
        if drafts is None:
            return self._feed(span, span.start, span.tokens, span.following)
        start, token = self.reached[span.slot] if span.start == REACHED else (span.start, span.tokens[0])
        stops, rows, tokens = span.tokens[0] == LATEST_UNLESS_END, min(drafts + 1, span.stop - start), []
        if rows <= 0 or (stops and token == END):
            return [-1, 0]
        for position in range(start, start + rows):
            self._write(span, position, (99, 99))
        for position in range(start, start + self.rng.integers(rows) + 1):
            tokens.append(token := self._feed(span, position, [token], -1))
            if stops and token == END:
                break
        return [rows - 1, len(tokens), *tokens, 99]

    def _feed(self, span, start, tokens, following):
        held = [self.pool[span.pages[i // PAGE], i % PAGE] for i in range(start)]
        context = [token for token, _ in held] + list(tokens)
        assert [after for _, after in held] == context[1 : start + 1], "a page was made for another next token"
        context.append(next_token(context) if following < 0 else following)
        for position in range(start, len(context) - 1):
            self._write(span, position, context[position : position + 2])
        if span.slot != NO_SLOT:
            self.reached[span.slot] = len(context) - 1, context[-1]
        return context[-1]

    def _write(self, span, position, value):
        page = span.pages[position // PAGE]
        assert self.users[page] == 1 and page not in self.scheduler.allocator._digest_of, "a shared page is written"
        self.pool[page, position % PAGE] = value


def test_arrivals_and_cancellations_in_a_tiny_pool_leak_no_page_and_change_no_answer():
    seen = Counter()
    for seed in range(200):
        rng, requests = np.random.default_rng(seed), []
        toy = Toy(rng, int(rng.integers(4, 40)), closing_call=seed % 4 > 0)
        for _ in range(80):
            if rng.random() < 0.3:
                requests.append(random_request(rng, requests, toy.pages, 60))
                toy.scheduler.add(requests[-1])
            maybe_cancel(rng, requests, toy.scheduler)
            toy.advance()
        while toy.scheduler.waiting or toy.scheduler.seats:
            toy.advance()
        for request in requests:
            assert request.ids == alone(request)[: len(request.ids) if request.cancelled else None], f"seed {seed}"
            if request.ids and not request.preemptions:
                assert len(request.ids) == 1 + sum(round.accepted + 1 for round in request.rounds)
            seen.update({request.finish: 1, "preempted": request.preemptions > 0, "hit": request.cached_tokens > 0})
    assert len(seen) == 5
    assert min(seen.values()) > 100
