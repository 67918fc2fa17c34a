"""A small residual network, written by hand. Tune it with: kernelfarm tune examples/network.py:classifier"""

import math

import kernelfarm as kf
import numpy as np


def classifier(size=64, width=32, classes=10):
    """A stem, two stages of residual blocks and a linear head, with random weights."""
    random, weights = np.random.default_rng(0), {}

    def weight(name, *shape):
        tensor = kf.placeholder(shape, name=name)
        weights[tensor] = random.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        return tensor

    def conv(x, channels, name, stride=1):
        filters, bias = weight(f"{name}_w", channels, x.shape[1], 3, 3), weight(f"{name}_b", channels)
        return kf.nn.bias_add(
            kf.nn.conv2d(x, filters, stride=stride, pad=1, name=name), bias, name=f"{name}_bias"
        )

    def block(x, name):
        y = kf.nn.relu(conv(x, x.shape[1], f"{name}_a"), name=f"{name}_relu")
        return kf.nn.relu(
            kf.nn.add(x, conv(y, x.shape[1], f"{name}_b"), name=f"{name}_add"), name=f"{name}_out"
        )

    image = kf.placeholder((1, 3, size, size), name="image")
    x = kf.nn.max_pool(kf.nn.relu(conv(image, width, "stem")), 2)
    x = block(block(x, "block1"), "block2")
    x = kf.nn.relu(conv(x, 2 * width, "down", stride=2))
    x = block(block(x, "block3"), "block4")
    x = kf.nn.flatten(kf.nn.global_avg_pool(x), start=1)
    scores = kf.nn.softmax(kf.nn.dense(x, weight("head_w", classes, 2 * width), name="head"), name="scores")
    return kf.Model([image], [scores], weights=weights, name="classifier")
