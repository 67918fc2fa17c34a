"""Kernels that do nothing but multiply-add, or nothing but read, to show what this machine can do at best."""

from collections.abc import Callable

import kernelfarm as kf
import numpy as np
from kernelfarm.compiler.intrinsics import available
from kernelfarm.runtime.dtypes import DType
from peers import aligned

_ROWS, _DEPTH, _REPEATS = 6, 128, 512


def arithmetic(dtype: str, threads: int) -> tuple[Callable[[], object], int]:
    """A register tile whose operands stay in the first-level cache, and its operations a call."""
    target = kf.Target.parse("native")
    lanes, group, total, stored = max(target.vector_bytes // 4, 1), 1, "float32", ("float32", "float32")
    if dtype != "float32":
        dot = available(target, DType.UINT8, DType.INT8)[0]
        group, total, stored = dot.group, "int32", dot.operands
    a = kf.placeholder((_DEPTH, _ROWS, group), stored[0], "a")
    b = kf.placeholder((_DEPTH, 2 * lanes, group), stored[1], "b")
    axes = repeat, k, g = [kf.reduce_axis(extent) for extent in (_REPEATS, _DEPTH, group)]
    c = kf.compute(
        (threads, _ROWS, 2 * lanes),
        lambda _, i, j: kf.sum(kf.cast(a[k, i, g], total) * kf.cast(b[k, j, g], total), axes),
        "c",
    )
    s = kf.Schedule(kf.Workload([a, b], [c]))
    thread, i, j, repeat, k, g = s.loops(c)
    outer, inner = s.split(k, 4)
    s.reorder(thread, repeat, outer, inner, i, g, j)
    s.parallel(thread), s.unroll(inner), s.unroll(i), s.vectorize(j)
    if group > 1:
        s.tensorize(g)
    return _call(s, threads), s.workload.operations


def reading(size: int, threads: int) -> Callable[[], object]:
    """One pass over this many bytes, in eight streams a thread, from whichever cache they fit in."""
    data = kf.placeholder((threads, 8, max(1, size // (512 * threads)), 16), "float32", "data")
    k = kf.reduce_axis(data.shape[2])
    total = kf.compute((threads, 8, 16), lambda thread, i, j: kf.sum(data[thread, i, k, j], k), "total")
    s = kf.Schedule(kf.Workload([data], [total]))
    thread, i, j, k = s.loops(total)
    s.reorder(k, i, j)
    s.parallel(thread), s.unroll(i), s.vectorize(j)
    return _call(s, threads)


def _call(schedule: kf.Schedule, threads: int) -> Callable[[], object]:
    module = kf.build(schedule, threads=threads)
    arrays = [aligned(np.ones(each.shape, each.dtype.numpy)) for each in schedule.workload.inputs]
    return lambda: module(*arrays)
