"""kf.nn's scans, scatters, sorts and recurrent layers, with inputs and results worked out another way."""

from collections.abc import Callable
from dataclasses import dataclass

import kernelfarm as kf
import numpy as np

nn = kf.nn


@dataclass(frozen=True)
class OrderedCase:
    #: From tensors to a tensor or several, and the same on arrays.
    define: Callable
    expect: Callable
    arrays: list

    def tensors(self):
        inputs = [kf.placeholder(each.shape, each.dtype, f"x{n}") for n, each in enumerate(self.arrays)]
        return inputs, _listed(self.define(*inputs))

    def workload(self):
        return kf.Workload(*self.tensors())

    def assert_right(self, results):
        for actual, wanted in zip(_listed(results), _listed(self.expect(*self.arrays)), strict=True):
            assert actual.shape == wanted.shape
            if actual.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, wanted)
            else:
                np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=2e-5, atol=2e-5)


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


_random = np.random.default_rng(0)


def floats(*shape, scale=1.0):
    return (scale * _random.uniform(-1, 1, shape)).astype("float32")


def integers(low, high, *shape, dtype="int64"):
    return _random.integers(low, high, shape).astype(dtype)


def awkward(dtype, *shape):
    """Many ties, with both zeros, both infinities and NaN of both signs."""
    values = [0.0, -0.0, 1.5, -1.5, 2.0, np.inf, -np.inf, np.nan, -np.nan, *range(-9, 9)]
    return _random.choice(values, shape).astype(dtype)


def updated(x, places, updates, combine):
    result = x.copy()
    for place, update in zip(places, updates, strict=True):
        if all(-n <= i < n for i, n in zip(place, x.shape, strict=False)):
            result[tuple(place)] = combine(result[tuple(place)], update)
    return result


def assign(old, new):
    return new


def in_order(x, count, descending):
    """The first values and positions of each row, by Python's stable sort."""

    def positions(row):
        keys = [(value != value, 0 if value != value else value) for value in row.tolist()]
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)[:count]

    places = np.apply_along_axis(positions, -1, x)
    return np.take_along_axis(x, places, -1), places


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def layer(cell, x, states, reverse=False, lengths=None):
    outputs = np.zeros((len(x), *states[0].shape))
    for t in range(len(x))[:: -1 if reverse else 1]:
        runs = True if lengths is None else (t < lengths)[:, None]
        states = [np.where(runs, new, old) for new, old in zip(cell(x[t], *states), states, strict=True)]
        outputs[t] = np.where(runs, states[0], 0)
    return outputs, *states


