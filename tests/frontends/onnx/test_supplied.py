"""Operators that a user supplies."""

import functools

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import onnx_backend
from support.manual import run_examples
from support.onnx_cases import parsed

X = np.float32([1, -2, 3, -4])


def of_x(nodes, **weights):
    return parsed(f"g (float[4] x) => (float[4] y) {{ {nodes} }}", **weights)


def run(model, operators):
    return kf.compile(kf.Model.from_onnx(model, operators=operators), threads=1)(X).tolist()


def test_the_manuals_examples_run():
    run_examples("onnx.md", start="## Supplying an operator")


def test_it_gets_inputs_attributes_and_constants():
    def shifted(x, omitted, by: int, *, fill, mode="constant"):
        assert (omitted, by, mode) == (None, 1, "edge")
        return kf.compute(x.shape, lambda i: kf.if_then_else(i >= by, x[i - by], fill)), np.float32([10])

    model = of_x('a, b = local.Shift<fill=0.5, mode="edge">(x, , by)  y = Mul(a, b)', by=1)
    assert run(model, {"local.Shift": shifted}) == [5, 10, -20, 30]
    assert onnx_backend.run_model(model, X, operators={"local.Shift": shifted}).y.tolist() == [5, 10, -20, 30]


def test_an_optional_parameter_is_converted_too():
    def tail(x, start: int | None = None, *, factors: kf.Tensor | None = None):
        assert isinstance(start, int)
        return kf.nn.multiply(kf.nn.slice(x, start, start + 1), factors)

    model = of_x("y = local.Tail<factors=float[4] {1, 0, 2, -1}>(x, start)", start=2)
    assert run(model, {"local.Tail": tail}) == [3, 0, 6, -3]


def test_an_attribute_may_become_a_weight():
    def scaled(x, *, factors: kf.Tensor):
        return kf.nn.multiply(x, factors)

    model = of_x("y = local.Scale<factors=float[4] {1, 0, 2, -1}>(x)")
    assert run(model, {"local.Scale": scaled}) == [1, 0, 6, 4]


@pytest.mark.parametrize("name", ["Neg", "ai.onnx.Neg"])
def test_it_replaces_a_built_in_operator_for_one_import(name):
    assert run(of_x("y = Neg(x)"), {name: kf.nn.relu}) == [1, 0, 3, 0]
    assert run(of_x("y = Neg(x)"), None) == (-X).tolist()


def test_it_serves_inside_functions_and_subgraphs():
    model = parsed(
        """g (float[4] x) => (float[4] y) {
            y = Loop<body = b (i, c, s) => (c, t) { t = local.F(s) }>(two, , x) }
        <domain: "local", opset_import: ["": 20, "local": 1]> F (p) => (q) { q = local.Triple(p) }""",
        two=2,
    )
    assert run(model, {"local.Triple": functools.partial(kf.nn.multiply, 3)}) == (9 * X).tolist()


def test_the_error_for_a_missing_operator_shows_the_option():
    with pytest.raises(kf.DefinitionError, match=r"operators=\{'local.Odd': function\}"):
        run(of_x("y = local.Odd(x)"), {"Odd": kf.nn.relu})


def needs_constant(x: list[float]):
    return x


@pytest.mark.parametrize(
    ("operators", "cause"),
    [
        ([kf.nn.relu], "must map"),
        ({"local.Odd": 3}, "maps 'local.Odd' to 3"),
        ({"local.Odd": lambda: 0}, r"node 'y' \(Odd\).*do not fit the supplied function"),
        ({"local.Odd": lambda x: None}, "must return a tensor"),
        ({"local.Odd": lambda x: x[0]}, "must return a tensor"),
        ({"local.Odd": lambda x: ()}, "output 0"),
        ({"local.Odd": lambda x: kf.nn.reshape(x, (3,))}, r"node 'y' \(Odd\)"),
        ({"local.Odd": lambda x: kf.nn.add(x, kf.placeholder((4,), name="stray"))}, "stray"),
        ({"local.Odd": needs_constant}, "x must be constant"),
    ],
)
def test_bad_functions(operators, cause):
    with pytest.raises(kf.Error, match=cause):
        run(of_x("y = local.Odd(x)"), operators)


def test_a_fault_in_the_function_keeps_its_traceback():
    with pytest.raises(kf.DefinitionError, match=r"node 'y' \(Odd\).*supplied function raised") as caught:
        run(of_x("y = local.Odd(x)"), {"local.Odd": lambda x: x.no_such_thing})
    assert isinstance(caught.value.__cause__, AttributeError)
