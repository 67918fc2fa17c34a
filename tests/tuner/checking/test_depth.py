"""The check stays sharp in deep workloads, and says what it cannot see."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.checking import cases as cases_module
from kernelfarm.tuner.checking import given_inputs, make_cases, unchecked
from support.deep_workloads import MUTATIONS, fails, verdicts


def layers(count, width, dtype, activation):
    inputs = [x := kf.placeholder((4, width), dtype, name="x")]
    for number in range(count):
        inputs.append(kf.placeholder((width, width), dtype, name=f"w{number}"))
        x = activation(kf.nn.dense(x, inputs[-1]))
    return kf.Workload(inputs, [x])


def elementwise(function):
    return lambda x: kf.compute(x.shape, lambda i, j: function(x[i, j]))


def assert_sharp(workload, cases):
    module = kf.build(workload)
    assert not fails(cases, module)
    for name, mutate in MUTATIONS.items():
        assert fails(cases, lambda *inputs, mutate=mutate: mutate(module(*inputs))), name


@pytest.mark.parametrize(
    ("count", "width", "dtype", "activation"),
    [
        (5, 512, "float32", kf.nn.silu),
        (5, 512, "float16", kf.nn.gelu),
        (30, 64, "float16", kf.nn.relu),
        (30, 64, "float32", kf.nn.tanh),
    ],
)
def test_dense_layers_are_checked_at_any_depth(count, width, dtype, activation):
    workload = layers(count, width, dtype, activation)
    cases = make_cases(workload)
    assert_sharp(workload, cases)
    assert unchecked(workload, cases) is None


@pytest.mark.parametrize(
    ("seed", "deepest", "candidates"), [(229, 30, 0), (3, 30, 0), (2, 10, 2), (6, 10, 2)]
)
def test_random_networks_pass_and_their_mutants_fail(seed, deepest, candidates):
    assert verdicts(seed, deepest, candidates)[1] == []


def test_real_weights_are_kept_as_given():
    workload = layers(6, 128, "float32", kf.nn.gelu)
    weights = list(np.random.default_rng(0).normal(0, 0.1, (6, 128, 128)).astype(np.float32))
    cases = make_cases(workload, given_inputs(workload, [None, *weights]))
    np.testing.assert_array_equal(cases[0].inputs[1:], weights)
    assert_sharp(workload, cases[:1])


JUMPS = {
    "quantising": lambda x: kf.nearbyint(x * 512) / 512,
    "through integers": lambda x: kf.cast(kf.cast(x * 512, "int32") + 1, "float32") / 512,
    "a threshold": lambda x: kf.if_then_else(x > 0.5, x, 0),
    "a sign": lambda x: kf.copysign(1 + kf.abs(x), x),
}


@pytest.mark.parametrize("name", JUMPS)
def test_either_side_of_a_discontinuity_may_reach_later_layers(name):
    workload = layers(6, 192, "float32", elementwise(JUMPS[name]))
    cases = make_cases(workload)
    assert not fails(cases, kf.build(workload))
    assert not fails(cases, kf.compile(workload, threads=1))
    assert fails(cases, lambda *inputs: np.zeros_like(cases[0].expected[0])) or unchecked(workload, cases)


def test_a_product_of_quantised_values_is_checked():
    x, w = kf.placeholder((16, 768), name="x"), kf.placeholder((32, 768), "int8", name="w")
    quantised = elementwise(lambda value: kf.cast(kf.nearbyint(value * 60), "int8"))(kf.nn.layer_norm(x))
    workload = kf.Workload([x, w], [kf.nn.dense(quantised, w)])
    cases = make_cases(workload)
    assert np.isfinite(cases[0].tolerances[0]).all()
    assert_sharp(workload, cases)


@pytest.mark.parametrize(
    "workload", [kf.ops.matmul(32, 32, 4096), kf.ops.attention(1, 1, 128, 64, dtype="float16")], ids=str
)
def test_a_single_kernel_does_not_pay_for_the_estimate(workload, monkeypatch):
    monkeypatch.setattr(cases_module, "narrowed_intervals", None)
    assert unchecked(workload, make_cases(workload)) is None


def test_an_element_whose_tolerance_nears_its_size_is_unchecked():
    x = kf.placeholder((64,), name="x")

    def element(i):
        return kf.if_then_else(i < 10, kf.exp(x[i]) * 1e6 - kf.exp(x[i]) * 1e6 + 0.1, x[i])

    workload = kf.Workload([x], [kf.compute((64,), element, name="y")])
    cases = make_cases(workload)
    assert np.isfinite(cases[0].tolerances[0]).all()
    assert unchecked(workload, cases) == "rounding could hide any error in 10 of the 64 elements of y"
    assert not fails(cases, lambda *inputs: evaluate(workload, inputs))


def test_an_output_of_zeros_is_not_called_checked():
    x = kf.placeholder((64,), name="x")
    workload = kf.Workload([x], [kf.compute((64,), lambda i: kf.maximum(x[i] - 1e6, 0), name="y")])
    assert "y has only zeros" in unchecked(workload, make_cases(workload))
