"""The scheduler of a hybrid model against a toy device, where a token's value depends on how it was fed."""

import zlib
from collections import Counter, deque

import numpy as np
import pytest

from research.engine import scheduler
from research.engine.batch import NO_SLOT
from research.engine.request import Request
from research.engine.scheduler import Hybrid, Scheduler
from tests.research.engine.toy import maybe_cancel

PAGE = 4


def mix(state, token, prefill):
    return zlib.crc32(bytes([token, prefill]), state)


def next_token(cells):
    return zlib.crc32(np.array(cells, np.uint32).tobytes()) % 23


def alone(request, closing_call=True):
    tokens, cells = list(request.prompt_ids), [0]
    prefilled = len(tokens) if closing_call else max(len(tokens) - 1, 1)
    for position in range(request.tokens_needed):
        cells.append(mix(cells[-1], tokens[position], position < prefilled))
        if position == len(tokens) - 1:
            tokens.append(next_token(cells[1:]))
    return tokens[len(request.prompt_ids) :]


class Toy:
    """A page's cell holds the state after its token, so a wrong page and a wrong state both change the answer."""

    def __init__(self, pages=60, chunk=64, slots=4, kept=8, copies=4, width=16, closing_call=True):
        self.scheduler = Scheduler(pages, PAGE, chunk, kept > 0, width, slots, closing_call, Hybrid(kept, copies, True))
        self.pages, self.slots, self.copies = pages, slots, copies
        self.pool, self.latest, self.states, self.unread, self.plans = {}, {}, {}, deque(), []

    def run(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.waiting or self.scheduler.seats:
            self.advance()
        assert self.scheduler.allocator.free == self.pages
        return requests

    def hits(self, *prompts):
        """The cached tokens of each prompt, when they run in turn."""
        requests = [self.run(Request(list(prompt), 3))[0] for prompt in prompts]
        assert [request.ids for request in requests] == [alone(request) for request in requests]
        return [request.cached_tokens for request in requests]

    def advance(self):
        plan = self.scheduler.plan()
        assert plan or self.unread or not (self.scheduler.waiting or self.scheduler.seats), "the scheduler is stuck"
        if plan:
            self.plans.append(plan)
            assert len(plan.restores) + len(plan.saves) <= self.copies + 1
            spans = Counter(span.state for span in plan.spans)
            assert all(span.prefill or spans[span.state] == 1 for span in plan.spans), "GDN takes no such batch"
            for checkpoint, slot, page in plan.restores:
                self._require_private(page)
                self.states[slot], self.pool[page] = checkpoint.arrays
            self.unread.append((plan, [self._run_span(span) for span in plan.spans]))
            for checkpoint, slot, page in plan.saves:
                checkpoint.arrays = self.states[slot][:-1], self.pool[page]
        if len(self.unread) > (1 if plan else 0):
            self.scheduler.record(*self.unread.popleft())

    def _require_private(self, page):
        allocator = self.scheduler.allocator
        assert allocator._users[page] == 1 and page not in allocator._digest_of, "a shared page is written"

    def _run_span(self, span):
        assert span.state < self.slots
        history = self.states[span.state] if span.start else (0,)
        assert len(history) == span.start + 1, "the state is of another position"
        for position, token in enumerate(span.tokens, span.start):
            self._require_private(page := span.pages[position // PAGE])
            history += (mix(history[-1], self.latest[span.slot] if token < 0 else token, span.prefill),)
            self.pool[page] = self.pool.get(page, {}) | {position % PAGE: history[-1]}
        self.states[span.state] = history
        token = next_token([self.pool[span.pages[i // PAGE]][i % PAGE] for i in range(len(history) - 1)])
        if span.slot != NO_SLOT:
            self.latest[span.slot] = token
        return token


def test_arrivals_cancellations_and_evictions_change_no_answer(monkeypatch):
    monkeypatch.setattr(scheduler, "INTERVAL", 10)
    seen = Counter()
    for seed in range(100):
        rng, closing_call, requests = np.random.default_rng(seed), seed % 4 > 0, []
        toy = Toy(*rng.integers([4, 1, 1, 0, 1], [24, 70, 6, 12, 4]).tolist(), (2, 16, 64)[seed % 3], closing_call)
        for _ in range(120):
            if rng.random() < 0.2:  # Most prompts continue the start of an earlier prompt or answer.
                earlier = requests[rng.integers(len(requests))].tokens(0, rng.integers(60)) if requests else []
                prompt = [*earlier, *rng.integers(3, size=rng.integers(not earlier, 9)).tolist()][: toy.pages * PAGE]
                requests.append(Request(prompt, min(int(rng.integers(1, 30)), toy.pages * PAGE - len(prompt) + 1)))
                toy.scheduler.add(requests[-1])
            maybe_cancel(rng, requests, toy.scheduler)
            toy.advance()
        toy.run()
        for request in requests:
            expected = alone(request, closing_call)[: len(request.ids) if request.cancelled else None]
            assert request.ids == expected, f"seed {seed}"
            seen.update({request.finish: 1, "preempted": request.preemptions > 0, "hit": request.cached_tokens > 0})
    assert len(seen) == 4
    assert min(seen.values()) > 50


def test_a_hit_needs_the_state_of_that_very_position():
    prompt = list(range(1, 15))
    assert Toy().hits(prompt, [*prompt[:12], 0, 0], [*prompt[:13], 0], prompt, prompt[:13]) == [0, 0, 13, 13, 0]


def test_a_hit_needs_the_pages_too():
    prompt = list(range(1, 15))
    assert Toy(pages=5).hits(prompt, prompt, [0] * 15, prompt) == [0, 13, 0, 0]


def test_a_prompt_that_computed_known_pages_again_outlasts_their_first_copies():
    first, second = [1] * 10, [1] * 8 + [2] * 6
    assert Toy(pages=9).hits(first, [4] * 10, second, [3] * 18, second) == [0, 0, 0, 0, 13]


def test_the_least_recently_used_checkpoint_is_evicted():
    a, b, c = ([token] * 6 for token in range(3))
    assert Toy(kept=2).hits(a, b, a, c, a, b) == [0, 0, 5, 0, 5, 0]


def test_a_long_prompt_leaves_checkpoints_on_its_way(monkeypatch):
    monkeypatch.setattr(scheduler, "INTERVAL", 32)
    assert Toy(chunk=16).hits([1] * 80, [1] * 70 + [2], [1] * 60 + [3]) == [0, 63, 31]


def test_equal_prompts_sent_together_are_computed_once():
    assert [request.cached_tokens for request in Toy().run(*(Request([1] * 10, 2) for _ in range(3)))] == [0, 9, 9]


@pytest.mark.parametrize(
    ("exact", "steps"),
    [
        (True, [[(0, 4, True), (4, 2, True)], [(6, 4, False)], [(10, 1, False)]]),
        (False, [[(0, 4, True), (4, 4, True), (8, 3, True)]]),
    ],
)
def test_a_preempted_answer_is_prefilled_unless_its_bits_are_promised(exact, steps):
    planner = Scheduler(8, PAGE, chunk=64, width=4, hybrid=Hybrid(1, 1, exact))
    planner.add(Request([1] * 6, 6, ids=[2] * 5))
    plans = list(iter(planner.plan, None))
    assert [[(span.start, len(span.tokens), span.prefill) for span in plan.spans] for plan in plans] == steps
    assert [save.checkpoint.position for plan in plans for save in plan.saves] == [5] * exact


def test_no_more_requests_run_than_there_are_states():
    toy = Toy(slots=3)
    toy.run(*(Request([token], 4) for token in range(7)))
    assert max(len(plan.spans) for plan in toy.plans) == 3


@pytest.mark.parametrize(
    ("closing_call", "steps", "saved"),
    [(True, [[(0, 16, True), (16, 4, True)]], 19), (False, [[(0, 16, True), (16, 3, True)], [(19, 1, False)]], 18)],
)
def test_the_closing_call_spares_a_step_before_the_first_token(closing_call, steps, saved):
    toy = Toy(closing_call=closing_call)
    toy.run(Request([1] * 20, 1))
    assert [[(span.start, len(span.tokens), span.prefill) for span in plan.spans] for plan in toy.plans] == steps
    assert [save.checkpoint.position for save in toy.plans[0].saves] == [saved]
