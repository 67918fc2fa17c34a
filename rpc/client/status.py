"""What a tracker says of its lab."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from ...proto import tracker_pb2 as wire
from ...runtime.errors import TargetError
from ...runtime.targets.target import Target


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    name: str
    key: str
    labels: Mapping[str, str]
    # "idle", "leased", "offline" or "quarantined".
    state: str
    # None until the device has run a kernel, or if this release does not know its processor.
    target: Target | None
    holder: str | None
    last_error: str | None
    draining: bool
    # The agent's machine, and those of its cores that kernels run on.
    host: str
    cores: tuple[int, ...]
    # A client has found that it fails code which should pass. `last_error` says how.
    set_aside: bool = False
    # The number of the request that holds it, and the seconds since that was granted.
    request: int | None = None
    lease_age: float | None = None
    # The seconds since its agent was connected, which is zero while it is.
    last_seen: float | None = None
    # Its agent's release of kernelfarm, and the name of its agent's token.
    version: str | None = None
    token: str | None = None
    drained_by: str | None = None
    drain_reason: str | None = None


def is_online(device: DeviceInfo) -> bool:
    return device.state in ("idle", "leased") and not device.draining


@dataclass(frozen=True, kw_only=True)
class Waiter:
    holder: str
    wants: str
    priority: int
    waited: float
    # What `Client.cancel` takes.
    id: int | None = None
    key: str | None = None


@dataclass(frozen=True, kw_only=True)
class RunningTune:
    """A tune's progress on one key."""

    id: int
    holder: str
    key: str
    # The workload or the model.
    name: str
    trials: int
    best_seconds: float | None
    # The seconds since it connected to this tracker.
    age: float


@dataclass(frozen=True)
class LabStatus:
    devices: tuple[DeviceInfo, ...]
    # In the order of service.
    queue: tuple[Waiter, ...]
    tunes: tuple[RunningTune, ...] = ()


def read_status(status: wire.LabStatus) -> LabStatus:
    return LabStatus(
        tuple(map(read_device, status.devices)),
        tuple(map(_read_waiter, status.queue)),
        tuple(map(_read_tune, status.tunes)),
    )


def _read_waiter(waiter: wire.Waiter) -> Waiter:
    return Waiter(
        holder=waiter.holder,
        wants=waiter.wants,
        priority=waiter.priority,
        waited=waiter.waited,
        id=waiter.id or None,
        key=waiter.key or None,
    )


def _read_tune(tune: wire.TuneStatus) -> RunningTune:
    report = tune.report
    return RunningTune(
        id=tune.id,
        holder=report.holder,
        key=report.key,
        name=report.name,
        trials=report.trials,
        best_seconds=report.best_seconds or None,
        age=tune.age,
    )


def read_device(device: wire.DeviceStatus) -> DeviceInfo:
    return DeviceInfo(
        name=device.name,
        key=device.key,
        labels=dict(device.labels),
        state=device.state,
        target=_read_target(device.target),
        holder=device.holder or None,
        last_error=device.last_error or None,
        draining=device.draining,
        host=device.host,
        cores=tuple(device.cores),
        set_aside=device.set_aside,
        request=device.request or None,
        lease_age=device.lease_age if device.HasField("lease_age") else None,
        last_seen=device.last_seen if device.HasField("last_seen") else None,
        version=device.version or None,
        token=device.token or None,
        drained_by=device.drain.by or None,
        drain_reason=device.drain.reason or None,
    )


@lru_cache(maxsize=256)
def _read_target(text: str) -> Target | None:
    try:
        return Target.from_json(text)
    except TargetError:
        return None
