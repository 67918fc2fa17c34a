"""The calls that steer a lab: an admin's drain, release, cancel and forget, and a client's set-aside."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from grpc import StatusCode

from ..proto import tracker_pb2 as wire
from ..rpc.transport.text import check_name, printable
from ..runtime.errors import ArgumentError, Error, suggest
from . import messages
from .broker import Broker
from .calls import Caller, Refusal
from .drains import load_drains, store_drain
from .entities import Drain, Effect, End, Phase, Reason, RegisteredDevice
from .ledger import record


class Controls:
    def __init__(self, broker: Broker, folder: Path | None, apply: Callable[[list[Effect]], None]):
        self._broker, self._folder, self._apply = broker, folder, apply
        for identity, drain in load_drains(folder).values() if folder else ():
            broker.restore(identity, drain)

    def drain(self, caller: Caller, data: bytes) -> wire.Empty:
        request = messages.parse(wire.DrainRequest, data)
        device, (by, reason) = self._device(caller, request.name), _author(caller, request)
        drain = Drain(by, reason) if request.draining else None
        try:
            self._store(device, drain)
        except Error as error:
            if drain is None:
                raise ArgumentError(f"{error} The device stays drained.") from None
            drain = replace(drain, unsaved=str(error))  # Withholding the device now matters more.
        record("drained" if drain else "resumed", device=request.name, by=by, reason=reason)
        self._apply(self._broker.drain(request.name, drain))
        return wire.Empty()

    def release(self, caller: Caller, data: bytes) -> wire.Affected:
        request = messages.parse(wire.Intervention, data)
        device, (by, reason) = self._device(caller, request.name), _author(caller, request)
        if (claim := device.claim) is None:
            raise Refusal(StatusCode.NOT_FOUND, f"nobody holds {request.name}")
        if request.request not in (0, claim.number):
            message = f"that lease is over, and {claim.holder} holds {request.name} now"
            raise Refusal(StatusCode.NOT_FOUND, message)
        record("released", device=request.name, holder=claim.holder, by=by, reason=reason)
        message = _told(f"the lease on {request.name} was ended", by, reason)
        return self._carry_out(self._broker.end(claim, Reason.RELEASED_BY_ADMIN, message))

    def cancel(self, caller: Caller, data: bytes) -> wire.Affected:
        request = messages.parse(wire.Intervention, data)
        by, reason = _author(caller, request)
        claim = next((claim for claim, _ in self._broker.queue() if claim.number == request.request), None)
        if claim is None:
            message = f"no waiting request has the number {request.request}. `kernelfarm status` lists them."
            raise Refusal(StatusCode.NOT_FOUND, message)
        caller.require(messages.key_of(claim, self._broker) or "of every device")
        record("cancelled", request=claim.number, holder=claim.holder, by=by, reason=reason)
        message = _told(f"the request for {claim.selector} was cancelled", by, reason)
        return self._carry_out(self._broker.end(claim, Reason.CANCELLED, message))

    def forget(self, caller: Caller, data: bytes) -> wire.Affected:
        request = messages.parse(wire.Intervention, data)
        device, (by, reason) = self._device(caller, request.name), _author(caller, request)
        if device.phase is not Phase.OFFLINE:
            message = f"{request.name} is connected, so it would come back. Stop its agent, or drain it."
            raise Refusal(StatusCode.ALREADY_EXISTS, message)
        self._store(device, None)
        record("forgotten", device=request.name, by=by, reason=reason)
        message = _told(f"device {request.name} was removed from the lab", by, reason)
        return self._carry_out(self._broker.forget(request.name, message))

    def set_aside(self, caller: Caller, data: bytes) -> wire.Empty:
        request = messages.parse(wire.SetAsideRequest, data)
        self._device(caller, request.name)
        holder, cause = caller.signed(request.holder), printable(request.cause)
        if cause:
            record("set_aside", device=request.name, by=holder, reason=cause)
        self._broker.set_aside(request.name, holder, cause)
        return wire.Empty()

    def _device(self, caller: Caller, name: str) -> RegisteredDevice:
        check_name("name", name)
        devices = self._broker.devices
        if name not in devices:
            known = (each for each in devices if caller.may_use(devices[each].identity.key))
            raise Refusal(StatusCode.NOT_FOUND, f"no device is named {name}. {suggest(name, known)}")
        caller.require(devices[name].identity.key)
        return devices[name]

    def _store(self, device: RegisteredDevice, drain: Drain | None) -> None:
        if self._folder:
            store_drain(self._folder, device.identity, drain)

    def _carry_out(self, effects: list[Effect]) -> wire.Affected:
        self._apply(effects)
        return wire.Affected(holders=[effect.claim.holder for effect in effects if isinstance(effect, End)])


def _author(caller: Caller, request: wire.DrainRequest | wire.Intervention) -> tuple[str, str]:
    """Who asks, and why. A client of the first release says neither."""
    by = caller.signed(request.by) if request.by else caller.owner or "an admin"
    return by, printable(request.reason)


def _told(what: str, by: str, reason: str) -> str:
    return f"{what} by {by}{reason and f': {reason}'}"
