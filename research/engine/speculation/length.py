"""How many tokens a round drafts: a fixed number, or the one that promises the most tokens per second."""

import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np

from models.drafters.interface import MAX_DRAFTS
from research.engine.request import RoundCount

LENGTHS = (0, 1, 2, 3, 5, 7, 10, 13, 15)
"""What `auto` chooses from. Each compiles when it is first tried, so they are few."""
_FIRST = 3
_TRIAL = 6  # Rounds for a length on trial. The first and last of a run cannot be timed.
_OPENING = 12  # Rounds before the first choice.
_NEW_LOAD = 96  # The same at any further load, so that those through which a batch only drains seldom compile a trial.
_HOLD = 24  # Rounds for the best length. A choice takes host time.
_MEMORY = 200  # The rounds over which acceptance is averaged.
_PRIOR = 4  # A position's rate starts as that of the one before, with the weight of so many drafts.
_MARGIN = 1.02  # What another length must promise, so that noise does not switch it.
_GROWTH, _LONGEST_WAIT = 1.25, 1536  # Of the rounds between two trials of the best length's neighbours.
_ADJACENT = 4  # The rounds on each side of a change of length that are compared.
_TIMINGS = 8  # The comparisons that are kept for each length.
_IDLE_WAIT = 192  # The longest wait without drafts, where only a trial shows acceptance.
_IMPLAUSIBLE = 1.1  # A shorter length that took so much longer than the best one met a slow moment.


