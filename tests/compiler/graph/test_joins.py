"""A concatenation has no kernel where its pieces can be written into their places."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn


def branches(conv, x):
    return conv(
        nn.concat([conv(x, 24), conv(x, 9, 3), nn.max_pool2d(conv(x, 8), 3, stride=1, pad=1)], axis=1), 8
    )


def with_a_skip(conv, x):
    skip = conv(x, 20)
    return conv(nn.concat([skip, conv(skip, 12, 3)], axis=1), 8, 3)


def nested(conv, x):
    inner = nn.concat([conv(x, 8), conv(x, 12)], axis=1)
    return conv(nn.concat([conv(inner, 16), inner], axis=1), 8)


def growing(conv, x):
    pieces = [conv(x, 8), conv(x, 12)]
    pieces.append(conv(nn.concat(pieces, axis=1), 16))
    return conv(nn.concat(pieces, axis=1), 8)


def along_the_height(conv, x):
    return conv(nn.concat([conv(x, 8), conv(x, 8, 3)], axis=2), 8, 3)


def in_two_orders(conv, x):
    first, second = conv(x, 8), conv(x, 12)
    return nn.add(conv(nn.concat([first, second], axis=1), 8), conv(nn.concat([second, first], axis=1), 8))


def with_an_input(conv, x):
    return conv(nn.concat([x, conv(x, 8)], axis=1), 8)


@pytest.mark.parametrize(
    ("network", "copies"),
    [
        (branches, 0),
        (with_a_skip, 0),
        (nested, 0),
        (growing, 0),
        (along_the_height, 0),
        (in_two_orders, 1),
        (with_an_input, 1),
    ],
)
def test_pieces_are_written_in_place_where_they_can_be(network, copies):
    x, weights, generator = kf.placeholder((2, 4, 5, 6), name="x"), {}, np.random.default_rng(0)

    def conv(image, filters, kernel=1):
        weight = kf.placeholder((filters, image.shape[1], kernel, kernel))
        weights[weight] = generator.standard_normal(weight.shape, np.float32)
        return nn.relu(nn.conv2d(image, weight, pad=kernel // 2))

    model = kf.Model([x], [network(conv, x)], weights=weights)
    module, image = kf.compile(model, threads=1), generator.standard_normal(x.shape, np.float32)
    assert sum(step.kernel.startswith("concat") for step in module.plan.steps) == copies
    [expected] = model._graph.evaluate([image])
    np.testing.assert_allclose(module(image), expected, atol=1e-4 * expected.max())


def test_pieces_are_written_into_the_callers_array():
    x = kf.placeholder((3, 20), name="x")
    module = kf.compile(
        kf.Model([x], [nn.concat([nn.softmax(x), nn.add(nn.cumsum(x, axis=1), 1)], axis=1)]), threads=1
    )
    assert not any(step.kernel.startswith("concat") for step in module.plan.steps)
    expected = np.hstack([np.full((3, 20), 0.05), np.tile(np.arange(2, 22), (3, 1))])
    np.testing.assert_allclose(module(np.ones((3, 20), np.float32)), expected, rtol=1e-6)


def test_a_tensor_with_its_middle_replaced_is_not_taken_for_the_tensor():
    x, w = kf.placeholder((4, 8), name="x"), kf.placeholder((8, 8))
    product = nn.dense(x, w)

    def element(i, j):
        old = product[i, j]
        return kf.if_then_else(j < 2, old, kf.if_then_else(j < 4, x[i, j], old))

    model = kf.Model([x], [kf.compute((4, 8), element)], weights={w: np.ones((8, 8), np.float32)})
    actual = kf.compile(model, threads=1)(np.ones((4, 8), np.float32))
    np.testing.assert_array_equal(actual, [[8, 8, 1, 1, 8, 8, 8, 8]] * 4)
