"""Small ONNX models from text, and how to run them."""

import kernelfarm as kf
import numpy as np
import onnx
import onnxruntime


def parsed(text, opset=20, **weights):
    """A model from ONNX's textual syntax, with the keyword arguments as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def compiled(model, *arrays, sizes=None):
    results = kf.compile(kf.Model.from_onnx(model, sizes=sizes), threads=1)(*arrays)
    return list(results) if isinstance(results, tuple | list) else [results]


def by_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Otherwise its 8-bit products saturate on x86.
    options.add_session_config_entry("session.x64quantprecision", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, inputs)
