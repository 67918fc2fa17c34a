"""Time every point of three grids in the built-in space, on an idle machine, for the search's tests."""

import functools
import itertools
import json
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.schedule.internals import set_chooser
from kernelfarm.runtime.cpu.running import CpuInvocation
from kernelfarm.tuner.spaces.cpu.estimate import estimate
from kernelfarm.tuner.spaces.cpu.rules import CpuSpace

RECORDING = Path(__file__).parent.parent / "tests" / "fixtures" / "timings.json"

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


def option_at(shares: dict[str, float], key: str, options: list) -> object:
    """The option that lies the decision's share of the way from the first to the last."""
    return options[round(shares.get(key, 0) * (len(options) - 1))]


def record(workload: kf.Workload, counts: dict[str, int]) -> dict:
    target = kf.Target.parse("native")
    space, grid, kernels, numbers, runs = CpuSpace(workload, target, 1), [], [], {}, []
    inputs = [np.random.default_rng(0).random(each.shape, np.float32) for each in workload.inputs]
    outputs = [np.zeros(each.shape, np.float32) for each in workload.outputs]
    for positions in itertools.product(*map(range, counts.values())):
        shares = {
            key: position / max(count - 1, 1)
            for (key, count), position in zip(counts.items(), positions, strict=True)
        }
        schedule = kf.Schedule(workload)
        set_chooser(schedule, functools.partial(option_at, shares))
        space(schedule)
        guess = estimate(schedule, target, 1)
        if guess.signature not in numbers:
            numbers[guess.signature] = len(kernels)
            kernels.append([round(each) for each in (guess.cycles, *guess.parts)])
            runs.append(CpuInvocation(kf.build(schedule), inputs, outputs, threads=1))
        grid.append(numbers[guess.signature])
    # Several passes over all the kernels, so that a slow spell of the machine spoils no kernel's best time.
    passes = [[min(run.time(1), run.time(1)) for run in runs] for _ in range(5)]
    times = [round(min(own), 7) for own in zip(*passes, strict=True)]
    return {
        "options": counts,
        "grid": grid,
        "kernels": [[time, *rest] for time, rest in zip(times, kernels, strict=True)],
    }


if __name__ == "__main__":
    recordings = {name: record(*grid) for name, grid in GRIDS.items()}
    RECORDING.write_text(json.dumps(recordings, separators=(",", ":")) + "\n")
