"""Small schedules that between them use every built-in instruction, and a check of any schedule's result."""

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.reference import evaluate


def assert_right(schedule, *, threads=2):
    """Small integers keep sums exact, whatever their order."""
    workload = schedule.workload
    random = np.random.default_rng(0)
    inputs = [random.integers(-3, 4, each.shape).astype(each.dtype.numpy) for each in workload.inputs]
    outputs = tuple(np.full(each.shape, 77, each.dtype.numpy) for each in workload.outputs)
    kf.build(schedule)(*inputs, out=outputs if len(outputs) > 1 else outputs[0], threads=threads)
    for actual, expected in zip(outputs, evaluate(workload, inputs), strict=True):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2e-5, atol=2e-6)


def blur(height=13, width=11, names=("image", "across", "blurred")):
    image = kf.placeholder((height + 2, width + 2), name=names[0])
    across = kf.compute(
        (height + 2, width), lambda y, x: image[y, x] + image[y, x + 1] + image[y, x + 2], names[1]
    )
    blurred = kf.compute(
        (height, width), lambda y, x: across[y, x] + across[y + 1, x] + across[y + 2, x], names[2]
    )
    return kf.Workload([image], [blurred], "blur")


def packed_matmul():
    s = kf.Schedule(kf.ops.matmul(13, 37, 10))
    i, j, k = s.loops("C")
    jo, io, ji, ii = s.tile(j, i, 16, 4)
    ko, ki = s.split(k, 4)
    s.reorder(jo, ko, io, ki, ii, ji)
    s.accumulate_at(io)
    s.unroll(ii)
    s.vectorize(ji)
    s.parallel(jo)
    panel = s.cache_read("B", "C")
    s.compute_at(panel, ko)
    s.pad_storage(panel, 1, multiple=8, extra=8)
    s.prefetch("A", io, 1)
    s.stream(panel, io)
    s.annotate(ko, "note", "a block of k")
    return s


def sliding_blur():
    s = kf.Schedule(blur())
    y, x = s.loops("blurred")
    _, size = s.sample_tile_sizes(x, 2, decision=[1, 11])
    rows, _ = s.split(y, s.sample_choice([2, 4, 8], name="rows", decision=4))
    s.vectorize(s.split(x, size)[1])
    s.compute_inline("across")
    s.compute_root("across")
    s.compute_at("across", s.sample_compute_location("across", decision=2))
    s.parallel(rows)
    return s


def shared_sum():
    data, k = kf.placeholder(1003, name="data"), kf.reduce_axis(1003)
    s = kf.Schedule(
        kf.Workload([data], [kf.compute((), lambda: kf.sum(data[k], k, init=5), "total")], "total")
    )
    (k,) = s.loops("total")
    partial = s.rfactor(s.split(k, 256)[0])
    share, terms = s.loops(partial)
    s.vectorize(s.split(terms, 16)[1])
    s.parallel(share)
    return s


def convolution_as_product():
    s = kf.Schedule(kf.ops.conv2d(1, 3, 7, 7, 5, 3, 2, 1))
    local = s.cache_write("output")
    s.compute_inline("padded")
    s.reindex("padded", local)
    s.set_layout(s.cache_read("weight", local), [0, 1, 2, 3, (0, 4)])
    _, f, y, x, *reductions = s.loops(local)
    pixels = s.fuse(y, x)
    fo, fi = s.split(f, 4)
    s.reorder(fo, *reductions, fi, pixels)
    s.unroll(fi)
    s.vectorize(pixels)
    return s


def dot_products():
    s = kf.Schedule(kf.ops.matmul(3, 20, 7, dtype="int8"))
    i, j, k = s.loops("C")
    ko, ki = s.split(k, 2)
    s.reorder(i, ko, ki, j)
    s.vectorize(j)
    s.tensorize(ki)
    s.set_layout(s.cache_read("B", "C", dtype="int16"), [0, 1, (0, 2)])
    return s


def unsigned_dot_products():
    s = kf.Schedule(kf.ops.matmul(3, 20, 9, dtype="int8"))
    s.rebias("A", "C")
    i, j, k = s.loops("C")
    ko, ki = s.split(k, 4)
    s.reorder(i, ko, ki, j)
    s.vectorize(j)
    s.tensorize(ki)
    return s


SCHEDULES = [
    packed_matmul,
    sliding_blur,
    shared_sum,
    convolution_as_product,
    dot_products,
    unsigned_dot_products,
]
