"""Small kernels with run-time sizes and updates in place, whose results are exact."""

import kernelfarm as kf
import numpy as np


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype("float32")


def layer(*, scheduled=True):
    """`x @ w` for a batch of rows, in register tiles of 6 rows."""
    batch, rows = kf.size("batch", most=6, usual=2), kf.size("rows", most=40, usual=12)
    x, w = kf.placeholder((batch, rows, 8), name="x"), kf.placeholder((8, 24), name="w", constant=True)
    k = kf.reduce_axis(8)
    y = kf.compute((batch, rows, 24), lambda b, i, j: kf.sum(x[b, i, k] * w[k, j], k), "y")
    s = kf.Schedule(kf.Workload([x, w], [y], "layer"))
    if not scheduled:
        return s.workload
    b, i, j, k = s.loops(y)
    tiles, row = s.split(i, 6)
    s.reorder(k, row, j)
    s.parallel(s.fuse(b, tiles))
    s.unroll(row)
    s.vectorize(j)
    s.cache_read(w, y)
    return s


def shifted_range():
    count, offset = kf.size("count", most=8), kf.size("offset", most=100)
    return kf.Workload([], [kf.compute(count, lambda i: i + offset, "y")], "shifted")


def appending():
    """Appends rows to each of three caches, and sums all that each then holds."""
    past, count = kf.size("past", most=28, usual=9), kf.size("count", most=4, usual=1)
    cache, new = kf.placeholder((3, past, 16), name="cache"), kf.placeholder((3, count, 16), name="new")
    present = kf.compute(
        (3, past + count, 16),
        lambda h, i, d: kf.where(i < past, cache[h, i, d], new[h, i - past, d]),
        "present",
    )
    i, d = kf.reduce_axis(past + count, "i"), kf.reduce_axis(16, "d")
    total = kf.compute(3, lambda h: kf.sum(present[h, i, d], [i, d]), "total")
    return kf.Workload([cache, new], [present, total], "append", updates={present: cache})


def stepping():
    """`state @ matrix` in place: every element of the result needs all of the old state."""
    state, matrix, k = (
        kf.placeholder(5, name="state"),
        kf.placeholder((5, 5), name="matrix"),
        kf.reduce_axis(5),
    )
    following = kf.compute(5, lambda j: kf.sum(state[k] * matrix[k, j], k), "following")
    return kf.Workload([state, matrix], [following], "step", updates={following: state})
