"""Winograd's convolution: which kernels get it, its error, and its schedules."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.reference import evaluate
from kernelfarm.compiler.variants.choices import shortlist
from kernelfarm.compiler.variants.products import find_product
from kernelfarm.compiler.variants.winograd import find_convolution, with_winograd
from kernelfarm.tuner.search.points import Points

# The documented error of each tile size, as a share of the largest output.
ERRORS = {2: 2e-6, 4: 3e-5}


def convolution(shape, filters, kernel=3, **options):
    generator = np.random.default_rng(0)
    x = kf.placeholder(shape, name="x")
    w, b = kf.placeholder((filters, shape[1], kernel, kernel)), kf.placeholder((filters,))
    weights = {each: generator.normal(0, 0.1, each.shape).astype(np.float32) for each in (w, b)}
    y = nn.relu(nn.bias_add(nn.conv2d(x, w, **options), b, axis=1))
    return kf.Model([x], [nn.mean(y, axis=0)], weights=weights)


def heavy_kernel(model):
    return max(model._partition.workloads, key=lambda workload: workload.operations)


def random_inputs(workload):
    generator = np.random.default_rng(1)
    return [generator.standard_normal(each.shape, np.float32) for each in workload.inputs]


@pytest.mark.parametrize("size", ERRORS)
@pytest.mark.parametrize(("shape", "filters", "pad"), [((2, 19, 9, 7), 21, 1), ((2, 64, 6, 11), 32, 0)])
def test_schedules_of_a_variant_are_within_its_error_of_the_direct_kernel(size, shape, filters, pad):
    direct = heavy_kernel(convolution(shape, filters, pad=pad))
    variant = with_winograd(find_convolution(find_product(direct)), size)
    inputs = random_inputs(direct)
    [expected] = evaluate(direct, inputs)
    points = Points(variant, None, kf.Target.parse("native"), 2)
    for point in points.at({}), points.at_random(random.Random(size + pad)):
        actual = kf.build(points.schedule(point), threads=2)(*inputs)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=ERRORS[size] * expected.max())


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"kernel": 5}, {"kernel": 1}])
def test_other_windows_are_left_alone(options):
    assert find_convolution(find_product(heavy_kernel(convolution((2, 32, 12, 12), 32, **options)))) is None


def test_a_users_own_convolution_gets_it_unless_the_model_is_strict():
    x, w = kf.placeholder((18, 18, 32), name="x"), kf.placeholder((3, 3, 32, 32))
    dy, dx, c = kf.reduce_axis(3), kf.reduce_axis(3), kf.reduce_axis(32)
    y = kf.compute(
        (16, 16, 32), lambda i, j, f: kf.sum(w[dy, dx, c, f] * x[i + dy, j + dx, c], axis=[dy, dx, c])
    )
    generator = np.random.default_rng(2)
    image, weight = (generator.integers(-3, 4, each.shape).astype(np.float32) for each in (x, w))
    model = kf.Model([x], [y], weights={w: weight})
    [expected] = model._graph.evaluate([image])
    fast, strict = kf.compile(model), kf.compile(model.strict())
    assert "winograd" in str(fast.plan)
    assert "winograd" not in str(strict.plan)
    np.testing.assert_allclose(fast(image), expected, atol=ERRORS[4] * expected.max())
    np.testing.assert_array_equal(strict(image), expected)


def byte_convolution(dtypes, channels, filters=11):
    x, w = (
        kf.placeholder((7, 9, channels), dtypes[0]),
        kf.placeholder((3, 3, channels, filters), dtypes[1], constant=True),
    )
    dy, dx, c = kf.reduce_axis(3), kf.reduce_axis(3), kf.reduce_axis(channels)

    def element(i, j, f):
        return kf.sum(kf.cast(x[i + dy, j + dx, c], "int32") * kf.cast(w[dy, dx, c, f], "int32"), [dy, dx, c])

    return kf.Workload([x, w], [kf.compute((5, 7, filters), element)])


@pytest.mark.parametrize(
    ("dtypes", "channels"), [(("uint8", "int8"), 1827), (("int8", "int8"), 18), (("uint8", "uint8"), 917)]
)
def test_bytes_are_exact_up_to_the_largest_sums(dtypes, channels):
    direct, generator = byte_convolution(dtypes, channels), np.random.default_rng(3)
    inputs = [generator.integers(0, 256, each.shape).astype(each.dtype.numpy) for each in direct.inputs]
    image, weight = inputs
    image[:4, :4], (weight[..., 0], weight[..., 1]) = np.iinfo(image.dtype).max, direct.inputs[1].dtype.limits
    points = Points(
        with_winograd(find_convolution(find_product(direct)), 2), None, kf.Target.parse("native"), 2
    )
    for point in points.at({}), points.at_random(random.Random(channels)):
        np.testing.assert_array_equal(kf.build(points.schedule(point))(*inputs), evaluate(direct, inputs)[0])


def test_bytes_get_it_only_where_they_are_summed_as_words_and_cannot_overflow():
    def has_it(channels, target):
        found = shortlist(
            byte_convolution(("uint8", "int8"), channels, 64), kf.Target.parse(target), is_strict=True
        )
        return any("winograd" in each.name for each in found.trusted)

    assert has_it(1827, "x86-64-avx2") and not has_it(1828, "x86-64-avx2")
    assert not has_it(64, "llvm -mtriple=x86_64-linux-gnu -mcpu=cascadelake")
