"""The checker passes right kernels with ordered stages, and fails those that are slightly wrong."""

import kernelfarm as kf
import pytest
from kernelfarm.tuner.checking import make_cases, unchecked
from support.ordered_cases import CASES

nn = kf.nn


def passes(module, cases):
    return not any(case.check(module(*case.inputs)) for case in cases)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_right_kernel_passes(name):
    workload = CASES[name].workload()
    cases = make_cases(workload)
    assert passes(kf.compile(workload, threads=2), cases)
    # States of different dtypes are joined as bits, on which intervals say nothing.
    assert name == "recurrence" or unchecked(workload, cases) is None


def without(x, *place):
    """x with one element set to 0."""

    def element(*index):
        return kf.where(kf.logical_and(*(i == at for i, at in zip(index, place, strict=True))), 0, x[index])

    return kf.compute(x.shape, element)


FLAWS = {
    "a long scan lacks a term": (
        [(100_000,)],
        nn.cumsum,
        lambda x: nn.cumsum(without(x, 99_000)),
    ),
    "a scatter lacks an update": (
        [(16, 4), ((5000,), "int32"), (5000, 4)],
        lambda x, i, u: nn.scatter(x, i, u, combine="sum"),
        lambda x, i, u: nn.scatter(x, i, without(u, 77, 1), combine="sum"),
    ),
    "the first assignment wins": (
        [(16,), ((64,), "int64"), (64,)],
        nn.scatter,
        lambda x, i, u: nn.scatter(x, nn.slice(i, step=-1), nn.slice(u, step=-1)),
    ),
    "a histogram's edge is off": (
        [(5000,)],
        lambda x: nn.histogram(nn.sigmoid(x), 10, low=0, high=1),
        lambda x: nn.histogram(nn.sigmoid(x), 10, low=0, high=1.01),
    ),
    "ties go to the later position": (
        [(300,)],
        lambda x: nn.argsort(nn.elementwise(kf.floor, x)),
        lambda x: nn.slice(nn.argsort(nn.elementwise(kf.floor, x), descending=True), step=-1),
    ),
    "top-k after a softmax has the wrong end": (
        [(2, 300)],
        lambda x: nn.top_k(nn.softmax(x), 5)[1],
        lambda x: nn.top_k(nn.softmax(x), 5, largest=False)[1],
    ),
    "a long recurrence lacks a weight": (
        [(40, 2, 16), (128, 16), (128, 32)],
        lambda x, w, r: nn.lstm(x, w, r)[0],
        lambda x, w, r: nn.lstm(x, w, without(r, 70, 3))[0],
    ),
}


@pytest.mark.parametrize("name", FLAWS)
def test_a_flaw_is_caught(name):
    parameters, right, wrong = FLAWS[name]
    inputs = [
        kf.placeholder(*each) if isinstance(each[0], tuple) else kf.placeholder(each) for each in parameters
    ]
    workload = kf.Workload(inputs, [right(*inputs)])
    cases = make_cases(workload)
    assert passes(kf.build(workload), cases)
    assert not passes(kf.build(kf.Workload(inputs, [wrong(*inputs)])), cases)


def test_states_after_a_step_that_rounding_could_flip_are_reported():
    x = kf.placeholder((30, 64), name="x")
    before = kf.compute(x.shape, lambda t, h: kf.previous(0.0))
    after = kf.compute(
        x.shape, lambda t, h: kf.recur(kf.floor(kf.exp(x[t, h]) * 1e6) % 2 + before[t, h], t), "y"
    )
    workload = kf.Workload([x], [after])
    cases = make_cases(workload)
    assert passes(kf.build(workload), cases)
    assert "elements of y" in unchecked(workload, cases)
