"""How tuning throughput grows with the number of devices. Prints a JSON object for each row.

    python benchmarks/lab_throughput.py [--sleep SECONDS ...] [--devices N ...]

The tracker, agents, workers and tuner are real. A device sleeps once for each module that is new to it, and
then checks and times a tiny kernel. So a trial takes a known time, and sixteen fit on a small machine.
"""

import argparse
import asyncio
import json
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelfarm.devices.backends.backend import BoundKernel, DeviceBuffer
from kernelfarm.devices.backends.cpu import CpuBackend
from kernelfarm.runtime.module.module import Module
from kernelfarm.runtime.targets.target import Target

WORKLOAD = ["matmul", "m=96", "n=96", "k=96"]
SETTLE_SECONDS, WINDOW_SECONDS = 4.0, 6.0


class SteadyLaunch:
    """Reports a long time, so that the tuner takes few samples and no candidate wins by luck."""

    def __init__(self, launch: BoundKernel):
        self._launch = launch

    def time(self, calls: int, flush: bool = False) -> float:
        return 0.1 + self._launch.time(1)


class SleepingBackend(CpuBackend):
    def __init__(self, seconds: str):
        self._seconds = float(seconds)
        self._seen: set[bytes] = set()

    @property
    def target(self) -> Target:
        return replace(super().target, emulated=True)

    def launch(
        self, module: Module, inputs: Sequence[DeviceBuffer], outputs: Sequence[DeviceBuffer], threads: int
    ) -> BoundKernel:
        if (code := module.to_bytes(source=False)) not in self._seen:
            self._seen.add(code)
            time.sleep(self._seconds)
        return SteadyLaunch(super().launch(module, inputs, outputs, threads))


def be_agent(address: str, name: str, seconds: str) -> None:
    from kernelfarm.devices import AgentSettings, Hardware, run_agent

    hardware = Hardware(backend="lab_throughput:SleepingBackend", options={"seconds": seconds}, on_host=False)
    asyncio.run(
        run_agent(AgentSettings(tracker=address, key="cpu", name=name, hardware=hardware), asyncio.Event())
    )


def steady_rate(trials: list[tuple[str, float]]) -> float:
    """Trials a second, summed over the devices, leaving out the start of the run."""
    start = trials[0][1] + SETTLE_SECONDS
    rate = 0.0
    for device in {name for name, _ in trials}:
        times = [elapsed for name, elapsed in trials if name == device and elapsed >= start]
        rate += (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0
    return rate


def measure(seconds: float, counts: list[int]) -> None:
    # Workers import this file for its backend, and must not load gRPC.
    from kernelfarm.rpc import connect
    from lab_processes import KERNELFARM, count, finished, processes, wait_until

    with processes() as group, connect(address := group.tracker()[1]) as client:
        single = None
        for devices in sorted(counts):
            for number in range(len(client.status().devices), devices):
                agent = [sys.executable, __file__, "--be-agent", address, f"sleeper{number}", seconds]
                group.start(*agent, PYTHONPATH=str(Path(__file__).parent), TMPDIR=str(group.folder))
            wait_until(lambda wanted=devices: count(client, "idle") == wanted, step=0.2)
            database = group.folder / f"{devices}.db"
            options = ["--trials", 100_000, "--threads", 1, "--db", database, "--json"]
            options += ["--tracker", address, "--key", "cpu"]
            tuner = group.start(*KERNELFARM, "tune", *WORKLOAD, *options)
            wait_until(lambda path=database: finished(path), step=0.2)
            time.sleep(SETTLE_SECONDS + WINDOW_SECONDS)
            rate = steady_rate(finished(database))
            tuner.send_signal(signal.SIGINT)
            summary = json.loads(group.read_line(tuner))
            tuner.wait()
            single = single or rate / devices
            row = {"trials_a_second": round(rate, 2), "share_of_linear": round(rate / devices / single, 2)}
            for activity in ("build", "search"):
                row[f"{activity}_ms"] = round(1e3 * summary["spent_seconds"][activity] / summary["trials"], 1)
            print(json.dumps({"sleep": seconds, "devices": devices, **row}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sleep", type=float, nargs="+", default=[1.0, 0.1], help="for each trial")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--be-agent", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be_agent:
        be_agent(*options.be_agent)
        return
    for seconds in options.sleep:
        measure(seconds, options.devices)


if __name__ == "__main__":
    main()
