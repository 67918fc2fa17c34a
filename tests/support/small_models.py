"""Small models for the tests of what is done with a compiled one."""

import dataclasses
import functools

import kernelfarm as kf
import numpy as np
from kernelfarm import nn

X = (np.arange(8 * 32, dtype=np.float32).reshape(8, 32) % 7) - 3
W = (np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 5) - 2
EXPECTED = np.maximum(X @ W.T, 0) @ W.T
COMPLAINT = "x[0, 0] must be below 100 */"


@functools.cache
def two_layers(target="native"):
    """Two dense layers that share a weight, and an assertion. Small whole numbers make the result exact."""
    x, w = kf.placeholder(X.shape, name="x"), kf.placeholder(W.shape, name="w")
    graph = kf.Model([x], [nn.dense(nn.relu(nn.dense(x, w)), w)], weights={w: W}, name="layers")._graph
    is_small = kf.compute((), lambda: x[0, 0] < 100, name="is_small")
    model = kf.Model._of(dataclasses.replace(graph, assertions={is_small: COMPLAINT}))
    return kf.compile(model, target, threads=2)
