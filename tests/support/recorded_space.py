"""Grids of the built-in space, with each point's estimate and measured time, to search without a device.

scripts/record_timings.py writes the file.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import kernelfarm as kf
from kernelfarm.tuner.search import Search
from kernelfarm.tuner.search.points import Point, Points
from kernelfarm.tuner.spaces import Estimate

RECORDING = Path(__file__).parents[1] / "fixtures" / "timings.json"


class RecordedSpace(Points):
    """A decision's value is its position in the grid, as text. Position 0 is the rule's first option."""

    def __init__(self, recording):
        self.options = {key: tuple(map(str, range(count))) for key, count in recording["options"].items()}
        self.major = {key for key in self.options if key.endswith(".axes")}  # As the rules declare.
        self.grid, self.kernels = recording["grid"], recording["kernels"]
        self.best = min(seconds for seconds, *_ in self.kernels)

    def at(self, overrides, otherwise=min):
        decisions = {key: overrides.get(key) or otherwise(options) for key, options in self.options.items()}
        position = 0
        for key, options in self.options.items():
            position = position * len(options) + int(decisions[key])
        _, cycles, *parts = self.kernels[self.grid[position]]
        return Point(decisions, self.options, overrides, Estimate(cycles, tuple(parts), self.grid[position]))

    def schedule(self, point):
        seconds = self.kernels[point.estimate.signature][0]
        return SimpleNamespace(trace=SimpleNamespace(decisions=point.decisions), seconds=seconds)

    def search(self, seed, kind=Search):
        search = kind(kf.ops.matmul(), kf.Target.parse("native"), threads=1, seed=seed)
        search._points = self
        return search

    def progress(self, search, trials):
        """After each trial, the best time so far over the best of the whole grid."""
        times = []
        while len(times) < trials and (proposed := search.propose(1)):
            times.append(proposed[0].seconds)
            search.observe(proposed[0].trace, times[-1])
        return [min(times[:count]) / self.best for count in range(1, trials + 1)]


def recorded_spaces():
    return {name: RecordedSpace(recording) for name, recording in json.loads(RECORDING.read_text()).items()}


class RandomSampling(Search):
    def _next(self):
        while (point := self._points.at_random(self._random)).estimate.signature in self._taken:
            pass
        return self._take(point)
