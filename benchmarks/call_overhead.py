"""What a call costs besides its arithmetic: from Python, and in the thread pool.

usage: python benchmarks/call_overhead.py
"""

import timeit

import kernelfarm as kf
import numpy as np


def microseconds(function):
    return min(timeit.repeat(function, number=5000, repeat=9)) / 5000 * 1e6


def main():
    x = kf.placeholder((64,), "float32", name="x")
    schedule = kf.Schedule(kf.Workload([x], [kf.compute((64,), lambda i: x[i] + x[i], name="y")]))
    rows, lanes = schedule.split(*schedule.loops("y"), 16)
    schedule.vectorize(lanes)
    schedule.parallel(rows)
    module, data, out = kf.build(schedule), np.ones(64, "float32"), np.empty(64, "float32")
    print(f"np.add(x, x):       {microseconds(lambda: np.add(data, data)):.2f} µs")
    print(f"module(x):          {microseconds(lambda: module(data, threads=1)):.2f} µs")
    print(f"module(x, out=y):   {microseconds(lambda: module(data, out=out, threads=1)):.2f} µs")
    for threads in (1, module.target.cores, 4 * module.target.cores):
        seconds = module.time(data, threads=threads, seconds=0.5).median
        print(f"parallel loop, {threads} threads, native: {seconds * 1e6:.2f} µs")


if __name__ == "__main__":
    main()
