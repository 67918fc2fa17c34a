"""What each part of the search is worth, against random sampling in the same space.

    python benchmarks/search_parts.py [--seeds 3] [--processes 1] [--workloads NAME ...] [--variants NAME ...]

Each variant searches the whole built-in space of several workloads, on one thread. A kernel is timed once,
interleaved with the first candidate, and every variant that proposes it gets that time. A figure is how much
slower a run's best kernel is than the best of all runs: the geometric mean over seeds and workloads.
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm.runtime.cpu.running import CpuInvocation
from kernelfarm.tuner.search import Search
from peers import aligned

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.recorded_space import RandomSampling

# The search's constants were chosen on other workloads than these.
WORKLOADS = {
    "shallow matmul": kf.ops.matmul(600, 900, 16),
    "flat matmul": kf.ops.matmul(6, 1024, 512),
    "batch matmul": kf.ops.batch_matmul(16, 37, 45, 40),
    "dense": kf.ops.dense(50, 200, 96, activation="gelu"),
    "first convolution": kf.ops.conv2d(1, 3, 96, 96, 24, 3, 2, 1),
    "1x1 convolution": kf.ops.conv2d(1, 160, 9, 9, 96, 1, 1, 0),
    "grouped convolution": kf.ops.conv2d(1, 64, 18, 18, 64, 3, 1, 1, groups=16),
    "depthwise": kf.ops.depthwise_conv2d(1, 72, 46, 46, 3, 2, 1),
    "pooling": kf.ops.avg_pool2d(1, 48, 27, 27, 3, 1, 1),
    "softmax": kf.ops.softmax(1500, 29),
    "rms norm": kf.ops.rms_norm(700, 90),
    "column sums": kf.ops.reduce((40, 300, 21), 1),
}
MARKS = (1, 8, 16, 32, 64, 128)


class Stopwatch:
    def __init__(self, workload):
        random = np.random.default_rng(0)
        self.inputs = [aligned(random.random(each.shape, np.float32)) for each in workload.inputs]
        self.outputs = [aligned(np.zeros(each.shape, np.float32)) for each in workload.outputs]
        self.reference, self.times = None, {}

    def time(self, schedule, signature):
        if signature not in self.times:
            run = CpuInvocation(kf.build(schedule), self.inputs, self.outputs, threads=1)
            self.reference = self.reference or run
            ratio = self._ratio(run, 3)
            # Only the fastest kernels need precise times.
            if ratio < 1.15 * min(self.times.values(), default=ratio):
                ratio = self._ratio(run, 25)
            self.times[signature] = ratio
        return self.times[signature]

    def _ratio(self, run, turns):
        def seconds(invocation):
            return min(invocation.time(1) for _ in range(3))

        return statistics.median(seconds(run) / seconds(self.reference) for _ in range(turns))


class WithoutEstimate(Search):
    def _open(self):
        self._model.prior_slope = 0
        yield self._points.at({})


class WithoutModel(Search):
    """The estimate alone chooses among the neighbours of the fastest points."""

    def _scores(self, candidates):
        return [point.estimate.cycles for point in candidates]


class WithNeither(WithoutEstimate):
    """A random neighbour of the fastest points is taken."""

    def _scores(self, candidates):
        return [self._random.random() for _ in candidates]


class WithEvolution(Search):
    """Mutation of up to three decisions at once, and crossover with another fast point."""

    def _changes(self, parent, count):
        mate = self._random.choice(self._ranking[:6] or [parent]).decisions
        changes = super()._changes(parent, count + self._random.randint(0, 2))
        return changes | {
            key: mate[key] for key in changes if key in mate and mate[key] != parent.decisions[key]
        }


class WithBoostedTrees(Search):
    """LightGBM learns the estimate's residuals in place of the Gaussian process, and sees its parts too."""

    def _scores(self, candidates):
        import lightgbm  # Only this variant needs it.

        points, count = self._ranking + candidates, len(self._ranking)
        estimates = np.array([[point.estimate.cycles, *point.estimate.parts] for point in points])
        features = np.hstack([self._model.features(points), estimates[:, 1:] / estimates[:, :1]])
        expected = self._model.prior_slope * np.log(estimates[:, 0])
        if count < 4:
            return expected[count:]
        errors = np.log([self._seconds[point] for point in self._ranking]) - expected[:count]
        settings = {"min_data_in_leaf": 2, "min_data_in_bin": 1, "num_leaves": 6, "num_threads": 1}
        trees = lightgbm.train(settings | {"verbose": -1}, lightgbm.Dataset(features[:count], errors), 40)
        return expected[count:] + trees.predict(features[count:], num_threads=1)


KINDS = (
    Search,
    RandomSampling,
    WithoutEstimate,
    WithoutModel,
    WithNeither,
    WithEvolution,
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


def search_all_ways(name, seeds, kinds):
    """Each variant's progress for each seed, and every kernel's time."""
    workload, target = WORKLOADS[name], kf.Target.parse("native")
    stopwatch = Stopwatch(workload)
    runs = [
        (kind, *progress(kind(workload, target, threads=1, seed=seed), stopwatch))
        for seed in seeds
        for kind in kinds
    ]
    return runs, list(stopwatch.times.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=1, help="workloads to search at once")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=[kind.__name__ for kind in KINDS])
    options = parser.parse_args()
    seeds, names = range(options.seeds), options.workloads
    kinds = [kind for kind in KINDS if not options.variants or kind.__name__ in options.variants]
    slowdowns, costs = {kind: [] for kind in kinds}, {kind: [] for kind in kinds}
    search = functools.partial(search_all_ways, seeds=seeds, kinds=kinds)
    for name, (runs, kernels) in zip(
        names, ProcessPoolExecutor(options.processes).map(search, names), strict=True
    ):
        best = min(kernels)
        for kind, times, cost in runs:
            slowdowns[kind].append([math.log(times[mark - 1] / best) for mark in MARKS])
            costs[kind].append(cost)
        ends = (
            f"{kind.__name__} {np.expm1(np.mean(rows[-len(seeds) :], 0)[-1]):.0%}"
            for kind, rows in slowdowns.items()
        )
        print(f"{name}, {len(kernels)} kernels: {', '.join(ends)}", flush=True)
    print(f"| trials | {' | '.join(map(str, MARKS))} | standard error | ms a trial |")
    print(f"|---|{'--:|' * (len(MARKS) + 2)}")
    for kind, rows in slowdowns.items():
        cells = " | ".join(f"{math.expm1(mean):.1%}" for mean in np.mean(rows, axis=0))
        # The spread between seeds of one workload, at the last mark.
        last = np.array(rows)[:, -1].reshape(len(names), -1)
        error = math.sqrt(last.var(axis=1, ddof=1).mean() / last.size)
        print(f"| {kind.__name__} | {cells} | {error:.1%} | {statistics.mean(costs[kind]) * 1e3:.0f} |")


if __name__ == "__main__":
    main()
