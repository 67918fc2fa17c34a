"""Operators mean what the standard says, and become the stages that the graph's passes expect."""

import math

import kernelfarm as kf
import ml_dtypes
import numpy as np
import pytest
from support.onnx_cases import by_onnxruntime, compiled, parsed

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def integers(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def of_x(nodes, x, opset=20, **weights):
    kind = "float" if x.dtype == np.float32 else x.dtype.name
    model = parsed(f"g ({kind}{list(x.shape)} x) => (float y) {{ {nodes} }}", opset, **weights)
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize(("opset", "expected"), [(11, [0.25, 0.75]), (13, [1, 1])])
def test_softmax_changed_its_default_axis(opset, expected):
    x = np.float32([0, math.log(3)]).reshape(1, 2, 1, 1)
    np.testing.assert_allclose(compiled(of_x("y = Softmax(x)", x, opset), x)[0].ravel(), expected, 1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = LogSoftmax(x)",
        "e = Exp(x)  total = ReduceSum(e, last)  shift = Log(total)  y = Sub(x, shift)",
    ],
)
def test_a_log_softmax_keeps_its_digits_near_zero(nodes):
    x = np.float32([[0, -18, -19], [0, 0, -1], [-50, -51, -52]])
    expected = x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True)
    np.testing.assert_allclose(compiled(of_x(nodes, x, last=[-1]), x)[0], expected, rtol=2e-5)


def test_attention_gives_zeros_for_a_masked_row():
    q, v = np.ones((1, 1, 2, 2), np.float32), np.float32([[[[1, 2], [3, 4]]]])
    model = of_x("y = Attention(q, q, x, mask)", v, 23, q=q, mask=np.array([[0, 0], [1, 1]], bool))
    np.testing.assert_allclose(compiled(model, v)[0][0, 0], [[0, 0], [2, 3]], 1e-6)


def test_qlinear_add_saturates():
    x, nodes = np.uint8([12, 200]), "y = com.microsoft.QLinearAdd(x, s, z, b, s, z, s, z)"
    model = of_x(nodes, x, b=np.uint8([14, 200]), s=np.float32(0.5), z=np.uint8(10))
    assert compiled(model, x)[0].tolist() == [16, 255]


def test_a_gather_out_of_range_names_its_node():
    model = of_x("[lookup] y = Gather(table, x)", np.int64([0, 1]), table=np.float32([10, 20, 30, 40]))
    module = kf.compile(kf.Model.from_onnx(model))
    assert module(np.int64([0, 1])).tolist() == [10, 20]
    assert module(np.int64([3, -2])).tolist() == [40, 30]
    with pytest.raises(kf.Error, match="lookup"):
        module(np.int64([0, 4]))


@pytest.mark.parametrize(
    ("indices", "is_view"), [(-1, True), ([5, 3, 1], True), ([[0, 1], [3, 4]], True), ([0, 1, 3], False)]
)
def test_a_gather_at_evenly_spaced_indices_is_a_view(indices, is_view):
    x = floats(2, 6)
    graph = kf.Model.from_onnx(of_x("y = Gather<axis=1>(x, i)", x, i=indices))._graph
    assert (not graph.weights, graph.assertions) == (is_view, {})
    np.testing.assert_array_equal(graph.evaluate([x])[0], x[:, indices])


def test_scalars_are_weights_but_an_exponent_is_a_literal():
    nodes = "[norm] n = LayerNormalization<epsilon=0.25>(x, g)  m = Mul(n, half)  y = Pow(m, two)"
    model = of_x(nodes, floats(2, 3), g=floats(3), half=np.float32(0.5), two=np.float32(2))
    graph = kf.Model.from_onnx(model)._graph
    assert sorted(value.item() for value in graph.weights.values() if not value.ndim) == [0.25, 0.5]
    origins = sorted({origin for stage in graph.stages for origin in graph.origins[stage]})
    assert [(each.position, each.name) for each in origins] == [(0, "norm"), (1, "m"), (2, "y")]


def test_a_shape_may_come_from_a_large_constant():
    nodes = "r = Range(zero, many, one)  s = Slice(r, two, four)  y = Reshape(x, s)"
    model = of_x(nodes, floats(6), zero=0, many=100_000, one=1, two=[2], four=[4])
    assert kf.Model.from_onnx(model).outputs[0].shape == (2, 3)


@pytest.mark.parametrize(("rows", "factor"), [(1, -3), (2, 1)])
def test_functions_and_branches(rows, factor):
    model = parsed(
        """g (float[N] x) => (float[N] y) {
            n = Size(x)   c = Equal(n, one)
            y = If<then_branch = a () => (float[N] p) { p = local.Scale<by=-3.0>(x) },
                   else_branch = b () => (float[N] q) { q = local.Scale(x) }>(c) }
        <domain: "local", opset_import: ["": 20]>
        Scale <by: float = 1.0> (v) => (w) { k = Constant<value_float: float = @by>()   w = Mul(v, k) }""",
        one=1,
    )
    x = floats(rows)
    np.testing.assert_array_equal(compiled(model, x, sizes={"N": rows})[0], x * factor)


def test_four_bit_weights():
    weight, x = RANDOM.integers(-8, 8, (4, 3)), floats(2, 4)
    nodes, scales = "w = DequantizeLinear<axis=0, block_size=2>(q, s)  y = MatMul(x, w)", floats(2, 3)
    model = of_x(nodes, x, 21, q=weight.astype(ml_dtypes.int4), s=scales)
    np.testing.assert_allclose(compiled(model, x)[0], x @ (weight * scales.repeat(2, 0)), atol=1e-5)


