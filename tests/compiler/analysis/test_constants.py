import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.analysis.constants import constant_tensors
from kernelfarm.tuner.search.points import Points


def windowed(constant_weight):
    data, weight = (
        kf.placeholder(16, name="data"),
        kf.placeholder(16, name="weight", constant=constant_weight),
    )
    table = kf.compute(16, lambda i: kf.cos(kf.cast(i, "float32")), name="table")
    window = kf.compute(16, lambda i: table[i] * weight[i], name="window")
    out = kf.compute(16, lambda i: data[i] * window[i], name="out")
    return kf.Workload([data, weight], [out])


@pytest.mark.parametrize(("constant", "names"), [(False, {"table"}), (True, {"table", "weight", "window"})])
def test_a_table_of_indices_is_constant_and_so_is_what_follows_from_constants(constant, names):
    assert {tensor.name for tensor in constant_tensors(windowed(constant))} == names


def test_an_output_is_written_by_every_call_though_it_reads_nothing():
    ramp = kf.compute(4, lambda i: i * 2, name="ramp")
    assert constant_tensors(kf.Workload([], [ramp])) == set()


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("options", [{}, {"target": "cuda -arch=sm_90", "simulate": True}])
def test_a_table_is_prepared_ahead_of_the_calls(constant, options):
    workload = windowed(constant)
    assert "cos" in str(kf.lower(workload)).partition("with once()")[2]
    module = kf.build(workload, **options)
    for data, weight in np.random.default_rng(0).standard_normal((2, 2, 16), np.float32):
        expected = data * weight * np.cos(np.arange(16))
        np.testing.assert_allclose(module(data, weight), expected, rtol=1e-5)
        np.testing.assert_allclose(module.bind(weight=weight)(data), expected, rtol=1e-5)


def test_the_search_inlines_a_mask_that_is_read_once_and_stores_no_table():
    data, mask = kf.placeholder((64, 64)), kf.compute((64, 64), lambda i, j: j <= i, name="mask")
    out = kf.compute((64, 64), lambda i, j: kf.if_then_else(mask[i, j], data[i, j], 0.0))
    points = Points(kf.Workload([data], [out]), None, kf.Target.parse("native"), 1)
    assert points.schedule(points.at({})).stage("mask").location == "inlined"
