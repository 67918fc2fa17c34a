"""Measurements and failures, to and from their messages in `session.proto`."""

import math
from dataclasses import asdict

from ..proto import session_pb2 as wire
from ..runtime.counters import EVENTS, Counters
from .measurement import Cause, DeviceFailure, Measurement, Mismatch
from .transport.text import printable

_CAUSES = {wire.Failure.Cause.Value(cause.name): cause for cause in Cause}


def write_timing(measurement: Measurement) -> wire.Timing:
    assert measurement.seconds is not None
    counters = None if measurement.counters is None else write_counters(measurement.counters)
    return wire.Timing(
        samples=measurement.samples, seconds=measurement.seconds, ratio=measurement.ratio, counters=counters
    )


def read_timing(timing: wire.Timing, rival: wire.Timing | None = None) -> Measurement:
    return Measurement(
        seconds=timing.seconds,
        samples=tuple(timing.samples),
        ratio=timing.ratio if timing.HasField("ratio") else None,
        rival_samples=tuple(rival.samples) if rival else (),
        counters=read_counters(timing.counters) if timing.HasField("counters") else None,
    )


def write_counters(counters: Counters) -> wire.Counters:
    return wire.Counters(counts=dict(counters), missing=counters.missing)


def read_counters(counters: wire.Counters) -> Counters:
    """An agent that predates counters sends none, and no reason."""
    counts = {name: counters.counts[name] for name in EVENTS if 0 <= counters.counts.get(name, -1) < math.inf}
    too_old = "the device's agent is too old"
    reasons = {name: printable(counters.missing.get(name, too_old)) for name in EVENTS if name not in counts}
    return Counters(counts, reasons)


def write_failure(failure: DeviceFailure) -> wire.Failure:
    return wire.Failure(
        cause=wire.Failure.Cause.Value(failure.cause.name),
        message=failure.message,
        signal=failure.signal or "",
        mismatch=wire.Mismatch(**asdict(failure.mismatch)) if failure.mismatch else None,
    )


def read_failure(failure: wire.Failure) -> DeviceFailure:
    """The text comes from a process that ran uploaded code, so it is made safe to print."""
    wrong = failure.mismatch
    return DeviceFailure(
        _CAUSES.get(failure.cause, Cause.INVALID),
        printable(failure.message),
        printable(failure.signal) or None,
        Mismatch(printable(wrong.output), tuple(wrong.index), wrong.expected, wrong.actual)
        if failure.HasField("mismatch")
        else None,
    )
