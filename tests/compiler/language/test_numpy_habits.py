"""What someone who knows NumPy would write."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from ml_dtypes import bfloat16

X = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
x = kf.placeholder(X.shape, name="x")
k, r, window = kf.reduce_axis(8), kf.reduce_axis(5, "r"), kf.reduce_axis(3, "w")


def elementwise(function, array):
    tensor = kf.placeholder(array.shape, array.dtype)
    return kf.build(kf.Workload([tensor], [function(tensor)]))(array)


def test_dtypes_compare_with_numpys():
    for same in (np.float32, np.dtype("f4"), "float32"):
        assert (x.dtype == same, same == x.dtype, x.dtype != same) == (True, True, False)
    for other in (np.float64, np.dtype("i4"), "int8", float, None, list, 4):
        assert (x.dtype == other, x.dtype != other) == (False, True)
    assert kf.placeholder(1, "bfloat16").dtype == bfloat16 and {x.dtype: 1}["float32"] == 1


@pytest.mark.parametrize(
    ("array", "function"),
    [
        (X[0], lambda a, f: f.where(a > 0, a, 0.5)),
        (np.float32([np.nan, -3, 0.5, 9]), lambda a, f: f.clip(a, 0, 1)),
        (X[0], lambda a, f: f.clip(a, None, 0) + f.clip(a, 0.25, None) + f.clip(a, 2, 1)),
        (np.uint8([0, 7, 255]), lambda a, f: f.clip(a, 1, 200)),
        (X[0] * 9, lambda a, f: a.astype(np.int8).astype(float) + (a > 0).astype(int)),
    ],
)
def test_where_clip_and_astype(array, function):
    result = elementwise(lambda a: kf.compute(a.shape, lambda i: function(a[i], kf)), array)
    np.testing.assert_array_equal(result, function(array, np), strict=True)


def test_a_bound_may_lie_outside_the_dtype():
    result = elementwise(lambda a: kf.compute(2, lambda i: kf.clip(a[i], -1, 300)), np.uint8([0, 255]))
    assert result.tolist() == [0, 255]


def test_a_whole_tensor_converts():
    np.testing.assert_array_equal(elementwise(lambda a: a.astype("float16"), X), X.astype("f2"), strict=True)


@pytest.mark.parametrize(
    ("reduction", "array", "dtype", "expected"),
    [
        (kf.sum, np.ones(4096, bfloat16), np.float32, 4096),
        (kf.sum, np.full(9, 100, np.int8), "int64", 900),
        (kf.sum, np.int8([1, -1]), bool, True),
        (kf.prod, np.full(3, 100, np.int8), "int32", 10**6),
        (kf.max, np.float16([1, 3]), "float64", 3),
        (kf.min, np.float32([1.5, 3]), "int8", 1),
    ],
)
def test_a_reduction_accumulates_in_the_dtype_given(reduction, array, dtype, expected):
    axis = kf.reduce_axis(len(array))
    result = elementwise(lambda a: kf.compute((), lambda: reduction(a[axis], axis, dtype=dtype)), array)
    assert result == expected and result.dtype == dtype


def softmax(i, j):
    peak = kf.max(x[i, k], k)
    return kf.exp(x[i, j] - peak) / kf.sum(kf.exp(x[i, k] - peak), k)


AROUND_REDUCTIONS = {
    "bias": (
        lambda i, j: kf.maximum(kf.sum(x[i, k] * x[j, k], k) + x[0, j], 0),
        (X @ X.T + X[0, :5]).clip(0),
    ),
    "softmax": (softmax, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    "variance": (lambda i: kf.sum((x[i, k] - kf.sum(x[i, k], k) / 8) ** 2, k) / 8, X.var(1)),
    "nested": (lambda: kf.max(kf.sum(x[r, k], k), r), X.sum(1).max()),
    "in an index": (lambda i: x[0, kf.argmax(x[i, k], k)], X[0, X.argmax(1)]),
    "in a condition": (lambda i: kf.where(kf.any(x[i, k] > 1, k), 1, 2), np.where((X > 1).any(1), 1, 2)),
    "in an init": (lambda i: kf.sum(x[i, k], k, init=kf.min(x[i, k], k)), X.sum(1) + X.min(1)),
    "guarded": (
        lambda j: kf.where(j < 6, kf.max(kf.sum(x[r, j + window], window), r), -1),
        np.array([*(X[:, j : j + 3].sum(1).max() for j in range(6)), -1, -1]),
    ),
}


@pytest.mark.parametrize(("function", "expected"), AROUND_REDUCTIONS.values(), ids=AROUND_REDUCTIONS)
def test_a_reduction_may_stand_anywhere(function, expected):
    workload = kf.Workload([x], [kf.compute(expected.shape, function)])
    assert kf.Workload.from_json(workload.to_json()) == workload
    for result in (kf.compile(workload)(X), *evaluate(workload, [X])):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_an_inner_reduction_is_one_stage_with_only_the_axes_that_it_needs():
    stages = kf.Workload([x], [kf.compute(X.shape, softmax, "y")]).tensors[1:]
    assert [(each.name, each.shape) for each in stages] == [("y_max", (5,)), ("y_sum", (5,)), ("y", (5, 8))]
