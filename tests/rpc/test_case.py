import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import rpc

ONES = np.ones(4, np.float32)


@pytest.mark.parametrize("tolerance", [0.5, np.full(4, 0.5), rpc.Tolerance(relative=0.5)])
def test_a_tolerance_is_a_number_an_array_or_a_tolerance(tolerance):
    case = kf.Case((), (ONES,), (tolerance,), ("y",))
    assert case.check(1.5 * ONES) is None
    message = "y[0] is 2.0, but should be 1.0; 4 of 4 elements are wrong"
    assert case.check(2 * ONES) == kf.Failure("wrong_output", message)


def test_without_tolerances_or_names_outputs_must_be_exact_and_are_numbered():
    case = rpc.Case([], [ONES, ONES])
    assert case.check([ONES, ONES]) is None
    assert case.check([ONES, np.nextafter(ONES, 2)]).message.startswith("output1[0] is 1.0000001")


def test_too_few_tolerances_are_refused():
    with pytest.raises(kf.ArgumentError, match="2 outputs but 1 tolerances"):
        rpc.Case([], [ONES, ONES], [0.5]).check([ONES, ONES])
