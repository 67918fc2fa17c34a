"""Time every point of three grids in the built-in space, for the search's tests.

Run it on an idle machine of the kind that tests/support/recorded_space.py names, or change that first.
"""

import itertools
import json
import sys
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm.runtime.cpu.running import CpuInvocation
from kernelfarm.tuner.spaces.cpu.estimate import estimate

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.recorded_space import RECORDED_TARGET, RECORDED_WORKLOADS, RECORDING, schedule_in_grid

# How many of each decision's options a grid takes.
GRIDS = {
    "matmul": {
        "2.axes": 2,
        "2.tile": 4,
        "2.columns": 3,
        "2.rows": 2,
        "2.depth": 3,
        "2.tiles": 2,
        "2.operand1.at": 3,
    },
    "convolution": {
        "3.axes": 4,
        "3.tile": 4,
        "3.columns": 2,
        "3.rows": 2,
        "3.depth": 2,
        "3.unroll": 2,
        "2.at": 3,
    },
    "depthwise": {"3.axes": 4, "3.tile": 4, "3.rows": 3, "3.tiles": 2, "3.unroll": 2, "2.at": 4},
}


def record(workload: kf.Workload, counts: dict[str, int]) -> dict:
    grid, numbers, runs = [], {}, []
    inputs = [np.random.default_rng(0).random(each.shape, np.float32) for each in workload.inputs]
    outputs = [np.zeros(each.shape, np.float32) for each in workload.outputs]
    for positions in itertools.product(*map(range, counts.values())):
        schedule = schedule_in_grid(kf.Schedule(workload), counts, positions)
        signature = estimate(schedule, RECORDED_TARGET, 1).signature
        if signature not in numbers:
            numbers[signature] = len(runs)
            runs.append(CpuInvocation(kf.build(schedule, RECORDED_TARGET), inputs, outputs, threads=1))
        grid.append(numbers[signature])
    # Several passes over all the kernels, so that a slow spell of the machine spoils no kernel's best time.
    passes = [[min(run.time(1), run.time(1)) for run in runs] for _ in range(5)]
    return {
        "options": counts,
        "grid": grid,
        "kernels": [[round(min(own), 7)] for own in zip(*passes, strict=True)],
    }


if __name__ == "__main__":
    recordings = {name: record(RECORDED_WORKLOADS[name], counts) for name, counts in GRIDS.items()}
    RECORDING.write_text(json.dumps(recordings, separators=(",", ":")) + "\n")
