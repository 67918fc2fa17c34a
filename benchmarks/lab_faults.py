"""How long a lab takes to notice a killed or frozen peer, and to recover. Prints one JSON object of seconds.

    python benchmarks/lab_faults.py [--outage SECONDS]

Each case has a lab of its own, and all wait at the same time.
"""

import argparse
import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import kernelfarm as kf
from lab_processes import KERNELFARM, count, finished, processes, wait_until

HOLDER = """
import sys, time, kernelfarm as kf
device = kf.connect(sys.argv[1]).lease("cpu")
print("holding", flush=True)
time.sleep(600)
"""


def notice(victim: str, number: signal.Signals) -> float:
    """Until the lease's client is told or, if that is the victim, until the device is free again."""
    with processes() as group:
        tracker, address = group.tracker()
        agent = group.device(address, "board")
        with kf.connect(address) as client:
            wait_until(lambda: count(client, "idle"))
            if victim == "client":
                holder = group.start(sys.executable, "-c", HOLDER, address)
                group.read_line(holder)
                holder.send_signal(number)
                return wait_until(lambda: count(client, "idle"))
            device = client.lease("cpu")
            device.zeros(1, "int8")
            {"agent": agent, "tracker": tracker}[victim].send_signal(number)
            start = time.perf_counter()
            with suppress(kf.DeviceLostError):
                while True:
                    device.zeros(1, "int8")
            return time.perf_counter() - start


def return_after(outage: float) -> dict[str, float]:
    """From a tracker's return until the last of its agents is back, and until a tune records a trial."""
    with processes() as group:
        tracker, address = group.tracker()
        for number in range(3):
            group.device(address, f"board{number}")
        with kf.connect(address) as client:
            wait_until(lambda: count(client, "idle") == 3)
            database = group.folder / "db"
            options = ["--trials", 1000, "--threads", 1, "--db", database, "--tracker", address]
            group.start(*KERNELFARM, "tune", "matmul", *options)
            wait_until(lambda: finished(database))
            tracker.kill()
            time.sleep(outage)
            trials = len(finished(database))
            group.tracker(address)
            start = time.perf_counter()
            wait_until(lambda: len(finished(database)) > trials)
            resumed = time.perf_counter() - start
            wait_until(lambda: len(client.status().devices) == 3)
            return {"tune resumed": resumed, "all agents back": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--outage", type=float, default=180.0)
    outage = parser.parse_args().outage
    with ThreadPoolExecutor(8) as threads:
        recovery, cases = threads.submit(return_after, outage), {}
        for victim in ("agent", "client", "tracker"):
            for verb, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
                time.sleep(5)  # So that starting one lab does not delay another's answer.
                cases[f"{victim} {verb}"] = threads.submit(notice, victim, number)
        seconds = {name: case.result() for name, case in cases.items()} | recovery.result()
    print(json.dumps({name: round(value, 3) for name, value in seconds.items()}, indent=1))


if __name__ == "__main__":
    main()
