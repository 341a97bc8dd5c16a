"""The measures of speculation, and the timers on a scripted engine whose rounds give several tokens."""

from types import SimpleNamespace

import pytest

from research import Engine
from research.engine import Request
from research.engine.request import RoundCount
from research.measure import serving, speculation
from research.measure.prompts import builtin_tasks
from research.measure.speculation import Acceptance, repeated_share, time_answers


class Scripted:
    """A prefill takes 1 s, one prompt at a time and in turn with rounds. A round takes 0.1 s and gives 3 tokens.

    The first round that passes 6 tokens compiles for 50 s.
    """

    max_requests = pages = page_size = prefill_width = chunk = 64
    weights, model = (), SimpleNamespace(config=SimpleNamespace(vocab=9))
    settings = SimpleNamespace(steps_per_dispatch=1)

    def __init__(self):
        self.now, self.compile_s, self.requests, self.prefills = 0.0, 0.0, [], True

    @property
    def busy(self):
        return any(not request.finish for request in self.requests)

    def submit(self, prompt, limit, **options):
        self.requests.append(Request(list(prompt), limit))
        return self.requests[-1]

    def advance(self):
        live = [request for request in self.requests if not request.finish]
        waiting, begun = [r for r in live if not r.ids], [r for r in live if r.ids]
        prefill = bool(waiting) and (self.prefills or not begun)
        self.prefills, advanced = not prefill, waiting[:1] if prefill else begun
        self.now += 1.0 if prefill else 0.1
        for request in advanced:
            request.ids += [0] * (1 if prefill else min(3, request.max_new_tokens - len(request.ids)))
            if len(request.ids) > 6 and not self.compile_s:
                self.now, self.compile_s = self.now + 50, 50.0
        return advanced

    def cancel(self, request):
        request.cancelled = True

    def answer(self, request):
        return request

    def free_pool(self):
        pass


@pytest.fixture
def engine(monkeypatch):
    engine = Scripted()
    for module in (serving, speculation):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: engine.now))
    return engine


@pytest.mark.parametrize(("prompts", "tokens"), [([[1]], 12), ([[1], [2]], 9 + 12)])
def test_the_decode_rate_leaves_out_prefill_and_compilation(engine, prompts, tokens):
    decoded = time_answers(engine, prompts, 13)
    assert (decoded.tokens, decoded.tokens_per_s, decoded.compile_s) == pytest.approx((tokens, tokens / 0.4, 50))


def test_the_run_that_records_cuda_graphs_after_any_compilation_is_not_counted(engine, monkeypatch):
    programs, advance = 0, engine.advance
    recorded = set()

    def recording_advance():
        """As a batch drains it runs a program that no short answer does."""
        if any(len(request.ids) == 10 for request in engine.requests) and programs not in recorded:
            recorded.add(programs)
            engine.now += 5
        return advance()

    monkeypatch.setattr(speculation, "programs_compiled", lambda: programs)
    engine.advance, engine.compile_s = recording_advance, 1.0
    for programs, runs in [(1, 2), (1, 1), (2, 2)]:  # noqa: B007
        engine.requests = []
        assert time_answers(engine, [[1]], 13).seconds == pytest.approx(0.4)
        assert sum(len(request.ids) == 13 for request in engine.requests) == runs


def test_an_answer_of_one_token_has_no_rate(engine):
    assert time_answers(engine, [[1]], 1).tokens_per_s is None


def test_a_served_request_is_cancelled_when_a_round_passes_its_tokens(engine):
    timing = serving.time_requests(engine, [5], 9, limits=[40])
    assert (timing.ttft_s, timing.ms_per_step, timing.tokens_per_s) == pytest.approx((1, 100, 9 / 1.3))


def test_acceptance_counts_only_what_was_drafted():
    rounds = [RoundCount(3, 3, 3), RoundCount(3, 3, 0), RoundCount(3, 2, 1), RoundCount(3, 0, 0), RoundCount(0, 0, 0)]
    assert Acceptance.of(rounds) == Acceptance(5, 4 / 8, (2 / 3, 1 / 3, 1 / 2), 1 + 4 / 5, 12 / 5)
    assert Acceptance.of(rounds[3:]) == Acceptance(2, None, (), 1, 1.5)
    assert Acceptance.of([]).tokens_per_round is None


def test_repeats_are_counted_within_each_answer():
    assert repeated_share([range(9), range(9)]) == 0
    assert repeated_share([[1, 2] * 5, [1, 2, 1, 2], [7]]) == 5 / 8
    assert repeated_share([[7]]) is None


@pytest.mark.hub
def test_ngram_drafts_two_tokens_a_round_when_smollm2_quotes_its_prompt():
    plain = Engine.load("smollm2_135m", dtype="float32", route="reference", max_tokens=512)
    [prompt] = [task.prompt for task in builtin_tasks() if task.name == "quote"]
    [wanted], [answer] = (engine.generate([prompt], 128, chat=True) for engine in (plain, plain.replace(spec="ngram")))
    counted = Acceptance.of(answer.rounds)
    print(counted, f"{len(answer.ids)} tokens, repeats {repeated_share([answer.ids])}")
    assert answer.ids == wanted.ids
    assert counted.tokens_per_round >= 2
    assert repeated_share([answer.ids]) < 0.1, "a loop is no quotation"
