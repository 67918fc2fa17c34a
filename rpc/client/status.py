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


@dataclass(frozen=True, kw_only=True)
class Waiter:
    holder: str
    wants: str
    priority: int
    waited: float


@dataclass(frozen=True)
class LabStatus:
    devices: tuple[DeviceInfo, ...]
    # In the order of service.
    queue: tuple[Waiter, ...]


def read_status(status: wire.LabStatus) -> LabStatus:
    queue = (
        Waiter(holder=each.holder, wants=each.wants, priority=each.priority, waited=each.waited)
        for each in status.queue
    )
    return LabStatus(tuple(map(read_device, status.devices)), tuple(queue))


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
    )


@lru_cache(maxsize=256)
def _read_target(text: str) -> Target | None:
    try:
        return Target.from_json(text)
    except TargetError:
        return None
