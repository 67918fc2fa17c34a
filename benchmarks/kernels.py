"""Tune each row, then time the winner and the first candidate in turns with OpenBLAS and onnxruntime.

    pip install '.[benchmarks]'
    python benchmarks/kernels.py                                       # every row, on one thread and on all
    python benchmarks/kernels.py --trials 64 --rows 'matmul 512³' 'matmul 1024³'

Prints a Markdown table for each thread count. Run it on an idle machine.
"""

import os

# A forced OpenBLAS kernel would flatter us. This must be settled before NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import statistics
import sys
import time
from functools import partial

import kernelfarm as kf
import machine_limits
import numpy as np
import onnxruntime
import threadpoolctl
from interleaving import race
from kernelfarm.compiler.reference import evaluate
from peers import OTHER_ROWS, ROWS, Call, Row, Session, aligned


def random_inputs(workload: kf.Workload) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        each.name: aligned(
            random.standard_normal(each.shape, np.float32)
            if each.dtype.is_float
            else random.integers(*each.dtype.limits, each.shape, each.dtype.numpy, endpoint=True)
        )
        for each in workload.inputs
    }


def is_right(call: Call, expected: np.ndarray) -> bool:
    slack = 1e-4 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return bool(np.abs(call() - expected).max() <= slack)


def our_call(
    module: kf.Module, workload: kf.Workload, arrays: dict[str, np.ndarray], like: np.ndarray
) -> Call:
    bound = module.bind(**{each.name: arrays[each.name] for each in workload.inputs if each.constant})
    varying = [arrays[each.name] for each in workload.inputs if not each.constant]
    return partial(bound, *varying, out=aligned(np.empty_like(like)))


def measure(name: str, row: Row, threads: int, trials: int) -> tuple[float, float]:
    """Print a row of the table. Returns the speeds of the winner and the first candidate over the peer's."""
    workload, arrays = row.workload, random_inputs(row.workload)
    (expected,) = evaluate(workload, list(arrays.values()))
    started = time.perf_counter()
    tuned = kf.tune(workload, trials=trials, threads=threads).module
    tuning = time.perf_counter() - started
    first = kf.compile(workload, threads=threads)
    ours = [our_call(module, workload, arrays, expected) for module in (tuned, first)]
    if not all(is_right(call, expected) for call in ours):
        sys.exit(f"{name}: our result is wrong")
    peers = []
    for peer, call in row.peers(arrays, expected, threads):
        if is_right(call, expected):
            peers.append((peer, call))
        else:
            print(f"{name}: left out a setting of {peer} whose result is wrong", file=sys.stderr)
    multiplying, operations = machine_limits.arithmetic(workload.inputs[0].dtype, threads)
    reading = machine_limits.reading(expected.nbytes + sum(each.nbytes for each in arrays.values()), threads)
    best, opening, peak, memory, *others = race([*ours, multiplying, reading, *(call for _, call in peers)])
    rival, (peer, call) = min(zip(others, peers, strict=True), key=lambda pair: pair[0])
    if isinstance(call, Session) and (share := call.conversion_share()):
        peer += f", {share:.0%} in layout conversion"
    bound, limit = max((peak * workload.operations / operations, "multiply-add"), (memory, "memory"))
    print(
        f"| {name} | {best * 1e6:.0f} | {peer} | {rival * 1e6:.0f} | {rival / best:.2f} "
        f"| {rival / opening:.2f} | {bound / best:.0%} of {limit} | {tuning:.1f} |",
        flush=True,
    )
    return rival / best, rival / opening


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count()}))
    parser.add_argument(
        "--rows", nargs="+", default=[""], help="only the rows whose names start with one of these"
    )
    parser.add_argument("--other-shapes", action="store_true", help="a second list of rows, of awkward sizes")
    options = parser.parse_args()
    rows = OTHER_ROWS if options.other_shapes else ROWS
    (blas, *_) = (pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    print(
        f"{kf.Target.parse('native').cpu}, OpenBLAS {blas['version']} ({blas['architecture']} kernel), ",
        end="",
    )
    print(f"onnxruntime {onnxruntime.__version__}, {options.trials} trials")
    for threads in options.threads:
        print(f"\n| threads: {threads} | ours, µs | peer | peer, µs | tuned | first | limit | tuning, s |")
        print("|---|--:|---|--:|--:|--:|---|--:|")
        with threadpoolctl.threadpool_limits(threads, "blas"):
            ratios = [
                measure(name, row, threads, options.trials)
                for name, row in rows.items()
                if name.startswith(tuple(options.rows))
            ]
        for title, average in (("geometric mean", statistics.geometric_mean), ("median", statistics.median)):
            tuned, first = map(average, zip(*ratios, strict=True))
            print(f"| {title} | | | | {tuned:.2f} | {first:.2f} | | |")


if __name__ == "__main__":
    main()
