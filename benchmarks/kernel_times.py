"""How well the times of a model's kernels, each timed alone as the tuner does it, add up to the model's.

    python benchmarks/make_models.py FOLDER
    python benchmarks/kernel_times.py FOLDER [NAME ...] [--threads 1]

Each kernel has its first choice. The kernels and the whole model are timed in turns. Prints a Markdown table.
Run it on an idle machine.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import kernelfarm as kf
import numpy as np
from interleaving import normalised_medians
from kernelfarm.runtime.cpu.running import CpuInvocation
from kernelfarm.runtime.cpu.streaming import StreamedCalls
from kernelfarm.runtime.module.arguments import aligned_copy, allocate
from kernelfarm.tuner.checking.inputs import VALUE_RANGES, InputGenerator
from kernelfarm.tuner.models.kernels import real_weights, streamed_bytes

Timer = Callable[[int], float]


def invocation(module: kf.Module, inputs: list[np.ndarray], threads: int) -> CpuInvocation:
    (kernel,) = module.kernels
    arrays = list(map(aligned_copy, kernel.inputs, inputs))
    return CpuInvocation(module, arrays, list(map(allocate, kernel.outputs)), threads=threads)


def kernel_timers(model: kf.Model, workload: kf.Workload, threads: int) -> tuple[Timer, Timer]:
    """With warm weights, and with streamed ones."""
    arrays = InputGenerator(workload).realistic(VALUE_RANGES[0]) | real_weights(model._partition, workload)
    module, inputs = kf.compile(workload, threads=threads), [arrays[each] for each in workload.inputs]
    warm = invocation(module, inputs, threads)
    if not any(each.constant for each in workload.inputs):
        return warm.time, warm.time
    return warm.time, StreamedCalls(
        invocation(module, inputs, threads), streamed_bytes(model._partition)
    ).time


def seconds(timer: Timer) -> float:
    timer(1)
    return statistics.median(timer(1) for _ in range(3))


def measure(path: Path, threads: int, rounds: int) -> None:
    inputs = dict(np.load(path.with_suffix(".npz")))
    # A strict model takes no variants, so its kernels are those of its partition.
    model = kf.Model.from_onnx(path, sizes={name: array.shape for name, array in inputs.items()}).strict()
    whole = invocation(
        kf.compile(model, threads=threads), [inputs[each.name] for each in model.inputs], threads
    )
    uses = model._partition.workloads
    warm, streamed = zip(*(kernel_timers(model, workload, threads) for workload in uses), strict=True)

    def total(timers: tuple[Timer, ...]) -> float:
        return sum(count * seconds(timer) for timer, count in zip(timers, uses.values(), strict=True))

    own, *sums = normalised_medians(
        [[seconds(whole.time), total(warm), total(streamed)] for _ in range(rounds)]
    )
    shares = " | ".join(f"{each / own:.2f}" for each in sums)
    megabytes = streamed_bytes(model._partition) / 1e6
    print(f"| {path.stem} | {megabytes:.0f} | {own * 1e3:.1f} | {shares} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="by default, every model in the folder")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    named = [options.folder / f"{name}.onnx" for name in options.names]
    print("| model | weights, MB | ms | sum of warm kernels, over that | sum of streamed kernels |")
    print("|---|--:|--:|--:|--:|")
    for path in named or sorted(options.folder.glob("*.onnx")):
        measure(path, options.threads, options.rounds)


if __name__ == "__main__":
    main()
