"""How long to time candidates, and in what order. A kernel is only a function that returns a time.

A machine's speed drifts by more than good candidates differ, so times taken apart do not compare. The samples
of different kernels are therefore interleaved, and compared by the ratios of adjacent ones. `duel` times a
candidate against the best so far, its rival; `race` ranks the fastest few at the end of a run.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from ...rpc.measurement import Measurement

# Makes the given number of calls, and returns their mean time in seconds.
Timer = Callable[[int], float]

# A sample is long enough to hide the clock's resolution, and short enough that few samples meet an
# interruption.
SAMPLE_SECONDS = 5e-4
# What a first run may lose to page faults and to starting threads.
COLD_START_SECONDS = 0.02
# A candidate whose first run is this many times the rival's time, plus a cold start, gets no samples.
HOPELESS_RATIO = 3.0
# Early stopping: after one pair of samples, two, and so on, the ratio to the rival above which a candidate
# gets no more. Near ties are left to the final race, so only a candidate that stays ahead gets many.
LOSING_RATIOS = (1.3, 1.08, 1.01, 0.99, 0.98)
FEWEST_PAIRS, MOST_PAIRS = 3, 7
# After the fewest pairs, sampling also stops once it has taken this long.
DUEL_SECONDS = 0.03
FEWEST_ROUNDS, MOST_ROUNDS = 3, 1000
# The z-score at which the sign test drops a kernel from a race. It is high as the test is repeated every
# round.
CONFIDENCE = 3.5


class Sampler:
    """Takes samples of one kernel that has already run once."""

    def __init__(self, timer: Timer, first_run: float, flush: bool):
        self.first_run = self.fastest = first_run
        self._timer = timer
        # A flush takes long, and is needed before every call.
        self._batching = not flush

    def sample(self) -> float:
        while True:
            calls = math.ceil(SAMPLE_SECONDS / max(self.fastest, 1e-9)) if self._batching else 1
            if calls > 1:
                self._timer(1)  # Warm the caches and the branch predictor again after the other kernels.
            seconds = max(self._timer(calls), 1e-10)
            # If the kernel is much faster than estimated, the batch was too short for the clock.
            too_short = self._batching and seconds * calls < SAMPLE_SECONDS / 4 and seconds < self.fastest / 2
            self.fastest = min(self.fastest, seconds)
            if not too_short:
                return seconds


def from_samples(samples: Sequence[float], ratio: float | None = None) -> Measurement:
    return Measurement(seconds=statistics.median_low(samples), ratio=ratio, samples=tuple(samples))


def solo(candidate: Sampler) -> Measurement:
    """Time a candidate that has no rival."""
    samples: list[float] = []
    deadline = time.monotonic() + DUEL_SECONDS
    while len(samples) < 2 or (len(samples) < MOST_PAIRS and time.monotonic() < deadline):
        samples.append(candidate.sample())
    return from_samples(samples)


def duel(candidate: Sampler, rival: Sampler) -> list[Measurement]:
    """Interleave samples of two kernels. The rival's result comes second, if it had to be run at all."""
    if candidate.first_run > HOPELESS_RATIO * rival.fastest + COLD_START_SECONDS:
        return [from_samples([candidate.first_run])]
    own: list[float] = []
    other: list[float] = []
    pair_seconds = math.inf
    for pairs in range(1, MOST_PAIRS + 1):
        start = time.monotonic()
        turns = [(candidate, own), (rival, other)]
        for sampler, samples in turns if pairs % 2 else reversed(turns):
            samples.append(sampler.sample())
        # Interruptions are not charged to the budget: they are a reason for more samples, not fewer.
        pair_seconds = min(pair_seconds, time.monotonic() - start)
        # Noise only ever adds time, so a candidate has lost only if its fastest run has.
        if candidate.fastest > min(other) * LOSING_RATIOS[min(pairs, len(LOSING_RATIOS)) - 1]:
            break
        # A win changes what all later candidates are compared with, so it gets twice the time.
        effort = 2 if min(own) < min(other) else 1
        if pairs >= FEWEST_PAIRS and pairs * pair_seconds > effort * DUEL_SECONDS:
            break
    # The ratio has two estimates: the median of paired ratios, which interruptions can skew, and the ratio of
    # the fastest samples, which drift can. Errors compound along a chain of winners, so take the estimate
    # nearer to 1, or 1 if they disagree on who won.
    ratio = statistics.median([_ratio(own, other), min(own) / min(other), 1.0])
    return [from_samples(own, ratio), from_samples(other)]


def race(racers: Sequence[Sampler], seconds: float) -> list[Measurement]:
    """Sample in rounds, and drop each kernel once it has clearly lost, which gives the others more rounds."""
    samples: list[list[float]] = [[] for _ in racers]
    running = list(range(len(racers)))
    leader = 0
    deadline = time.monotonic() + seconds
    for rounds in range(1, MOST_ROUNDS + 1):
        # The order is reversed and rotated, so that no kernel always has the same place or predecessor.
        shift = rounds // 2 % len(running)
        order = running[shift:] + running[:shift]
        for racer in reversed(order) if rounds % 2 else order:
            samples[racer].append(racers[racer].sample())
        leader = min(running, key=lambda racer: _ratio(samples[racer], samples[leader]))
        running = [racer for racer in running if not _has_lost(samples[racer], samples[leader])]
        if rounds >= FEWEST_ROUNDS and (len(running) == 1 or time.monotonic() >= deadline):
            break
    # Kernels ran for different numbers of rounds, so each sample is normalised by the leader's in that round.
    leader_seconds = statistics.median(samples[leader])
    estimates = [leader_seconds * _ratio(each, samples[leader]) for each in samples]
    return [
        Measurement(seconds=estimate, ratio=estimate / estimates[0], samples=tuple(each))
        for each, estimate in zip(samples, estimates, strict=True)
    ]


def _ratio(own: Sequence[float], other: Sequence[float]) -> float:
    """The median ratio over the rounds that both ran. Logarithms make it the same from either side."""
    return math.exp(
        statistics.median(math.log(mine / theirs) for mine, theirs in zip(own, other, strict=False))
    )


def _has_lost(own: Sequence[float], leader: Sequence[float]) -> bool:
    """A sign test, so that an outlier counts for no more than any other sample."""
    margin = sum((mine > theirs) - (mine < theirs) for mine, theirs in zip(own, leader, strict=True))
    return margin > CONFIDENCE * math.sqrt(len(own))
