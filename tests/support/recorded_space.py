"""Grids of the built-in space with each point's measured time, to search without a device.

scripts/record_timings.py writes the file. The estimates are today's, so a fault in them shows in the search.
"""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import kernelfarm as kf
from kernelfarm.compiler.schedule.internals import DraftSchedule, set_chooser
from kernelfarm.tuner.search import Search
from kernelfarm.tuner.search.points import Point, Points
from kernelfarm.tuner.spaces import search_backend

RECORDING = Path(__file__).parents[1] / "fixtures" / "timings.json"
#: The vectors and caches of the machine that the times are from. On another, the grids are other schedules.
RECORDED_TARGET = replace(
    kf.Target.parse("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"),
    l1_bytes=48 << 10,
    l2_bytes=1 << 20,
    l3_bytes=32 << 20,
)
RECORDED_WORKLOADS = {
    "matmul": kf.ops.matmul(96, 1024, 512),
    "convolution": kf.ops.conv2d(1, 48, 28, 28, 64, 3, 1, 1),
    "depthwise": kf.ops.depthwise_conv2d(1, 96, 40, 40),
}


def schedule_in_grid(schedule, counts, positions):
    """A grid takes `counts` of each decision's options, spread evenly. Other decisions keep their first."""
    shares = {
        key: position / max(counts[key] - 1, 1) for key, position in zip(counts, positions, strict=True)
    }
    set_chooser(schedule, lambda key, options: options[round(shares.get(key, 0) * (len(options) - 1))])
    search_backend(RECORDED_TARGET).space(schedule.workload, 1)(schedule)
    return schedule


class RecordedSpace(Points):
    """A decision's value is its position in the grid, as text. Position 0 is the rule's first option."""

    def __init__(self, workload, recording):
        super().__init__(workload, None, RECORDED_TARGET, 1)
        self.counts, self.grid = recording["options"], recording["grid"]
        self.options = {key: tuple(map(str, range(count))) for key, count in self.counts.items()}
        self.major = {key for key in self.options if key.endswith(".axes")}  # As the rules declare.
        self.times = [seconds for seconds, *_ in recording["kernels"]]
        self.best = min(self.times)
        self._estimates = {}

    def at(self, overrides, otherwise=min):
        decisions = {key: overrides.get(key) or otherwise(options) for key, options in self.options.items()}
        position = 0
        for key, options in self.options.items():
            position = position * len(options) + int(decisions[key])
        if (kernel := self.grid[position]) not in self._estimates:
            schedule = schedule_in_grid(
                DraftSchedule(self._workload), self.counts, map(int, decisions.values())
            )
            self._estimates[kernel] = replace(self._backend.estimate(schedule, 1), signature=kernel)
        return Point(decisions, self.options, overrides, self._estimates[kernel])

    def schedule(self, point):
        seconds = self.times[point.estimate.signature]
        return SimpleNamespace(trace=SimpleNamespace(decisions=point.decisions), seconds=seconds)

    def search(self, seed, kind=Search):
        search = kind(self._workload, RECORDED_TARGET, threads=1, seed=seed)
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
    recordings = json.loads(RECORDING.read_text())
    return {name: RecordedSpace(RECORDED_WORKLOADS[name], each) for name, each in recordings.items()}


class RandomSampling(Search):
    def _next(self):
        while (point := self._points.at_random(self._random)).estimate.signature in self._taken:
            pass
        return self._take(point)
