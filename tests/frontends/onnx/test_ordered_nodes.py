"""Recurrent layers, scatters and loops, with what ONNX's node tests leave out, beside onnxruntime."""

import kernelfarm as kf
import numpy as np
import onnx
import pytest
from kernelfarm import onnx_backend
from support.onnx_cases import by_onnxruntime, compiled, parsed
from support.ordered_cases import floats


def assert_agrees(model, **inputs):
    for result, expected in zip(
        compiled(model, *inputs.values()), by_onnxruntime(model, inputs), strict=True
    ):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, atol=1e-5, rtol=1e-5)


def untyped(text, **weights):
    model = parsed(text, **weights)
    for output in model.graph.output:
        output.ClearField("type")
    return model


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("RNN", 'activations=["LeakyRelu", "Affine"], activation_alpha=[0.2, 0.5], activation_beta=[0.1]'),
        ("GRU", "linear_before_reset=0, clip=0.4"),
        (
            "GRU",
            'linear_before_reset=1, activations=["HardSigmoid", "Softsign", "Sigmoid", "Elu"], '
            "activation_alpha=[0.3, 0.9], activation_beta=[0.4]",
        ),
        ("LSTM", "clip=0.5"),
        ("LSTM", "input_forget=1"),
    ],
)
def test_a_bidirectional_layer_with_every_input(operator, attributes):
    rows, is_lstm = {"RNN": 5, "GRU": 15, "LSTM": 20}[operator], operator == "LSTM"
    outputs = ["y", "last", *["cell"] * is_lstm]
    model = untyped(
        f"""g (float[6, 3, 4] x, int32[3] n) => ({", ".join(f"float {each}" for each in outputs)}) {{
            {", ".join(outputs)} = {operator}<hidden_size=5, direction="bidirectional", {attributes}>
                (x, w, r, b, n, h{", c, p" * is_lstm}) }}""",
        w=floats(2, rows, 4),
        r=floats(2, rows, 5, scale=0.5),
        b=floats(2, 2 * rows),
        h=floats(2, 3, 5),
        **({"c": floats(2, 3, 5), "p": floats(2, 15)} if is_lstm else {}),
    )
    assert_agrees(model, x=floats(6, 3, 4), n=np.int32([6, 1, 4]))


def test_a_scatter_combines_repeated_indices_and_refuses_one_outside():
    nodes = '[update] y = ScatterND<reduction="add">(x, at, rows)'
    model = untyped(f"g (float[4, 3] x, int64[5, 1] at) => (float y) {{ {nodes} }}", rows=floats(5, 3))
    assert_agrees(model, x=floats(4, 3), at=np.int64([[1], [-3], [1], [0], [3]]))
    with pytest.raises(kf.Error, match=r"update.*out of range"):
        compiled(model, floats(4, 3), np.int64([[1], [4], [1], [0], [3]]))


def test_a_long_scan_is_a_recurrence():
    model = untyped(
        """g (float[4] h, float[3000, 4] x) => (float last, float y) {
            last, y = Scan<num_scan_inputs=1, scan_input_directions=[1], body=step (float[4] s, float[4] row)
                => (float[4] next, float total) {
                    mixed = MatMul(s, w)  sum = Add(mixed, row)  next = Tanh(sum)
                    total = ReduceSum<keepdims=0>(next) }>(h, x) }""",
        w=floats(4, 4, scale=0.4),
    )
    assert_agrees(model, h=floats(4), x=floats(3000, 4))
    assert len(kf.Model.from_onnx(model)._partition.calls) < 8


def test_a_long_loop_is_a_recurrence_and_still_checks_its_indices():
    def model(count):
        return untyped(
            """g (float[4] h, float[2000, 4] x) => (float last) {
                last = Loop<body=step (int64 i, bool on, float[4] s) => (bool still, float[4] next) {
                    still = Identity(on)  [row] row = Gather(x, i)  sum = Add(s, row)  next = Tanh(sum)
                }>(count, true, h) }""",
            count=np.int64(count),
            true=True,
        )

    assert_agrees(model(2000), h=floats(4), x=floats(2000, 4))
    with pytest.raises(kf.Error, match=r"row.*out of range"):
        compiled(model(2001), floats(4), floats(2000, 4))


def test_a_sequence_with_no_steps_ends_in_zeros():
    x, w, start = (np.full(shape, 0.5, "float32") for shape in [(2, 2, 1), (1, 4, 1), (1, 2, 1)])
    model = parsed(
        """g (float[2, 2, 1] x, int32[2] lengths) => (float[1, 2, 1] h, float[1, 2, 1] c) {
            y, h, c = LSTM<hidden_size = 1>(x, w, w, , lengths, start, start) }""",
        w=w,
        start=start,
    )
    inputs = {"x": x, "lengths": np.int32([0, 2])}
    np.testing.assert_allclose(compiled(model, *inputs.values()), by_onnxruntime(model, inputs), atol=1e-6)


def test_top_k_of_no_rows_is_empty_whatever_gives_k():
    node, x = onnx.helper.make_node("TopK", ["x", "k"], ["values", "positions"]), np.ones((0, 3), "float32")
    assert [each.shape for each in onnx_backend.run_node(node, [x, np.int64([2])])] == [(0, 2)] * 2
    with pytest.raises(kf.DefinitionError, match="k must be from 0 to 3"):
        onnx_backend.run_node(node, [x, np.int64([4])])
