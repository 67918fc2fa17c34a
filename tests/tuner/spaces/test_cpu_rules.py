import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.backends.cpu.workspace import workspace_sizes
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.search import Search
from kernelfarm.tuner.search.points import Points
from support.schedule_cases import assert_right, blur

NATIVE = kf.Target.parse("native")


def distances():
    x, c, d = kf.placeholder((37, 45)), kf.placeholder((53, 45)), kf.reduce_axis(45)
    return kf.Workload([x, c], [kf.compute((37, 53), lambda i, j: kf.sum((x[i, d] - c[j, d]) ** 2, d))])


def channels_last():
    data, weight = kf.placeholder((13, 13, 19)), kf.placeholder((3, 3, 19, 23), constant=True)
    axes = v, u, c = [kf.reduce_axis(extent) for extent in (3, 3, 19)]
    sums = kf.compute((11, 11, 23), lambda y, x, f: kf.sum(data[y + v, x + u, c] * weight[v, u, c, f], axes))
    return kf.Workload([data, weight], [kf.compute(sums.shape, lambda *at: kf.maximum(sums[at], 0))])


def long_dot():
    a, b, k = kf.placeholder(10007), kf.placeholder(10007), kf.reduce_axis(10007)
    return kf.Workload([a, b], [kf.compute((), lambda: kf.sum(a[k] * b[k], k))])


WORKLOADS = {
    "matmul": lambda: kf.ops.matmul(29, 83, 71),
    "half matmul": lambda: kf.ops.matmul(13, 37, 41, dtype="float16"),
    "batch matmul": lambda: kf.ops.batch_matmul(3, 7, 49, 17),
    "dense": lambda: kf.ops.dense(7, 67, 37, activation="gelu"),
    "quantized": lambda: kf.ops.quantized_matmul(11, 37, 43),
    "convolution": lambda: kf.ops.conv2d(2, 5, 13, 19, 21, 3, 2, 1),
    "int8 convolution": lambda: kf.ops.conv2d(1, 10, 7, 9, 19, 3, 1, 1, dtype="int8"),
    "grouped": lambda: kf.ops.conv2d(1, 6, 9, 9, 12, 3, 1, 2, dilation=2, groups=3),
    "depthwise": lambda: kf.ops.depthwise_conv2d(1, 7, 13, 29, 3, 2, 1),
    "pooling": lambda: kf.ops.max_pool2d(1, 5, 17, 23, 3, 2, 1),
    "softmax": lambda: kf.ops.softmax(37, 77),
    "layer norm": lambda: kf.ops.layer_norm(19, 301),
    "attention": lambda: kf.ops.attention(1, 2, 13, 19, causal=True),
    "transpose": lambda: kf.ops.transpose((601, 499)),
    "argmax": lambda: kf.ops.reduce((23, 101), kind="argmax"),
    "blur": blur,
    "distances": distances,
    "channels last": channels_last,
    "long dot": long_dot,
}


def first(workload, target=NATIVE, threads=1):
    return Search(workload, kf.Target.parse(target), threads=threads).propose(1)[0]


def kinds(schedule):
    return {step.kind for step in schedule.trace.steps}


@pytest.mark.parametrize("name", WORKLOADS)
def test_points_of_the_space_give_the_right_answer(name):
    generator, workload = random.Random(name), WORKLOADS[name]()
    for threads in (1, 2):
        points = Points(workload, None, NATIVE, threads)
        for point in (points.at({}), points.at_random(generator), points.at_random(generator)):
            assert point, points.refusal
            assert_right(points.schedule(point))


@pytest.mark.parametrize("dtypes", [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8")])
def test_byte_products_are_exact_over_the_whole_range(dtypes):
    a, b = kf.placeholder((9, 67), dtypes[0]), kf.placeholder((67, 35), dtypes[1])
    k = kf.reduce_axis(67)
    c = kf.compute((9, 35), lambda i, j: kf.sum(kf.cast(a[i, k], "int32") * b[k, j], k, init=7))
    workload, generator = kf.Workload([a, b], [c]), np.random.default_rng(0)
    inputs = [
        generator.choice([*each.dtype.limits, 1], each.shape).astype(each.dtype.numpy) for each in (a, b)
    ]
    by_hand = kf.Schedule(workload)
    by_hand.rebias(b, c)
    for schedule in (first(workload), by_hand):
        np.testing.assert_array_equal(kf.build(schedule)(*inputs), *evaluate(workload, inputs))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4", "vpdpbusd"),
        ("x86-64-avx2", "vpmaddwd"),
        ("raspberry-pi-5", "sdot"),
    ],
)
def test_an_int8_product_uses_the_widest_dot_product(target, instruction):
    schedule = first(kf.ops.matmul(64, 128, 256, dtype="int8"), target)
    assert instruction in kf.build(schedule, target).source("asm")


def test_names_do_not_matter():
    plain, renamed = first(blur(61, 67)), first(blur(61, 67, names=("weight", "softmax", "matmul")))
    assert plain.trace.decisions == renamed.trace.decisions
    assert kf.build(plain).source("asm") == kf.build(renamed).source("asm")


def test_a_constant_weight_is_packed_ahead_of_the_calls():
    assert "prepared once" in str(first(kf.ops.dense(64, 256, 256)))
    assert "prepared once" not in str(first(kf.ops.matmul(64, 256, 256)))


def test_a_long_reduction_is_shared_out_only_among_several_threads():
    workload = kf.ops.reduce((1 << 20,))
    assert {"rfactor", "parallel"} <= kinds(first(workload, threads=4))
    assert not {"rfactor", "parallel"} & kinds(first(workload))


@pytest.mark.parametrize(
    "workload", [kf.ops.softmax(2048, 2048), kf.ops.dense(512, 2048, 256, activation="relu")]
)
def test_no_large_intermediate_is_stored_whole(workload):
    assert workspace_sizes(kf.lower(first(workload)).body)[0] < np.prod(workload.outputs[0].shape)
