"""Time chains of stages as one workload, against the plain schedule and the same stages compiled one by one.

    python benchmarks/chains.py
    python benchmarks/chains.py --chains stencils --lengths 20 --threads 2

Nothing is tuned: each kernel is the first choice of kf.compile. Prints a Markdown table. Run it on an idle
machine.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import kernelfarm as kf
import numpy as np
from interleaving import race

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.chains import CHAINS, layers_alone, whole_chain


def aligned(shape: tuple[int, ...]) -> np.ndarray:
    """An array that starts on a cache line, as the intermediates inside a kernel do."""
    memory = np.empty(int(np.prod(shape)) + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: memory.size - 16].reshape(shape)


@cache
def compiled(layer: kf.Workload, threads: int) -> tuple[kf.Module, kf.Workload]:
    """A module and the workload that it was compiled from. Layers that differ only in names share them."""
    return kf.compile(layer, threads=threads), layer


def bound_call(
    module: kf.Module, named: kf.Workload, workload: kf.Workload, source: np.ndarray
) -> tuple[Callable, np.ndarray]:
    """A call on `source` of a module with the inputs of `named`, and the array that the call writes.

    Each weight is drawn from its name in `workload`, so every form of a chain gets the same ones.
    """
    weights = {
        own.name: np.random.default_rng(list(each.name.encode())).standard_normal(each.shape, np.float32)
        * np.float32(np.prod(each.shape[1:]) ** -0.5)
        for own, each in zip(named.inputs[1:], workload.inputs[1:], strict=True)
    }
    result = aligned(workload.outputs[0].shape)
    return partial(module.bind(**weights), source, out=result), result


def measure(name: str, length: int, threads: int, turns: int) -> tuple[float, float]:
    """Print a row of the table. Returns the whole's time over the plain schedule's, and over the layers'."""
    workload = whole_chain(name, length)
    source = aligned(workload.inputs[0].shape)
    source[...] = np.random.default_rng(0).standard_normal(source.shape)
    started = time.perf_counter()
    module = kf.compile(workload, threads=threads)
    compiling = time.perf_counter() - started
    whole, result = bound_call(module, workload, workload, source)
    plain, expected = bound_call(kf.build(kf.Schedule(workload)), workload, workload, source)
    calls, last = [], source
    for layer in layers_alone(name, length):
        call, last = bound_call(*compiled(layer, threads), layer, last)
        calls.append(call)

    def one_by_one() -> None:
        for call in calls:
            call()

    ours, layers, naive = race([whole, one_by_one, plain], turns=turns, turn_seconds=0.004)
    if any(np.abs(each - expected).max() > 1e-3 * np.abs(expected).max() for each in (result, last)):
        sys.exit(f"{length} {name}: the results differ")
    print(
        f"| {name} | {length} | {ours * 1e6:.0f} | {ours / naive:.3f} | {ours / layers:.2f} "
        f"| {compiling:.1f} |",
        flush=True,
    )
    return ours / naive, ours / layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chains", nargs="+", choices=list(CHAINS), default=list(CHAINS))
    parser.add_argument("--lengths", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    print(f"{kf.Target.parse('native').cpu}, threads: {options.threads}\n")
    print("| chain | layers | µs | time over plain | over one by one | compiling, s |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = [
        measure(name, length, options.threads, options.turns)
        for name in options.chains
        for length in options.lengths
    ]
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        plain, layers = map(summary, zip(*ratios, strict=True))
        print(f"| {label} | | | {plain:.3f} | {layers:.2f} | |")


if __name__ == "__main__":
    main()
