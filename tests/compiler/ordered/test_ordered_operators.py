"""Each ordered operator gives NumPy's result, by every way that a user can run it."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.search.points import Points
from support.gpu_schedules import SM_90
from support.ordered_cases import CASES
from support.random_kernels import Case
from support.random_kernels.ordered import random_ordered_workload
from support.random_kernels.workloads import random_inputs

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def sampled(workload, target, threads, generator):
    points = Points(workload, None, kf.Target.parse(target), threads)
    point = points.at_random(generator)
    assert point, points.refusal
    return points.schedule(point)


@every_case
def test_the_reference_and_the_plain_schedule(case):
    workload = kf.Workload.from_json(case.workload().to_json())
    assert workload == case.workload()
    case.assert_right(evaluate(workload, case.arrays))
    case.assert_right(kf.build(workload)(*case.arrays))


@every_case
def test_inside_a_model(case):
    case.assert_right(kf.compile(kf.Model(*case.tensors()), threads=2)(*case.arrays))


@every_case
@pytest.mark.slow
def test_the_cpu_rules(case):
    workload, generator = case.workload(), random.Random(0)
    case.assert_right(kf.compile(workload, threads=1)(*case.arrays))
    for _ in range(3):
        case.assert_right(kf.build(sampled(workload, "native", 3, generator), threads=3)(*case.arrays))


@every_case
@pytest.mark.slow
def test_on_a_simulated_gpu(case):
    workload, generator = case.workload(), random.Random(0)
    for schedule in (workload, *(sampled(workload, SM_90, 1, generator) for _ in range(2))):
        case.assert_right(kf.build(schedule, SM_90, simulate=True)(*case.arrays))
    assert ".entry" in kf.build(schedule, SM_90).source("ptx")


def test_a_sort_whose_ranks_are_split_and_fused_takes_each_term_once():
    case = CASES["argsort"]
    schedule = kf.Schedule(case.workload())
    schedule.fuse(*schedule.split(schedule.loops("argsort")[0], 6))
    case.assert_right(kf.build(schedule)(*case.arrays))


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(each, marks=pytest.mark.slow) for each in range(6, 20))]
)
def test_random_ordered_workloads_under_the_cpu_rules_and_as_models(seed):
    generator = random.Random(seed)
    workload = random_ordered_workload(generator)
    case = Case(sampled(workload, "native", 2, generator), random_inputs(workload, generator), threads=2)
    case.check()
    results = kf.compile(kf.Model(workload.inputs, workload.outputs), threads=1)(*case.inputs)
    case.assert_right([results] if isinstance(results, np.ndarray) else results)


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [([-2e38, -1e38, 1e38, 2e38], -3e38, 3e38), ([1e8, 1e8 + 8, 1e8 + 16], 1e8 + 1, 1e8 + 15)],
)
def test_a_histogram_has_bins_that_float32_cannot_describe(values, low, high):
    x, data = kf.placeholder(len(values)), np.float32(values)
    module = kf.compile(kf.Workload([x], [kf.nn.histogram(x, 4, low=low, high=high)]))
    assert module(data).tolist() == np.histogram(data.astype("float64"), 4, (low, high))[0].tolist()
