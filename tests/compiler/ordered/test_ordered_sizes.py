"""One module with ordered stages serves every value of a run-time size."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate
from support.gpu_schedules import SM_90
from support.onnx_cases import by_onnxruntime, parsed
from support.ordered_cases import floats, integers

nn, n = kf.nn, kf.size("n", most=300, usual=40)

#: Each has a function, and its arguments at some value of the size.
SIZED = {
    "scan": (lambda x: nn.cumsum(x, reverse=True, exclusive=True), lambda n: [(3, n)]),
    "scan across rows": (lambda x: nn.cummax(x, axis=0), lambda n: [(n, 20)]),
    "scatter": (lambda x, i, u: nn.scatter(x, i, u, combine="sum"), lambda n: [(n, 5), [2 * n], (2 * n, 5)]),
    "sort": (nn.sort, lambda n: [(2, n)]),
    "top_k": (lambda x: nn.top_k(x, 1), lambda n: [(n,)]),
    "length": (lambda x, w, r: nn.lstm(x, w, r, reverse=True), lambda n: [(n, 2, 3), (16, 3), (16, 4)]),
    "batch": (nn.gru, lambda n: [(4, n, 3), (12, 3), (12, 4)]),
}


def is_index(shape):
    return isinstance(shape, list)


@pytest.mark.parametrize("way", ["model", pytest.param("gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SIZED)
def test_every_size_gives_the_reference_result(name, way):
    function, shapes = SIZED[name]
    inputs = [kf.placeholder(each, "int64" if is_index(each) else "float32") for each in shapes(n)]
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    workload = kf.Workload(inputs, outputs)
    if way == "model":
        module = kf.compile(kf.Model(inputs, outputs), threads=2)
    else:
        module = kf.compile(workload, SM_90, simulate=True)
    for size in filter(lambda size: workload.allows({"n": size}), (0, 1, 37, 300)):
        arrays = [integers(-9, size + 9, *each) if is_index(each) else floats(*each) for each in shapes(size)]
        results = module(*arrays)
        for result, expected in zip(
            [results] if len(outputs) == 1 else results, evaluate(workload, arrays), strict=True
        ):
            np.testing.assert_allclose(result, expected, atol=1e-4, strict=True)


def test_top_k_refuses_a_call_with_too_few_elements():
    x = kf.placeholder((n,), name="x")
    module = kf.build(kf.Workload([x], nn.top_k(x, 5)))
    with pytest.raises(kf.ArgumentError, match="n >= 5"):
        module(floats(4))


def test_an_lstm_from_onnx_takes_any_length():
    text = """g (float[n, 1, 3] x) => (float[n, 2, 1, 4] y) {
        y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }"""
    model = parsed(text, w=floats(2, 16, 3), r=floats(2, 16, 4))
    module = kf.compile(kf.Model.from_onnx(model, sizes={"n": kf.size(most=100)}), threads=1)
    for x in (floats(1, 1, 3), floats(33, 1, 3)):
        np.testing.assert_allclose(module(x), by_onnxruntime(model, {"x": x})[0], atol=1e-5)
