"""What a run-time size costs: one dense layer for all numbers of rows, beside one built for each.

usage: python benchmarks/run_time_sizes.py

Every kernel has the same schedule, written below, and runs on one thread with its weights packed.
"""

import statistics
import time
import timeit

import kernelfarm as kf
import numpy as np
from interleaving import normalised_medians

WIDTH, CAPACITY = 384, 512
SIZES = (1, 7, 37, 128, 300, 509)


def dense(rows, depth):
    """Register tiles of 6 rows and a quarter of the registers' width, as the search tends to choose."""
    target = kf.Target.parse("native")
    x = kf.placeholder((rows, depth), name="x")
    w = kf.placeholder((depth, WIDTH), name="w", constant=isinstance(depth, int))
    k = kf.reduce_axis(depth)
    y = kf.compute((rows, WIDTH), lambda i, j: kf.sum(x[i, k] * w[k, j], k), name="y")
    s = kf.Schedule(kf.Workload([x, w], [y]))
    i, j, k = s.loops(y)
    columns = target.vector_registers // 8 * target.vector_bytes // 4
    (i_outer, i_inner), (j_outer, j_inner), (k_outer, k_inner) = (
        s.split(i, 6),
        s.split(j, columns),
        s.split(k, 4),
    )
    s.reorder(j_outer, i_outer, k_outer, k_inner, i_inner, j_inner)
    s.unroll(k_inner)
    s.unroll(i_inner)
    s.vectorize(j_inner)
    if w.constant:
        s.set_layout(s.cache_read(w, y), [1, 0, (1, columns)])
    return s


def build(schedule):
    start = time.perf_counter()
    return kf.build(schedule, threads=1), time.perf_counter() - start


def compare(title, shape_at):
    general, seconds = build(dense(*shape_at(kf.size("n", most=CAPACITY))))
    print(f"{title}\n{'size':>6}{'fixed, µs':>12}{'any size, µs':>14}{'ratio':>7}")
    builds = []
    for size in SIZES:
        rows, depth = shape_at(size)
        fixed, own_seconds = build(dense(rows, depth))
        builds.append(own_seconds)
        inputs = np.ones((rows, depth), "float32"), np.ones((depth, WIDTH), "float32")
        assert np.array_equal(fixed(*inputs), general(*inputs))
        rounds = [[each.time(*inputs, seconds=0.01).median for each in (fixed, general)] for _ in range(15)]
        own, shared = normalised_medians(rounds)
        print(f"{size:6}{own * 1e6:12.1f}{shared * 1e6:14.1f}{shared / own:7.2f}")
    print(f"built in {seconds:.2f} s, against {statistics.median(builds):.2f} s for one size\n")


def call_overhead():
    n = kf.size("n", most=CAPACITY)
    x = kf.placeholder((2, n), name="x")
    module = kf.build(kf.Workload([x], [kf.compute(x.shape, lambda i, j: x[i, j] + 1, name="y")]))
    a, b, view = np.ones((2, 3), "float32"), np.ones((2, 4), "float32"), np.ones((2, 9), "float32")[:, :3]
    for title, first, second in [
        ("the same size", a, a),
        ("alternating sizes", a, b),
        ("the same prefix view", view, view),
    ]:
        seconds = min(timeit.repeat(lambda: (module(first), module(second)), number=1000, repeat=7))  # noqa: B023
        print(f"a call from Python, {title}: {seconds / 2000 * 1e6:.1f} µs")


if __name__ == "__main__":
    compare(f"rows of {WIDTH}", lambda size: (size, WIDTH))
    compare("the length of the reduction, for 60 rows", lambda size: (60, size))
    call_overhead()
