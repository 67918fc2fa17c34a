"""Reductions of several values in one pass, under random schedules, on a CPU and on a simulated GPU."""

import math
from random import Random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.loops.program import stores
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.checking import make_cases
from kernelfarm.tuner.search.points import Points
from support.gpu_schedules import SM_90
from support.random_gpu_schedules import draw_steps
from support.random_kernels.cases import is_quick
from support.random_kernels.extents import assert_stays_inside
from support.random_kernels.schedules import random_schedule


def of_one_input(function, shape, dtype="float32", **options):
    x = kf.placeholder(shape, dtype, "x")
    results = function(x, **options)
    return kf.Workload([x], results if isinstance(results, tuple) else [results])


def argmin_with_init(x):
    k = kf.reduce_axis((2, x.shape[1]))
    return kf.compute(x.shape[0], lambda i: kf.argmin(x[i, k], k, init=x[i, 0]), "argmin")


def attention(length, keys, **options):
    q, k, v = (kf.placeholder((2, *shape)) for shape in ((length, 3), (keys, 3), (keys, 5)))
    return kf.Workload([q, k, v], [nn.attention(q, k, v, **options)])


def draw_joined(random):
    """A workload, and the first steps of its schedule."""
    shape, axis = (random.choice([1, 3, 8]), random.choice([2, 7, 37, 64])), random.choice([1, 1, 0, None])
    real, dtype = (
        random.choice(["float32", "float64"]),
        random.choice(["float32", "float16", "int8", "int64", "bool"]),
    )
    workload, names = random.choice(
        [
            lambda: (of_one_input(nn.max_and_argmax, shape, dtype, axis=axis), ["argmax"]),
            lambda: (of_one_input(argmin_with_init, (5, 19), dtype), ["argmin"]),
            lambda: (of_one_input(nn.moments, shape, real, axis=axis), ["squares"]),
            lambda: (of_one_input(nn.layer_norm, shape, real), ["squares"]),
            lambda: (of_one_input(nn.softmax_statistics, shape, real, axis=axis), ["softmax_total"]),
            lambda: (of_one_input(nn.softmax, shape, real), ["total"]),
            lambda: (attention(*shape, causal=True, offset=random.choice([0, 3, -2])), ["total", "mixed"]),
            lambda: (attention(*shape), ["mixed", "total"]),
        ]
    )()
    size = random.choice([0, 1, 4, 16]) if "total" in names else 0

    def start(s):
        joint = s.reduce_together(names)
        if size:
            s.block_softmax(joint, size)

    return workload, start


def awkward_inputs(workload, random):
    """Few values, so that there are ties; and at times a NaN, an infinity, or a row that is all masked."""
    arrays = [
        np.array(random.choices(range(-3, 4), k=math.prod(x.shape))).reshape(x.shape) for x in workload.inputs
    ]
    arrays = [array.astype(x.dtype.numpy) for array, x in zip(arrays, workload.inputs, strict=True)]
    if len(arrays) == 1 and workload.inputs[0].dtype.is_float and random.random() < 0.5:
        for _ in range(3):
            arrays[0].flat[random.randrange(arrays[0].size)] = random.choice(
                [np.nan, np.inf, -np.inf, -np.inf]
            )
        arrays[0][-1, : random.choice([0, 5, 99])] = -np.inf
    return arrays


