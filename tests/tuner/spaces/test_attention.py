"""The CPU's rule for attention: what it recognises, what it stores, and that its schedules are right."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.search import first_choice
from kernelfarm.tuner.search.points import Points
from kernelfarm.tuner.spaces.attention import find_attentions

NATIVE = kf.Target.parse("native")


def attention(length, keys, heads=2, shared=2, depth=8, dtype="float32", mask=None, **options):
    shapes = (heads, length, depth), (shared, keys, depth), (shared, keys, depth + 3)
    inputs = [kf.placeholder(shape, dtype) for shape in shapes] + ([kf.placeholder(*mask)] if mask else [])
    return kf.Workload(inputs, [nn.attention(*inputs, **options)])


def merged(length):
    """Heads that are slices of one projection, between two dense layers."""
    x, w, out = (
        kf.placeholder(shape, constant=shape[0] != length) for shape in ((length, 8), (48, 8), (4, 16))
    )
    parts = nn.split(nn.dense(x, w), 3, axis=-1)
    heads = [nn.transpose(nn.reshape(part, (length, 2, 8)), (1, 0, 2)) for part in parts]
    joined = nn.reshape(nn.transpose(nn.attention(*heads, causal=True, scale=0.05), (1, 0, 2)), (length, 16))
    return kf.Workload([x, w, out], [nn.dense(joined, out)])


def spelt_out(length):
    """A softmax that is divided before the second product, of a tensor with itself."""
    x = kf.placeholder((length, 5))
    return kf.Workload([x], [nn.matmul(nn.softmax(nn.matmul(x, nn.transpose(x, (1, 0)))), x)])


WORKLOADS = {
    "few keys": lambda: attention(19, 23),
    "causal, with tails": lambda: attention(70, 275, causal=True, offset=205),
    "rows that see nothing": lambda: attention(40, 130, causal=True, offset=-3),
    "several tiles of queries": lambda: attention(530, 200, heads=1, shared=1, causal=True, offset=-300),
    "grouped heads": lambda: attention(16, 520, heads=4),
    "a mask": lambda: attention(33, 130, mask=((33, 130), "bool")),
    "half floats": lambda: attention(17, 128, dtype="float16", causal=True),
    "merged": lambda: merged(130),
    "spelt out": lambda: spelt_out(21),
}


def assert_right(schedule, threads):
    workload, generator = schedule.workload, np.random.default_rng(0)
    inputs = [generator.normal(size=x.shape) for x in workload.inputs]
    inputs = [
        each > 0 if x.dtype == "bool" else each.astype(x.dtype.numpy)
        for each, x in zip(inputs, workload.inputs, strict=True)
    ]
    [expected] = evaluate(workload, inputs)
    tolerance = (2e-3 if expected.itemsize == 2 else 2e-5) * np.abs(expected).max()
    np.testing.assert_allclose(kf.build(schedule, threads=threads)(*inputs), expected, 0, tolerance)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_first_choice_is_right(name):
    workload = WORKLOADS[name]()
    assert len(find_attentions(workload)) == 1
    assert_right(first_choice(workload, NATIVE, 2), 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_random_points_are_right(name):
    points, generator = Points(WORKLOADS[name](), None, NATIVE, 1), random.Random(0)
    for _ in range(2):
        assert_right(points.schedule(points.at_random(generator)), 1)


def test_lengths_may_be_known_only_at_run_time():
    n, past = kf.size("n", most=80, usual=32), kf.size("past", most=600, usual=300)
    q, (k, v) = kf.placeholder((2, n, 8)), (kf.placeholder((2, past + n, 8)) for _ in "kv")
    workload = kf.Workload([q, k, v], [nn.attention(q, k, v, causal=True, offset=past)])
    points, generator = Points(workload, None, NATIVE, 1), np.random.default_rng(0)
    schedule = points.schedule(points.at({}))
    assert "block_softmax" in str(schedule.trace)
    module = kf.build(schedule, threads=1)
    for queries, keys in ((1, 1), (33, 290), (80, 680)):
        inputs = [generator.standard_normal((2, each, 8), np.float32) for each in (queries, keys, keys)]
        np.testing.assert_allclose(module(*inputs), evaluate(workload, inputs)[0], 0, 1e-5)


def scratch_bytes(workload):
    program = kf.lower(first_choice(workload, NATIVE, 1))
    allocations = (
        each for each in kf.experimental.walk(program.body) if isinstance(each, kf.experimental.Allocate)
    )
    return sum({buffer.name: buffer.bytes for each in allocations for buffer in each.buffers}.values())


def test_memory_does_not_grow_with_the_length_or_the_heads_of_a_group():
    short, long = (scratch_bytes(attention(n, n, heads=8, depth=64, causal=True)) for n in (1024, 16384))
    assert short == long < 2**20


def test_keys_and_values_that_are_all_masked_are_not_read():
    workload = attention(64, 1024, causal=True)
    q, k, v = (np.ones(x.shape, "float32") for x in workload.inputs)
    k[:, 256:] = v[:, 256:] = np.nan
    assert (kf.compile(workload, threads=1)(q, k, v) == 1).all()


def test_the_checker_passes_a_running_softmax():
    result = kf.tune(attention(32, 300, causal=True, offset=200), trials=1, threads=1)
    assert "block_softmax" in str(result.schedule.trace) and not result.failures


def test_what_only_resembles_attention_is_left_to_the_other_rules():
    x = kf.placeholder((16, 16))
    weights = nn.softmax(nn.matmul(x, x))
    for outputs in (
        [nn.matmul(weights, x), weights],
        [nn.matmul(nn.relu(nn.matmul(x, x)), x)],
        [nn.matmul(weights, weights)],
    ):
        assert not find_attentions(kf.Workload([x], outputs))
    assert not find_attentions(attention(1, 64))
