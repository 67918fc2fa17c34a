"""What one tracker can carry, with many simulated agents, tunes and clients. Needs Linux.

    python benchmarks/lab_scale.py [--agents 1000] [--tunes 400] [--pages 10] [--tls] [--loads day spread]

The tracker is the real one. Each simulated peer has its own connection and speaks the whole protocol, but an
agent has no worker. A page is the stream that `kernelfarm dashboard` follows.

    idle       nobody asks for anything
    day        the tunes keep their devices busy with trials while the pages watch, and ten times a second
               another client asks for an idle device: the tracker's share of a core, and the time to a grant
    spread     clients take turns on all the devices, while `--waiting` others queue for one that is held
    contended  every client wants one of ten devices, so each grant goes to a client that queued for it
"""

import argparse
import asyncio
import gc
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


async def day(endpoint: Endpoint, tracker: psutil.Process, options: argparse.Namespace) -> None:
    tunes = [
        SimulatedTune(endpoint, f"tune{number}", f"key{number % options.keys}", options.trial_seconds[0])
        for number in range(options.tunes)
    ]
    waits, sizes, ready = list[float](), list[int](), asyncio.Event()
    peers = [tune.run(ready) for tune in tunes] + [watch(endpoint, sizes) for _ in range(options.pages)]
    peers.append(take_turns(endpoint, wire.LeaseRequest(holder="probe", key="spare"), waits, pause=0.1))
    async with running(peers):
        ready.set()
        while options.tunes and sum(tune.held for tune in tunes) < options.agents - SPARE_DEVICES:
            await asyncio.sleep(0.5)
        for seconds in options.trial_seconds:
            pause = max((tune.trial_seconds for tune in tunes), default=0)
            for tune in tunes:
                tune.trial_seconds = seconds
            await asyncio.sleep(pause)
            trials = sum(tune.trials for tune in tunes)
            waits.clear()
            sizes.clear()
            show(
                f"day, {seconds:g} s a trial",
                share_of_a_core=await share_of_a_core(tracker),
                median_grant_ms=1e3 * statistics.median(waits),
                grant_ms_95th_percentile=1e3 * statistics.quantiles(waits, n=20, method="inclusive")[-1],
                slowest_grant_ms=1e3 * max(waits),
                trials_a_second=(sum(tune.trials for tune in tunes) - trials) / SECONDS,
                kB_a_second_to_a_page=sum(sizes) / 1e3 / SECONDS / max(options.pages, 1),
            )


async def saturate(
    name: str, endpoint: Endpoint, tracker: psutil.Process, requests: list[wire.LeaseRequest]
) -> None:
    waits: list[float] = []
    async with running(take_turns(endpoint, request, waits) for request in requests):
        waits.clear()
        share, rate = await share_of_a_core(tracker), len(waits) / SECONDS
        async with endpoint.open_async() as channel:
            status = await TrackerStub(channel).Status(wire.Empty(), metadata=endpoint.metadata)
    show(name, grants_a_second=rate, queue=len(status.queue), tracker_cpu_ms_a_grant=1e3 * share / rate)


async def measure(endpoint: Endpoint, tracker: psutil.Process, options: argparse.Namespace) -> None:
    parked = [wire.LeaseRequest(holder="parked", name="device0")] * options.waiting
    anywhere = [wire.LeaseRequest(holder="active")] * ACTIVE_CLIENTS
    scarce = [wire.LeaseRequest(holder="active", key="spare")] * (options.waiting + ACTIVE_CLIENTS)
    for load in options.loads:
        if load == "idle":
            show(load, share_of_a_core=await share_of_a_core(tracker), MB=tracker.memory_info().rss / 1e6)
        elif load == "day":
            await day(endpoint, tracker, options)
        else:
            await saturate(load, endpoint, tracker, parked + anywhere if load == "spread" else scarce)


def show(load: str, **figures: float) -> None:
    print(load, json.dumps({name: round(figure, 2) for name, figure in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"agents": 1000, "keys": 10, "tunes": 400, "pages": 10, "waiting": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--trial-seconds", type=float, nargs="+", default=[5, 2, 1], help="a trial's mean time"
    )
    parser.add_argument(
        "--loads", nargs="*", default=(loads := ["idle", "day", "spread", "contended"]), choices=loads
    )
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--be-agents", metavar="ADDRESS", help=argparse.SUPPRESS)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.disable()  # Its pauses in the simulated peers would count as the tracker's.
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
                asyncio.run(measure(endpoint, psutil.Process(tracker.pid), options))
        dropped = group.log.read_text().count('"event": "left"')
        show("tracker", agents_dropped=dropped, empty_MB=empty, peak_MB=peak_megabytes(tracker))


if __name__ == "__main__":
    main()
