import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.language.tf32 import tf32_values, to_tf32, unrounded
from kernelfarm.tuner.checking.stages import Bounds


def test_it_rounds_to_ten_bits_with_ties_away_and_keeps_every_nan():
    step, nans = 2.0**-10, np.array([0x7FFF_FFFF, 0x7F80_0001], np.uint32).view(np.float32)
    given = np.array([1 + step / 2, -1 - step / 2, 1 + step / 2.01, 3.4028e38, -np.inf, *nans], np.float32)
    expected = [1 + step, -1 - step, 1, np.inf, -np.inf, np.nan, np.nan]
    x = kf.placeholder(given.shape)
    module = kf.build(kf.Workload([x], [kf.compute(x.shape, lambda i: to_tf32(x[i]))]))
    np.testing.assert_array_equal(module(given), expected)
    np.testing.assert_array_equal(tf32_values(given), expected)


def test_it_is_recognised_after_a_round_trip_through_text():
    x = kf.placeholder((4,), name="x")
    workload = kf.Workload([x], [kf.compute((4,), lambda i: to_tf32(x[i] * 3), name="y")])
    assert repr(unrounded(kf.Workload.from_text(workload.to_text()).outputs[0].body)) == "x[i] * 3.0"
    assert (
        unrounded(kf.where(kf.isnan(x[0]), x[0], kf.reinterpret(kf.cast(x[0], "int32"), "float32"))) is None
    )


def test_the_checker_bounds_the_rounding_of_an_inexact_value():
    x, values = kf.placeholder((64,)), np.linspace(0, 1, 64, dtype=np.float32)
    y, bounds = kf.compute((64,), lambda i: to_tf32(kf.exp(x[i]))), Bounds({x: values}, ())
    bounds.add(y, tf32_values(np.exp(values)))
    assert bounds.intervals[y].unbounded is None
    assert bounds.intervals[y].radius(np.exp(values)).max() < 2**-8
