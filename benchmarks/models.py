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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import kernelfarm as kf
import machine_limits
import model_runners
import numpy as np
import onnx
from interleaving import normalised_medians, race
from kernelfarm.runtime.module.plan import ModulePlan
from model_runners import Inputs, Runner

# The most that a float model's outputs may differ from onnxruntime's, as a share of the largest value.
TOLERANCE = 1e-4
QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
# Where 8-bit products can saturate, a setting counts if its error is within this factor of the exact one's.
NEARLY_EXACT = 1.5
PEERS = ("onnxruntime", "OpenVINO")


@dataclass(frozen=True)
class File:
    path: Path
    inputs: Inputs
    #: Of each symbolic dimension.
    sizes: dict[str, int]
    #: "float32", "int8" or "4-bit".
    kind: str

    @staticmethod
    def at(path: Path) -> "File":
        graph, inputs = onnx.load(path).graph, dict(np.load(path.with_suffix(".npz")))
        sizes = {
            dimension.dim_param: size
            for given in graph.input
            if given.name in inputs
            for dimension, size in zip(
                given.type.tensor_type.shape.dim, inputs[given.name].shape, strict=True
            )
            if dimension.dim_param
        }
        operators = {node.op_type for node in graph.node}
        kind = "4-bit" if "MatMulNBits" in operators else "int8" if operators & QUANTISERS else "float32"
        return File(path, inputs, sizes, kind)

    def peers(self) -> dict[str, Callable[..., model_runners.Loader]]:
        """Each peer's default, and for a quantised file its other setting."""
        onnxruntime = functools.partial(model_runners.onnxruntime, sizes=self.sizes)
        peers = {"onnxruntime": onnxruntime, "OpenVINO": model_runners.openvino}
        if self.kind == "int8":
            peers["onnxruntime, exact"] = functools.partial(onnxruntime, exact=True)
        if self.kind == "4-bit":
            peers["OpenVINO, 8-bit activations"] = functools.partial(model_runners.openvino, group=32)
        return peers


@dataclass(frozen=True)
class Outcome:
    tuned: float | None
    untuned: float
    costs: str


def error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    assert [each.shape for each in outputs] == [each.shape for each in expected]
    return float(np.max([abs(a - b).max() / abs(b).max() for a, b in zip(outputs, expected, strict=True)]))


def saturates(peer: str, errors: dict[str, float]) -> bool:
    """Without VNNI, x86's fastest 8-bit multiplication clips its sums of pairs."""
    target = kf.Target.parse("native")
    can_saturate = target.architecture == "x86_64" and not (target.has("avx512vnni") or target.has("avxvnni"))
    return can_saturate and errors[peer] > NEARLY_EXACT * errors.get("onnxruntime, exact", np.inf)


def limit(file: File, model: kf.Model, plan: ModulePlan, threads: int) -> tuple[float, str]:
    """The time of the model's multiply-adds on the vector units, or of one pass over its weights."""
    multiplying, operations = machine_limits.arithmetic(
        "float32" if file.kind == "float32" else "int8", threads
    )
    weights = min(plan.weight_bytes, sum(step.bytes_read for step in plan.steps))
    peak, memory = race([multiplying, machine_limits.reading(weights, threads)], turns=3)
    return max((peak * model.operations / operations, "multiply-add"), (memory, "memory"))


def measure(file: File, threads: int, options: argparse.Namespace) -> Outcome:
    """Print a row of the table."""
    started = time.perf_counter()
    model = kf.Model.from_onnx(file.path, sizes={name: array.shape for name, array in file.inputs.items()})
    modules = {"untuned": kf.compile(model, threads=threads)}
    compiling, plan = time.perf_counter() - started, modules["untuned"].plan
    if options.tune:
        modules["tuned"] = kf.tune(model, time_limit=options.tune, threads=threads, inputs=file.inputs).module
    inputs, peers = {each.name: file.inputs[each.name] for each in model.inputs}, file.peers()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contenders = {name: (peer, file.path) for name, peer in peers.items()}
        for name, module in modules.items():
            module.save(saved := Path(folder, f"{name}.kfm"))
            contenders[name] = model_runners.kernelfarm, saved
        runners = {
            name: stack.enter_context(contextlib.closing(Runner(*each, inputs, threads)))
            for name, each in contenders.items()
        }
        expected = runners["onnxruntime"].outputs
        if file.kind != "float32":
            # Each optimised kernel rounds in its own way, so all are held to the file's own arithmetic.
            expected = peers["onnxruntime"](str(file.path), inputs, 1, optimised=False)()()
        errors = {name: error(runner.outputs, expected) for name, runner in runners.items()}
        if file.kind == "float32" and not (worst := max(errors[name] for name in modules)) <= TOLERANCE:
            sys.exit(f"{file.path.stem}: our outputs differ from onnxruntime's by {worst:.1e}")
        rounds = [
            [runner.turn(options.seconds) for runner in runners.values()] for _ in range(options.rounds)
        ]
    times = dict(zip(runners, normalised_medians(rounds), strict=True))
    rival = min(times[name] for name in peers if not saturates(name, errors))
    ours, (bound, resource) = [*modules][-1], limit(file, model, plan, threads)

    def settings(peer: str, values: dict[str, float], form: Callable[[float], str]) -> str:
        return ", ".join(form(values[name]) for name in peers if name.startswith(peer))

    shown = f"{errors[ours]:.0e}"
    if file.kind != "float32":
        shown = "; ".join(
            [f"{errors[ours]:.1%}", *(settings(peer, errors, "{:.1%}".format) for peer in PEERS)]
        )
    cells = [
        f"{times[ours] * 1e3:.1f}",
        *(settings(peer, times, lambda each: f"{each * 1e3:.1f}") for peer in PEERS),
    ]
    cells += [f"{rival / times[name]:.2f}" if name in times else "" for name in ("tuned", "untuned")]
    print(
        f"| {file.path.stem} | {' | '.join(cells)} | {bound / times[ours]:.0%} of {resource} | {shown} |",
        flush=True,
    )
    own, peer = runners["untuned"], runners["onnxruntime"]
    costs = (
        f"| {file.path.stem} | {len(plan.steps)} | {len({step.kernel for step in plan.steps})} "
        f"| {compiling:.1f} | {own.load_seconds:.2f}, {peer.load_seconds:.2f} "
        f"| {own.megabytes}, {peer.megabytes} "
        f"| {sum(pool.bytes for pool in plan.pools) / plan.peak_bytes:.2f} |"
    )
    return Outcome(rival / times["tuned"] if options.tune else None, rival / times["untuned"], costs)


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
        print(
            f"\n| threads: {threads} | ours, ms | onnxruntime | OpenVINO | tuned | untuned | limit | error |"
        )
        print("|---|--:|--:|--:|--:|--:|---|--:|")
        outcomes = [measure(File.at(path), threads, options) for path in paths]
        for title, average in (("geometric mean", statistics.geometric_mean), ("median", statistics.median)):
            tuned = f"{average([each.tuned for each in outcomes]):.2f}" if options.tune else ""
            print(f"| {title} | | | | {tuned} | {average([each.untuned for each in outcomes]):.2f} | | |")
        print("\n| | steps | kernels | compiling, s | loading, s: ours, onnxruntime | memory, MB | plan |")
        print("|---|--:|--:|--:|--:|--:|--:|", *(outcome.costs for outcome in outcomes), sep="\n", flush=True)


if __name__ == "__main__":
    main()
