"""Agents and clients that speak a tracker's whole protocol, cheaply enough to run by the thousand."""

import asyncio
import random
import secrets
from contextlib import suppress
from functools import cache

import grpc
from kernelfarm import __version__
from kernelfarm.proto import tracker_pb2 as wire
from kernelfarm.proto.tracker_pb2_grpc import TrackerStub
from kernelfarm.rpc.transport.channels import Endpoint
from kernelfarm.runtime.targets.target import Target

_ENDED = (grpc.RpcError, asyncio.InvalidStateError)


@cache
def _target() -> str:
    return Target.parse("native").to_json()


async def simulate_agent(endpoint: Endpoint, channel: grpc.aio.Channel, name: str, key: str) -> None:
    """It has no worker: each request gets an empty reply at once. It registers again if it is cut off."""
    stub = TrackerStub(channel)
    report = wire.AgentReport(
        name=name, key=key, instance=secrets.token_hex(8), target=_target(), version=__version__
    )
    while True:
        with suppress(*_ENDED):
            registration = stub.Register(metadata=endpoint.metadata)
            await registration.write(report)
            async for order in registration:
                if order.HasField("offer"):
                    await _serve(stub.Serve(metadata=endpoint.metadata), order.offer.lease)
                    report.cleaned = order.offer.lease
                    await registration.write(report)
        await asyncio.sleep(0.5)


async def _serve(session: grpc.aio.StreamStreamCall, lease: str) -> None:
    with suppress(*_ENDED):
        await session.write(wire.DeviceFrame(accept=lease))
        async for _ in session:
            await session.write(wire.DeviceFrame(reply={}))


async def lease(
    stub: TrackerStub, endpoint: Endpoint, request: wire.LeaseRequest
) -> grpc.aio.StreamStreamCall:
    """Wait for a grant. Cancelling the session that is returned gives the device back."""
    session = stub.Lease(metadata=endpoint.metadata)
    await session.write(wire.ClientFrame(lease=request))
    await session.read()
    return session


async def call(session: grpc.aio.StreamStreamCall) -> None:
    await session.write(wire.ClientFrame(request={}))
    assert (await session.read()).HasField("reply")


class SimulatedTune:
    """Like a real one, it leases each device on its roster, and hands over those that are wanted."""

    def __init__(self, endpoint: Endpoint, holder: str, key: str, trial_seconds: float):
        self._endpoint, self._holder, self._key, self.trial_seconds = endpoint, holder, key, trial_seconds
        self._stub = TrackerStub(endpoint.open_async())
        self._roster: set[str] = set()
        self._wanted: set[str] = set()
        self.trials = self.held = 0

    async def run(self, ready: asyncio.Event) -> None:
        """It leases nothing until `ready` is set, as a real one does until it has built a candidate."""
        stream = self._stub.Follow(metadata=self._endpoint.metadata)
        users: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            group.create_task(self._report(stream))
            async for change in stream:
                self._roster = self._roster - set(change.removed) | {device.name for device in change.added}
                self._wanted = set(change.wanted)
                for name in self._roster:
                    if name not in users or users[name].done():
                        users[name] = group.create_task(self._use(name, ready))

    async def _report(self, stream: grpc.aio.StreamStreamCall) -> None:
        reported = None
        while True:
            if self.trials != reported:
                reported = self.trials
                progress = {
                    "name": "matmul",
                    "trials": reported,
                    "best_seconds": 1e-3 + 1 / (1000 + reported),
                }
                await stream.write(wire.TuneReport(key=self._key, holder=self._holder, **progress))
            await asyncio.sleep(1)

    async def _use(self, name: str, ready: asyncio.Event) -> None:
        await ready.wait()
        await asyncio.sleep(random.uniform(0, 5))
        request = wire.LeaseRequest(holder=self._holder, key=self._key, name=name)
        while name in self._roster:
            session = await lease(self._stub, self._endpoint, request)
            self.held += 1
            while name in self._roster:
                await call(session)
                await asyncio.sleep(self.trial_seconds * random.uniform(0.5, 1.5))
                self.trials += 1
                if name in self._wanted:
                    break
            session.cancel()
            self.held -= 1
