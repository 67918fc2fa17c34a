"""A long tune while its lab is killed, frozen and cut off at random. Exits with 1 if anything went wrong.

    python benchmarks/lab_chaos.py [--trials 1000] [--seed 0]

The tracker, five devices, four Ray nodes and a laptop each get a network namespace, and the lab uses TLS and
tokens. One device is sick: its cache is too small for any trial. One Ray node is killed and one is cut off,
and neither comes back. A second tune, from the laptop, and three more clients compete with the first.
Afterwards it checks that

- both tunes succeeded, the database holds every trial once, and none failed;
- the sick device was set aside;
- by the tracker's log, no device had two leases at once;
- by those three clients' own clocks too, and that each always read back its own data;
- every device returned by itself.
"""

import argparse
import itertools
import json
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

import kernelfarm as kf
import psutil
from kernelfarm.rpc import Client
from kernelfarm.tracker.founding import found_lab
from kernelfarm.tracker.keyring import Role
from kernelfarm.tuner.farm.ray.actors import private_environment
from lab_network import NetworkHost, inside, isolate
from lab_processes import KERNELFARM, Processes, count, finished, processes, wait_until

HEALTHY_DEVICES, RIVALS = 4, 3
DEVICES = HEALTHY_DEVICES + 1
RAY_CLIENT_PORT = 10001
WORKLOAD = ["matmul", "m=256", "n=256", "k=256"]
LIMIT_SECONDS = 1200
# Outages fall on both sides of the time that a keepalive takes to run out.
OUTAGE_SECONDS = (0.5, 15.0)
GAP_SECONDS = (0.5, 3.0)

Intervals = defaultdict[str, list[tuple[float, float]]]


class Server:
    """A tracker or an agent, on a machine of its own."""

    def __init__(self, machine: NetworkHost, start: Callable[[], subprocess.Popen[str]]):
        self.machine, self.start, self.process = machine, start, start()
        self.deaths: list[float] = []

    def kill(self, seconds: float) -> None:
        self.process.kill()
        self.process.wait()
        self.deaths.append(time.time())
        time.sleep(seconds / 3)
        self.process = self.start()

    def freeze(self, seconds: float) -> None:
        freeze(psutil.Process(self.process.pid), seconds)

    def partition(self, seconds: float) -> None:
        partition(self.machine, seconds)


def freeze(process: psutil.Process, seconds: float) -> None:
    process.suspend()
    time.sleep(seconds)
    with suppress(psutil.NoSuchProcess):
        process.resume()


def partition(machine: NetworkHost, seconds: float) -> None:
    machine.cut_off()
    time.sleep(seconds)
    machine.reconnect()


class Chaos:
    """Every process that this can see is one of the run's own: it has a process namespace to itself."""

    def __init__(self, tracker: Server, agents: list[Server], ray_node: NetworkHost, seed: int):
        self._tracker, self._agents, self._ray_node = tracker, agents, ray_node
        self._random = random.Random(seed)
        self._troubled: set[object] = set()
        self.faults: Counter[str] = Counter()

    def run(self, over: threading.Event) -> None:
        """Deal the kinds of fault like cards, so that even a short run meets them all."""
        kinds = [
            *itertools.product(["agent", "agent", "tracker", "Ray worker"], ["kill", "freeze", "partition"]),
            *itertools.product(["worker", "worker"], ["kill", "freeze"]),
        ]
        deck: list[tuple[str, str]] = []
        with ThreadPoolExecutor(len(kinds)) as threads:
            faults = []
            while not over.wait(self._random.uniform(*GAP_SECONDS)):
                deck = deck or self._random.sample(kinds, len(kinds))
                role, verb = deck.pop()
                if victims := [
                    victim for victim in self._victims(role, verb) if victim not in self._troubled
                ]:
                    self._troubled.add(victim := self._random.choice(victims))
                    faults.append(
                        threads.submit(self._harm, role, verb, victim, self._random.uniform(*OUTAGE_SECONDS))
                    )
                else:
                    deck.insert(0, (role, verb))
            for fault in faults:
                fault.result()

    def _victims(self, role: str, verb: str) -> list[Server | NetworkHost | psutil.Process]:
        if role in ("agent", "tracker"):
            return [*self._agents] if role == "agent" else [self._tracker]
        if verb == "partition":
            return [self._ray_node]
        everyone = list(psutil.process_iter(["cmdline", "ppid"]))
        if role == "Ray worker":
            return [each for each in everyone if "".join(each.info["cmdline"] or ()).startswith("ray::Host")]
        agents = {agent.process.pid for agent in self._agents}
        fork_servers = {each.pid for each in everyone if each.info["ppid"] in agents}
        return [each for each in everyone if each.info["ppid"] in fork_servers]

    def _harm(
        self, role: str, verb: str, victim: Server | NetworkHost | psutil.Process, seconds: float
    ) -> None:
        with suppress(psutil.NoSuchProcess):
            if isinstance(victim, Server):
                getattr(victim, verb)(seconds)
            elif isinstance(victim, NetworkHost):
                partition(victim, seconds)
            elif verb == "kill":
                victim.kill()
            else:
                freeze(victim, seconds)
            self.faults[f"{role}: {verb}"] += 1
        self._troubled.remove(victim)


