"""Tune the same workloads with kernelfarm and with TVM's MetaSchedule, on one thread, seed by seed.

    python benchmarks/tuning_speed.py --tvm-python PATH

PATH is the interpreter of an environment set up as tvm_peer.py says. Each of TVM's runs takes minutes and
prints a line; the medians follow.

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
# With TVM's defaults, 128 trials end before its cost model is first used.
TVM_SETTINGS = {"TVM, defaults": [], "TVM, cost model": ["--batch", 32, "--warmup", 32]}


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def run_tvm(python: str, name: str, seed: int, setting: str) -> dict:
    options = ["--workload", name, "--seed", seed, *TVM_SETTINGS[setting]]
    run = json.loads(output_of(python, tvm_peer.__file__, "tune", *options))
    if not run["correct"]:
        sys.exit("TVM's best kernel is wrong")
    rates = [trial.get("gflops", 0) for trial in run["trials"]]
    close = next(number for number, rate in enumerate(rates, start=1) if rate >= CLOSE * max(rates))
    return {
        "rate": run["trials_run"] / (run["startup_s"] + run["wall_s"]),
        "running_rate": run["trials_per_s"],
        "speed": run["best_remeasured_gflops"]["median"] / run["library"]["gflops"]["median"],
        "reached": run["startup_s"]
        + next(each["at_s"] for each in run["batches"] if each["trials"] >= close),
        "startup": run["startup_s"],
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


def summarise(name: str, runs: dict[str, list[dict]]) -> None:
    """Each row's ratio is to whichever of TVM's settings is best in that row."""

    def medians(key: str) -> list[float]:
        return [statistics.median(run[key] for run in side) for side in runs.values()]

    print(f"\n| {name} | {' | '.join(runs)} | ratio |\n|---|{'--:|' * (len(runs) + 1)}")
    for title, key in (
        ("trials a second, with start-up", "rate"),
        ("trials a second, without", "running_rate"),
        ("best kernel, over the library's speed", "speed"),
    ):
        ours, *theirs = medians(key)
        cells = " | ".join(f"{each:.2f}" for each in (ours, *theirs))
        print(f"| {title} | {cells} | {ours / max(theirs):.2f} |")
    best = max(TVM_SETTINGS, key=lambda setting: statistics.median(run["speed"] for run in runs[setting]))
    goal = CLOSE * max(medians("speed")[1:])
    ours = statistics.median(
        next((seconds for seconds, speed in run["progress"] if speed >= goal), float("inf"))
        for run in runs["kernelfarm"]
    )
    theirs = statistics.median(run["reached"] for run in runs[best])
    cells = " | ".join(f"{theirs:.0f}" if setting == best else "" for setting in TVM_SETTINGS)
    title = "seconds to within 2% of TVM's best, with start-up"
    print(f"| {title} | {ours:.1f} | {cells} | 1/{theirs / ours:.0f} |\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tvm-python", required=True)
    parser.add_argument(
        "--workloads", nargs="+", default=sorted(tvm_peer.WORKLOADS), choices=tvm_peer.WORKLOADS
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    for name in options.workloads:
        runs: dict[str, list[dict]] = {side: [] for side in ("kernelfarm", *TVM_SETTINGS)}
        for seed in options.seeds:
            for side, done in runs.items():
                is_tvm = side in TVM_SETTINGS
                done.append(run_tvm(options.tvm_python, name, seed, side) if is_tvm else run_ours(name, seed))
                print(name, side, seed, json.dumps(done[-1]), flush=True)
        summarise(name, runs)


if __name__ == "__main__":
    main()
