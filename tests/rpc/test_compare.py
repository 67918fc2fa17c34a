import numpy as np
import pytest
from kernelfarm.rpc import Mismatch, Tolerance
from kernelfarm.rpc.compare import compare, poison_for
from kernelfarm.runtime.dtypes import DType

EXACT = Tolerance()
FLOATS = [dtype for dtype in DType if dtype.is_float]


def edge_values(dtype):
    specials = [np.nan, np.inf, -np.inf, -0.0] if dtype.is_float else []
    return np.array([*dtype.limits, 0, 1, *specials], dtype.numpy)


@pytest.mark.parametrize("dtype", DType)
def test_any_unwritten_element_is_caught(dtype):
    expected = edge_values(dtype)
    generous = EXACT if dtype is DType.BOOL else Tolerance(relative=0.1, absolute=2)
    assert compare("y", expected.copy(), expected, EXACT) is None
    for position in range(len(expected)):
        actual = expected.copy()
        actual[position] = poison_for(expected)[position]
        failure = compare("y", actual, expected, generous)
        assert failure.mismatch.index == (position,)
        assert "never written" in failure.message


@pytest.mark.parametrize("dtype", DType)
def test_a_scalar_output_is_poisoned_too(dtype):
    expected = np.ones((), dtype.numpy)
    assert compare("y", poison_for(expected), expected, EXACT).mismatch.index == ()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("actual", "expected", "right"),
    [
        (-np.nan, np.nan, True),
        (-0.0, 0.0, True),
        (np.inf, np.inf, True),
        (1.25, 1.0, True),
        (1.75, 1.0, False),
        (-np.inf, np.inf, False),
        (1.0, np.inf, False),
        (np.inf, 1.0, False),
        (np.nan, 1.0, False),
        (1.0, np.nan, False),
    ],
)
def test_special_floats(dtype, actual, expected, right):
    # The second elements differ a little, so that equal bits do not settle it.
    actual, expected = np.array([actual, 2.25], dtype.numpy), np.array([expected, 2], dtype.numpy)
    assert (compare("y", actual, expected, Tolerance(relative=0.25, absolute=0.25)) is None) == right


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_integers_are_compared_exactly(dtype):
    expected = np.array([2**62], dtype)
    assert compare("y", expected + 1, expected, EXACT)
    assert compare("y", expected - 1, expected, Tolerance(absolute=1)) is None


def test_a_bool_must_be_zero_or_one():
    assert compare("y", np.array([255], np.uint8).view(bool), np.array([True]), EXACT)


def test_the_first_of_the_wrong_elements_is_named_and_all_are_counted():
    expected = np.ones((300, 400), np.float32)
    actual, bounds = expected.copy(), np.zeros(expected.shape)
    actual[7, 7], bounds[7, 7] = np.nan, np.inf
    actual[200, 399], actual[299, 399] = 3, 4
    failure = compare("C", actual, expected, Tolerance(absolute=bounds))
    assert failure.mismatch == Mismatch("C", (200, 399), 1.0, 3.0)
    assert failure.message == "C[200, 399] is 3.0, but should be 1.0; 2 of 120000 elements are wrong"