def compete(client: Client, over: threading.Event, held: Intervals) -> None:
    """Take short leases. Each interval runs from one answer to the sending of a request that was answered."""
    while not over.wait(random.uniform(0, 3)):
        with (
            suppress(kf.LeaseError, kf.DeviceLostError, kf.KernelError),
            client.lease("cpu", wait=5) as device,
        ):
            mark = random.getrandbits(62)
            tensor = device.upload(mark)
            start = time.time()
            time.sleep(random.uniform(0, 0.3))
            end = time.time()
            with suppress(kf.ArgumentError):  # Its worker was killed, and the tensor with it.
                assert tensor.download() == mark
                held[device.name].append((start, end))


def logged_leases(log: Path, deaths: list[float]) -> Intervals:
    """A lease that the log never ends lasted until the tracker was next killed."""
    leases: Intervals = defaultdict(list)
    running: dict[tuple[str, str], int] = {}
    for entry in map(json.loads, log.read_text().splitlines()):
        if entry["event"] not in ("granted", "ended"):
            continue
        moment, device = datetime.fromisoformat(entry["time"]).timestamp(), entry["device"]
        if entry["event"] == "granted":
            running[device, entry["holder"]] = len(leases[device])
            leases[device].append((moment, min(death for death in [*deaths, time.time()] if death >= moment)))
        else:
            position = running.pop((device, entry["holder"]))
            leases[device][position] = leases[device][position][0], moment
    return leases


def overlaps(intervals: Intervals) -> int:
    pairs = (pair for spans in intervals.values() for pair in itertools.pairwise(sorted(spans)))
    return sum(later[0] < earlier[1] for earlier, later in pairs)


def be_ray(head: str, *nodes: str) -> None:
    """Each node is given as ADDRESS=NAMESPACE."""
    from ray.cluster_utils import Cluster

    size = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
    services = {"include_dashboard": False, "ray_client_server_port": RAY_CLIENT_PORT}
    cluster = Cluster(True, head_node_args={**size, **services, "node_ip_address": head})
    for address, namespace in (node.split("=") for node in nodes):
        with inside(Path(namespace)):
            cluster.add_node(**size, node_ip_address=address)
    print("address", cluster.address, flush=True)
    signal.pause()


def power_off(machine: NetworkHost) -> None:
    namespace = machine.namespace.readlink()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.NoSuchProcess):
            if Path(f"/proc/{process.pid}/ns/net").readlink() == namespace:
                process.kill()


def at_trial(trial: int, database: Path, over: threading.Event, harm: Callable[[], None]) -> bool:
    """Do harm once that many trials are stored, and return whether the run was still going on."""
    while not over.wait(0.5):
        if len(finished(database)) >= trial:
            harm()
            return True
    return False


