"""Symbolic dimensions as run-time sizes, against onnxruntime."""

import kernelfarm as kf
import numpy as np
import pytest
from support.onnx_cases import by_onnxruntime, parsed

SIZES = {"B": kf.size(most=3), "L": kf.size(most=9, usual=4)}
CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.float32(2),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "rest": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "width": np.int64([4]),
    "ones": np.int64([1, 1, 1]),
    "matrix": np.arange(16, dtype=np.float32).reshape(4, 4),
    "table": np.arange(48, dtype=np.float32).reshape(12, 4),
}
PRELUDE = """model (float[B, L, 4] x) => (float y) {
    shape = Shape(x)
    length = Gather(shape, one)
    lengths = Gather(shape, second)
"""


def model_of(nodes):
    model = parsed(f"{PRELUDE}{nodes} }}", **CONSTANTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


CASES = {
    "flattened": """flat = Concat<axis = 0>(rest, width)  rows = Reshape(x, flat)
        product = Gemm(rows, matrix)  y = Reshape(product, shape)""",
    "left flat": "y = Flatten<axis = 2>(x)",
    "product of the shape": "count = ReduceProd(shape)  y = Reshape(x, count)",
    "table": "positions = Slice(table, first, lengths)  y = Add(x, positions)",
    "last": "y = Slice(x, rest, end, second)",
    "reversed": "start = Neg(end)  y = Slice(x, rest, start, second, rest)",
    "range": """positions = Range(zero, length, one)  embedded = Gather(table, positions)
        y = Mul(x, embedded)""",
    "expand": """start = Gather(shape, first)  wanted = Concat<axis = 0>(start, lengths, rest)
        is_open = Equal(wanted, rest)  target = Where(is_open, ones, wanted)  y = Expand(two, target)""",
    "as a number": "real = Cast<to = 1>(length)  root = Sqrt(real)  y = Div(x, root)",
    "half in floats": """real = Cast<to = 1>(lengths)  half = Div(real, two)  up = Ceil(half)
        stop = Cast<to = 7>(up)  y = Slice(x, first, stop, second)""",
    "mask": """square = Concat<axis = 0>(lengths, lengths)
        full = ConstantOfShape<value = float[1] {1}>(square)
        lower = Trilu<upper = 0>(full)  y = MatMul(lower, x)""",
    "empty piece": """pieces = Concat<axis = 0>(width, first)  a, b = Split<axis = 2>(x, pieces)
        c = Neg(b)  y = Concat<axis = 2>(a, c)""",
    "first token": "y = Gather<axis = 1>(x, zero)",
    "same padding": """turned = Transpose<perm = [0, 2, 1]>(x)
        y = MaxPool<kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER">(turned)""",
}


@pytest.mark.parametrize("name", CASES)
def test_one_module_gives_onnxruntime_s_answer_at_each_size(name):
    proto = model_of(CASES[name])
    module = kf.compile(kf.Model.from_onnx(proto, sizes=SIZES), threads=1)
    for batch, length in ((1, 1), (3, 9), (2, 4)):
        x = np.random.default_rng(length).standard_normal((batch, length, 4), np.float32)
        np.testing.assert_allclose(module(x), by_onnxruntime(proto, {"x": x})[0], atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Slice(x, first, width, second)", "compares"),
        ("fixed = Concat<axis = 0>(first, width, width)  y = Reshape(x, fixed)", "does not hold"),
        ("y = Add(x, matrix)", "do not broadcast"),
        (
            """real = Cast<to = 1>(lengths)  root = Sqrt(real)  stop = Cast<to = 7>(root)
            y = Slice(x, first, stop, second)""",
            "takes the sqrt of L",
        ),
    ],
)
def test_what_cannot_stay_symbolic_names_the_node_and_the_size_to_fix(nodes, cause):
    with pytest.raises(kf.DefinitionError, match=cause) as refusal:
        kf.Model.from_onnx(model_of(nodes), sizes=SIZES)
    assert "node 'y'" in str(refusal.value) and str(refusal.value).endswith("sizes={'L': 4}.")
    kf.Model.from_onnx(model_of(nodes), sizes={**SIZES, "L": 4})


def test_sizes_take_the_names_of_dimensions_and_pass_through_formulas():
    text = """model (float[past] cache, float[n] new, float["past + n"] mask, float["floor(n/2)"] half)
        => (float[?] longer, float[?] y) { longer = Concat<axis = 0>(cache, new)  y = Mul(longer, mask) }"""
    sizes = {"past": kf.size(most=6), "n": kf.size(least=1, most=3)}
    model = kf.Model.from_onnx(parsed(text), sizes=sizes, state={"cache": "longer"})
    assert [str(each.shape) for each in model.inputs] == ["(past,)", "(n,)", "(past + n,)", "(n // 2,)"]
    assert model.state == {"cache": "longer"} and "past: 0 to 6" in str(model)
    with pytest.raises(kf.ArgumentError, match=r"'longr', which is no output.*longer"):
        kf.Model.from_onnx(parsed(text), sizes=sizes, state={"cache": "longr"})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_call_that_would_resize_nothing_to_something_is_refused(mode):
    proto = model_of(f"""turned = Transpose<perm = [0, 2, 1]>(x)  whole = Shape(turned)
        pooled = MaxPool<kernel_shape = [2], strides = [2]>(turned)
        y = Resize<mode = "{mode}">(pooled, "", "", whole)""")
    module = kf.compile(kf.Model.from_onnx(proto, sizes={**SIZES, "B": 1}), threads=1)
    assert (module(np.ones((1, 3, 4), np.float32)).round(5) == np.ones((1, 4, 3))).all()
    with pytest.raises(kf.ArgumentError, match=r"needs .*, but .*L = 1"):
        module(np.ones((1, 1, 4), np.float32))
