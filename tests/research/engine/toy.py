"""What the schedulers' tests share: a model whose next token is a checksum, and requests that come and go."""

import zlib

from research.engine.request import Request

PAGE, END = 4, 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 23


def alone(request):
    ids = []
    while len(ids) < request.max_new_tokens and not request.end_tokens & set(ids):
        ids.append(next_token([*request.prompt_ids, *ids]))
    return ids


def random_request(rng, requests, pages, longest):
    """It fits the pool. Most prompts continue the start of an earlier prompt or answer."""
    earlier = requests[rng.integers(len(requests))].tokens(0, rng.integers(60)) if requests else []
    prompt = [*earlier, *rng.integers(3, size=rng.integers(1, 9)).tolist()][: pages * PAGE]
    limit = min(int(rng.integers(1, longest)), pages * PAGE - len(prompt) + 1)
    return Request(prompt, limit, end_tokens=frozenset([END] * int(rng.integers(2))))


def maybe_cancel(rng, requests, scheduler):
    """One time in twenty it cancels an unfinished request, and says whether that was `running` or `waiting`."""
    if rng.random() >= 0.05 or not (live := [request for request in requests if not request.finish]):
        return None
    request = live[rng.integers(len(live))]
    state = "running" if request in scheduler.seats else "waiting"
    request.cancelled = True
    scheduler.remove(request)
    return state
