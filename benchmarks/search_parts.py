"""What each part of the search is worth, against random sampling in the same space.

    python benchmarks/search_parts.py [--seeds 6]

Each variant searches the whole built-in space of several workloads, on one thread. A kernel is timed once, in
turns with the first candidate, and every variant that proposes it gets that time. A figure is how much slower
a run's best kernel is than the best of all runs: the geometric mean over seeds and workloads.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from pathlib import Path

import kernelfarm as kf
import lightgbm
import numpy as np
from kernelfarm.runtime.cpu import Invocation
from kernelfarm.tuner.search import Search
from peers import aligned

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from recorded_space import RandomSampling

WORKLOADS = {
    "matmul": kf.ops.matmul(1024, 1024, 12),
    "convolution": kf.ops.conv2d(1, 32, 28, 28, 32, 3, 1, 1, groups=4),
    "depthwise": kf.ops.depthwise_conv2d(1, 96, 40, 40),
    "pooling": kf.ops.max_pool2d(1, 32, 56, 56, 3, 2, 1),
    "softmax": kf.ops.softmax(1000, 77),
}
MARKS = (1, 8, 16, 32, 64)


class Stopwatch:
    def __init__(self, workload):
        random = np.random.default_rng(0)
        self.inputs = [aligned(random.random(each.shape, np.float32)) for each in workload.inputs]
        self.outputs = [aligned(np.zeros(each.shape, np.float32)) for each in workload.outputs]
        self.reference, self.times = None, {}

    def time(self, schedule, signature):
        if signature not in self.times:
            run = Invocation(kf.build(schedule), self.inputs, self.outputs, threads=1)
            self.reference = self.reference or run
            turns = [
                [min(each.time(1) for _ in range(3)) for each in (run, self.reference)] for _ in range(7)
            ]
            self.times[signature] = statistics.median(own / reference for own, reference in turns)
        return self.times[signature]


class WithoutEstimate(Search):
    def _open(self):
        yield self._points.at({})

    def _expected(self, point, parent):
        return self._seconds.get(parent, math.inf)


class WithoutMeasurements(Search):
    def observe(self, trace, seconds):
        super().observe(trace, self._points.at(trace.decisions).estimate.cycles)


class WithoutSteps(Search):
    def _step(self, parent):
        return {}


class WithoutMutation(Search):
    def _mutation(self, parent, leaders, count):
        key = self._random.choice(list(parent.options))
        return {key: self._random.choice(parent.options[key])}


class WithBoostedTrees(Search):
    """LightGBM learns the logarithm of measured over estimated time, and corrects the estimate with it."""

    model = None

    def observe(self, trace, seconds):
        super().observe(trace, seconds)
        if len(self._ranking) % 8 == 0:
            self.keys = list(dict.fromkeys(key for point in self._ranking for key in point.decisions))
            self.labels, self.errors = {}, {}
            features = np.array([self.features(point) for point in self._ranking])
            errors = [math.log(self._seconds[point] / point.estimate.cycles) for point in self._ranking]
            settings = {"min_data_in_leaf": 2, "min_data_in_bin": 1, "num_leaves": 6, "num_threads": 1}
            self.model = lightgbm.train(settings | {"verbose": -1}, lightgbm.Dataset(features, errors), 40)

    def features(self, point):
        values = []
        for key in self.keys:
            choice = point.decisions.get(key, math.nan)
            for part in (*choice, 0, 0)[:2] if isinstance(choice, tuple) else (choice, 0):
                is_number = isinstance(part, int | float)
                values.append(part if is_number else self.labels.setdefault((key, part), len(self.labels)))
        return values + [part / point.estimate.cycles for part in point.estimate.parts]

    def error(self, point):
        if point not in self.errors:
            (self.errors[point],) = self.model.predict([self.features(point)], num_threads=1)
        return self.errors[point]

    def _expected(self, point, parent):
        correction = math.exp(self.error(point) - self.error(parent)) if self.model else 1
        return super()._expected(point, parent) * correction


KINDS = (
    Search,
    RandomSampling,
    WithoutEstimate,
    WithoutMeasurements,
    WithoutSteps,
    WithoutMutation,
    WithBoostedTrees,
)


def progress(search, stopwatch):
    """The best time after each trial, and the seconds that a trial took to search."""
    times, searching = [], -time.thread_time()
    for _ in range(MARKS[-1]):
        point = search._next()
        schedule = search._points.schedule(point)
        searching += time.thread_time()
        times.append(stopwatch.time(schedule, point.estimate.signature))
        searching -= time.thread_time()
        search.observe(schedule.trace, times[-1])
    searching += time.thread_time()
    return list(itertools.accumulate(times, min)), searching / len(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=6)
    seeds, target = range(parser.parse_args().seeds), kf.Target.parse("native")
    slowdowns, costs = {kind: [] for kind in KINDS}, {kind: [] for kind in KINDS}
    for name, workload in WORKLOADS.items():
        stopwatch = Stopwatch(workload)
        runs = [
            (kind, *progress(kind(workload, target, threads=1, seed=seed), stopwatch))
            for seed in seeds
            for kind in KINDS
        ]
        best = min(stopwatch.times.values())
        for kind, times, cost in runs:
            slowdowns[kind].append([math.log(times[mark - 1] / best) for mark in MARKS])
            costs[kind].append(cost)
        print(f"{name}: {len(stopwatch.times)} kernels timed", flush=True)
    print(f"| trials | {' | '.join(map(str, MARKS))} | standard error | ms a trial |")
    print(f"|---|{'--:|' * (len(MARKS) + 2)}")
    for kind, rows in slowdowns.items():
        cells = " | ".join(f"{math.expm1(mean):.1%}" for mean in np.mean(rows, axis=0))
        # The spread between seeds of one workload, at the last mark.
        last = np.array(rows)[:, -1].reshape(len(WORKLOADS), -1)
        error = math.sqrt(last.var(axis=1, ddof=1).mean() / last.size)
        print(f"| {kind.__name__} | {cells} | {error:.1%} | {statistics.mean(costs[kind]) * 1e3:.0f} |")


if __name__ == "__main__":
    main()
