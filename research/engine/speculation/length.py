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
_HOLD = 24  # Rounds for the best one. A choice takes host time, and a batch that is draining should compile no other.
_SAMPLES = 9
_MEMORY = 200  # The rounds over which acceptance is averaged.
_PRIOR = 4  # A position's rate starts as that of the one before, with the weight of so many drafts.
_MARGIN = 1.02  # What another length must promise, so that noise does not switch it.
_TURNS = 48, 200  # The fewest and the most rounds between two turns of a neighbour of the best length.
_TURN_SHARE = 0.01  # Within those bounds, what its turns may cost.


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


class AutoLength(DraftLength):
    """Times rounds from one read to the next, and follows how often each position is accepted."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(_FIRST)
        self._clock, self._last_read = clock, 0.0
        self._seconds: dict[tuple[Load, int], deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._costs: dict[Load, dict[int, float]] = defaultdict(dict)
        self._run: deque[tuple[Load, int, Hashable]] = deque(maxlen=3)
        self._tried, self._accepted = np.zeros(MAX_DRAFTS), np.zeros(MAX_DRAFTS)
        self._unseen: list[RoundCount] = []
        self._load: Load | None = None
        self._held = self._rounds = self._unseen_rounds = 0
        self._last_run: Counter[tuple[Load, int]] = Counter()
        self._hold = _TRIAL

    def choose(self, load: Load) -> int:
        if load != self._load:
            self._load, self._held = load, 0
        if self._held >= self._hold and (load, self.length) in self._seconds:
            self._update_costs(load)
            (self.length, self._hold), self._held = self._best(load), 0
        return self.length

    def dispatched(self, load: Load, length: int, shape: Hashable) -> None:
        self._run.append((load, length, shape))
        self._held += 1
        self._last_run[load, length] = self._rounds = self._rounds + 1

    def pause(self) -> None:
        self._run.clear()

    def read(self, counts: Sequence[RoundCount]) -> None:
        now = self._clock()
        # Between like rounds nothing compiles, and the interval is one round whether the host or the device is slower.
        if len(self._run) == 3 and len(set(self._run)) == 1:
            self._seconds[self._run[0][:2]].append(now - self._last_read)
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

    def _update_costs(self, load: Load) -> None:
        """A trial times its length. Any other change of time is the host's drift, which all lengths share."""
        seconds, costs = statistics.median(self._seconds.pop((load, self.length))), self._costs[load]
        if self._hold == _HOLD and self.length in costs:
            costs |= {k: cost * seconds / costs[self.length] for k, cost in costs.items()}
        costs[self.length] = seconds

    def _best(self, load: Load) -> tuple[int, int]:
        """A length, and its rounds."""
        timed, tokens = self._costs[load], self.tokens_per_round()

        def rate(length: int) -> float:
            """An untimed length is given the benefit of the doubt: the cost of the next shorter one that is timed."""
            return tokens[length] / timed[max(k for k in timed if k <= length)]

        if 0 not in timed:
            return 0, _TRIAL
        best = max(timed, key=lambda k: rate(k) * (_MARGIN if k == self.length else 1))
        if hopeful := [k for k in LENGTHS if k not in timed and rate(k) > _MARGIN * rate(best)]:
            return min(hopeful, key=lambda k: abs(LENGTHS.index(k) - LENGTHS.index(best))), _TRIAL
        # A trial may have met a slow moment of the host's. And acceptance past the best length goes unseen.
        for k in (k for k in LENGTHS if abs(LENGTHS.index(k) - LENGTHS.index(best)) == 1):
            hope = max(rate(k), tokens[k] / timed[best]) if k < best else rate(k)
            wait = _TRIAL * (1 - hope / rate(best)) / _TURN_SHARE
            if self._rounds - self._last_run[load, k] >= min(max(wait, _TURNS[0]), _TURNS[1]):
                return k, _TRIAL
        return best, _HOLD
