"""ResNet-18 and MiniLM as their exporters write them: every layer, but narrow and with random weights."""

import functools
import math

import kernelfarm as kf
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator


class Network:
    """Each node is named by its scope, its operator and its position, as in "/layer1.0/Conv_7"."""

    def __init__(self, name):
        self.name, self.scope, self.nodes, self.weights = name, "", [], []
        self.random = np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        """An input that is no name is a weight."""
        name = f"{self.scope}/{operator}_{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._weight(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def normal(self, *shape, terms=1):
        return self.random.standard_normal(shape, np.float32) / np.float32(math.sqrt(terms))

    def positive(self, count):
        return self.random.uniform(0.5, 1.5, count).astype(np.float32)

    def finish(self, inputs, output, shape, sizes=None):
        """`inputs` has the element type and the shape of each."""
        graph = helper.make_graph(
            self.nodes,
            self.name,
            [helper.make_tensor_value_info(name, *rest) for name, rest in inputs.items()],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)],
            self.weights,
        )
        self.onnx = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
        self.model = kf.Model.from_onnx(self.onnx, sizes=sizes)
        return self

    def assert_right(self, module, inputs, precision=None):
        [expected] = ReferenceEvaluator(self.onnx).run(None, inputs)
        tolerance = (5e-3 if precision else 2e-5) * np.abs(expected).max()
        np.testing.assert_allclose(module(inputs), expected, rtol=0, atol=tolerance, strict=True)

    def _weight(self, value):
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight{len(self.weights)}"))
        return self.weights[-1].name


@functools.cache
def resnet18(width=8, side=64):
    net = Network("resnet18")

    def layer(x, channels, filters, window, stride):
        weight = net.normal(filters, channels, window, window, terms=channels * window**2)
        x = net.add("Conv", x, weight, strides=[stride] * 2, pads=[window // 2] * 4)
        statistics = net.normal(filters, terms=100), net.positive(filters)
        return net.add("BatchNormalization", x, net.positive(filters), net.normal(filters), *statistics)

    x, channels = net.add("Relu", layer("image", 3, width, 7, 2)), width
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in range(8):
        net.scope, filters = f"/layer{1 + block // 2}.{block % 2}", width << block // 2
        y = net.add("Relu", layer(x, channels, filters, 3, filters // channels))
        y = layer(y, filters, filters, 3, 1)
        shortcut = x if filters == channels else layer(x, channels, filters, 1, 2)
        x, channels = net.add("Relu", net.add("Add", y, shortcut)), filters
    net.scope = "/head"
    pooled = net.add("Flatten", net.add("GlobalAveragePool", x))
    logits = net.add("Gemm", pooled, net.normal(10, channels, terms=channels), net.normal(10), transB=1)
    net.inputs = {"image": net.normal(1, 3, side, side)}
    return net.finish({"image": (TensorProto.FLOAT, (1, 3, side, side))}, logits, (1, 10))


def tokens(length, padding=3):
    ids = np.random.default_rng(length).integers(0, 100, (1, length))
    mask = (np.arange(length)[None] < max(length - padding, 1)).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@functools.cache
def minilm(width=48, heads=3, layers=6):
    """Its length is a run-time size, of up to 40."""
    net = Network("minilm")

    def dense(x, inputs, outputs):
        return net.add(
            "Add", net.normal(outputs), net.add("MatMul", x, net.normal(inputs, outputs, terms=inputs))
        )

    def norm(x):
        centred = net.add("Sub", x, net.add("ReduceMean", x, axes=[-1]))
        variance = net.add("ReduceMean", net.add("Pow", centred, 2.0), axes=[-1])
        x = net.add("Div", centred, net.add("Sqrt", net.add("Add", variance, 1e-12)))
        return net.add("Add", net.add("Mul", x, net.positive(width)), net.normal(width, terms=100))

    def by_heads(x, order):
        return net.add("Transpose", net.add("Reshape", dense(x, width, width), [0, 0, heads, -1]), perm=order)

    mask = net.add("Cast", net.add("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.FLOAT)
    mask = net.add("Mul", net.add("Sub", 1.0, mask), float(np.finfo(np.float32).min))
    net.scope = "/embeddings"
    length = net.add("Gather", net.add("Shape", "input_ids"), [1])
    positions = net.add("Slice", np.arange(40)[None], [0], length, [1])
    x = net.add("Gather", net.normal(100, width), "input_ids")
    x = net.add("Add", x, net.add("Gather", net.normal(2, width), "token_type_ids"))
    x = norm(net.add("Add", x, net.add("Gather", net.normal(40, width), positions)))
    for layer in range(layers):
        net.scope = f"/layer.{layer}/attention"
        scores = net.add("MatMul", by_heads(x, [0, 2, 1, 3]), by_heads(x, [0, 2, 3, 1]))
        scores = net.add("Add", net.add("Div", scores, math.sqrt(width // heads)), mask)
        mixed = net.add("MatMul", net.add("Softmax", scores, axis=-1), by_heads(x, [0, 2, 1, 3]))
        mixed = net.add("Reshape", net.add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
        net.scope = f"/layer.{layer}/output"
        x = norm(net.add("Add", dense(mixed, width, width), x))
        y = dense(x, width, 4 * width)
        y = net.add(
            "Mul", net.add("Mul", y, net.add("Add", net.add("Erf", net.add("Div", y, 2**0.5)), 1.0)), 0.5
        )
        x = norm(net.add("Add", dense(y, 4 * width, width), x))
    net.inputs = tokens(21)
    inputs = dict.fromkeys(net.inputs, (TensorProto.INT64, (1, "length")))
    return net.finish(inputs, x, (1, "length", width), {"length": kf.size(least=1, most=40, usual=32)})


#: Each one, and some of its nodes to run on the CPU.
NETWORKS = {
    "resnet18": (resnet18, ["/layer2.0/*", "/head/Gemm*"]),
    "minilm": (minilm, ["/embeddings/*", "/layer.3/attention/Softmax*"]),
}
