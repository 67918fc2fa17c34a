import inspect

import kernelfarm as kf
import numpy as np
import pytest
from support.operator_cases import CASES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled_operators_match_direct_numpy(case):
    case.check(lambda workload, inputs: kf.build(workload)(*inputs))


def test_every_operator_has_a_case():
    assert {case.operator for case in CASES} == set(kf.ops.__all__)


@pytest.mark.parametrize("name", kf.ops.__all__)
def test_defaults_suffice_and_only_the_weight_is_constant(name):
    for tensor in getattr(kf.ops, name)().inputs:
        assert tensor.constant == (tensor.name == "weight")


@pytest.mark.parametrize("name", kf.ops.__all__)
@pytest.mark.parametrize("bad", ["many", -7, object(), float("nan"), (1, "x", 3), np.ones(2)], ids=type)
def test_a_bad_value_of_any_argument_is_a_definition_error(name, bad):
    operator = getattr(kf.ops, name)
    for parameter in inspect.signature(operator).parameters:
        if (parameter, repr(bad)) != ("zero_point", "-7"):
            with pytest.raises(kf.DefinitionError):
                operator(**{parameter: bad})


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("matmul", {"k": 0}, "k must be at least 1, but is 0"),
        ("matmul", {"dtype": "flaot32"}, "Did you mean float32"),
        ("dense", {"activation": "gleu"}, "Did you mean gelu"),
        ("dense", {"activation": "gelu", "dtype": "int8"}, "needs a float dtype"),
        ("dense", {"bias": "false"}, "bias must be True or False"),
        ("conv2d", {"groups": 3}, r"groups \(3\) must divide"),
        ("conv2d", {"h": 2, "dilation": 2}, "spans 5, but h is only 4"),
        ("max_pool2d", {"pad": 2}, "a window would hold no element"),
        ("softmax", {"dtype": "int32"}, "dtype must be float16"),
        ("transpose", {"axes": (1,)}, "must name all 2 axes"),
        ("reduce", {"axis": (1, -1)}, "different axes"),
        ("quantized_matmul", {"scale": 0}, "scale must be from"),
    ],
)
def test_refusals_name_the_cause(name, arguments, message):
    with pytest.raises(kf.DefinitionError, match=message):
        getattr(kf.ops, name)(**arguments)


def test_padding_is_a_stage_only_where_there_is_some():
    assert [tensor.name for tensor in kf.ops.conv2d(pad=1).tensors] == ["data", "weight", "padded", "output"]
    assert [tensor.name for tensor in kf.ops.conv2d(pad=0).tensors] == ["data", "weight", "output"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_accumulate_in_float32(dtype):
    workload = kf.ops.matmul(1, 1, 4096, dtype=dtype)
    ones = [np.ones(tensor.shape, tensor.dtype.numpy) for tensor in workload.inputs]
    assert kf.build(workload)(*ones).item() == 4096


def test_softmax_survives_large_and_masked_inputs():
    data = np.array([[1e4, 1e4, -np.inf, 0]], np.float32)
    assert kf.build(kf.ops.softmax(1, 4))(data).tolist() == [[0.5, 0.5, 0, 0]]


def test_layer_norm_survives_a_large_mean():
    data, ones = np.array([[1e4 - 1, 1e4 + 1]], np.float32), np.ones(2, np.float32)
    assert kf.build(kf.ops.layer_norm(1, 2, epsilon=0))(data, ones, 0 * ones).tolist() == [[-1, 1]]
