"""Integer inputs take the values at which their comparisons change."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.tuner.checking import given_inputs, make_cases
from support.deep_workloads import fails

MASKS = {
    "k < n": lambda k, n: k < n,
    "n > k": lambda k, n: n - k > 0,
    "wide": lambda k, n: kf.cast(k, "int64") <= kf.cast(n, "int64") - 1,
    "as floats": lambda k, n: kf.cast(k, "float32") < kf.cast(n, "float32"),
}


def masked_sum(rows, mask, length=lambda n: n):
    x, n = kf.placeholder((rows, 512), name="x"), kf.placeholder((rows,), "int32", name="n")
    k = kf.reduce_axis(512)
    total = kf.compute((rows,), lambda i: kf.sum(kf.if_then_else(mask(k, length(n[i])), x[i, k], 0), axis=k))
    return kf.Workload([x, n], [total])


@pytest.mark.parametrize("rows", [1, 2, 4, 64])
@pytest.mark.parametrize("name", MASKS)
def test_lengths_reach_the_end_and_stop_short_of_it(name, rows):
    workload = masked_sum(rows, MASKS[name])
    cases = make_cases(workload)
    assert not fails(cases, kf.build(workload))
    for wrong in (lambda n: kf.minimum(n, 511), lambda n: kf.maximum(n, 512), lambda n: n - 1):
        assert fails(cases, kf.build(masked_sum(rows, MASKS[name], wrong)))


def test_a_given_length_is_kept():
    workload = masked_sum(1, MASKS["k < n"])
    cases = make_cases(workload, given_inputs(workload, {"n": np.array([7], np.int32)}))
    assert cases[0].inputs[1] == 7


@pytest.mark.parametrize(
    ("divisor", "dtype", "top"), [(1, "int32", 1023), (4, "int64", 4095), (1, "uint8", 255)]
)
def test_scatter_indices_cover_the_rows(divisor, dtype, top):
    x, ids = kf.placeholder((256,), name="x"), kf.placeholder((256,), dtype, name="ids")
    rows = kf.compute((256,), lambda k: kf.cast(ids[k], "int64") // divisor)
    k = kf.reduce_axis(256)
    y = kf.compute((1024,), lambda i: kf.sum(kf.if_then_else(rows[k] == i, x[k], 0), axis=k))
    for case in make_cases(kf.Workload([x, ids], [y])):
        drawn = case.inputs[1]
        assert 0 <= drawn.min() <= top // 100 and drawn.max() == top
        assert 200 < len(np.unique(drawn)) < 256


def test_an_input_meets_the_constants_that_it_is_compared_with():
    ids = kf.placeholder((200,), "int32", name="ids")
    y = kf.compute((200,), lambda i: kf.if_then_else(ids[i] == 50_256, 0, kf.maximum(ids[i], -1000)))
    [case] = make_cases(kf.Workload([ids], [y]))
    assert {50_255, 50_256, 50_257, -1001, -1000} <= set(case.inputs[0].tolist())
