"""Real networks with their trained weights, compiled, against onnxruntime."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from support import hub
from support.onnx_cases import by_onnxruntime, compiled


def assert_matches(model, inputs, sizes=None):
    results = compiled(model, *inputs.values(), sizes=sizes)
    for result, expected in zip(results, by_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), strict=True)


def test_minilm():
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    mask = (np.arange(24) < [[24], [17]]).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    assert_matches(hub.published(*hub.MINILM), inputs, {"batch_size": 2, "sequence_length": 24})


def resnet18(weights):
    nodes = []

    def add(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def layer(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", layer("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{level}.{number}" for level in (1, 2, 3, 4) for number in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = add("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        y = layer(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = add("Relu", add("Add", y, shortcut))
    logits = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, 224, 224))],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, (1, 1000))],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def test_resnet18():
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    assert_matches(resnet18(load_file(hub.published(*hub.RESNET18))), {"image": image})
