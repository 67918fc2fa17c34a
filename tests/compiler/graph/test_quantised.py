"""Narrow weights stay narrow, quantised products are summed as integers, and both give the file's result."""

import kernelfarm as kf
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

RANDOM = np.random.default_rng(0)


def imported(nodes, shape, weights):
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return kf.Model.from_onnx(helper.make_model(graph, opset_imports=opsets))


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


@pytest.mark.parametrize(("rows", "level", "has_zeros"), [(1, 4, False), (7, 4, True), (3, 0, True)])
def test_four_bit_weights_stay_four_bits(rows, level, has_zeros):
    columns, blocks = 200, 6
    integers, zeros = RANDOM.integers(0, 16, (columns, blocks, 32)), RANDOM.integers(0, 16, (columns, blocks))
    weights = {
        "w": (integers[..., ::2] | integers[..., 1::2] << 4).astype(np.uint8),
        "s": RANDOM.uniform(0.5, 1, (columns, blocks)).astype(np.float32),
        "z": (zeros[:, ::2] | zeros[:, 1::2] << 4).astype(np.uint8),
    }
    sizes = {"K": blocks * 32, "N": columns, "bits": 4, "block_size": 32, "accuracy_level": level}
    product = node("MatMulNBits", "x w s" + " z" * has_zeros, "p", domain="com.microsoft", **sizes)
    module = kf.compile(imported([product, node("Neg", "p", "y")], (rows, blocks * 32), weights), threads=2)
    x = rounded = RANDOM.standard_normal((rows, blocks, 32), np.float32)
    x[0, 1] = 0
    if level == 4:
        step = np.maximum(abs(x).max(-1, keepdims=True) / np.float32(127), 1e-30)
        rounded = np.rint(x / step) * step
    real = (integers - (zeros[..., None] if has_zeros else 8)) * weights["s"][..., None]
    expected = -np.einsum("mbk,nbk->mn", rounded, real)
    np.testing.assert_allclose(module(x.reshape(rows, -1)), expected, atol=1e-5 * abs(expected).max())
    # Half a byte each, a scale and a zero point for each block, and the last panel's padding.
    assert module.plan.weight_bytes < 0.9 * integers.size


@pytest.mark.parametrize(
    ("dtype", "block", "bytes_each"), [(ml_dtypes.int4, 16, 0.8), (ml_dtypes.int4, 0, 0.6), (np.int8, 0, 1.1)]
)
def test_dequantised_weights_stay_as_small_as_the_file_has_them(dtype, block, bytes_each):
    limits = ml_dtypes.iinfo(dtype)
    integers = RANDOM.integers(limits.min, limits.max + 1, (128, 192))
    scales = RANDOM.uniform(0.5, 1, (128 // block, 192) if block else 192).astype(np.float32)
    nodes = [node("DequantizeLinear", "w s", "real", axis=0 if block else 1, block_size=block)]
    model = imported(
        [*nodes, node("MatMul", "x real", "y")], (5, 128), {"w": integers.astype(dtype), "s": scales}
    )
    module, x = kf.compile(model, threads=1), RANDOM.standard_normal((5, 128), np.float32)
    expected = x @ (integers * (np.repeat(scales, block, 0) if block else scales))
    np.testing.assert_allclose(module(x), expected, atol=1e-5 * abs(expected).max())
    assert module.plan.weight_bytes < bytes_each * integers.size


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_weights_stay_sixteen_bits(dtype):
    weight, x = RANDOM.standard_normal((128, 192)).astype(dtype), RANDOM.standard_normal((9, 128), np.float32)
    nodes = [node("Cast", "w", "real", to=TensorProto.FLOAT), node("MatMul", "x real", "y")]
    module = kf.compile(imported(nodes, x.shape, {"w": weight}), threads=1)
    np.testing.assert_allclose(module(x), x @ weight.astype(np.float32), atol=1e-4)
    assert module.plan.weight_bytes < 1.1 * weight.nbytes


def quantised_network(scale=0.05):
    def requantised(name, parameters):
        return [
            node("QuantizeLinear", f"{name} {parameters}", f"{name}_q"),
            node("DequantizeLinear", f"{name}_q {parameters}", f"{name}_d"),
        ]

    nodes = [
        *requantised("x", "xs xz"),
        node("DequantizeLinear", "w ws wz", "w_d", axis=0),
        node("Conv", "x_d w_d", "c", pads=[1] * 4),
        *requantised("c", "cs cz"),
        node("MaxPool", "c_d", "y", kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4),
    ]
    weights = {"xs": np.float32(0.03), "xz": np.uint8(120), "cs": np.float32(scale), "cz": np.uint8(100)}
    generator = np.random.default_rng(1)
    weights["w"] = generator.integers(-127, 128, (32, 3, 3, 3)).astype(np.int8)
    weights["ws"] = generator.uniform(0.002, 0.004, 32).astype(np.float32)
    weights["wz"] = generator.integers(-3, 4, 32).astype(np.int8)
    return imported(nodes, (1, 3, 10, 10), weights)


def reductions(model):
    stages = (stage for kernel in model._partition.workloads for stage in kernel.tensors if stage.reduction)
    return {(stage.reduction.kind, str(stage.dtype)) for stage in stages}


def test_a_quantised_network_is_summed_and_pooled_as_integers_with_one_result_on_all_processors():
    model, x = quantised_network(), RANDOM.standard_normal((1, 3, 10, 10), np.float32)
    assert reductions(model) == {("sum", "int32"), ("max", "uint8")}
    actual, [expected] = kf.compile(model)(x), model._graph.evaluate([x])
    # The reference sums in floats, so where it lands on a tie it may round the other way.
    assert abs(actual - expected).max() < 0.051 and np.mean(actual != expected) < 0.01
    plain = kf.Target(
        triple=(native := kf.Target.parse("native")).triple,
        cpu="generic" if native.architecture != "x86_64" else "x86-64",
    )
    np.testing.assert_array_equal(kf.compile(model, plain)(x), actual)


def test_a_pool_stays_in_floats_if_its_scale_is_negative():
    assert ("max", "float32") in reductions(quantised_network(scale=-0.05))
