"""The scheduler against a toy device, whose next token is a checksum of what the sequence's pages hold."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from research.engine.batch import LATEST, NO_SLOT, SLOTS
from research.engine.pages import pages_for
from research.engine.scheduler import Request, Scheduler

PAGE, END = 4, 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 11


def alone(request):
    answer = []
    while len(answer) < request.max_new_tokens and END not in answer:
        answer.append(next_token([*request.prompt, *answer]))
    return answer


def run(requests, pages, chunk):
    """Reads results one step behind, as the engine does."""
    scheduler = Scheduler(requests, pages, PAGE, chunk, {END})
    pool, latest, unread, plans = {}, {}, None, []
    while (plan := scheduler.plan()) or unread:
        dispatched = None
        if plan:
            plans.append(plan)
            for span in plan.spans:
                for position, token in enumerate(span.tokens, span.start):
                    pool[span.pages[position // PAGE], position % PAGE] = (
                        latest[span.slot] if token == LATEST else token
                    )
            tokens = [
                next_token([pool[span.pages[i // PAGE], i % PAGE] for i in range(span.start + len(span.tokens))])
                for span in plan.spans
            ]
            latest |= {span.slot: token for span, token in zip(plan.spans, tokens, strict=True) if span.slot != NO_SLOT}
            dispatched = plan, tokens
        if unread:
            scheduler.record(*unread)
        unread = dispatched
    assert scheduler.allocator.free == pages
    return plans


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 10), min_size=1, max_size=50), st.integers(1, 12)), min_size=1),
    st.integers(0, 30),
    st.integers(1, 80),
)
def test_requests_that_share_a_small_pool_answer_as_they_would_alone(shapes, spare_pages, chunk):
    requests = [Request(prompt, limit) for prompt, limit in shapes]
    plans = run(requests, max(pages_for(r.tokens_needed, PAGE) for r in requests) + spare_pages, chunk)
    assert [request.answer for request in requests] == [alone(request) for request in requests]
    assert all(request.finish == ("end" if END in request.answer else "length") for request in requests)
    assert all(sum(len(span.tokens) for span in plan.spans) <= chunk for plan in plans if plan.width > 1)


def test_prompts_share_a_step_and_their_last_rows_give_the_first_tokens():
    [plan] = run([Request([1] * 20, 1), Request([2] * 3, 1)], pages=8, chunk=64)
    assert [(span.start, len(span.tokens)) for span in plan.spans] == [(0, 16), (16, 4), (0, 3)]
    assert list(plan.samples) == [1, 2]


def test_more_requests_than_slots_wait():
    requests = [Request([1], 3) for _ in range(SLOTS + 5)]
    plans = run(requests, pages=2 * SLOTS, chunk=512)
    assert max(len(plan.spans) for plan in plans) == SLOTS
    assert all(request.answer == alone(request) for request in requests)
