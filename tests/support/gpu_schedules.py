"""GPU schedules written out step by step, and a way to check any against NumPy."""

import random

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.language.tf32 import to_tf32
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.search import Search
from kernelfarm.tuner.search.points import Points

SM_90 = "cuda -arch=sm_90"


def exact_inputs(workload, seed=0):
    """Small integers, whose sums are exact in any order."""
    generator = np.random.default_rng(seed)
    return [generator.integers(-2, 3, tensor.shape).astype(tensor.dtype.numpy) for tensor in workload.inputs]


def assert_exact(module, workload, tolerance=0):
    inputs = exact_inputs(workload)
    expected = evaluate(workload, inputs)
    outputs = [np.full_like(each, 77) for each in expected]
    module(*inputs, out=outputs)
    for actual, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, wanted)
        else:
            np.testing.assert_allclose(
                actual.astype(np.float64), wanted.astype(np.float64), tolerance, tolerance
            )


def assert_right(module, workload):
    """Exactly, but for the operators that divide."""
    dtype = workload.outputs[0].dtype
    divides = workload.name in ("softmax", "layer_norm", "rms_norm", "attention", "avg_pool2d")
    assert_exact(module, workload, divides * {"float16": 2e-3, "bfloat16": 2e-2}.get(dtype, 1e-4))


def check(schedule, target=SM_90):
    """Simulate a schedule, then compile it for the GPU. Returns the PTX."""
    assert_exact(kf.build(schedule, target, simulate=True), schedule.workload)
    return kf.build(schedule, target).source("ptx")


def widened(element):
    """An operand as the tensor cores take it."""
    if element.dtype == "float32":
        return to_tf32(element)
    return element.astype("float32" if element.dtype.is_float else "int32")


def narrow_matmul(m, n, depth, *dtypes):
    a, b = kf.placeholder((m, depth), dtypes[0], "A"), kf.placeholder((depth, n), dtypes[-1], "B")
    k = kf.reduce_axis(depth, "k")
    total = kf.compute((m, n), lambda i, j: kf.sum(widened(a[i, k]) * widened(b[k, j]), k), "C")
    return kf.Workload([a, b], [total])


def stage_operands(s, reader, loop, buffers=1, pad=0):
    for operand in s.workload.inputs[:2]:
        tile = s.cache_read(operand, reader, scope="shared")
        s.compute_at(tile, loop)
        s.cooperate(tile)
        s.pad_storage(tile, -1, extra=pad)
        if buffers > 1:
            s.double_buffer(tile, buffers=buffers)


def tiled_matmul(m=40, n=72, k=40, buffers=1):
    s = kf.Schedule(kf.ops.matmul(m, n, k))
    i, j, r = s.loops("C")
    block_i, block_j, i, j = s.tile(i, j, 16, 32)
    thread_i, thread_j, i, j = s.tile(i, j, 2, 4)
    outer, inner = s.split(r, 8)
    s.reorder(outer, inner, i, j)
    s.bind(block_i, "blockIdx.y")
    s.bind(block_j, "blockIdx.x")
    s.bind(thread_i, "threadIdx.y")
    s.bind(thread_j, "threadIdx.x")
    s.unroll(inner)
    s.unroll(i)
    s.vectorize(j)
    stage_operands(s, "C", outer, buffers)
    return s


def tensor_core_product(workload, buffers=2, pad=8):
    """One warp for each 16 x 16 tile. The float32 sums stay in registers for the stage that rounds them."""
    s = kf.Schedule(workload)
    product, output = (stage.tensor for stage in s.stages[-2:])

    def by_lane(i, j):
        rows, g = s.split(i, 8)
        columns, j = s.split(j, 8)
        t, pair = s.split(j, 2)
        s.reorder(g, t, *(loop for loop in s.loops(g.tensor) if loop.is_reduction), rows, columns, pair)
        s.bind(g, "threadIdx.y")
        s.bind(t, "threadIdx.x")
        s.unroll(rows)
        s.unroll(columns)
        s.vectorize(pair)

    block_i, block_j, i, j = s.tile(*s.loops(output), 16, 16)
    s.bind(block_i, "blockIdx.y")
    s.bind(block_j, "blockIdx.x")
    by_lane(i, j)
    s.compute_at(product, block_j)
    i, j, k = s.loops(product)
    outer, inner = s.split(k, 16)
    by_lane(i, j)
    s.tensorize(inner)
    stage_operands(s, product, outer, buffers, pad)
    return s


def row_reduction(m, n, threads, kind="sum", dtype="float32", rows=None):
    """Rows on thread y, and columns reduced across thread x."""
    s = kf.Schedule(kf.ops.reduce((m, n), kind=kind, dtype=dtype))
    i, k = s.loops(next(stage for stage in s.stages if stage.op.reduction))
    block, row = s.split(i, rows or m)
    s.bind(block, "blockIdx.x")
    s.bind(row, "threadIdx.y")
    s.bind(s.split(k, threads)[1], "threadIdx.x")
    return s


def sampled(workload, seed, target=SM_90):
    """A random legal point of the built-in space."""
    points, generator = Points(workload, None, kf.Target.parse(target), 1), random.Random(seed)
    point = next(filter(None, (points.at_random(generator) for _ in range(50))), None)
    assert point, points.refusal
    return points.schedule(point)


def first_ranked(workload, target=SM_90):
    return Search(workload, kf.Target.parse(target), threads=1).propose(1)[0]
