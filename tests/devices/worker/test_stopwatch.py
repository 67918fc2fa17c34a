"""The timing policy, on a made-up machine whose speed drifts and which is often interrupted."""

import random

import pytest
from kernelfarm.devices.worker import stopwatch
from kernelfarm.devices.worker.stopwatch import Sampler, duel, race, solo


class Machine:
    def __init__(self, seed, noisy=True, crowded=False):
        self.random, self.noisy = random.Random(seed), noisy
        self.crowded = crowded
        self.now, self.pace = 0.0, 1.0

    def monotonic(self):
        return self.now

    def kernel(self, seconds, first_run=None):
        def timer(calls):
            total = seconds * calls
            if self.noisy:
                self.pace = min(1.3, max(1.0, self.pace + self.random.gauss(0, 0.01)))
                total *= self.pace * self.random.uniform(1, 1.03) + (self.random.random() < 0.1)
            if self.crowded and self.random.random() < 0.3:
                total += 0.01  # Another process has had its turn on the core.
            self.now += total
            return total / calls

        return Sampler(timer, first_run or timer(1), flush=False)


@pytest.fixture
def machine(monkeypatch):
    def make(*arguments, **options):
        monkeypatch.setattr(stopwatch, "time", made := Machine(*arguments, **options))
        return made

    return make


@pytest.mark.parametrize("seconds", [1e-6, 3e-3])
def test_a_race_ranks_kernels_three_percent_apart(machine, seconds):
    right = 0
    for seed in range(300):
        made = machine(seed)
        factors = made.random.sample([1, 1.03, 1.06, 1.2], 4)
        results = race([made.kernel(seconds * factor) for factor in factors], 1.0)
        right += min(zip((each.seconds for each in results), factors, strict=True))[1] == 1
    assert right >= 298


def test_a_race_ends_early_when_it_is_clear_and_on_time_when_it_is_not(machine):
    made = machine(0)
    race([made.kernel(1e-3), made.kernel(2e-3)], 10.0)
    assert made.now < 0.2
    made = machine(0, noisy=False)
    race([made.kernel(1e-3), made.kernel(1e-3)], 0.5)
    assert made.now == pytest.approx(0.5, abs=0.01)


def test_a_slow_first_call_is_left_out(machine):
    made = machine(0, noisy=False)
    assert set(solo(made.kernel(1e-3, first_run=0.5)).samples) == {1e-3}
    result, _ = duel(made.kernel(1e-3, first_run=0.015), made.kernel(2e-3))
    assert result.seconds == 1e-3
    assert result.ratio == pytest.approx(0.5)


def test_the_clearer_a_loser_the_sooner_it_is_dropped(machine):
    made = machine(0, noisy=False)
    factors = (2, 1.2, 1.03, 1, 0.985, 0.9)
    counts = [len(duel(made.kernel(1e-3 * factor), made.kernel(1e-3))[0].samples) for factor in factors]
    assert counts == [1, 2, 3, 4, 5, stopwatch.MOST_PAIRS]


def test_a_near_tie_gets_three_pairs_however_long_they_take(machine):
    made = machine(0, noisy=False)
    assert len(duel(made.kernel(1.03), made.kernel(1.0))[0].samples) == 3


def test_noise_seldom_drops_a_better_candidate(machine):
    dropped = 0
    for seed in range(300):
        made = machine(seed)
        dropped += len(duel(made.kernel(0.95e-3), made.kernel(1e-3))[0].samples) == 1
    assert dropped <= 6


def test_interruptions_do_not_pass_for_wins(machine):
    made = machine(0, crowded=True)
    ratios = [duel(made.kernel(2e-4), made.kernel(2e-4))[0].ratio for _ in range(1000)]
    assert sum(ratio < 0.9 for ratio in ratios) <= 5
