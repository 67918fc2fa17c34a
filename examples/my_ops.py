"""Workloads of your own. Tune one with: kernelfarm tune examples/my_ops.py:distances points=512"""

import kernelfarm as kf


def distances(points=256, centres=256, dimensions=128):
    """The squared distance from each point to each centre, as k-means needs it."""
    x = kf.placeholder((points, dimensions), "float32", name="x")
    c = kf.placeholder((centres, dimensions), "float32", name="c")
    d = kf.reduce_axis(dimensions, name="d")

    def squared_distance(i, j):
        return kf.sum((x[i, d] - c[j, d]) ** 2, axis=d)

    result = kf.compute((points, centres), squared_distance, name="distance")
    return kf.Workload([x, c], [result], name="distances")


def gated_mlp(tokens=64, width=256, hidden=512):
    """silu(x @ gate) * (x @ up), the first half of a transformer's feed-forward block."""
    x = kf.placeholder((tokens, width), "float32", name="x")
    # Constant inputs are weights: they are packed once, when they are bound.
    gate = kf.placeholder((width, hidden), "float32", name="gate", constant=True)
    up = kf.placeholder((width, hidden), "float32", name="up", constant=True)

    def project(weight, name):
        k = kf.reduce_axis(width, name="k")
        return kf.compute((tokens, hidden), lambda i, j: kf.sum(x[i, k] * weight[k, j], axis=k), name=name)

    g, u = project(gate, "g"), project(up, "u")
    y = kf.compute((tokens, hidden), lambda i, j: g[i, j] * kf.sigmoid(g[i, j]) * u[i, j], name="y")
    return kf.Workload([x, gate, up], [y], name="gated_mlp")
