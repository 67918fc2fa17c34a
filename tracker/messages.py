"""Between the wire's messages, which may hold anything, and the broker's values, which are checked."""

import math
import time
from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from ..proto import tracker_pb2 as wire
from ..rpc.transport import limits
from ..rpc.transport.text import check_labels, check_name, printable
from ..runtime.errors import ArgumentError
from .broker import Broker
from .entities import Claim, Identity, Phase, RegisteredDevice, Report, Selector

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ArgumentError(f"the message is not a valid {kind.__name__}") from None


def read_claim(request: wire.LeaseRequest, holder: str, allowed: tuple[str, ...], number: int) -> Claim:
    for what, text in (("key", request.key), ("name", request.name)):
        if text:
            check_name(what, text)
    check_labels(request.labels)
    wait = request.wait if request.HasField("wait") else math.inf
    hold = request.hold if request.HasField("hold") else math.inf
    if not (wait >= 0 and hold > 0):
        raise ArgumentError(f"wait must not be negative and hold must be positive, not {wait:g} and {hold:g}")
    if abs(request.priority) > limits.PRIORITY:
        raise ArgumentError(f"priority runs from -{limits.PRIORITY} to {limits.PRIORITY}")
    selector = Selector(request.key, request.name, dict(request.labels), allowed)
    return Claim(selector, holder, request.priority, wait, hold, number)


def read_identity(report: wire.AgentReport, token: str) -> Identity:
    check_name("name", report.name)
    check_name("key", report.key)
    check_name("process identifier", report.instance)
    check_labels(report.labels)
    host, version = (printable(text, limits.NAME_CHARACTERS) for text in (report.host, report.version))
    return Identity(report.name, report.key, dict(report.labels), host, version, token)


def read_report(report: wire.AgentReport) -> Report:
    if len(report.target) > limits.TARGET_CHARACTERS:
        raise ArgumentError(f"a target may have at most {limits.TARGET_CHARACTERS} characters")
    fault = printable(report.fault) or ("" if report.target else "it has reported no target")
    cleaned = report.cleaned[: limits.NAME_CHARACTERS]
    cores = tuple(report.cores[: limits.THREADS])
    error = printable(report.last_error)
    return Report(report.target, fault, error, report.draining, cleaned, cores, report.power_cycles)


def device_status(device: RegisteredDevice) -> wire.DeviceStatus:
    identity, report, drain = device.identity, device.report, device.drain
    age = None if device.since is None else time.monotonic() - device.since
    return wire.DeviceStatus(
        name=identity.name,
        key=identity.key,
        labels=identity.labels,
        state=device.state,
        target=report.target,
        holder=device.claim.holder if device.claim else "",
        last_error=_last_error(device),
        set_aside=device.complaint is not None,
        draining=device.draining,
        host=identity.host,
        cores=report.cores,
        request=device.claim.number if device.claim else 0,
        lease_age=age if device.claim else None,
        last_seen=age if device.phase is Phase.OFFLINE else 0.0,
        version=identity.version,
        token=identity.token,
        drain=wire.DrainStatus(by=drain.by, reason=drain.reason, unsaved=drain.unsaved) if drain else None,
    )


def _last_error(device: RegisteredDevice) -> str:
    if device.phase is Phase.OFFLINE:
        return device.lost
    if (complaint := device.complaint) and not device.report.fault:
        return f"set aside by {complaint.holder}: {complaint.cause}"
    if device.report.fault and device.report.power_cycles:
        return f"{device.report.fault} (power cycles so far: {device.report.power_cycles})"
    return device.report.fault or device.report.last_error


def key_of(claim: Claim, broker: Broker) -> str:
    """The key that a claim asks for, or that of the device which it names. Empty if it has neither."""
    named = broker.devices.get(claim.selector.name)
    return claim.selector.key or (named.identity.key if named else "")


def waiters(broker: Broker) -> list[wire.Waiter]:
    return [
        wire.Waiter(
            holder=claim.holder,
            wants=str(claim.selector),
            priority=claim.priority,
            waited=waited,
            id=claim.number,
            key=key_of(claim, broker),
        )
        for claim, waited in broker.queue()
    ]


def lab_status(broker: Broker, tunes: Iterable[wire.TuneStatus]) -> wire.LabStatus:
    devices = [device_status(broker.devices[name]) for name in sorted(broker.devices)]
    return wire.LabStatus(devices=devices, queue=waiters(broker), tunes=tunes)


def limited(status: wire.LabStatus, keys: tuple[str, ...]) -> wire.LabStatus:
    """The part that a token for these keys may see, or all if it has no such limit."""
    if not keys:
        return status
    return wire.LabStatus(
        devices=[device for device in status.devices if device.key in keys],
        queue=[waiter for waiter in status.queue if waiter.key in ("", *keys)],
        tunes=[tune for tune in status.tunes if tune.report.key in keys],
    )
