"""How often a tuning run picks the faster of two kernels that are 3% apart.

    python benchmarks/ranking.py [--runs N] [--noisy]

Both candidates call the same compiled matmul, one 33 times and the other 34, so the truth is known. Each run
is a whole `kf.tune` of the two, through a tracker and a device, and they take turns at coming first. With
--noisy, another process computes in bursts on the measured core itself.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from dataclasses import replace

import kernelfarm as kf
from kernelfarm.runtime.llvm import compile_object
from kernelfarm.tuner.farm.embedded_lab import EmbeddedLab
from kernelfarm.tuner.units import duration

FEWER, MORE = 33, 34
SIZES = (48, 160, 304)

NOISE = """
import os, random, sys, time
os.sched_setaffinity(0, {int(sys.argv[1])})
parent = os.getppid()
while os.getppid() == parent:
    end = time.monotonic() + random.uniform(0, 0.03)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0, 0.06))
"""


def tiled(workload):
    schedule = kf.Schedule(workload)
    i, j, k = schedule.loops("C")
    (rows, row), (columns, column) = schedule.split(i, 4), schedule.split(j, 16)
    schedule.reorder(columns, rows, k, row, column)
    schedule.accumulate_at(rows)
    schedule.unroll(row)
    schedule.vectorize(column)
    return schedule


def repeated(module, times):
    [kernel] = module.kernels
    parameters = "ptr %arguments, ptr %shapes, ptr %context"
    calls = f"call i32 @{kernel.symbol}({parameters}) noinline\n" * times
    ir = f"{module.source()}\ndefine i32 @repeated({parameters}) {{\n{calls}ret i32 0\n}}"
    return kf.Module(
        module.target, (replace(kernel, symbol="repeated"),), compile_object(ir, module.target), ir
    )


class PairBuilder:
    """A Builder whose two candidates are given."""

    def __init__(self, modules):
        self._modules = modules

    def build(self, inputs):
        choices = (job.schedule.trace.decisions.get("which", 0) for job in inputs)
        return [kf.BuildResult(self._modules[which]) for which in choices]


def either(schedule):
    schedule.annotate("C", "which", schedule.sample_choice([0, 1], name="which"))


def rank(address, size, runs):
    workload = kf.ops.matmul(size, size, size)
    module = kf.build(tiled(workload))
    faster, slower = repeated(module, FEWER), repeated(module, MORE)
    right = 0
    for run in range(runs):
        pair = PairBuilder([faster, slower] if run % 2 else [slower, faster])
        result = kf.tune(workload, space=either, builder=pair, tracker=address, threads=1)
        assert result.trials == 2 and not result.failures
        right += result.module is faster
    print(f"kernels of {duration(result.best_seconds)}: right in {right} of {runs} runs", flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="for each size of kernel")
    parser.add_argument("--noisy", action="store_true")
    options = parser.parse_args()
    core = max(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(contextlib.closing(EmbeddedLab(frozenset({core})))).wait_for_address()
        with kf.connect(address) as client:
            client.lease("local").close()
        if options.noisy:
            stack.callback(subprocess.Popen([sys.executable, "-c", NOISE, str(core)]).kill)
        right = sum(rank(address, size, options.runs) for size in SIZES)
    print(f"in all: {right / (options.runs * len(SIZES)):.1%} (target: 99%)")


if __name__ == "__main__":
    main()
