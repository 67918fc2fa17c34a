import math
import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.analysis.bounds import infer_bounds
from kernelfarm.compiler.schedule.internals import stages_of
from kernelfarm.compiler.stages.stage import BOUND, LoopKind
from kernelfarm.tuner.search.points import Points
from support.schedule_cases import assert_right


def total(shape, axes, epilogue=False):
    x, over = kf.placeholder(shape), {axis: kf.reduce_axis(shape[axis]) for axis in axes}
    kept = [axis for axis in range(len(shape)) if axis not in axes]

    def element(*index):
        at = dict(zip(kept, index, strict=True)) | over
        return kf.sum(x[tuple(at[axis] for axis in range(len(shape)))], list(over.values()))

    sums = kf.compute([shape[axis] for axis in kept], element)
    return kf.Workload([x], [kf.compute(sums.shape, lambda *at: sums[at] / 2) if epilogue else sums])


def longest_run(schedule):
    """The most additions in a row: into one lane of a register tile, or of tiles into the stored result."""
    runs = []
    for placement in infer_bounds(schedule.workload, stages_of(schedule)).values():
        stage = placement.stage
        if stage.op.reduction and stage.op.reduction.kind == "sum":
            runs += [
                math.prod(
                    placement.variables[loop].extent
                    for loop in loops
                    if loop.is_reduction and stage.mark(loop) not in (*BOUND, LoopKind.VECTORIZED)
                )
                for loops in (stage.loops[: stage.tile_start], stage.loops[stage.tile_start :])
            ]
    return max(runs)


LONG = {
    "all": lambda: total((20_000_003,), [0]),
    "huge": lambda: total((2**19, 2**19), [0, 1]),
    "columns": lambda: total((3_000_000, 40), [0], epilogue=True),
    "long columns": lambda: total((9_000_001, 40), [0], epilogue=True),
    "many rows": lambda: total((5000, 1_000_000), [1]),
    "short axes": lambda: total((150, 8, 150, 150), [0, 2, 3]),
    "matmul": lambda: kf.ops.matmul(2048, 2048, 100_000),
    "softmax": lambda: kf.ops.softmax(64, 1_000_000),
    "long softmax": lambda: kf.ops.softmax(4, 20_000_000),
}


@pytest.mark.parametrize(("target", "most"), [("x86-64-avx2", 4096), ("cuda -arch=sm_90", 16384)])
@pytest.mark.parametrize("name", LONG)
def test_no_point_adds_many_terms_in_a_row(name, target, most):
    generator, workload = random.Random(name), LONG[name]()
    for threads in (1, 4):
        points = Points(workload, None, kf.Target.parse(target), threads)
        drawn = [points.at({}), *(points.at_random(generator) for _ in range(5))]
        assert drawn[0], points.refusal
        assert max(longest_run(points.schedule(point)) for point in drawn if point) <= most


@pytest.mark.parametrize("threads", [1, 2])
def test_the_mean_of_twenty_million_ones_is_one(threads):
    ones = np.ones(20_000_000, np.float32)
    assert kf.compile(kf.ops.reduce(ones.shape, kind="mean"), threads=threads)(ones) == 1
    columns = ones.reshape(-1, 1)
    assert kf.compile(total(columns.shape, [0]), threads=threads)(columns) == ones.size


@pytest.mark.parametrize(
    "workload",
    [total((70, 5, 9, 67), [0, 2, 3], epilogue=True), kf.ops.matmul(5, 19, 9001), total((9001, 3), [0])],
)
def test_sums_in_runs_give_the_right_answer(workload):
    points, generator = Points(workload, None, kf.Target.parse("native"), 2), random.Random(0)
    for point in (points.at({}), points.at_random(generator), points.at_random(generator)):
        assert_right(points.schedule(point))


def test_a_sum_in_blocks_gives_the_right_answer_on_a_gpu():
    workload = total((2, 4099, 3, 3), [1, 2])
    points = Points(workload, None, kf.Target.parse("cuda -arch=sm_90"), 1)
    schedule = points.schedule(points.at({"1.parts": 1}))
    assert "rfactor" in {step.kind for step in schedule.trace.steps}
    x = np.random.default_rng(0).integers(-9, 9, (2, 4099, 3, 3)).astype(np.float32)
    module = kf.build(schedule, "cuda -arch=sm_90", simulate=True)
    np.testing.assert_array_equal(module(x), x.sum((1, 2)))
