"""Timing a kernel: how many calls to make, and what they showed."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from ..counters import Counters

# A sample this long makes the clock's resolution and the thread pool's wake-up negligible.
_SAMPLE_SECONDS = 2e-3
_FEWEST_SAMPLES = 3
_MOST_FLUSHED_SAMPLES = 32


@dataclass(frozen=True)
class Timing:
    """Seconds for one call. Each sample is the mean of a batch of calls."""

    samples: tuple[float, ...]
    # The times come from an emulator, and say nothing of real hardware.
    emulated: bool = False
    # Only if they were asked for.
    counters: Counters | None = field(default=None, hash=False)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2 or not self.median:
            return 0.0
        lower, _, upper = statistics.quantiles(self.samples, method="inclusive")
        return (upper - lower) / self.median

    def __repr__(self) -> str:
        mark = ", emulated" if self.emulated else ""
        return f"<Timing {self.median * 1e3:.4g} ms ± {self.spread:.1%}, {len(self.samples)} samples{mark}>"


def measure(time_calls: Callable[[int], float], *, seconds: float, flush: bool) -> Timing:
    """Warm up, then sample for about `seconds`. `time_calls(n)` gives the mean time of n calls."""
    time_calls(1)
    estimate = max(time_calls(1), 1e-8)
    if flush:  # Flushing is off the clock, and may take far longer than the kernel.
        count = min(max(_FEWEST_SAMPLES, round(seconds / estimate)), _MOST_FLUSHED_SAMPLES)
        return Timing(tuple(time_calls(1) for _ in range(count)))
    if estimate < _SAMPLE_SECONDS:
        estimate = max(time_calls(math.ceil(_SAMPLE_SECONDS / estimate)), 1e-9)
    calls = math.ceil(_SAMPLE_SECONDS / estimate)
    samples: list[float] = []
    spent = 0.0
    while len(samples) < _FEWEST_SAMPLES or spent < seconds:
        samples.append(time_calls(calls))
        spent += max(calls * samples[-1], _SAMPLE_SECONDS / 2)
    return Timing(tuple(samples))
