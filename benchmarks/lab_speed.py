"""Lease latency and transfer rates over loopback, beside TVM's RPC in the same run. Needs Linux.

    python benchmarks/lab_speed.py --tvm-python PYTHON

PYTHON is an interpreter with TVM: tvm_peer.py says what to install. kernelfarm is measured before and after
TVM, and the two sets of samples are pooled. Prints one JSON object.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import kernelfarm as kf
import numpy as np
from kernelfarm.rpc import Client
from kernelfarm.tracker.founding import found_lab
from kernelfarm.tracker.keyring import Role
from lab_processes import peak_megabytes, processes

Samples = defaultdict[str, list[float]]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure_leases(client: Client, samples: Samples) -> None:
    """Until a fresh worker has answered. Back to back, ending the previous lease counts too, as for TVM."""
    for name, pause in (("lease_idle_ms", 0.1), ("lease_back_to_back_ms", 0.0)):
        for _ in range(50):
            time.sleep(pause)
            start = time.perf_counter()
            with client.lease("cpu") as device:
                device.zeros(1, "int32")
                samples[name].append(1e3 * (time.perf_counter() - start))
    with client.lease("cpu") as device:
        samples["call_ms"] += [1e3 * seconds(lambda: device.zeros(1, "int32")) for _ in range(500)]


def measure_transfers(client: Client, mebibytes: int, repeats: int, suffix: str, samples: Samples) -> None:
    data = np.random.default_rng(0).random(mebibytes << 18, dtype=np.float32)
    with client.lease("cpu") as device:
        for _ in range(repeats):
            start = time.perf_counter()
            tensor = device.upload(data)
            middle = time.perf_counter()
            back = tensor.download()
            end = time.perf_counter()
            assert np.array_equal(back, data)
            samples[f"upload_{suffix}"].append(data.nbytes / 1e6 / (middle - start))
            samples[f"download_{suffix}"].append(data.nbytes / 1e6 / (end - middle))
            del tensor, back


def measure_kernelfarm(samples: Samples) -> None:
    with processes() as group:
        tracker, address = group.tracker()
        agent = group.device(address, "plain")
        with kf.connect(address) as client:
            client.lease("cpu").close()
            measure_leases(client, samples)
            measure_transfers(client, 64, 5, "MBps", samples)
            measure_transfers(client, 1024, 1, "1GiB_MBps", samples)
        samples["tracker_peak_MB"].append(peak_megabytes(tracker))
        samples["agent_peak_MB"].append(peak_megabytes(agent))
    with processes() as group:
        files = found_lab(group.folder / "lab", "127.0.0.1:1")
        _, address = group.tracker("127.0.0.1:0", "--lab", group.folder / "lab")
        group.device(address, "secure", "--credentials", files[Role.DEVICE])
        with kf.connect(address, credentials=files[Role.CLIENT]) as client:
            measure_transfers(client, 64, 5, "tls_MBps", samples)


def measure_tvm(python: str) -> dict[str, float]:
    command = [python, str(Path(__file__).with_name("tvm_peer.py")), "rpc"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {
        "lease_idle_ms": report["session_idle_ms"]["median"],
        "lease_back_to_back_ms": report["session_back_to_back_ms"]["median"],
        "call_ms": report["noop_native_us"]["median"] / 1e3,
        "upload_MBps": report["tensor_upload_64MiB_MBps"]["median"],
        "download_MBps": report["tensor_download_64MiB_MBps"]["median"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tvm-python", help="leave it out to measure kernelfarm alone")
    python = parser.parse_args().tvm_python
    samples: Samples = defaultdict(list)
    measure_kernelfarm(samples)
    tvm = {}
    if python:
        tvm = measure_tvm(python)
        measure_kernelfarm(samples)
    ours = {name: round(statistics.median(values), 2) for name, values in samples.items()}
    peers = {name: tvm.get(name.replace("_tls", "")) for name in ours}
    ratios = {name: round(ours[name] / peer, 3) for name, peer in peers.items() if peer}
    print(json.dumps({"kernelfarm": ours, "tvm": tvm, "ratio": ratios}, indent=1))


if __name__ == "__main__":
    main()
