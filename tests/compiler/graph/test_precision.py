"""`Model.with_precision`: what is rounded, what is not, and how far the results move."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.language.tf32 import tf32_values
from kernelfarm.tuner.checking.models import ModelCheck

RANDOM, LOWEST = np.random.default_rng(0), float(np.finfo("float32").min)
ERRORS = {"float16": 3e-3, "bfloat16": 3e-2}


class Weights(dict):
    def __call__(self, *shape, scale=None):
        tensor = kf.placeholder(shape)
        self[tensor] = RANDOM.normal(0, scale or np.prod(shape[1:]) ** -0.5, shape).astype("float32")
        return tensor


def residual_block():
    image, weight = kf.placeholder((1, 3, 12, 12), name="image"), Weights()
    stem = nn.max_pool2d(nn.relu(nn.conv2d(image, weight(16, 3, 3, 3), pad=1)), 2, stride=2)
    inner = nn.relu(nn.conv2d(stem, weight(16, 16, 3, 3), pad=1))
    block = nn.relu(nn.add(nn.conv2d(inner, weight(16, 16, 3, 3), pad=1), stem))
    scores = nn.dense(nn.flatten(nn.global_avg_pool(block), start=1), weight(10, 16), name="scores")
    return kf.Model([image], [scores], weights=weight), [RANDOM.normal(size=image.shape).astype("float32")]


def encoder_layer(length=20):
    """A pre-norm layer, whose residual stream is past float16's range, with a mask as exporters make it."""
    ids, real = (kf.placeholder((length,), "int64", name) for name in ("ids", "real"))
    weight = Weights()
    stream = nn.multiply(nn.gather(weight(50, 32, scale=1), ids), 5e4)
    mask = nn.elementwise(lambda each: (1 - kf.cast(each, "float32")) * LOWEST, real)
    normed = nn.layer_norm(stream, weight(32), weight(32))
    q, k, v = (
        nn.transpose(nn.reshape(nn.dense(normed, weight(32, 32)), (length, 2, 16)), (1, 0, 2)) for _ in "qkv"
    )
    mixed = nn.matmul(nn.softmax(nn.add(nn.matmul(q, nn.transpose(k, (0, 2, 1))), mask)), v)
    attended = nn.dense(
        nn.reshape(nn.transpose(mixed, (1, 0, 2)), (length, 32)), weight(32, 32), name="attended"
    )
    stream = nn.layer_norm(
        nn.add(stream, nn.dense(attended, weight(32, 32))), weight(32), weight(32), name="stream"
    )
    model = kf.Model([ids, real], [attended, stream], weights=weight)
    return model, [RANDOM.integers(0, 50, length), (np.arange(length) < 13).astype("int64")]


def error(module, model, inputs):
    results = module(*inputs)
    pairs = zip(
        results if isinstance(results, tuple) else [results], model._graph.evaluate(inputs), strict=True
    )
    errors = [
        (actual.dtype, np.abs(actual - wanted).max() / np.abs(wanted).max()) for actual, wanted in pairs
    ]
    assert all(dtype == np.float32 for dtype, _ in errors)
    return np.max([share for _, share in errors])


def stored(model):
    return [str(call.output.dtype) for call in model._partition.calls]


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (residual_block, "bfloat16"),
        (encoder_layer, "float16"),
        pytest.param(residual_block, "float16", marks=pytest.mark.slow),
        pytest.param(encoder_layer, "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_results_move_by_a_few_roundings(make, precision):
    model, inputs = make()
    rounded = model.with_precision(precision)
    assert (rounded.inputs, rounded.outputs) == (model.inputs, model.outputs)
    module = kf.compile(rounded, threads=1)
    assert 1e-5 < error(module, model, inputs) < ERRORS[precision]
    assert {str(each.dtype) for each in rounded._partition.weights if len(each.shape) > 1} == {precision}
    results = module(*inputs)
    assert (
        not ModelCheck(rounded._graph, inputs)
        .judge(results if isinstance(results, tuple) else [results])
        .failure
    )


@pytest.mark.parametrize("make", [pytest.param(residual_block, marks=pytest.mark.slow), encoder_layer])
def test_on_a_gpu_every_large_product_is_on_the_tensor_cores(make):
    model, inputs = make()
    rounded = model.with_precision("float16")
    assert error(kf.compile(rounded, "nvidia/a100", simulate=True), model, inputs) < ERRORS["float16"]
    assert "mma.sync" in kf.compile(rounded, "nvidia/a100").source("ptx")


def test_tensors_between_convolutions_are_narrow_and_what_a_statistic_reads_is_not():
    model = residual_block()[0].with_precision("float16")
    assert stored(model) == ["float16"] * 3 + ["float32", "float16", "float32"]


def test_a_row_that_is_all_masked_by_the_lowest_float_is_not_nan():
    model, (ids, real) = encoder_layer(8)
    assert (
        error(kf.compile(model.with_precision("bfloat16"), threads=1), model, [ids, 0 * real])
        < ERRORS["bfloat16"]
    )


@pytest.mark.parametrize(("scale", "dtype"), [(1, "float16"), (1e6, "float32"), (1e-6, "float32")])
def test_weights_outside_the_range_of_float16_are_not_rounded(scale, dtype):
    x, weight = kf.placeholder((4, 16)), Weights()
    model = kf.Model([x], [nn.dense(x, weight(8, 16, scale=scale))], weights=weight).with_precision("float16")
    assert [each.dtype for each in model._partition.weights] == [dtype]


def test_a_tensor_with_a_mask_constant_in_it_is_not_rounded():
    x, weight = kf.placeholder((4, 16)), Weights()
    masked = nn.elementwise(lambda each: kf.where(each > 0, each, LOWEST), nn.dense(x, weight(16, 16)))
    model = kf.Model([x], [nn.dense(masked, weight(8, 16, scale=1e-3))], weights=weight)
    assert stored(model.with_precision("bfloat16"))[-2:] == ["float32"] * 2


def test_a_decoders_cache_is_not_copied():
    q, (k, v) = kf.placeholder((4, 1, 16)), (kf.placeholder((4, 100, 16)) for _ in "kv")
    assert stored(kf.Model([q, k, v], [nn.attention(q, k, v)]).with_precision("float16")) == ["float32"]


def test_tf32_rounds_the_operands_on_a_gpu_and_changes_nothing_on_a_cpu():
    x, weight = kf.placeholder((32, 32)), Weights()
    model = kf.Model([x], [nn.dense(x, weight(16, 32))], weights=weight)
    rounded, data, (matrix,) = (
        model.with_precision("tf32"),
        RANDOM.normal(size=x.shape).astype("float32"),
        weight.values(),
    )
    assert list(rounded._partition.workloads) == list(model._partition.workloads)
    result = kf.compile(rounded, "nvidia/a100", simulate=True)(data)
    np.testing.assert_allclose(result, tf32_values(data) @ tf32_values(matrix).T, 0, 1e-5)
    assert "tf32" in kf.compile(rounded, "nvidia/a100").source("ptx")


def test_it_combines_with_strict_and_can_be_undone():
    model = residual_block()[0].strict().with_precision("bfloat16")
    assert model._partition.is_strict and "precision   bfloat16" in str(model.strict())
    assert set(stored(model.with_precision("float32"))) == {"float32"}
    with pytest.raises(kf.ArgumentError, match="must be one of float32, tf32, float16, bfloat16, not 'half'"):
        model.with_precision("half")