class Load(NamedTuple):
    """What a round's cost depends on, in steps of a factor of 2 and of 4."""

    sequences: int
    tokens: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        return cls((len(lengths) - 1).bit_length(), (sum(lengths) // 4096).bit_length() // 2)


class DraftLength:
    """Always the same. The scheduler reports each round as it dispatches it, and again as it reads it."""

    def __init__(self, length: int) -> None:
        self.length = length

    def choose(self, load: Load) -> int:
        return self.length

    def dispatched(self, load: Load, length: int, shape: Hashable) -> None:
        """Rounds that agree in all three take the same time."""

    def pause(self) -> None:
        """Something other than a round was dispatched, or nothing."""

    def read(self, counts: Sequence[RoundCount]) -> None:
        """One count for each sequence."""


class _Costs:
    """The lengths' times relative to one another. A host's speed drifts, so only adjacent rounds are compared."""

    def __init__(self) -> None:
        self.relative: dict[int, float] = {}
        self._timings: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._last: tuple[int, float] | None = None

    def add(self, length: int, seconds: Sequence[float], best: int) -> None:
        """The next rounds that ran. A trial is compared with the rounds before it, and then with those after it."""
        before, self._last = self._last, (length, statistics.median(seconds[-_ADJACENT:]))
        if before is None:
            self._note(length, 1.0)
        elif (other := before[0]) != length:
            ratio = statistics.median(seconds[:_ADJACENT]) / before[1]
            if length == best:
                self._note(other, self.relative[length] / ratio)
            else:
                self._note(length, self.relative[other] * ratio)

    def forget_implausible(self, best: int) -> None:
        """But for the length that ran last, with which the next is compared."""
        for length, cost in list(self.relative.items()):
            if length < best and cost > _IMPLAUSIBLE * self.relative[best] and self._last and length != self._last[0]:
                del self.relative[length], self._timings[length]

    def _note(self, length: int, cost: float) -> None:
        self._timings[length].append(cost)
        self.relative[length] = statistics.median(self._timings[length])


class _Search:
    """For the best length at one load. It goes on where it stopped when the load returns."""

    def __init__(self) -> None:
        self.length = self.best = _FIRST
        self.rounds = 0
        self.samples: list[float] = []  # Like `rounds`, of `length` since the last choice.
        self.costs = _Costs()
        self._last_trial: int | None = None
        self._wait, self._waited = _HOLD, 0

    def follow(self, best: int) -> None:
        if best != self.length:
            self.length = self.best = best
            self.samples = []

    def choose(self, tokens: Sequence[float]) -> None:
        self.costs.add(self.length, self.samples, self.best)
        self.length, self.rounds, self.samples = self._next_length(tokens), 0, []

    def _next_length(self, tokens: Sequence[float]) -> int:
        """The best length, or another for a trial. `tokens` are those expected of a round at each length."""
        costs = self.costs.relative

        def rate(length: int) -> float:
            """An untimed length is given the benefit of the doubt: the cost of the next shorter one that is timed."""
            return tokens[length] / costs[max(k for k in costs if k <= length)]

        def distance(length: int) -> int:
            return abs(LENGTHS.index(length) - LENGTHS.index(self.best))

        if 0 not in costs:
            return 0
        self.best = best = max(costs, key=lambda k: rate(k) * (_MARGIN if k == self.best else 1))
        if hopeful := [k for k in LENGTHS if k not in costs and rate(k) > _MARGIN * rate(best)]:
            return min(hopeful, key=distance)
        if self._waited < min(self._wait, _LONGEST_WAIT if best else _IDLE_WAIT):
            self._waited += _HOLD
            return best
        # Timings are noisy, and acceptance past the best length goes unseen. But trials cost time, so they grow rare.
        self._wait, self._waited = min(_GROWTH * self._wait, _LONGEST_WAIT), 0
        self.costs.forget_implausible(best)
        self._last_trial = min((k for k in LENGTHS if distance(k) == 1), key=lambda k: k == self._last_trial)
        return self._last_trial


class AutoLength(DraftLength):
    """Times rounds from one read to the next, and follows how often each position is accepted."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(_FIRST)
        self._clock, self._last_read = clock, 0.0
        self._searches: dict[Load, _Search] = defaultdict(_Search)
        self._best: int | None = None  # At the load of the last choice.
        self._run: deque[tuple[Load, int, Hashable]] = deque(maxlen=3)
        self._tried, self._accepted = np.zeros(MAX_DRAFTS), np.zeros(MAX_DRAFTS)
        self._unseen: list[RoundCount] = []
        self._unseen_rounds = 0

    def choose(self, load: Load) -> int:
        search = self._searches[load]
        if search.costs.relative:
            due = _HOLD if search.length == search.best else _TRIAL
        elif self._best is None:
            due = _OPENING
        else:
            search.follow(self._best)
            due = _NEW_LOAD
        if search.rounds >= due and search.samples:
            search.choose(self.tokens_per_round())
            self._best = search.best
        self.length = search.length
        return self.length

    def dispatched(self, load: Load, length: int, shape: Hashable) -> None:
        self._run.append((load, length, shape))
        self._searches[load].rounds += 1

    def pause(self) -> None:
        self._run.clear()

    def read(self, counts: Sequence[RoundCount]) -> None:
        now = self._clock()
        # Between like rounds nothing compiles, and the interval is one round whether the host or the device is slower.
        if len(self._run) == 3 and len(set(self._run)) == 1:
            load, length, _ = self._run[0]
            if length == self._searches[load].length:
                self._searches[load].samples.append(now - self._last_read)
        self._last_read = now
        self._unseen += counts
        self._unseen_rounds += 1
        if self._unseen_rounds == _MEMORY:
            self._tally()

    def _tally(self) -> None:
        """A draft that was asked for and not given counts as rejected."""
        kept = (1 - 1 / _MEMORY) ** self._unseen_rounds
        self._tried *= kept
        self._accepted *= kept
        for (length, _, accepted), times in Counter(self._unseen).items():
            self._tried[: min(accepted + 1, length)] += times
            self._accepted[:accepted] += times
        self._unseen, self._unseen_rounds = [], 0

    def tokens_per_round(self) -> list[float]:
        """Expected, at each length from 0."""
        self._tally()
        tokens, rate, standing = [1.0], 0.5, 1.0
        for tried, accepted in zip(self._tried.tolist(), self._accepted.tolist(), strict=True):
            rate = (accepted + _PRIOR * rate) / (tried + _PRIOR)
            standing *= rate
            tokens.append(tokens[-1] + standing)
        return tokens
