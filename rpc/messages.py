"""Measurements and failures, to and from their messages in `session.proto`."""

from dataclasses import asdict

from ..proto import session_pb2 as wire
from .measurement import Cause, DeviceFailure, Measurement, Mismatch
from .transport.text import printable

_CAUSES = {wire.Failure.Cause.Value(cause.name): cause for cause in Cause}


def write_timing(measurement: Measurement) -> wire.Timing:
    assert measurement.seconds is not None
    return wire.Timing(samples=measurement.samples, seconds=measurement.seconds, ratio=measurement.ratio)


def read_timing(timing: wire.Timing, rival: wire.Timing | None = None) -> Measurement:
    return Measurement(
        seconds=timing.seconds,
        samples=tuple(timing.samples),
        ratio=timing.ratio if timing.HasField("ratio") else None,
        rival_samples=tuple(rival.samples) if rival else (),
    )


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
