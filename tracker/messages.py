"""Between the wire's messages, which may hold anything, and the broker's values, which are checked."""

import math
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from ..proto import tracker_pb2 as wire
from ..rpc.transport import limits
from ..rpc.transport.text import check_labels, check_name, printable
from ..runtime.errors import ArgumentError
from .broker import Broker, Claim, Identity, Phase, RegisteredDevice, Report, Selector

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ArgumentError(f"the message is not a valid {kind.__name__}") from None


def read_claim(request: wire.LeaseRequest, owner: str) -> Claim:
    """`owner` names the caller's token, if it has one. Unlike the holder, it cannot be made up."""
    check_name("holder", request.holder)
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
    holder = f"{owner} ({request.holder})" if owner else request.holder
    return Claim(
        Selector(request.key, request.name, dict(request.labels)), holder, request.priority, wait, hold
    )


def read_identity(report: wire.AgentReport) -> Identity:
    check_name("name", report.name)
    check_name("key", report.key)
    check_name("process identifier", report.instance)
    check_labels(report.labels)
    return Identity(
        report.name, report.key, dict(report.labels), printable(report.host, limits.NAME_CHARACTERS)
    )


def read_report(report: wire.AgentReport) -> Report:
    if len(report.target) > limits.TARGET_CHARACTERS:
        raise ArgumentError(f"a target may have at most {limits.TARGET_CHARACTERS} characters")
    fault = printable(report.fault) or ("" if report.target else "it has reported no target")
    cleaned = report.cleaned[: limits.NAME_CHARACTERS]
    cores = tuple(report.cores[: limits.THREADS])
    return Report(report.target, fault, printable(report.last_error), report.draining, cleaned, cores)


def device_status(device: RegisteredDevice) -> wire.DeviceStatus:
    identity, report = device.identity, device.report
    return wire.DeviceStatus(
        name=identity.name,
        key=identity.key,
        labels=identity.labels,
        state=device.state,
        target=report.target,
        holder=device.claim.holder if device.claim else "",
        last_error=_last_error(device),
        set_aside=device.complaint is not None,
        draining=report.draining,
        host=identity.host,
        cores=report.cores,
    )


def _last_error(device: RegisteredDevice) -> str:
    if device.phase is Phase.OFFLINE:
        return device.lost
    if (complaint := device.complaint) and not device.report.fault:
        return f"set aside by {complaint.holder}: {complaint.cause}"
    return device.report.fault or device.report.last_error


def lab_status(broker: Broker) -> wire.LabStatus:
    return wire.LabStatus(
        devices=[device_status(device) for _, device in sorted(broker.devices.items())],
        queue=[
            wire.Waiter(
                holder=claim.holder, wants=str(claim.selector), priority=claim.priority, waited=waited
            )
            for claim, waited in broker.queue()
        ],
    )