def assert_right(module, schedule, inputs):
    outputs = module(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    for actual, wanted in zip(outputs, evaluate(schedule.workload, inputs), strict=True):
        actual, wanted = np.asarray(actual, float), wanted.astype(float)
        np.testing.assert_allclose(actual, wanted, 2e-5, 2e-5, err_msg=f"{schedule.trace}\n{schedule}")


SEEDS = [range(24), pytest.param(range(24, 124), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_random_schedules_on_a_cpu(seeds):
    built = 0
    for random in map(Random, seeds):
        workload, start = draw_joined(random)
        schedule, _, _ = random_schedule(workload, random, start)
        if is_quick(schedule):
            assert kf.Trace.from_json(schedule.trace.to_json()).apply(workload).trace == schedule.trace
            assert_stays_inside(kf.lower(schedule), module := kf.build(schedule, threads=2), {})
            assert_right(module, schedule, awkward_inputs(workload, random))
            built += 1
    assert built > len(seeds) / 2


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_random_schedules_on_a_simulated_gpu(seeds):
    built = 0
    for random in map(Random, seeds):
        workload, start = draw_joined(random)
        schedule = draw_steps(random, workload, rewrites=random.random() < 0.3, start=start)
        try:
            module = kf.build(schedule, SM_90, simulate=True)
        except kf.ScheduleError:
            continue
        assert_right(module, schedule, awkward_inputs(workload, random))
        built += 1
    assert built > len(seeds) / 5


LONG_ROWS = {
    "argmax": lambda: of_one_input(nn.max_and_argmax, (2, 70_000), axis=1),
    "moments": lambda: of_one_input(nn.moments, (2, 2**15)),
    "softmax": lambda: kf.ops.softmax(2, 20_000),
    "softmax in blocks": lambda: of_one_input(nn.softmax_statistics, (2, 2**15)),
}


@pytest.mark.parametrize("target", ["native", SM_90])
@pytest.mark.parametrize("name", LONG_ROWS)
def test_the_search_offers_one_pass_for_long_rows_and_the_checker_passes_it(name, target):
    workload = LONG_ROWS[name]()
    points = Points(workload, None, kf.Target.parse(target), 2 if target == "native" else 1)
    [key] = [key for key in points.at({}).decisions if key.endswith(".passes")]
    schedule = points.schedule(points.at({key: 1}))
    assert "reduce_together" in str(schedule.trace)
    if target != "native":
        assert all(launch.registers for launch in kf.build(schedule, target).kernels[0].launches)
    module = kf.build(schedule, target, simulate=target != "native")
    for case in make_cases(workload):
        outputs = module(*case.inputs)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        for actual, wanted, tolerance in zip(outputs, case.expected, case.tolerances, strict=True):
            assert (np.abs(actual - wanted) <= (0 if tolerance is None else tolerance)).all()


@pytest.mark.parametrize(
    ("function", "stage"),
    [(nn.max_and_argmax, "argmax"), (nn.moments, "squares"), (nn.softmax_statistics, "softmax_total")],
)
def test_the_input_is_read_in_one_loop(function, stage):
    def passes(s):
        along_rows = (
            access.offset.variables
            for store in stores(kf.lower(s).body)
            for access in store.accesses
            if access.buffer.name == "x" and 1 in access.offset.terms.values()
        )
        return len(set(along_rows))

    s = kf.Schedule(of_one_input(function, (4, 100), axis=1))
    before = passes(s)
    s.reduce_together(stage)
    assert (before, passes(s)) == (2, 1)


@pytest.mark.parametrize("size", [0, 8])
def test_the_terms_may_be_counted_at_run_time(size):
    x, k = kf.placeholder((3, n := kf.size("n", most=40)), name="x"), kf.reduce_axis(n)
    peak = kf.compute(3, lambda i: kf.max(x[i, k], k), "peak")
    s = kf.Schedule(
        kf.Workload([x], [kf.compute(3, lambda i: kf.sum(kf.exp(x[i, k] - peak[i]), k), "total")])
    )
    joint = s.reduce_together("total")
    if size:
        s.block_softmax(joint, size)
    s.vectorize(s.split(s.loops(joint)[-1], 4)[1])
    module = kf.build(s)
    for length in (1, 17, 40):
        assert_right(module, s, [np.random.default_rng(0).normal(size=(3, length)).astype("float32")])


def test_a_variance_in_one_pass_survives_a_large_mean():
    x = (1000 + np.random.default_rng(0).normal(0, 0.1, (2, 4096))).astype("float32")
    s = kf.Schedule(of_one_input(nn.moments, x.shape))
    s.vectorize(s.split(s.loops(s.reduce_together("squares"))[-1], 32)[1])
    mean, variance = kf.build(s)(x)
    np.testing.assert_allclose([mean, variance], [x.mean(1, float), x.var(1, float)], rtol=2e-6)


def test_a_mean_is_infinite_wherever_the_infinity_stands():
    x = np.float32([[np.inf, 1, 2], [1, -np.inf, 2], [np.inf, -np.inf, 0]])
    mean, _ = kf.compile(of_one_input(nn.moments, x.shape))(x)
    np.testing.assert_array_equal(mean, [np.inf, -np.inf, np.nan])


def test_masked_blocks_are_skipped():
    s = kf.Schedule(attention(8, 32, causal=True))
    joint = s.reduce_together(["total", "mixed"])
    for stage in reversed(s.block_softmax(joint, 8)):
        s.compute_at(stage, s.loops(joint)[-1])
    q, k, v = (np.ones(x.shape, "float32") for x in s.workload.inputs)
    v[:, 8:] = np.nan
    assert (kf.build(s)(q, k, v) == 1).all()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.reduce_together("peak"), "does not follow"),
        (lambda s: s.reduce_together([]), "at least one"),
        (lambda s: s.reduce_together(s.workload.inputs[0]), "is an input"),
        (lambda s: (s.compute_at("mixed", s.loops("attention")[0]), s.reduce_together("mixed")), "attached"),
        (
            lambda s: (s.vectorize(s.loops("total")[-1]), s.reduce_together("total")),
            "Use reduce_together first",
        ),
        (lambda s: s.block_softmax("mixed", 4), "not a joint softmax"),
        (lambda s: s.block_softmax(s.reduce_together("mixed"), 0), "size of a block"),
        (lambda s: s.cache_write(s.reduce_together("mixed")), "joint reduction"),
        (lambda s: s.parallel(s.loops(s.reduce_together("total"))[-1]), "it is a reduction"),
    ],
)
def test_refusals(step, message):
    with pytest.raises(kf.ScheduleError, match=message):
        step(kf.Schedule(attention(4, 8)))