def lstm(x, w, r, bias, hidden, cell, lengths=None, reverse=False):
    def step(x, h, c):
        i, f, g, o = np.split(x @ w.T + h @ r.T + bias, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    return layer(step, x, [hidden, cell], reverse, lengths)


def gru(x, w, r, bias, recurrent_bias):
    def step(x, h):
        (a, b, c), (d, e, f) = np.split(x @ w.T + bias, 3, 1), np.split(h @ r.T + recurrent_bias, 3, 1)
        return [(1 - sigmoid(b + e)) * np.tanh(c + sigmoid(a + d) * f) + sigmoid(b + e) * h]

    return layer(step, x, [np.zeros((x.shape[1], r.shape[1]))])


def weights(gates, length, batch, features, width):
    rows = gates * width
    return [
        floats(length, batch, features),
        floats(rows, features, scale=0.4),
        floats(rows, width, scale=0.3),
    ]


def smoothed(x, start):
    """Two states of different shapes and dtypes, and a third result that is no state."""

    def step(t, level, count):
        new = kf.compute(level.shape, lambda c: 0.75 * level[c] + 0.25 * x[t, c])
        return [new, kf.compute((), lambda: count[()] + t), nn.cumsum(new)]

    return nn.recurrence(x.shape[0], [start, kf.compute((), lambda: kf.cast(1, "int32"))], step)


def expect_smoothed(x, start):
    levels = layer(lambda x, level: [0.75 * level + 0.25 * x], x, [start])[0]
    return levels, 1 + np.cumsum(np.arange(len(x))), np.cumsum(levels, 1)


CASES = {
    "cumsum of rows": OrderedCase(nn.cumsum, lambda x: np.cumsum(x, -1), [floats(5, 301)]),
    "cumsum of columns": OrderedCase(
        lambda x: nn.cumsum(x, axis=0, reverse=True),
        lambda x: np.cumsum(x[::-1], 0)[::-1],
        [floats(19, 3, 37)],
    ),
    "exclusive cumsum of a mask": OrderedCase(
        lambda x: nn.cumsum(x, exclusive=True, reverse=True),
        lambda x: np.cumsum(x[::-1])[::-1] - x,
        [integers(0, 2, 1000, dtype="bool")],
    ),
    "cumprod": OrderedCase(lambda x: nn.cumprod(x, axis=1), lambda x: np.cumprod(x, 1), [floats(3, 9, 5)]),
    "cummax": OrderedCase(nn.cummax, lambda x: np.maximum.accumulate(x, -1), [awkward("float16", 7, 23)]),
    "cummin": OrderedCase(
        lambda x: nn.cummin(x, axis=0), np.minimum.accumulate, [integers(-99, 99, 9, 70, dtype="int8")]
    ),
    "argsort": OrderedCase(
        nn.argsort, lambda x: in_order(x, 40, False)[1], [integers(0, 9, 40, dtype="uint32")]
    ),
    "cummin of one element": OrderedCase(nn.cummin, lambda x: x, [floats(4, 1)]),
    "softmax, then cumsum, then a test": OrderedCase(
        lambda x: nn.elementwise(lambda total: kf.minimum(total, 0.9), nn.cumsum(nn.softmax(x))),
        lambda x: np.minimum(np.cumsum(np.exp(x) / np.exp(x).sum(1, keepdims=True), 1), 0.9),
        [floats(3, 50)],
    ),
    "scatter-add of rows": OrderedCase(
        lambda x, i, u: nn.scatter(x, i, u, combine="sum"),
        lambda x, i, u: updated(x, i[:, None], u, np.add),
        [floats(11, 37), integers(-14, 14, 200), floats(200, 37)],
    ),
    "scatter of columns": OrderedCase(
        lambda x, i, u: nn.scatter(x, i, u, axis=1),
        lambda x, i, u: updated(x.T, i[:, None], u.T, assign).T,
        [floats(6, 9), integers(0, 12, 40, dtype="uint8"), floats(6, 40)],
    ),
    "scatter into one element": OrderedCase(
        lambda x, i, u: nn.scatter(x, i, u),
        lambda x, i, u: updated(x, i[:, None], u, assign),
        [floats(1, 1), np.array([0, -1, 1, 2**62, -(2**63)]), floats(5, 1)],
    ),
    "scatter_elements": OrderedCase(
        lambda x, i, u: nn.scatter_elements(x, i, u, combine="max"),
        lambda x, i, u: updated(x, [(i[a, b], b) for a, b in np.ndindex(i.shape)], u.flat, np.maximum),
        [floats(5, 21), integers(-6, 6, 9, 21, dtype="int32"), floats(9, 21)],
    ),
    "scatter_nd": OrderedCase(
        lambda x, i, u: nn.scatter_nd(x, i, u, combine="prod"),
        lambda x, i, u: updated(x, i.reshape(-1, 2), u.reshape(-1, 5), np.multiply),
        [floats(3, 4, 5), integers(-1, 5, 2, 7, 2), floats(2, 7, 5)],
    ),
    "bincount": OrderedCase(
        lambda x: nn.bincount(x, 13),
        lambda x: np.bincount(x[(x >= 0) & (x < 13)], minlength=13),
        [integers(-2, 16, 7, 301, dtype="int32")],
    ),
    "histogram": OrderedCase(
        lambda x: nn.histogram(x, 8, low=-2, high=2),
        lambda x: np.histogram(x[np.isfinite(x)], 8, (-2, 2))[0],
        [np.concatenate([awkward("float32", 500), floats(500, scale=3)])],
    ),
    "top_k": OrderedCase(lambda x: nn.top_k(x, 5), lambda x: in_order(x, 5, True), [floats(3, 1003)]),
    "top_k of a rising row": OrderedCase(
        lambda x: nn.top_k(x, 9), lambda x: in_order(x, 9, True), [np.arange(700, dtype="uint64") // 3 << 55]
    ),
    "the least of ties": OrderedCase(
        lambda x: nn.top_k(x, 1, largest=False), lambda x: in_order(x, 1, False), [awkward("float32", 9, 70)]
    ),
    "sort": OrderedCase(nn.sort, lambda x: in_order(x, 333, False), [awkward("float64", 2, 333)]),
    "sort of short columns": OrderedCase(
        lambda x: nn.sort(x, axis=0, descending=True),
        lambda x: [each.T for each in in_order(x.T, 7, True)],
        [awkward("float16", 7, 40)],
    ),
    "rnn": OrderedCase(
        lambda x, w, r: nn.rnn(x, w, r, reverse=True),
        lambda x, w, r: layer(
            lambda x, h: [np.tanh(x @ w.T + h @ r.T)], x, [np.zeros((1, 19))], reverse=True
        ),
        weights(1, 9, 1, 5, 19),
    ),
    "gru": OrderedCase(nn.gru, gru, [*weights(3, 6, 3, 7, 10), floats(30), floats(30)]),
    "lstm": OrderedCase(
        lambda x, w, r, b, h, c, n: nn.lstm(x, w, r, b, hidden=h, cell=c, lengths=n),
        lstm,
        [*weights(4, 7, 4, 6, 20), floats(80), floats(4, 20), floats(4, 20), np.array([7, 0, 3, 5])],
    ),
    "lstm of one step": OrderedCase(
        lambda x, w, r, b, h, c: nn.lstm(x, w, r, b, hidden=h, cell=c),
        lstm,
        [*weights(4, 1, 2, 3, 5), floats(20), floats(2, 5), floats(2, 5)],
    ),
    "recurrence": OrderedCase(smoothed, expect_smoothed, [floats(12, 18), floats(18)]),
}
