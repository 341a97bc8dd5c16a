"""`auto` against a simulated device, whose rounds take a known time."""

from collections import Counter

import numpy as np
import pytest

from research.engine.request import RoundCount
from research.engine.speculation.length import AutoLength, Load


class Device:
    """Reads each round after it dispatches the next, as the engine does. A length's first round compiles."""

    def __init__(self, batch=1):
        self.now, self.batch, self.rng, self.compiled = 0.0, batch, np.random.default_rng(0), set()
        self.auto, self.unread, self.lengths = AutoLength(lambda: self.now), None, Counter()
        self.changes = 0

    def run(self, rounds, chance, cost):
        """Tokens per second, without compiling."""
        tokens = seconds = 0
        for _ in range(rounds):
            load = Load.of([100] * self.batch)
            length = self.auto.choose(load)
            self.auto.dispatched(load, length, None)
            self.now += 20 * (length not in self.compiled)
            self.compiled.add(length)
            self.lengths[length] += 1
            before, self.unread = self.unread, length
            self.changes += before not in (None, length)
            if before is not None:
                self.now += cost(before) * self.rng.normal(1, 0.01)
                accepted = np.minimum(self.rng.geometric(1 - chance, self.batch) - 1, before)
                self.auto.read([RoundCount(before, before, int(n)) for n in accepted])
                tokens, seconds = tokens + accepted.mean() + 1, seconds + cost(before)
        return tokens / seconds if seconds else None


def best_fixed(chance, cost):
    return max(sum(chance**i for i in range(length + 1)) / cost(length) for length in range(16))


COSTS = {
    "a pass per draft": lambda length: 1 + 0.1 * length,
    "one pass": lambda length: 1 + 0.25 * (length > 0) + 0.01 * length,
    "bound by arithmetic": lambda length: 1 + 0.6 * length,
}


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("chance", [0.05, 0.6, 0.9])
@pytest.mark.parametrize("cost", COSTS)
def test_auto_comes_within_5_percent_of_the_best_fixed_length(cost, chance, batch):
    assert Device(batch).run(3000, chance, COSTS[cost]) > 0.95 * best_fixed(chance, COSTS[cost])


def test_auto_stops_drafting_when_it_does_not_pay_and_starts_again_when_it_does():
    device, cost = Device(), COSTS["one pass"]
    device.run(1000, 0.01, cost)
    assert device.lengths[0] > 850
    device.run(500, 0.9, cost)
    assert device.run(1000, 0.9, cost) > 0.9 * best_fixed(0.9, cost)


def test_auto_returns_to_a_length_that_it_timed_while_the_host_was_slow():
    device, cost = Device(), COSTS["a pass per draft"]
    device.run(300, 0.7, lambda length: cost(length) * (3 if length < 10 else 1))
    assert device.auto.length >= 7
    device.run(200, 0.7, cost)
    assert device.run(1000, 0.7, cost) > 0.95 * best_fixed(0.7, cost)


@pytest.mark.parametrize("period", [70, 150, 200])
def test_auto_is_not_misled_by_a_host_whose_speed_swings(period):
    device, cost = Device(8), COSTS["a pass per draft"]
    for turn in range(3000):
        device.run(1, 0.6, lambda length, turn=turn: cost(length) * 1.4 ** np.sin(2 * np.pi * turn / period))
    tokens = sum(n * sum(0.6**i for i in range(length + 1)) for length, n in device.lengths.items())
    assert tokens / sum(n * cost(length) for length, n in device.lengths.items()) > 0.97 * best_fixed(0.6, cost)


def test_auto_seldom_changes_its_program_once_it_has_settled():
    device, cost = Device(), COSTS["a pass per draft"]
    device.run(1000, 0.6, cost)
    device.changes = 0
    device.run(4000, 0.6, cost)
    assert device.changes <= 16


def test_loads_through_which_a_batch_only_drains_take_the_best_length_and_try_no_other():
    device, cost = Device(8), COSTS["a pass per draft"]
    device.run(1000, 0.6, cost)
    best, draining = device.lengths.most_common(1)[0][0], Counter()
    for _ in range(10):
        for device.batch in (8, 4, 2, 1):
            device.lengths = Counter() if device.batch == 8 else draining
            device.run(40 if device.batch == 8 else 8, 0.6, cost)
    assert set(draining) == {best}


@pytest.mark.parametrize("period", [4, 8, 16])
@pytest.mark.parametrize(("chance", "cost"), [(0.05, "bound by arithmetic"), (0.9, "one pass")])
def test_auto_finds_the_best_length_though_the_load_keeps_changing(chance, cost, period):
    device, rates = Device(), []
    for device.batch in [8, 4] * (3000 // period):
        rates.append(device.run(period, chance, COSTS[cost]))
    assert np.mean(rates) > 0.95 * best_fixed(chance, COSTS[cost])