IMAGE, BYTES = floats(1, 4, 7, 6), integers(np.uint8, 1, 4, 7, 6)
WEIGHTS = {
    "w": floats(4, 2, 3, 3),
    "v": floats(4) ** 2,
    "up": np.float32([1, 1, 2, 1.5]),
    "down": np.float32([1, 1, 0.6, 0.7]),
    "none": np.float32([]),
    "places": [[0, 2], [0, -1]],
    "rows": floats(2, 7, 6),
    "grid": floats(1, 5, 3, 2),
    "row": floats(6),
    "unit": np.float32(1 / 256),
    "nought": np.uint8(0),
    "far": [-100],
    "back": [-1],
    "s": np.float32(0.013),
    "t": np.float32(0.021),
    "big": np.float32(0.37),
    "z": np.uint8(117),
    "q": np.uint8(131),
    "filters": integers(np.uint8, 4, 2, 3, 3),
    "matrix": integers(np.uint8, 6, 5),
    "zeros": integers(np.uint8, 5),
    "scales": np.float32([0.01, 0.02, 0.03, 0.04]),
    "bias": np.int32([500, -900, 0, 70]),
}


# The standard's tests have only each operator's newest version, and none of onnxruntime's own.
@pytest.mark.parametrize(
    ("opset", "x", "nodes"),
    [
        (7, IMAGE, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 2.0]>(x)'),
        (7, IMAGE, "y = BatchNormalization<spatial=1>(x, v, v, v, v)"),
        (9, IMAGE, "y = Upsample(x, up)"),
        (9, IMAGE, "a = Slice<starts=[1], ends=[99], axes=[2]>(x)  y = Clip<min=-0.5>(a)"),
        (9, IMAGE, "y = Pad<pads=[0, 0, 1, 2, 0, 0, -1, 0], value=3.0>(x)"),
        (9, IMAGE, "r = Floor(x)  top, y = TopK<k=3, axis=2>(r)"),
        (10, IMAGE, "y = Resize(x, down)"),
        (10, IMAGE, 'y = Resize<mode="linear">(x, up)'),
        (11, IMAGE, "a, b = Split<axis=1, split=[1, 3]>(x)  c = Squeeze<axes=[1]>(a)  y = LogSoftmax(c)"),
        (11, IMAGE, "a = ReduceSum<axes=[-1, 1]>(x)  y = Unsqueeze<axes=[0, -1]>(a)"),
        (
            11,
            IMAGE,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">'
            "(x, none, up)",
        ),
        (13, IMAGE, "y = ScatterND(x, places, rows)"),
        (16, IMAGE, "y = GridSample(x, grid)"),
        (13, IMAGE, "y = Slice(x, far, far, back, back)"),
        (13, IMAGE, 'y = Conv<group=2, strides=[2, 2], auto_pad="SAME_LOWER">(x, w, v)'),
        (13, IMAGE, 'y = ConvTranspose<group=2, strides=[2, 2], auto_pad="SAME_UPPER">(x, w)'),
        (13, IMAGE, "y = com.microsoft.DynamicQuantizeMatMul(x, matrix, s, zeros)"),
        (13, IMAGE, "a = com.microsoft.FastGelu(x)  y = com.microsoft.QuickGelu(a)"),
        (13, IMAGE, "a = com.microsoft.BiasGelu(x, row)  y = com.microsoft.Gelu(a)"),
        (13, IMAGE[0], "y = com.microsoft.SkipLayerNormalization(x, x, row, row, row)"),
        (13, BYTES, "y = com.microsoft.QLinearSoftmax<opset=13, axis=-1>(x, t, z, unit, nought)"),
        (13, BYTES, "c = Less(x, z)  y = com.microsoft.QLinearWhere(c, x, s, z, x, t, q, t, z)"),
        (13, BYTES, "y = MatMulInteger(x, matrix, z, zeros)"),
        (13, BYTES, "y = ConvInteger<group=2, pads=[1, 0, 2, 1], strides=[2, 1]>(x, filters, z, q)"),
        (13, BYTES, "y = QLinearConv<group=2, pads=[1, 1, 1, 1]>(x, s, z, filters, scales, q, big, q, bias)"),
        (13, BYTES[0, 0], "y = com.microsoft.QGemm<alpha=0.5>(x, s, z, matrix, t, q, , big, q)"),
        (13, BYTES, "y = com.microsoft.QLinearMul(x, s, z, x, t, q, t, z)"),
        (13, BYTES, "y = com.microsoft.QLinearSigmoid(x, t, z, s, q)"),
        (13, BYTES, "y = com.microsoft.QLinearLeakyRelu<alpha=0.3>(x, s, z, t, q)"),
        (13, BYTES, "y = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(x, t, z, s, q)"),
        (13, BYTES, "y = com.microsoft.QLinearAveragePool<kernel_shape=[2, 3]>(x, s, z, t, q)"),
        (13, BYTES, "y = com.microsoft.QLinearConcat<axis=1>(t, q, x, s, z, x, t, z)"),
    ],
    ids=lambda value: value if isinstance(value, str | int) else value.dtype.name,
)
def test_against_onnxruntime(opset, x, nodes):
    model = of_x(nodes, x, opset, **WEIGHTS)
    (result,), (expected,) = kf.Model.from_onnx(model)._graph.evaluate([x]), by_onnxruntime(model, {"x": x})
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if result.dtype == np.uint8:
        # A value that lies almost halfway may round either way.
        difference = abs(result.astype(int) - expected)
        assert difference.max() <= 1 and difference.mean() < 0.03
    else:
        np.testing.assert_allclose(result, expected, atol=1e-5, rtol=1e-5 * (result.dtype.kind == "f"))
