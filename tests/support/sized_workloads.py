"""Kernels with run-time sizes, one for each rule of the built-in spaces."""

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.checking.spread import capacities, small_sizes


def dense(usual=16, most=70, columns=40, depth=48, dtype="float32"):
    rows, k = kf.size("rows", most=most, usual=usual), kf.reduce_axis(depth, name="k")
    wide = "int32" if dtype == "int8" else dtype
    x = kf.placeholder((rows, depth), dtype, "x")
    weight = kf.placeholder((columns, depth), dtype, "weight", constant=True)
    bias = kf.placeholder((columns,), wide, "bias", constant=True)
    product = kf.compute(
        (rows, columns),
        lambda i, j: kf.sum(x[i, k].astype(wide) * weight[j, k].astype(wide), k),
        name="product",
    )
    return kf.Workload(
        [x, weight, bias],
        [kf.compute(product.shape, lambda i, j: product[i, j] + bias[j], name="y")],
        "dense",
    )


def matmul():
    m, n, depth = (kf.size(name, most=most, usual=20) for name, most in (("m", 40), ("n", 50), ("k", 45)))
    a, b, k = (
        kf.placeholder((m, depth), name="a"),
        kf.placeholder((depth, n), name="b"),
        kf.reduce_axis(depth),
    )
    return kf.Workload([a, b], [kf.compute((m, n), lambda i, j: kf.sum(a[i, k] * b[k, j], k))], "matmul")


def softmax():
    shape = kf.size("rows", most=9, usual=1), kf.size("length", most=300, usual=64, least=1)
    x, k, m = kf.placeholder(shape, name="x"), kf.reduce_axis(shape[1]), kf.reduce_axis(shape[1])
    largest = kf.compute(shape[:1], lambda i: kf.max(x[i, k], k))
    powers = kf.compute(shape, lambda i, j: kf.exp(x[i, j] - largest[i]))
    total = kf.compute(shape[:1], lambda i: kf.sum(powers[i, m], m))
    return kf.Workload([x], [kf.compute(shape, lambda i, j: powers[i, j] / total[i])], "softmax")


def convolution():
    height, width = kf.size("height", most=12, usual=8), kf.size("width", most=40, usual=18)
    x, weight = (
        kf.placeholder((4, height, width), name="x"),
        kf.placeholder((8, 4, 2, 3), name="w", constant=True),
    )
    c, dy, dx = (kf.reduce_axis(extent) for extent in weight.shape[1:])
    y = kf.compute(
        (8, height - 1, width - 2),
        lambda f, i, j: kf.sum(x[c, i + dy, j + dx] * weight[f, c, dy, dx], [c, dy, dx]),
    )
    return kf.Workload([x, weight], [y], "convolution")


def transposition():
    x = kf.placeholder((kf.size("rows", most=70, usual=33), kf.size("columns", most=50, usual=40)), name="x")
    return kf.Workload([x], [kf.compute(x.shape[::-1], lambda i, j: x[j, i])], "transposition")


def long_sum():
    n = kf.size("n", most=20_000, usual=5000)
    x, k = kf.placeholder((n,), name="x"), kf.reduce_axis(n)
    return kf.Workload([x], [kf.compute((1,), lambda _: kf.sum(x[k], k))], "long_sum")


SIZED = {each.__name__: each for each in (dense, matmul, softmax, convolution, transposition, long_sum)}


def assert_right_at(module, workload, *more):
    """At the usual sizes, at 0, 1 and a tail, at the capacities, and at any more."""
    random, sizes = np.random.default_rng(0), workload.sizes
    for values in ({}, *small_sizes(sizes, workload.allows), capacities(sizes, workload.allows), *more):
        inputs = [
            random.integers(-3, 4, each.shape).astype(each.dtype.numpy) for each in workload.at(values).inputs
        ]
        [expected] = evaluate(workload, inputs)
        np.testing.assert_allclose(module(*inputs), expected, rtol=1e-5, err_msg=str(values))
