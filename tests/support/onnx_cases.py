"""Small ONNX models from text, and the standard's own node tests."""

import functools
import warnings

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


@functools.cache
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def _array(value):
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return np.asarray(value) if isinstance(value, np.generic) else value


def _imported(case, inputs):
    """The case's model. While the importer asks for a constant, its smallest input is made an initializer."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    free = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    while True:
        try:
            return kf.Model.from_onnx(model, sizes={name: value.shape for name, value in free.items()})
        except kf.Error as error:
            if "must be constant" not in str(error) or not free:
                raise
        name = min(reversed(free), key=lambda name: (free[name].dtype.kind == "f", free[name].size))
        model.graph.initializer.append(onnx.numpy_helper.from_array(free.pop(name), name))


def check_node_case(case, run=lambda model, arrays: model._graph.evaluate(arrays)):
    """Raises a kf.Error if the case is refused, and an AssertionError if an output is wrong."""
    given, expected = ([_array(each) for each in side] for side in case.data_sets[0])
    inputs = dict(zip((each.name for each in case.model.graph.input), given, strict=False))
    model = _imported(case, inputs)
    results = run(model, [inputs[each.name] for each in model.inputs])
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:
            # The expected half floats were rounded after each step, and ours are rounded once.
            least = {"float16": 2**-8, "bfloat16": 2**-5}.get(wanted.dtype.name, 0)
            wide = [each.astype(np.float64) for each in (result, wanted)]
            np.testing.assert_allclose(
                *wide, rtol=max(case.rtol, least), atol=max(case.atol, least / 4, 1e-6)
            )
