"""If, Loop and Scan."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import onnx_backend
from support.onnx_cases import by_onnxruntime, compiled, parsed

X = np.float32([[1, -2, 3], [4, 5, -6]])
GROW = """body = b (int64 i, bool c, float[2, 3] s) => (bool more, float[2, 3] t, float[2, 3] row) {
    more = Less(i, two)   step = Cast<to=1>(i)   t = Add(s, x)   row = Mul(s, step) }"""


def of_x(nodes, outputs="y", **weights):
    return parsed(f"g (float[2, 3] x) => ({outputs}) {{ {nodes} }}", two=2, yes=True, no=False, **weights)


def branches(then, otherwise):
    return f"If<then_branch = t () => (p) {{ {then} }}, else_branch = e () => (q) {{ {otherwise} }}>"


@pytest.mark.parametrize("limits", ["two, yes", "nine, yes", ", yes"])
def test_a_loop_ends_by_its_count_or_its_condition(limits):
    model = of_x(f"y, rows = Loop<{GROW}>({limits}, x)", "y, rows", nine=9)
    for result, expected in zip(compiled(model, X), by_onnxruntime(model, {"x": X}), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_loop_of_no_steps():
    last, rows = compiled(of_x(f"y, rows = Loop<{GROW}>(two, no, x)", "y, rows"), X)
    assert (last.tolist(), rows.shape) == (X.tolist(), (0, 2, 3))


def test_a_loop_may_count_a_dimension_and_grow_its_state():
    body = "body = b (i, c, s) => (c, t) { row = Gather(x, i)   t = Concat<axis=0>(row, s) }"
    model = of_x(
        f"s = Shape(x)  n = Gather(s, zero)  y = Loop<{body}>(n, , none)", zero=0, none=np.float32([])
    )
    assert compiled(model, X)[0].tolist() == X[::-1].ravel().tolist()


UNTIL_LARGE = """body = b (int64 i, bool c, float[2, 3] s) => (bool more, float[2, 3] t) {
    t = Add(s, s)   top = ReduceMax<keepdims=0>(t)   more = Less(top, limit) }"""


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (f"y = Loop<{UNTIL_LARGE}>(, yes, x)", "its condition must be constant"),
        (f"y = Loop<{UNTIL_LARGE}>(, , x)", "never ends"),
        (f"y = Loop<{UNTIL_LARGE}>(many, , x)", "limit of 1,024 steps"),
        ("y = Loop<body = b (i, c, s) => (c, s) {}>(, yes, x)", "never changes"),
        ("y = Loop<body = b (i, c) => (c) {}>(two, , x)", "must have 3 inputs"),
        ("y = Loop<body = b (i, c, s) => (c) {}>(two, , x)", "outputs"),
        (
            f"m = ReduceMax(x)  c = Less(m, limit)  y = {branches('p = Neg(x)', 'q = Transpose(x)')}(c)",
            "differ in shape.*its condition must be constant",
        ),
    ],
)
def test_what_does_not_fold_is_refused(nodes, cause):
    with pytest.raises(kf.DefinitionError, match=cause):
        kf.Model.from_onnx(of_x(nodes, limit=np.float32(100), many=2**62))


def test_the_back_end_follows_a_condition_that_depends_on_values():
    model = of_x(f"y = Loop<{UNTIL_LARGE}>(, yes, x)", limit=np.float32(30))
    prepared = onnx_backend.prepare(model)
    for x in (X, 4 * X, X + 0.5):
        np.testing.assert_array_equal(prepared.run(x).y, by_onnxruntime(model, {"x": x})[0])


def test_only_the_branch_that_is_taken_checks_its_indices():
    nodes = f"c = Less(i, two)  y = {branches('[lookup] p = Gather(x, i)', 'q = Gather(x, zero)')}(c)"
    model = parsed(f"g (float[2, 3] x, int64 i) => (y) {{ {nodes} }}", two=2, zero=0)
    module = kf.compile(kf.Model.from_onnx(model), threads=1)
    assert [module(X, np.array(i)).tolist() for i in (1, 7)] == X[::-1].tolist()
    with pytest.raises(kf.Error, match="lookup"):
        module(X, np.array(-3))


def test_a_branch_that_is_never_taken_may_hold_any_operator():
    model = of_x(f"y = {branches('p = local.Odd(x)', 'q = Neg(x)')}(no)")
    np.testing.assert_array_equal(compiled(model, X)[0], -X)


def test_scan_along_other_axes_and_backwards():
    body = "body = b (float[2] s, float[2] v) => (float[2] t, float[2] o) { t = Add(s, v)  o = Mul(s, v) }"
    options = "scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1]"
    model = of_x(f"y, z = Scan<{body}, num_scan_inputs=1, {options}>(first, x)", "y, z", first=X[:, 0])
    for result, expected in zip(compiled(model, X), by_onnxruntime(model, {"x": X}), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
