"""The Tracker service: turns calls into the broker's events, and its effects into messages."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
from grpc import StatusCode

from ..proto import tracker_pb2 as wire
from ..rpc.transport.tasks import first
from ..rpc.transport.text import check_name, printable
from ..runtime.errors import suggest
from . import messages
from .broker import ACCEPT_SECONDS, Broker, Claim, Effect, End, Evict, Offer, Reason, Withdraw
from .calls import Call, Gate, Refusal
from .keyring import Role
from .ledger import Ledger
from .settings import TrackerSettings

log = logging.getLogger(__name__)

NAME = wire.DESCRIPTOR.services_by_name["Tracker"].full_name
TICK_SECONDS = 0.1
CODES = {
    Reason.UNKNOWN: StatusCode.NOT_FOUND,
    Reason.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    Reason.WAIT_OVER: StatusCode.OUT_OF_RANGE,
    Reason.HOLD_OVER: StatusCode.OUT_OF_RANGE,
    Reason.DEVICE_LOST: StatusCode.ABORTED,
}
# `Gate` ends calls with these statuses, without telling the broker why.
GATE_REASONS = {StatusCode.UNAUTHENTICATED: Reason.REVOKED, StatusCode.UNAVAILABLE: Reason.TRACKER_STOPPED}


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
    reason: Reason = Reason.RELEASED

    def why_it_ended(self) -> Reason:
        return GATE_REASONS.get(self.call.end_code, self.reason)


class Service:
    def __init__(self, settings: TrackerSettings, gate: Gate):
        self.broker = Broker(settings, time.monotonic, lambda: secrets.token_hex(12))
        self.ledger = Ledger()
        self._gate = gate
        self._agents: dict[str, _Agent] = {}
        self._clients: dict[Claim, _Client] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        unary, streaming, people = self._gate.unary, self._gate.streaming, (Role.CLIENT, Role.ADMIN)
        methods = {
            "Greet": unary(tuple(Role), lambda _: b""),
            "Status": unary(people, lambda _: messages.lab_status(self.broker).SerializeToString()),
            "Demand": unary(people, self._demand),
            "Drain": unary([Role.ADMIN], self._drain),
            "SetAside": unary(people, self._set_aside),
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

    def _apply(self, effects: Iterable[Effect]) -> None:
        # An agent is missing here only if a later effect or event of the same step has removed it.
        for effect in effects:
            match effect:
                case Offer(device, lease, claim) if device in self._agents:
                    offer = wire.Offer(lease=lease, cache_scope=self._clients[claim].cache_scope)
                    self._agents[device].orders.put_nowait(wire.AgentOrder(offer=offer))
                case Withdraw(device, lease) if device in self._agents:
                    self._agents[device].orders.put_nowait(wire.AgentOrder(withdraw=lease))
                case End(claim, reason, message):
                    self._clients[claim].reason = reason
                    self._clients[claim].call.end(CODES[reason], message)
                case Evict(device, message):
                    self._drop(device, message)

    def _demand(self, data: bytes) -> bytes:
        lease = messages.parse(wire.DemandRequest, data).lease
        return wire.DemandReply(others_waiting=self.broker.is_wanted(lease)).SerializeToString()

    def _drain(self, data: bytes) -> bytes:
        request = messages.parse(wire.DrainRequest, data)
        if request.name not in self._agents:
            name = request.name[:128]
            raise Refusal(
                StatusCode.NOT_FOUND, f"no connected device is named {name}. {suggest(name, self._agents)}"
            )
        # The agent stores the flag, so that it survives a restart of the tracker.
        self._agents[request.name].orders.put_nowait(wire.AgentOrder(draining=request.draining))
        return b""

    def _set_aside(self, data: bytes) -> bytes:
        request = messages.parse(wire.SetAsideRequest, data)
        check_name("name", request.name)
        check_name("holder", request.holder)
        if request.name not in self.broker.devices:
            raise Refusal(StatusCode.NOT_FOUND, f"no device is named {request.name}")
        self.broker.set_aside(request.name, request.holder, printable(request.cause))
        return b""

    async def _lease(self, call: Call) -> None:
        request = (await call.read_first(wire.ClientFrame)).lease
        claim = messages.read_claim(request, call.owner)
        secret = request.cache_secret or secrets.token_bytes()
        client = self._clients[claim] = _Client(
            call, hashlib.sha256(f"{call.owner}\0".encode() + secret).digest()
        )
        try:
            self._apply(self.broker.request(claim))
            device, grant = await client.granted
            with self.ledger.lease(claim.holder, grant.device.name, client.why_it_ended):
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
        client.reason = Reason.DEVICE_LOST
        raise Refusal(StatusCode.ABORTED, f"device {grant.device.name} was lost: its session ended")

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
        identity, report = messages.read_identity(hello), messages.read_report(hello)
        name = identity.name
        await self._vacate(name, hello.instance)
        if not self.broker.has_room_for(name):
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "the tracker has as many devices as it allows")
        agent = self._agents[name] = _Agent(call, hello.instance)
        try:
            log.info("device %s joined with key %s", name, identity.key)
            agent.orders.put_nowait(wire.AgentOrder(welcome=wire.Empty()))
            self._apply(self.broker.join(identity, report))
            await first(self._read_reports(name, agent), _send_orders(agent))
        finally:
            if self._agents.get(name) is agent:
                self._drop(name, "its agent disconnected")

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
            self._drop(name, "it registered again")

    async def _read_reports(self, name: str, agent: _Agent) -> None:
        while (data := await agent.call.read()) is not None and self._agents.get(name) is agent:
            agent.heard.set()
            self._apply(
                self.broker.update(name, messages.read_report(messages.parse(wire.AgentReport, data)))
            )

    def _drop(self, name: str, why: str) -> None:
        log.info("device %s left: %s", name, why)
        agent = self._agents.pop(name)
        agent.heard.set()
        agent.call.end(StatusCode.ABORTED, why)
        self._apply(self.broker.leave(name, why))


async def _send_orders(agent: _Agent) -> None:
    with suppress(grpc.aio.BaseError):
        while True:
            await agent.call.write((await agent.orders.get()).SerializeToString())
