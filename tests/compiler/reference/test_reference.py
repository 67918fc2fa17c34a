import tracemalloc

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate, stages
from support.operator_cases import CASES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_operators_match_direct_numpy(case):
    case.check(lambda workload, inputs: evaluate(workload, inputs)[0])


@pytest.mark.parametrize("case", CASES[::3], ids=str)
def test_the_block_size_changes_nothing(case, monkeypatch):
    monkeypatch.setattr(stages, "_BLOCK_POINTS", 100)
    monkeypatch.setattr(stages, "LONGEST_SUM", 100)
    case.check(lambda workload, inputs: evaluate(workload, inputs)[0])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integer_products_wrap_exactly(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = (random.integers(limits.min, limits.max, shape, dtype) for shape in ((5, 301), (301, 7)))
    np.testing.assert_array_equal(evaluate(kf.ops.matmul(5, 7, 301, dtype=dtype), [a, b])[0], a @ b)


def test_a_float_sum_is_rounded_once():
    a, k = kf.placeholder(5000, "float16"), kf.reduce_axis(5000)
    total = kf.compute((), lambda: kf.sum(a[k], k, init=8))
    # Step by step, float16 would stop counting at 2048.
    assert evaluate(kf.Workload([a], [total]), [np.ones(5000, np.float16)])[0] == 5008


def test_a_factor_that_ignores_the_reduction_axis_counts_every_time():
    a, k = kf.placeholder(3, "int32"), kf.reduce_axis(5)
    out = kf.compute((3, 2), lambda i, j: kf.sum(a[i] * a[2 - i], k))
    result = evaluate(kf.Workload([a], [out]), [np.array([1, 2, 3], np.int32)])[0]
    assert result.tolist() == [[15, 15], [20, 20], [15, 15]]


def test_a_gather_is_clamped():
    table, where = kf.placeholder(3, "int8"), kf.placeholder(4, "int64")
    workload = kf.Workload([table, where], [kf.compute(4, lambda i: table[where[i]])])
    inputs = [np.array([7, 8, 9], np.int8), np.array([-1, 1, 3, 2**63 - 1])]
    assert evaluate(workload, inputs)[0].tolist() == [7, 8, 9, 9]


def test_strided_inputs_give_the_same_result():
    a = np.arange(48, dtype=np.float32).reshape(6, 8)[::-2, 1::2]
    np.testing.assert_array_equal(evaluate(kf.ops.matmul(3, 3, 4), [a, a.T])[0], a @ a.T)


def test_memory_stays_far_below_the_size_of_the_index_space():
    a, k = kf.placeholder((256, 256)), kf.reduce_axis(256)
    shortest = kf.compute((256, 256), lambda i, j: kf.min(a[i, k] + a[k, j], k))
    tracemalloc.start()
    try:
        evaluate(kf.Workload([a], [shortest]), [np.ones((256, 256), np.float32)])
        assert tracemalloc.get_traced_memory()[1] < 256**3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("inputs", [[], [np.ones((2, 3))], [np.ones((3, 2), np.float32)]])
def test_wrong_inputs_are_refused(inputs):
    with pytest.raises(kf.ArgumentError):
        evaluate(kf.ops.softmax(2, 3), inputs)
