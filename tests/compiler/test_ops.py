import hashlib
import inspect

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.ops.corrections import former_hashes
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


# From version 0.1.0. Its records are found by the hash, and its traces use the names of stages and loops.
RELEASED = [
    ("attention", {}, "70eac0ae7e15", "dc1addf3"),
    ("avg_pool2d", {}, "1f691e0d336d", "f5aa2378"),
    ("batch_matmul", {}, "c7fa4421ebbc", "37587a7f"),
    ("conv2d", {}, "e2ee3f579c77", "2b06c415"),
    ("dense", {}, "f7bb99409c66", "5cdcdea9"),
    ("depthwise_conv2d", {}, "c9e9733dda0c", "bc8f7c5a"),
    ("layer_norm", {}, "e5b7520e9dff", "cfda7137"),
    ("matmul", {}, "a01f2d638f29", "0231a80a"),
    ("max_pool2d", {}, "637c4c5407fd", "8e5f8cdb"),
    ("quantized_matmul", {}, "3c2bf2a558e7", "58cd9a9f"),
    ("reduce", {}, "fd4085329c0b", "ec778bb5"),
    ("rms_norm", {}, "41186c43ed88", "0feaf45f"),
    ("softmax", {}, "67033da66da3", "6fdd72a7"),
    ("transpose", {}, "5cac69ca5179", "2c41bbd6"),
    ("matmul", {"k": 100003, "dtype": "float16"}, "0816f00e5eda", "32b18e53"),
    ("dense", {"k": 100003, "activation": "gelu_tanh", "dtype": "bfloat16"}, "e41bde310f15", "5cdcdea9"),
    ("dense", {"bias": False, "dtype": "int8"}, "9f7c510a4bf2", "4ff064cd"),
    ("attention", {"key_length": 100003, "causal": True}, "c6ec06968efd", "dc1addf3"),
    ("conv2d", {"groups": 64, "pad": (0, 2), "dilation": 2}, "02832ac868d7", "2b06c415"),
    ("max_pool2d", {"kernel": 3, "pad": 1, "dtype": "int8"}, "40a537e1e090", "daa55e18"),
    ("avg_pool2d", {"kernel": 3, "pad": 1, "count_padding": False}, "74b9f5364855", "fd6162cc"),
    ("softmax", {"n": 100003}, "b0de43cd6bd9", "6fdd72a7"),
    ("layer_norm", {"n": 100003, "dtype": "float16"}, "8bbd97db871c", "cfda7137"),
    ("rms_norm", {"n": 100003}, "e3e33995aa96", "0feaf45f"),
    ("reduce", {"axis": None, "kind": "mean"}, "4b968d7c6d4d", "f13ff5b6"),
    ("reduce", {"axis": 0, "kind": "argmax"}, "6d68636ab118", "5d109b54"),
    ("transpose", {"axes": (0, 1)}, "fd176a91d8d5", "2c41bbd6"),
]


@pytest.mark.parametrize(("name", "arguments", "structure", "naming"), RELEASED)
def test_hashes_and_names_are_the_released_ones(name, arguments, structure, naming):
    workload = getattr(kf.ops, name)(**arguments)
    names = [[each.name, *(axis.name for axis in each.axes + each.reduce_axes)] for each in workload.tensors]
    [released] = former_hashes(workload) or [workload.structural_hash]
    assert released.startswith(structure)
    assert hashlib.sha256(repr(names).encode()).hexdigest().startswith(naming)
