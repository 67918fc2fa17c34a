"""A cheap layer is computed inside the depthwise convolution or the pool that reads it."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.graph import windows
from kernelfarm.compiler.graph.linking.linker import link_model
from kernelfarm.tuner.search.points import Points

WINDOWS = {
    "strided depthwise": lambda y, w: nn.relu(nn.conv2d(y, w, stride=2, pad=1, groups=40)),
    "depthwise with no padding": lambda y, w: nn.conv2d(y, w, groups=40),
    "pool": lambda y, _: nn.max_pool2d(y, 3, stride=2, pad=1),
}


def network(window, is_shared=False):
    x = kf.placeholder((2, 5, 11, 13), name="x")
    first, second, third = map(kf.placeholder, [(40, 5, 1, 1), (40, 1, 3, 3), (8, 40, 1, 1)])
    expanded = nn.relu(nn.conv2d(x, first))
    outputs = [nn.conv2d(WINDOWS[window](expanded, second), third), *[expanded] * is_shared]
    generator = np.random.default_rng(0)
    weights = {
        each: generator.integers(-3, 4, each.shape).astype(np.float32) for each in (first, second, third)
    }
    return kf.Model([x], outputs, weights=weights)


def most_reductions(model):
    return max(
        sum(each.reduction is not None for each in kernel.tensors) for kernel in model._partition.workloads
    )


@pytest.mark.parametrize("window", WINDOWS)
def test_a_fused_pair_gives_the_same_result_with_any_schedule(window, monkeypatch):
    assert most_reductions(network(window)) == 1  # So small a result stays in the cache as it is.
    monkeypatch.setattr(windows, "_FEWEST_BYTES", 0)
    model, target = network(window), kf.Target.parse("native")
    assert (most_reductions(model), most_reductions(network(window, is_shared=True))) == (2, 1)
    x = np.random.default_rng(1).integers(-3, 4, (2, 5, 11, 13)).astype(np.float32)
    spaces = {kernel: Points(kernel, None, target, 2) for kernel in model._partition.workloads}
    drawn = {kernel: each.schedule(each.at_random(random.Random(2))) for kernel, each in spaces.items()}
    for module in kf.compile(model, threads=2), link_model(model._partition, drawn, target, 2):
        np.testing.assert_array_equal(module(x), model._graph.evaluate([x])[0])
