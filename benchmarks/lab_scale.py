"""What one tracker can carry: grants a second and memory, with many simulated agents and clients.

    python benchmarks/lab_scale.py [--agents 1000] [--waiting 200] [--tls]

The tracker is the real one. Each simulated agent and client has its own connection and speaks the whole
protocol, but an agent has no worker. A grant is counted once a request has been answered through it. Needs
Linux.

    spread     clients take turns on all the devices, while `--waiting` others queue for one that is held
    contended  every client wants one of ten devices, so each grant goes to a client that queued for it
"""

import argparse
import asyncio
import json
import resource
import secrets
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
from kernelfarm.proto import tracker_pb2 as wire
from kernelfarm.proto.tracker_pb2_grpc import TrackerStub
from kernelfarm.rpc import Client, connect
from kernelfarm.rpc.transport.channels import Endpoint
from kernelfarm.runtime.targets.target import Target
from kernelfarm.tracker.founding import found_lab
from kernelfarm.tracker.keyring import Role
from lab_processes import count, peak_megabytes, processes, wait_until

SCARCE_DEVICES = 10
ACTIVE_CLIENTS = 40
SECONDS = 10.0


async def simulate_agent(endpoint: Endpoint, number: int, target: str) -> None:
    await asyncio.sleep(number / 300)
    stub = TrackerStub(endpoint.open_async())
    labels = {"scarce": "yes"} if 0 < number <= SCARCE_DEVICES else {}
    report = wire.AgentReport(
        name=f"device{number}", key="cpu", labels=labels, instance=secrets.token_hex(8), target=target
    )
    registration = stub.Register(metadata=endpoint.metadata)
    await registration.write(report)
    async for order in registration:
        if order.HasField("offer"):
            session = stub.Serve(metadata=endpoint.metadata)
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                await session.write(wire.DeviceFrame(accept=order.offer.lease))
                async for _ in session:
                    await session.write(wire.DeviceFrame(reply={}))
            report.cleaned = order.offer.lease
            await registration.write(report)


async def simulate_agents(endpoint: Endpoint, agents: int) -> None:
    target = Target.parse("native").to_json()
    await asyncio.gather(*(simulate_agent(endpoint, number, target) for number in range(agents)))


async def simulate_client(endpoint: Endpoint, request: wire.LeaseRequest, grants: list[float]) -> None:
    async with endpoint.open_async() as channel:
        stub = TrackerStub(channel)
        while True:
            session = stub.Lease(metadata=endpoint.metadata)
            await session.write(wire.ClientFrame(lease=request))
            await session.read()
            await session.write(wire.ClientFrame(request={}))
            assert (await session.read()).HasField("reply")
            session.cancel()
            grants.append(time.perf_counter())


async def load(
    endpoint: Endpoint, requests: list[wire.LeaseRequest], tracker: psutil.Process
) -> dict[str, float]:
    grants: list[float] = []
    clients = [asyncio.create_task(simulate_client(endpoint, request, grants)) for request in requests]
    await asyncio.sleep(3)
    start, spent, queues = time.perf_counter(), processor_seconds(tracker), []
    async with endpoint.open_async() as channel:
        while time.perf_counter() - start < SECONDS:
            await asyncio.sleep(1)
            queues.append(
                len((await TrackerStub(channel).Status(wire.Empty(), metadata=endpoint.metadata)).queue)
            )
    elapsed, spent = time.perf_counter() - start, processor_seconds(tracker) - spent
    granted = sum(moment >= start for moment in grants)
    for client in clients:
        if client.done():
            client.result()
        client.cancel()
    await asyncio.gather(*clients, return_exceptions=True)
    return {
        "grants_a_second": round(granted / elapsed),
        "median_queue": statistics.median(queues),
        "tracker_cpu_ms_a_grant": round(1e3 * spent / granted, 2),
    }


def processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def status_cost(client: Client, tracker: psutil.Process, calls: int = 100) -> float:
    """The tracker's processor time for one status, in milliseconds. Every tune asks twice a second."""
    spent = processor_seconds(tracker)
    for _ in range(calls):
        client.status()
    return round(1e3 * (processor_seconds(tracker) - spent) / calls, 1)


async def measure(endpoint: Endpoint, waiting: int, tracker: psutil.Process) -> dict[str, object]:
    spent = processor_seconds(tracker)
    await asyncio.sleep(SECONDS)
    idle = (processor_seconds(tracker) - spent) / SECONDS
    parked = [wire.LeaseRequest(holder="parked", name="device0")] * waiting
    anywhere = [wire.LeaseRequest(holder="active", key="cpu")] * ACTIVE_CLIENTS
    scarce = [wire.LeaseRequest(holder="active", labels={"scarce": "yes"})] * (waiting + ACTIVE_CLIENTS)
    return {
        "idle_share_of_a_core": round(idle, 3),
        "spread": await load(endpoint, parked + anywhere, tracker),
        "contended": await load(endpoint, scarce, tracker),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--waiting", type=int, default=200)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--be-agents", metavar="ADDRESS", help=argparse.SUPPRESS)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if options.be_agents:
        asyncio.run(simulate_agents(Endpoint.find(options.be_agents), options.agents))
        return
    with processes() as group:
        files = found_lab(group.folder / "lab", "127.0.0.1:1") if options.tls else {}
        tracker, address = group.tracker("127.0.0.1:0", *(["--lab", group.folder / "lab"] if files else []))
        empty = peak_megabytes(tracker)
        agents = [sys.executable, Path(__file__), "--agents", options.agents, "--be-agents", address]
        group.start(*agents, KERNELFARM_CREDENTIALS=str(files.get(Role.DEVICE, "")))
        with connect(address, credentials=files.get(Role.CLIENT)) as client:
            wait_until(lambda: count(client, "idle") == options.agents, step=1)
            with client.lease(name="device0"):
                endpoint = Endpoint.find(address, files.get(Role.CLIENT))
                report = asyncio.run(measure(endpoint, options.waiting, psutil.Process(tracker.pid)))
            report["tracker_cpu_ms_a_status"] = status_cost(client, psutil.Process(tracker.pid))
        report |= {
            "agents_dropped": group.log.read_text().count(" left: "),
            "tracker_empty_MB": round(empty),
            "tracker_peak_MB": round(peak_megabytes(tracker)),
        }
        print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
