"""Race whole models against onnxruntime and OpenVINO, with the outputs checked.

    pip install --constraint constraints.txt '.[benchmarks]'
    python benchmarks/make_models.py FOLDER
    .ci/loopback-only python benchmarks/models.py FOLDER [NAME ...] [--threads 1 2] [--tune SECONDS]

Prints a Markdown table for each thread count, and then one of costs. Run it on an idle machine. Importing
OpenVINO starts its telemetry, so this runs only where there is no network.
"""

import argparse
import contextlib
import functools
import os
import socket
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import kernelfarm as kf
import model_runners
import numpy as np
import onnx
from interleaving import normalised_medians
from model_runners import Inputs, Runner

# The most that a float model's outputs may differ from onnxruntime's, as a share of the largest value.
TOLERANCE = 1e-4
QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear"}


@dataclass(frozen=True)
class Outcome:
    is_float: bool
    speed: float
    costs: str


def describe(path: Path, inputs: Inputs) -> tuple[dict[str, int], bool]:
    """The size of each symbolic dimension, and whether the model computes in floats throughout."""
    graph = onnx.load(path).graph
    sizes = {
        dimension.dim_param: size
        for given in graph.input
        if given.name in inputs
        for dimension, size in zip(given.type.tensor_type.shape.dim, inputs[given.name].shape, strict=True)
        if dimension.dim_param
    }
    return sizes, QUANTISERS.isdisjoint(node.op_type for node in graph.node)


def compile_model(path: Path, inputs: Inputs, threads: int, tune: float | None, saved: Path) -> tuple:
    """Save the module. Returns the seconds from the file to the module, its plan, and its inputs in order."""
    started = time.perf_counter()
    model = kf.Model.from_onnx(path, sizes={name: array.shape for name, array in inputs.items()})
    if tune:
        module = kf.tune(model, time_limit=tune, threads=threads, inputs=inputs).module
    else:
        module = kf.compile(model, threads=threads)
    seconds = time.perf_counter() - started
    module.save(saved)
    return seconds, module.plan, {each.name: inputs[each.name] for each in model.inputs}


def error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    assert [each.shape for each in outputs] == [each.shape for each in expected]
    return float(np.max([abs(a - b).max() / abs(b).max() for a, b in zip(outputs, expected, strict=True)]))


def measure(path: Path, threads: int, options: argparse.Namespace) -> Outcome:
    """Print a row of the table."""
    inputs = dict(np.load(path.with_suffix(".npz")))
    sizes, is_float = describe(path, inputs)
    onnxruntime = functools.partial(model_runners.onnxruntime, sizes=sizes)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        saved = Path(folder, "model.kfm")
        seconds, plan, inputs = compile_model(path, inputs, threads, options.tune, saved)
        contenders = [(model_runners.kernelfarm, saved), (onnxruntime, path), (model_runners.openvino, path)]
        runners = [
            stack.enter_context(contextlib.closing(Runner(*each, inputs, threads))) for each in contenders
        ]
        ours, first_peer, _ = runners
        # Each optimised int8 kernel rounds in its own way, so those are held to the file's own arithmetic.
        expected = first_peer.outputs if is_float else onnxruntime(str(path), inputs, 1, optimised=False)()()
        errors = [error(runner.outputs, expected) for runner in runners]
        if is_float and not errors[0] <= TOLERANCE:
            sys.exit(f"{path.stem}: our outputs differ from onnxruntime's by {errors[0]:.1e}")
        rounds = [[runner.turn(options.seconds) for runner in runners] for _ in range(options.rounds)]
    times = normalised_medians(rounds)
    speed = min(times[1:]) / times[0]
    milliseconds = " | ".join(f"{each * 1e3:.1f}" for each in times)
    shown = f"{errors[0]:.0e}" if is_float else ", ".join(f"{each:.1%}" for each in errors)
    print(f"| {path.stem} | {milliseconds} | {speed:.2f} | {shown} |", flush=True)
    planned = sum(pool.bytes for pool in plan.pools)
    costs = (
        f"| {path.stem} | {len(plan.steps)} | {len({step.kernel for step in plan.steps})} | {seconds:.1f} "
        f"| {ours.load_seconds:.2f}, {first_peer.load_seconds:.2f} "
        f"| {ours.megabytes}, {first_peer.megabytes} | {planned / plan.peak_bytes:.2f} |"
    )
    return Outcome(is_float, speed, costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="by default, every model in the folder")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count()}))
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="by default, nothing is tuned")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.15, help="of calls, for a contender in a round")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run this under .ci/loopback-only: OpenVINO must have no network")
    paths = [options.folder / f"{name}.onnx" for name in options.names] or sorted(
        options.folder.glob("*.onnx")
    )
    for threads in options.threads:
        print(f"\n| threads: {threads} | ours, ms | onnxruntime | OpenVINO | speed | error |")
        print("|---|--:|--:|--:|--:|--:|")
        outcomes = [measure(path, threads, options) for path in paths]
        speeds = [outcome.speed for outcome in outcomes if outcome.is_float]
        for title, average in (("geometric mean", statistics.geometric_mean), ("median", statistics.median)):
            if speeds:
                print(f"| {title}, float models | | | | {average(speeds):.2f} | |")
        print("\n| | steps | kernels | compiling, s | loading, s: ours, onnxruntime | memory, MB | plan |")
        print("|---|--:|--:|--:|--:|--:|--:|", *(outcome.costs for outcome in outcomes), sep="\n")


if __name__ == "__main__":
    main()
