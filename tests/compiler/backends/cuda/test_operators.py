"""The built-in search space, and the language's operations, by simulation and by ptxas."""

import re

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from kernelfarm.runtime.dtypes import DType
from kernelfarm.tuner.search import Search
from kernelfarm.tuner.search.points import Points
from support.element_cases import ElementCase, assert_close, elementwise, formulas
from support.gpu_schedules import SM_90, assert_exact, first_ranked, sampled
from support.operator_cases import CASES


def assembled(schedule, target):
    """This fails, and does not skip, where ptxas is missing."""
    module = kf.build(schedule, target)
    assert all(launch.registers for launch in module.kernels[0].launches), "ptxas did not run"
    return module


@pytest.mark.parametrize("number", range(len(CASES)), ids=list(map(str, CASES)))
def test_every_operator_is_right_under_a_sampled_schedule(number):
    def run(workload, inputs):
        schedule = sampled(workload, number, "cuda -arch=sm_80")
        for architecture in ("sm_80", "sm_90"):
            assembled(schedule, f"cuda -arch={architecture}")
        return kf.build(schedule, SM_90, simulate=True)(*inputs)

    CASES[number].check(run)


@pytest.mark.parametrize(
    ("workload", "decision"),
    [
        (kf.ops.matmul(35, 21, 50, dtype="float16"), "mma"),
        (kf.ops.conv2d(1, 5, 4, 11, 17, dtype="bfloat16"), "mma"),
        (kf.ops.dense(9, 7, 256, activation="relu"), "parts"),
        (kf.ops.reduce((2, 9001), kind="argmin"), "parts"),
        (kf.ops.reduce((700, 35), 0, dtype="int8"), "parts"),
        (kf.ops.transpose((2, 45, 70), (0, 2, 1), dtype="float16"), "staged"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_rules_for_larger_shapes_are_right(workload, decision):
    def takes_it(schedule):
        chosen = schedule.trace.decisions.items()
        return any(key.endswith(decision) and (value is True or value > 1) for key, value in chosen)

    schedule = next(filter(takes_it, (sampled(workload, seed) for seed in range(20))))
    assert_exact(kf.build(schedule, SM_90, simulate=True), workload)
    assert ("mma.sync" in assembled(schedule, SM_90).source("ptx")) == (decision == "mma")


def loads_of(module):
    return set(re.findall(r"\bld\.(?:global|shared|local)\S*", module.source("ptx")))


def test_the_first_ranked_float32_matmul_has_wide_loads_and_no_spills():
    module = assembled(first_ranked(kf.ops.matmul(4096, 4096, 4096)), SM_90)
    assert [launch.spilled_bytes for launch in module.kernels[0].launches] == [0]
    assert loads_of(module) == {"ld.shared.v4.b32"}
    assert re.search(r"cp\.async\.cg\.shared\.global .*, 16;", module.source("ptx"))


@pytest.mark.parametrize(("columns", "depth"), [(8, 32), (16, 16)])
def test_a_step_too_deep_to_write_out_is_unrolled_in_part(columns, depth):
    workload = kf.ops.matmul(37, 130, 45)
    points = Points(workload, None, kf.Target.parse(SM_90), 1)
    schedule = points.schedule(
        points.at({"2.row_elements": 8, "2.column_elements": columns, "2.depth": depth})
    )
    assert f"unrolled({128 // columns}):  # reduction" in str(schedule)
    assert_exact(kf.build(schedule, SM_90, simulate=True), workload)


def test_the_first_ranked_softmax_reads_its_input_once():
    module = assembled(first_ranked(kf.ops.softmax(8192, 8192)), SM_90)
    (launch,) = module.kernels[0].launches
    assert 4 * module.source("ptx").count("ld.global.nc.v4") * launch.block[0] == 8192
    assert launch.spilled_bytes == 0


def test_the_search_ranks_a_users_space_and_leaves_out_what_does_not_fit():
    def space(s):
        blocks, threads = s.split(s.fuse(*s.loops("output")), s.sample_choice([1, 4096, 256], name="threads"))
        s.bind(blocks, "blockIdx.x")
        s.bind(threads, "threadIdx.x")

    search = Search(kf.ops.transpose(), kf.Target.parse(SM_90), threads=1, space=space)
    assert [each.trace.decisions["threads"] for each in search.propose(5)] == [256, 1]


@pytest.mark.parametrize(("dtype", "lanes"), [("float64", 1), ("float32", 1), ("float16", 2), ("int8", 4)])
def test_every_element_operation_is_right_and_assembles(dtype, lanes):
    def run(schedule, inputs):
        assembled(schedule, "cuda -arch=sm_80")
        return kf.build(schedule, SM_90, simulate=True)(*inputs)

    ElementCase(DType(dtype), lanes).check(run)


def test_the_modules_own_maths_is_accurate_over_the_whole_range():
    names = ["sin", "tan", "pow", "truncmod"]
    generator, count = np.random.default_rng(0), 2000
    near_one = 1 + generator.normal(0, 0.1, count)
    pairs = [
        generator.uniform(-1, 1, (2, count)),
        generator.normal(0, 200, (2, count)),
        generator.choice([-1, 1], (2, count)) * 2 ** generator.uniform(-1074, 1023, (2, count)),
        # Powers that almost overflow, and angles that almost cancel.
        [near_one, generator.uniform(-700, 700, count) / np.log(near_one)],
        [np.arange(count) * np.pi / 2, np.arange(count)],
    ]
    inputs = list(np.concatenate(pairs, axis=1))
    schedule = elementwise({name: formulas(DType.FLOAT64)[name] for name in names}, "float64", 5 * count, 1)
    results = kf.build(schedule, SM_90, simulate=True)(*inputs)
    for name, actual, expected in zip(names, results, evaluate(schedule.workload, inputs), strict=True):
        assert_close(actual, expected, None if name == "truncmod" else 4, name, inputs)