def run(group: Processes, trials: int, seed: int) -> dict[str, object]:
    hosts = (NetworkHost(group, number) for number in range(1, 8 + HEALTHY_DEVICES))
    hub, laptop, head, node, killed, severed, sick, *boards = hosts
    address, lab, log, database = (
        f"{hub.address}:9190",
        *(group.folder / name for name in ("lab", "leases", "db")),
    )
    files = found_lab(lab, address)
    tracker = Server(hub, lambda: group.tracker(address, "--lab", lab, "--log", log, prefix=hub.prefix)[0])

    def agent(board: NetworkHost) -> Server:
        options = ["--credentials", files[Role.DEVICE], *(["--cache", 1] if board is sick else [])]
        return Server(board, lambda: group.device(address, board.address, *options, prefix=board.prefix))

    agents = [agent(board) for board in (sick, *boards)]
    quiet = private_environment(group.folder) | {"RAY_TMPDIR": str(group.folder)}
    nodes = [f"{each.address}={each.namespace}" for each in (node, killed, severed)]
    arguments = ["--be-ray", head.address, *nodes]
    ray = group.start(
        *head.prefix, sys.executable, __file__, *arguments, **quiet, GRPC_ENABLE_FORK_SUPPORT="0"
    )
    while not (line := group.read_line(ray)).startswith("address "):
        pass
    client = kf.connect(credentials=files[Role.CLIENT])
    wait_until(lambda: count(client, "idle") == DEVICES)

    def tune(machine: NetworkHost, trials: int, database: Path, cluster: str) -> subprocess.Popen[str]:
        options = ["--trials", trials, "--threads", 1, "--seed", seed, "--db", database, "--key", "cpu"]
        options += ["--credentials", files[Role.CLIENT], "--ray", cluster, "--json"]
        return group.start(*machine.prefix, *KERNELFARM, "tune", *WORKLOAD, *options, **quiet)

    tuner = tune(head, trials, database, line.split()[1])
    wait_until(lambda: finished(database) or tuner.poll() is not None)
    second = tune(laptop, trials // 10, group.folder / "second", f"ray://{head.address}:{RAY_CLIENT_PORT}")
    chaos, over, held = Chaos(tracker, agents, node, seed), threading.Event(), Intervals(list)
    with ThreadPoolExecutor(RIVALS + 3) as threads:
        rivals = (kf.connect(credentials=files[Role.CLIENT]) for _ in range(RIVALS))
        losses = [
            threads.submit(at_trial, trials // 5, database, over, lambda: power_off(killed)),
            threads.submit(at_trial, trials // 3, database, over, severed.cut_off),
        ]
        tasks = [
            threads.submit(chaos.run, over),
            *losses,
            *(threads.submit(compete, each, over, held) for each in rivals),
        ]
        try:
            tuner.wait(LIMIT_SECONDS)
            second.wait(LIMIT_SECONDS)
        finally:
            over.set()
        for task in tasks:
            task.result()
    outcome = json.loads(group.read_line(tuner))
    with suppress(TimeoutError):
        wait_until(lambda: count(client, "idle") == DEVICES, limit=30)
    with closing(sqlite3.connect(database)) as records:
        stored, distinct = records.execute("SELECT count(*), count(DISTINCT trace) FROM records").fetchone()
    leases = logged_leases(log, tracker.deaths)
    checks = {
        "the tune succeeded": tuner.returncode == 0,
        "so did the second": second.returncode == 0 and not json.loads(group.read_line(second))["failures"],
        "two Ray nodes were lost during it": all(loss.result() for loss in losses),
        "the sick device was set aside": f"device {sick.address} is set aside" in group.log.read_text()
        and sick.address not in outcome["devices"],
        "every trial is stored once": outcome["trials"] == stored == distinct == trials,
        "no trial failed": not outcome["failures"],
        "no leases overlap in the log": not overlaps(leases),
        "none overlap as clients saw them": bool(held) and not overlaps(held),
        "every device returned": count(client, "idle") == DEVICES,
        "nothing raised unexpectedly": "Traceback" not in group.log.read_text(),
    }
    if not all(checks.values()):
        print(group.log.read_text(), file=sys.stderr)
    return {
        **{name: outcome[name] for name in ("trials", "failures", "devices", "wall_seconds", "error")},
        "records": stored,
        "leases": sum(map(len, leases.values())),
        "rivals' leases": sum(map(len, held.values())),
        "faults": dict(sorted(chaos.faults.items())),
        "unmet": [name for name, met in checks.items() if not met],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--be-ray", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be_ray:
        be_ray(*options.be_ray)
        return
    isolate()
    with processes() as group:
        report = run(group, options.trials, options.seed)
    print(json.dumps(report, indent=1))
    sys.exit(bool(report["unmet"]))


if __name__ == "__main__":
    main()
