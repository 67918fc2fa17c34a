"""What one tracker can carry, with many simulated agents, tunes and clients. Needs Linux.

    python benchmarks/lab_scale.py [--agents 1000] [--tunes 400] [--pages 10] [--tls] [--loads day spread]

The tracker is the real one. Each simulated peer has its own connection and speaks the whole protocol, but an
agent has no worker. A page is the stream that `kernelfarm dashboard` follows.

    day        the tunes keep their devices busy with trials while the pages watch, and ten times a second
               another client asks for an idle device: the tracker's share of a core, and the time to a grant
    spread     clients take turns on all the devices, while `--waiting` others queue for one that is held
    contended  every client wants one of ten devices, so each grant goes to a client that queued for it
"""

import argparse
import asyncio
import json
import resource
import statistics
import sys
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
from kernelfarm.proto import tracker_pb2 as wire
from kernelfarm.proto.tracker_pb2_grpc import TrackerStub
from kernelfarm.rpc import connect
from kernelfarm.rpc.transport.channels import Endpoint
from kernelfarm.tracker.founding import found_lab
from kernelfarm.tracker.keyring import Role
from lab_processes import count, peak_megabytes, processes, wait_until
from lab_simulation import SimulatedTune, call, lease, simulate_agent

# No tune asks for these, so that the time to a grant is the tracker's and not the rest of another's trial.
SPARE_DEVICES = 10
ACTIVE_CLIENTS = 40
SETTLING_SECONDS, SECONDS = 5.0, 10.0
JOINS_A_SECOND = 300

Figures = dict[str, float]


async def simulate_agents(endpoint: Endpoint, agents: int, keys: int) -> None:
    async with asyncio.TaskGroup() as group:
        for number in range(agents):
            key = "spare" if number < SPARE_DEVICES else f"key{number % keys}"
            group.create_task(simulate_agent(endpoint, endpoint.open_async(), f"device{number}", key))
            if number % 10 == 0:
                await asyncio.sleep(10 / JOINS_A_SECOND)


@asynccontextmanager
async def running(peers: Iterable[Coroutine[None, None, None]]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(peer) for peer in peers]
        await asyncio.sleep(SETTLING_SECONDS)
        yield
        for task in tasks:
            task.cancel()


async def share_of_a_core(tracker: psutil.Process) -> float:
    start, spent = time.perf_counter(), sum(tracker.cpu_times()[:2])
    await asyncio.sleep(SECONDS)
    return (sum(tracker.cpu_times()[:2]) - spent) / (time.perf_counter() - start)


async def take_turns(
    endpoint: Endpoint, request: wire.LeaseRequest, waits: list[float], pause: float = 0
) -> None:
    """A grant is counted once a request has been answered through it."""
    async with endpoint.open_async() as channel:
        stub = TrackerStub(channel)
        while True:
            asked = time.perf_counter()
            session = await lease(stub, endpoint, request)
            waited = time.perf_counter() - asked
            await call(session)
            session.cancel()
            waits.append(waited)
            await asyncio.sleep(pause)


async def watch(endpoint: Endpoint, sizes: list[int]) -> None:
    async with endpoint.open_async() as channel:
        async for change in TrackerStub(channel).Watch(wire.Empty(), metadata=endpoint.metadata):
            sizes.append(change.ByteSize())


async def status(endpoint: Endpoint) -> wire.LabStatus:
    async with endpoint.open_async() as channel:
        return await TrackerStub(channel).Status(wire.Empty(), metadata=endpoint.metadata)


