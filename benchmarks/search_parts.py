"""What each part of the search is worth, against random sampling in the same space.

    python benchmarks/search_parts.py --record    # time every point of three grids, on an idle machine
    python benchmarks/search_parts.py             # replay each search on them, with many seeds

A figure is how much slower the best kernel found is than the grid's best, averaged over seeds and grids.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm.runtime.cpu import Invocation
from kernelfarm.tuner.search import Search
from kernelfarm.tuner.search.cost import estimate
from kernelfarm.tuner.search.rules import CpuSpace
from peers import aligned

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from recorded_space import RECORDING, RandomSampling, recorded_spaces

# How many of each decision's options a grid takes, spread evenly. Other decisions keep their first.
GRIDS = {
    "matmul": (
        kf.ops.matmul(96, 1024, 512),
        {
            "2.axes": 2,
            "2.tile": 4,
            "2.columns": 3,
            "2.rows": 2,
            "2.depth": 3,
            "2.tiles": 2,
            "2.operand1.at": 3,
        },
    ),
    "convolution": (
        kf.ops.conv2d(1, 48, 28, 28, 64, 3, 1, 1),
        {"3.axes": 4, "3.tile": 4, "3.columns": 2, "3.rows": 2, "3.depth": 2, "3.unroll": 2, "2.at": 3},
    ),
    "depthwise": (
        kf.ops.depthwise_conv2d(1, 96, 40, 40),
        {"3.axes": 4, "3.tile": 4, "3.rows": 3, "3.tiles": 2, "3.unroll": 2, "2.at": 4},
    ),
}
MARKS = (1, 8, 16, 32, 64)


def record(workload: kf.Workload, counts: dict[str, int]) -> dict:
    target = kf.Target.parse("native")
    space, grid, kernels, numbers, runs = CpuSpace(workload, target, 1), [], [], {}, []
    inputs = [aligned(np.random.default_rng(0).random(each.shape, np.float32)) for each in workload.inputs]
    outputs = [aligned(np.zeros(each.shape, np.float32)) for each in workload.outputs]
    for positions in itertools.product(*map(range, counts.values())):
        shares = {
            key: position / max(count - 1, 1)
            for (key, count), position in zip(counts.items(), positions, strict=True)
        }
        schedule = kf.Schedule(workload)
        schedule._choose = lambda key, options, shares=shares: options[
            round(shares.get(key, 0) * (len(options) - 1))
        ]
        space(schedule)
        guess = estimate(schedule, target, 1)
        if guess.signature not in numbers:
            numbers[guess.signature] = len(kernels)
            kernels.append([round(each) for each in (guess.cycles, *guess.parts)])
            runs.append(Invocation(kf.build(schedule), inputs, outputs, threads=1))
        grid.append(numbers[guess.signature])
    # Several passes over all the kernels, so that a slow spell of the machine spoils no kernel's best time.
    passes = [[min(run.time(1), run.time(1)) for run in runs] for _ in range(5)]
    times = [round(min(own), 7) for own in zip(*passes, strict=True)]
    return {
        "options": counts,
        "grid": grid,
        "kernels": [[time, *rest] for time, rest in zip(times, kernels, strict=True)],
    }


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
        import lightgbm

        super().observe(trace, seconds)
        if len(self._seconds) % 8 == 0:
            features = np.array([self.features(point) for point in self._seconds])
            errors = [math.log(seconds / point.estimate.cycles) for point, seconds in self._seconds.items()]
            settings = {
                "min_data_in_leaf": 2,
                "min_data_in_bin": 1,
                "num_leaves": 6,
                "num_threads": 1,
                "verbose": -1,
            }
            self.model, self.corrected = lightgbm.train(settings, lightgbm.Dataset(features, errors), 40), {}

    @staticmethod
    def features(point):
        return [
            *map(int, point.decisions.values()),
            *(part / point.estimate.cycles for part in point.estimate.parts),
        ]

    def correct(self, point):
        if point not in self.corrected:
            (error,) = self.model.predict([self.features(point)], num_threads=1)
            cycles = point.estimate.cycles * math.exp(error)
            self.corrected[point] = replace(point, estimate=replace(point.estimate, cycles=cycles))
        return self.corrected[point].estimate.cycles

    def _expected(self, point, parent):
        if self.model is None or parent not in self._seconds:
            return super()._expected(point, parent)
        return self._seconds[parent] * self.correct(point) / self.correct(parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--seeds", type=int, default=30)
    options = parser.parse_args()
    if options.record:
        recordings = {name: record(*grid) for name, grid in GRIDS.items()}
        RECORDING.write_text(json.dumps(recordings, separators=(",", ":")) + "\n")
    spaces = recorded_spaces()
    print(", ".join(f"{name}: {len(space.kernels)} kernels" for name, space in spaces.items()))
    print(f"| trials | {' | '.join(map(str, MARKS))} |\n|---|{'--:|' * len(MARKS)}")
    kinds = (
        Search,
        RandomSampling,
        WithoutEstimate,
        WithoutMeasurements,
        WithoutSteps,
        WithoutMutation,
        WithBoostedTrees,
    )
    for kind in kinds:
        runs = [
            space.progress(space.search(seed, kind), MARKS[-1])
            for space in spaces.values()
            for seed in range(options.seeds)
        ]
        cells = [f"{statistics.mean(run[mark - 1] - 1 for run in runs):.1%}" for mark in MARKS]
        print(f"| {kind.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
