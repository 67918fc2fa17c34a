"""Timing several contenders in turns, so that a drift of the machine reaches them all."""

import operator
import statistics
import time
from collections.abc import Callable, Sequence


def race(
    calls: Sequence[Callable[[], object]], *, turns: int = 31, turn_seconds: float = 0.01
) -> list[float]:
    """Seconds a call for each contender. Its time in a turn is the median of its calls."""
    rounds = [[_turn(call, turn_seconds) for call in calls] for _ in range(turns)]
    return normalised_medians(rounds)


def normalised_medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    """A machine may flip between two speeds, and then two medians over all rounds can land on different ones.

    So each contender's time is first normalised by its round's geometric mean.
    """
    means = [statistics.geometric_mean(times) for times in rounds]
    return [
        statistics.median(map(operator.truediv, own, means)) * statistics.median(means)
        for own in zip(*rounds, strict=True)
    ]


def _turn(call: Callable[[], object], seconds: float) -> float:
    wait_for_idle_threads()
    call()
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their last call, and would take a core from the next contender."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