async def day(endpoint: Endpoint, tracker: psutil.Process, options: argparse.Namespace) -> Figures:
    tunes = [
        SimulatedTune(endpoint, f"tune{number}", f"key{number % options.keys}", options.trial_seconds)
        for number in range(options.tunes)
    ]
    waits, sizes = list[float](), list[int]()
    peers = [tune.run(delay=number / 100) for number, tune in enumerate(tunes)]
    peers += [watch(endpoint, sizes) for _ in range(options.pages)]
    peers.append(take_turns(endpoint, wire.LeaseRequest(holder="probe", key="spare"), waits, pause=0.1))
    async with running(peers):
        await asyncio.sleep(len(tunes) / 100 + 2 * options.trial_seconds)
        trials = sum(tune.trials for tune in tunes)
        waits.clear()
        sizes.clear()
        share = await share_of_a_core(tracker)
        figures = {
            "share_of_a_core": share,
            "median_grant_ms": 1e3 * statistics.median(waits),
            "95th_percentile_grant_ms": 1e3 * statistics.quantiles(waits, n=20)[-1],
            "slowest_grant_ms": 1e3 * max(waits),
            "trials_a_second": (sum(tune.trials for tune in tunes) - trials) / SECONDS,
            "kB_a_second_to_a_page": sum(sizes) / 1e3 / SECONDS / max(options.pages, 1),
        }
        lab = await status(endpoint)
    return figures | {"tunes": len(lab.tunes), "leased": sum(each.state == "leased" for each in lab.devices)}


async def saturate(endpoint: Endpoint, tracker: psutil.Process, requests: list[wire.LeaseRequest]) -> Figures:
    waits: list[float] = []
    async with running(take_turns(endpoint, request, waits) for request in requests):
        waits.clear()
        share, rate = await share_of_a_core(tracker), len(waits) / SECONDS
        queue = len((await status(endpoint)).queue)
    return {"grants_a_second": rate, "queue": queue, "tracker_cpu_ms_a_grant": 1e3 * share / rate}


async def measure(
    endpoint: Endpoint, tracker: psutil.Process, options: argparse.Namespace
) -> dict[str, Figures]:
    parked = [wire.LeaseRequest(holder="parked", name="device0")] * options.waiting
    anywhere = [wire.LeaseRequest(holder="active")] * ACTIVE_CLIENTS
    scarce = [wire.LeaseRequest(holder="active", key="spare")] * (options.waiting + ACTIVE_CLIENTS)
    loads = {
        "day": lambda: day(endpoint, tracker, options),
        "spread": lambda: saturate(endpoint, tracker, parked + anywhere),
        "contended": lambda: saturate(endpoint, tracker, scarce),
    }
    report = {"idle": {"share_of_a_core": await share_of_a_core(tracker)}}
    return report | {name: await loads[name]() for name in options.loads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"agents": 1000, "keys": 10, "tunes": 400, "pages": 10, "waiting": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--trial-seconds", type=float, default=1.0, help="what a trial takes on a device")
    parser.add_argument(
        "--loads", nargs="*", default=(loads := ["day", "spread", "contended"]), choices=loads
    )
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--be-agents", metavar="ADDRESS", help=argparse.SUPPRESS)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if options.be_agents:
        asyncio.run(simulate_agents(Endpoint.find(options.be_agents), options.agents, options.keys))
        return
    with processes() as group:
        files = found_lab(group.folder / "lab", "127.0.0.1:1") if options.tls else {}
        tracker, address = group.tracker("127.0.0.1:0", *(["--lab", group.folder / "lab"] if files else []))
        empty = peak_megabytes(tracker)
        agents = [sys.executable, Path(__file__), *sys.argv[1:], "--be-agents", address]
        group.start(*agents, KERNELFARM_CREDENTIALS=str(files.get(Role.DEVICE, "")))
        with connect(address, credentials=files.get(Role.CLIENT)) as client:
            time.sleep(options.agents / JOINS_A_SECOND)
            wait_until(lambda: count(client, "idle") == options.agents, step=2)
            with client.lease(name="device0"):
                endpoint = Endpoint.find(address, files.get(Role.CLIENT))
                report = asyncio.run(measure(endpoint, psutil.Process(tracker.pid), options))
        report["tracker"] = {
            "agents_dropped": group.log.read_text().count('"event": "left"'),
            "empty_MB": empty,
            "peak_MB": peak_megabytes(tracker),
        }
    for load, figures in report.items():
        print(load, json.dumps({name: round(figure, 2) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
