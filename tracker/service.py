"""The Tracker service: turns calls into the broker's events, and its effects into messages."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
from grpc import StatusCode

from ..proto import tracker_pb2 as wire
from ..rpc.transport.tasks import first
from ..rpc.transport.text import printable
from ..runtime.errors import ArgumentError
from . import messages
from .broker import ACCEPT_SECONDS, Broker
from .calls import Call, Caller, Gate, Refusal
from .controls import Controls
from .entities import Claim, Effect, End, Evict, Offer, Reason, Remind, Report, Withdraw
from .keyring import Role
from .ledger import Ledger, record
from .settings import TrackerSettings
from .streams.tunes import Tunes
from .streams.watchers import Watchers

NAME = wire.DESCRIPTOR.services_by_name["Tracker"].full_name
TICK_SECONDS = 0.1
# Changes are gathered for this long, so that a stream's cost does not grow with the rate of grants.
PUBLISH_SECONDS = 0.25
CODES = {
    Reason.UNKNOWN: StatusCode.NOT_FOUND,
    Reason.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    Reason.WAIT_OVER: StatusCode.OUT_OF_RANGE,
    Reason.HOLD_OVER: StatusCode.OUT_OF_RANGE,
    Reason.DEVICE_LOST: StatusCode.ABORTED,
    Reason.RELEASED_BY_ADMIN: StatusCode.ABORTED,
    Reason.CANCELLED: StatusCode.ABORTED,
}


@dataclass
class _Agent:
    call: Call
    instance: str
    orders: asyncio.Queue[wire.AgentOrder] = field(default_factory=asyncio.Queue)
    # Set by each report, and when the agent leaves.
    heard: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Client:
    call: Call
    cache_scope: bytes
    # The device's end of the session, once it has accepted.
    granted: asyncio.Future[tuple[Call, wire.Grant]] = field(default_factory=asyncio.Future)
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    def why_it_ended(self) -> Reason:
        return self.call.reason or Reason.RELEASED


class Service:
    def __init__(self, settings: TrackerSettings, gate: Gate, ledger: Ledger):
        self.broker = Broker(settings, time.monotonic, lambda: secrets.token_hex(12))
        self.ledger = ledger
        self.tunes = Tunes(self.broker)
        self._watchers = Watchers(self.broker, ledger, self.tunes)
        self._controls = Controls(self.broker, settings.lab, self._apply)
        self._gate = gate
        self._agents: dict[str, _Agent] = {}
        self._clients: dict[Claim, _Client] = {}
        self._claim_numbers = itertools.count(1)

    def handler(self) -> grpc.GenericRpcHandler:
        unary, streaming, people = self._gate.unary, self._gate.streaming, (Role.CLIENT, Role.ADMIN)
        methods = {
            "Greet": unary(tuple(Role), lambda *_: wire.Empty()),
            "Status": unary(people, self._status),
            "Watch": streaming(people, self._watchers.serve),
            "Follow": streaming(people, self.tunes.serve),
            "Demand": unary(people, self._demand),
            "SetAside": unary(people, self._controls.set_aside),
            "Drain": unary([Role.ADMIN], self._controls.drain),
            "Release": unary([Role.ADMIN], self._controls.release),
            "Cancel": unary([Role.ADMIN], self._controls.cancel),
            "Forget": unary([Role.ADMIN], self._controls.forget),
            "Lease": streaming(people, self._lease),
            "Register": streaming([Role.DEVICE], self._register),
            "Serve": streaming([Role.DEVICE], self._serve),
        }
        return grpc.method_handlers_generic_handler(NAME, methods)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._gate.apply_revocations()
            self._apply(self.broker.tick())

    async def publish_changes(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_SECONDS)
            self.tunes.publish()
            self._watchers.publish()

    def _apply(self, effects: Iterable[Effect]) -> None:
        # An agent is missing here only if a later effect or event of the same step has removed it.
        for effect in effects:
            match effect:
                case Offer(device, lease, claim) if device in self._agents:
                    offer = wire.Offer(lease=lease, cache_scope=self._clients[claim].cache_scope)
                    self._agents[device].orders.put_nowait(wire.AgentOrder(offer=offer))
                case Withdraw(device, lease) if device in self._agents:
                    self._agents[device].orders.put_nowait(wire.AgentOrder(withdraw=lease))
                case Remind(device, draining) if device in self._agents:
                    self._agents[device].orders.put_nowait(wire.AgentOrder(draining=draining))
                case End(claim, reason, message):
                    self._clients[claim].call.end(CODES[reason], message, reason)
                    self.tunes.notify(effect)
                case Evict(device, message):
                    self._drop(device, message)

    def _status(self, caller: Caller, _: bytes) -> wire.LabStatus:
        return messages.limited(messages.lab_status(self.broker, self.tunes.statuses()), caller.keys)

    def _demand(self, _: Caller, data: bytes) -> wire.DemandReply:
        lease = messages.parse(wire.DemandRequest, data).lease
        return wire.DemandReply(others_waiting=self.broker.is_wanted(lease))

    async def _lease(self, call: Call) -> None:
        request, caller = (await call.read_first(wire.ClientFrame)).lease, call.caller
        holder = caller.signed(request.holder)
        claim = messages.read_claim(request, holder, caller.keys, next(self._claim_numbers))
        if key := messages.key_of(claim, self.broker):
            caller.require(key)
        secret = request.cache_secret or secrets.token_bytes()
        client = self._clients[claim] = _Client(
            call, hashlib.sha256(f"{caller.owner}\0".encode() + secret).digest()
        )
        try:
            self._apply(self.broker.request(claim))
            device, grant = await client.granted
            with self.ledger.lease(claim.holder, grant.device.name, grant.device.key, client.why_it_ended):
                await call.write(wire.DeviceFrame(grant=grant).SerializeToString())
                await first(self._relay(call, device), self._relay_until_lost(device, client, grant))
        finally:
            self.ledger.endings[client.why_it_ended()] += 1
            self._apply(self.broker.release(claim))
            del self._clients[claim]
            client.gone.set()

    async def _relay(self, source: Call, sink: Call) -> None:
        """Forward until the source ends. It holds one message at a time, so no buffer grows here."""
        while (data := await source.read()) is not None:
            self.ledger.relayed_bytes += len(data)
            # If the sink has gone, the opposite direction finds out and ends the lease.
            with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
                await sink.write(data)

    async def _relay_until_lost(self, device: Call, client: _Client, grant: wire.Grant) -> None:
        with suppress(grpc.aio.BaseError):
            await self._relay(device, client.call)
        # The agent's own stream usually brings a better reason in a moment.
        await asyncio.sleep(0.2)
        message = f"device {grant.device.name} was lost: its session ended"
        client.call.end(StatusCode.ABORTED, message, Reason.DEVICE_LOST)
        await client.call.ended()

    async def _serve(self, call: Call) -> None:
        lease = (await call.read_first(wire.DeviceFrame)).accept
        accepted = self.broker.accept(lease)
        if accepted is None:
            raise Refusal(StatusCode.NOT_FOUND, "the offer has been withdrawn")
        claim, device = accepted
        client = self._clients[claim]
        grant = wire.Grant(lease=lease, device=messages.device_status(device), hold=self.broker.hold(claim))
        if not client.granted.cancelled():
            client.granted.set_result((call, grant))
        await client.gone.wait()

    async def _register(self, call: Call) -> None:
        hello = await call.read_first(wire.AgentReport)
        identity, report = messages.read_identity(hello, call.caller.owner), messages.read_report(hello)
        name = identity.name
        call.caller.require(identity.key)
        if namesake := self.broker.devices.get(name):
            call.caller.require(namesake.identity.key)
        await self._vacate(name, hello.instance)
        if not self.broker.has_room_for(name):
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "the tracker has as many devices as it allows")
        agent = self._agents[name] = _Agent(call, hello.instance)
        try:
            token, version = identity.token or None, identity.version or None
            record("joined", device=name, key=identity.key, host=identity.host, token=token, version=version)
            _record_health(name, Report(power_cycles=report.power_cycles), report)
            agent.orders.put_nowait(wire.AgentOrder(welcome=wire.Empty()))
            self._apply(self.broker.join(identity, report))
            await first(self._read_reports(name, agent), _send_orders(agent))
        except ArgumentError as error:
            call.end(StatusCode.INVALID_ARGUMENT, f"its agent broke the protocol: {error}")
            raise
        finally:
            if self._agents.get(name) is agent:
                self._drop(name, call.ending or "the connection to its agent was lost")

    async def _vacate(self, name: str, instance: str) -> None:
        """Free a name for an agent, unless another that is alive has it.

        A board that has rebooted leaves a connection behind that looks open, so the holder is probed.
        """
        while holder := self._agents.get(name):
            if holder.instance != instance:
                holder.heard.clear()
                holder.orders.put_nowait(wire.AgentOrder(probe=wire.Empty()))
                with suppress(TimeoutError):
                    await asyncio.wait_for(holder.heard.wait(), ACCEPT_SECONDS)
                if self._agents.get(name) is not holder:
                    continue
                if holder.heard.is_set():
                    message = f"a live agent already has the name {name}. Choose another with --name."
                    raise Refusal(StatusCode.ALREADY_EXISTS, message)
            is_same = holder.instance == instance
            self._drop(
                name, "it registered again" if is_same else "it fell silent, and a new agent took its name"
            )

    async def _read_reports(self, name: str, agent: _Agent) -> None:
        while (data := await agent.call.read()) is not None and self._agents.get(name) is agent:
            agent.heard.set()
            message = messages.parse(wire.AgentReport, data)
            if message.farewell:
                self._drop(name, printable(message.farewell))
                return
            report = messages.read_report(message)
            _record_health(name, self.broker.devices[name].report, report)
            self._apply(self.broker.update(name, report))

    def _drop(self, name: str, why: str) -> None:
        record("left", device=name, reason=why)
        agent = self._agents.pop(name)
        agent.heard.set()
        agent.call.end(StatusCode.ABORTED, why)
        self._apply(self.broker.leave(name, why))


def _record_health(name: str, before: Report, after: Report) -> None:
    if after.fault and not before.fault:
        record("quarantined", device=name, reason=after.fault)
    if after.power_cycles > before.power_cycles:
        record("power_cycled", device=name, reason=after.last_error)
    if before.fault and not after.fault:
        record("recovered", device=name)


async def _send_orders(agent: _Agent) -> None:
    with suppress(grpc.aio.BaseError):
        while True:
            await agent.call.write((await agent.orders.get()).SerializeToString())
