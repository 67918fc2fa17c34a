"""Timing several contenders in turns, so that a drift of the machine reaches them all."""

import statistics
import time
from collections.abc import Callable, Sequence


def race(
    calls: Sequence[Callable[[], object]], *, turns: int = 15, turn_seconds: float = 0.02
) -> list[float]:
    """Seconds a call for each contender: the median over its turns of the median within a turn."""
    medians: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, own in zip(calls, medians, strict=True):
            _wait_for_idle_threads()
            call()
            samples, deadline = [], time.perf_counter() + turn_seconds
            while len(samples) < 3 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            own.append(statistics.median(samples))
    return [statistics.median(own) for own in medians]


def _wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their last call, and would take a core from the next contender."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
