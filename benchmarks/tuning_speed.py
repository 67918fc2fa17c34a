"""Tune the same workloads with kernelfarm and with TVM's MetaSchedule, on one thread, seed by seed.

    python benchmarks/tuning_speed.py --tvm-python PATH

PATH is the interpreter of an environment set up as tvm_peer.py says, with its bytecode compiled: TVM's
builders start afresh for every batch. Each pair of runs takes minutes and prints a line; the medians follow.

Kernels from the two tuners are compared through a library kernel that is timed in turns with each.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tvm_peer  # isort: skip (it sets OpenBLAS up, so it must come before NumPy)
import kernelfarm as kf
import numpy as np
from interleaving import race
from peers import aligned

TRIALS, CLOSE = 128, 0.98


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def run_tvm(python: str, name: str, seed: int) -> dict:
    """Its clock starts after its imports and its servers, so its start-up is not held against it."""
    run = json.loads(output_of(python, tvm_peer.__file__, "tune", "--workload", name, "--seed", seed))
    if not run["correct"]:
        sys.exit("TVM's best kernel is wrong")
    rates = [trial.get("gflops", 0) for trial in run["trials"]]
    close = next(number for number, rate in enumerate(rates, start=1) if rate >= CLOSE * max(rates))
    return {
        "rate": run["trials_per_s"],
        "seconds": run["wall_s"],
        "speed": run["best_remeasured_gflops"]["median"] / run["library"]["gflops"]["median"],
        "reached": next(batch["at_s"] for batch in run["batches"] if batch["trials"] >= close),
        "failed": run["trials_failed"],
        "foreign": run["foreign_cpu_cores"],
    }


def run_ours(name: str, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command, database = [sys.executable, "-m", "kernelfarm"], ["--db", Path(folder, "tuning.db")]
        options = ["--trials", TRIALS, "--threads", 1, "--seed", seed, "--json"]
        started = time.perf_counter()
        summary = json.loads(output_of(*command, "tune", name, *options, *database))
        seconds = time.perf_counter() - started
        records = [json.loads(line) for line in output_of(*command, "export", *database).splitlines()]
    # A record's clock starts with the tuner, so the interpreter's start and exit are added to it.
    outside = seconds - summary["wall_seconds"]
    records = sorted(
        (record for record in records if record["seconds"]), key=lambda record: record["elapsed"]
    )
    winner = min(records, key=lambda record: record["seconds"])
    leaders = [records[0]]
    for record in records:
        if record["seconds"] < leaders[-1]["seconds"]:
            leaders.append(record)
    speeds = speeds_over_library(name, [*leaders, winner])
    return {
        "rate": summary["trials"] / seconds,
        "running_rate": (summary["trials"] - 1) / (summary["wall_seconds"] - summary["first_result_seconds"]),
        "seconds": seconds,
        "speed": speeds[-1],
        "progress": [
            (record["elapsed"] + outside, speed) for record, speed in zip(leaders, speeds, strict=False)
        ],
    }


def speeds_over_library(name: str, records: list[dict]) -> list[float]:
    workload, random = getattr(kf.ops, name)(), np.random.default_rng(0)
    a, b = (aligned(random.standard_normal(each.shape, np.float32)) for each in workload.inputs)
    _, library = tvm_peer.library_kernel(name, a, b)
    result, calls = aligned(library()), []
    for record in records:
        module = kf.build(kf.Trace.from_json(json.dumps(record["trace"])).apply(workload), threads=1)
        bound = module.bind(**{each.name: b for each in workload.inputs if each.constant})
        arguments = [a] if workload.inputs[1].constant else [a, b]
        np.testing.assert_allclose(bound(*arguments), library(), rtol=1e-3, atol=1e-3)
        calls.append(lambda bound=bound, arguments=arguments: bound(*arguments, out=result))
    reference, *seconds = race([library, *calls], turns=9)
    return [reference / each for each in seconds]


def summarise(name: str, pairs: list[tuple[dict, dict]]) -> None:
    def median(side: int, key: str) -> float:
        return statistics.median(pair[side][key] for pair in pairs)

    goal = CLOSE * median(1, "speed")
    reached = statistics.median(
        next((seconds for seconds, speed in ours["progress"] if speed >= goal), float("inf"))
        for ours, _ in pairs
    )
    print(f"\n| {name} | kernelfarm | TVM | ratio |\n|---|--:|--:|--:|")
    for title, ours, theirs in (
        ("trials a second, with start-up", median(0, "rate"), median(1, "rate")),
        ("trials a second, without", median(0, "running_rate"), median(1, "rate")),
        ("best kernel, over the library's speed", median(0, "speed"), median(1, "speed")),
    ):
        print(f"| {title} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")
    theirs = median(1, "reached")
    print(
        f"| seconds to within 2% of TVM's best | {reached:.1f} | {theirs:.0f} | 1/{theirs / reached:.0f} |\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tvm-python", required=True)
    parser.add_argument(
        "--workloads", nargs="+", default=sorted(tvm_peer.WORKLOADS), choices=tvm_peer.WORKLOADS
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    for name in options.workloads:
        pairs = []
        for seed in options.seeds:
            pairs.append((run_ours(name, seed), run_tvm(options.tvm_python, name, seed)))
            print(name, seed, json.dumps(pairs[-1]), flush=True)
        summarise(name, pairs)


if __name__ == "__main__":
    main()
