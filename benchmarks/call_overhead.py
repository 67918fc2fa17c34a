"""What a call costs besides its arithmetic: from Python, and in the thread pool.

usage: python benchmarks/call_overhead.py
"""

import importlib.util
import statistics
import time
import timeit

import kernelfarm as kf
import numpy as np
from kernelfarm.runtime.cpu.running import CpuInvocation

CALLS = [
    "np.add(x, w, out=y)",
    "module(x, w, out=y)",
    "bound(x, out=y)",
    "module(x, w)",
    "module(x, w=w, out=y)",
]
TENSOR_CALLS = ["torch.add(x, w, out=y)", "module(x, w, out=y)", "module(x, w)", "layer(x, w)"]
PAUSES = {"back to back": 0, "100 µs apart": 100e-6, "1 ms apart": 1e-3}


def addition(*, parallel):
    x, w = kf.placeholder((64,), "float32", name="x"), kf.placeholder((64,), "float32", name="w")
    schedule = kf.Schedule(kf.Workload([x, w], [kf.compute((64,), lambda i: x[i] + w[i], name="y")]))
    rows, lanes = schedule.split(*schedule.loops("y"), 8)
    schedule.vectorize(lanes)
    if parallel:
        schedule.parallel(rows)
    return kf.build(schedule)


def after_pause(invocation, pause):
    deadline = time.perf_counter() + pause
    while time.perf_counter() < deadline:  # Sleeping would add the time that this core takes to wake.
        pass
    return invocation.time(1)


def time_calls(calls, names):
    for call in calls:
        seconds = min(timeit.repeat(call, globals=names, number=5000, repeat=9)) / 5000
        print(f"{call:24}{seconds * 1e6:.2f} µs")


def with_tensors():
    import torch

    print("with PyTorch's tensors:")
    module = addition(parallel=False)
    names = {"torch": torch, "module": module, "layer": module.to_torch()}
    time_calls(TENSOR_CALLS, names | {name: torch.ones(64) for name in "xwy"})


def main():
    x, w, y = np.ones((3, 64), "float32")
    module = addition(parallel=False)
    names = {"np": np, "module": module, "bound": module.bind(w=w), "x": x, "w": w, "y": y}
    time_calls(CALLS, names)
    module = addition(parallel=True)
    for threads in (2, 8):
        invocation = CpuInvocation(module, [x, w], [y], threads=threads)
        for name, pause in PAUSES.items():
            seconds = statistics.median(after_pause(invocation, pause) for _ in range(500))
            print(f"parallel loop on {threads} threads, {name}: {seconds * 1e6:.2f} µs")
    if importlib.util.find_spec("torch"):
        with_tensors()


if __name__ == "__main__":
    main()
