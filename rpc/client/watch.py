"""A copy of a whole lab, kept current from its tracker's stream of changes."""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from ...proto import tracker_pb2 as wire
from ...runtime.errors import Error
from ..transport import limits
from .client import Client, TrackerAwayError, TrackerTooOldError
from .status import DeviceInfo, LabStatus, RunningTune, Waiter, read_status

T = TypeVar("T")

_RETRY_SECONDS, _POLL_SECONDS = 0.25, 1.0


@dataclass(frozen=True, eq=False)
class Heard(Generic[T]):
    """Something that the tracker said, and when by the monotonic clock, since its ages go on growing."""

    value: T
    at: float = 0.0


@dataclass(frozen=True)
class PastLease:
    device: str
    key: str
    holder: str
    # On this machine's monotonic clock.
    began: float
    ended: float
    reason: str


@dataclass(frozen=True, eq=False)
class LabView:
    """A lab at one moment. What has not changed between two views is the same object in both."""

    # Counts the times that the whole lab has arrived. It is zero until the first.
    generation: int = 0
    devices: Mapping[str, Heard[DeviceInfo]] = field(default_factory=dict)
    queue: Heard[tuple[Waiter, ...]] = field(default=Heard(()))
    tunes: Mapping[int, Heard[RunningTune]] = field(default_factory=dict)
    # The latest leases, oldest first, and how many this generation has had in all.
    history: tuple[PastLease, ...] = ()
    ended_leases: int = 0
    # From when the history is complete. None if the tracker is too old to keep one, or to know of tunes.
    history_start: float | None = None
    is_admin: bool = False
    # Why it is out of date, if it is.
    trouble: Error | None = None

    def status(self) -> LabStatus:
        now = time.monotonic()
        return LabStatus(
            tuple(_aged(self.devices[name], now) for name in sorted(self.devices)),
            tuple(replace(each, waited=each.waited + now - self.queue.at) for each in self.queue.value),
            tuple(replace(each.value, age=each.value.age + now - each.at) for each in self.tunes.values()),
        )

    def after(self, change: wire.LabChange) -> "LabView":
        now, changed, view = time.monotonic(), read_status(change.changed), self
        if change.whole:
            start = now - change.history_seconds if change.history_seconds else None
            view = LabView(self.generation + 1, history_start=start, is_admin=change.is_admin)
        devices = {**view.devices, **{each.name: Heard(each, now) for each in changed.devices}}
        tunes = {**view.tunes, **{each.id: Heard(each, now) for each in changed.tunes}}
        for device in change.gone.devices:
            devices.pop(device.name, None)
        for tune in change.gone.tunes:
            tunes.pop(tune.id, None)
        history = view.history + tuple(
            PastLease(each.device, each.key, each.holder, now - each.began, now - each.ended, each.reason)
            for each in change.history
        )
        dropped, history = history[: -limits.PAST_LEASES], history[-limits.PAST_LEASES :]
        return replace(
            view,
            devices=devices,
            tunes=tunes,
            queue=Heard(changed.queue, now) if change.has_queue else view.queue,
            history=history,
            ended_leases=view.ended_leases + len(change.history),
            history_start=dropped[-1].ended if dropped else view.history_start,
        )


def _aged(heard: Heard[DeviceInfo], now: float) -> DeviceInfo:
    device, passed = heard.value, now - heard.at
    if device.lease_age is not None:
        return replace(device, lease_age=device.lease_age + passed)
    return replace(device, last_seen=device.last_seen + passed) if device.last_seen else device


class LabWatch:
    """Keeps `view` current from a thread, through any outage, until the client is closed or refused."""

    def __init__(self, client: Client):
        self._client = client
        self.view = LabView()
        self._has_answer = threading.Event()

    def start(self) -> Self:
        """Returns once the lab has arrived, or the first attempt has failed."""
        threading.Thread(target=self._keep_current, daemon=True).start()
        self._has_answer.wait()
        return self

    def _keep_current(self) -> None:
        while True:
            try:
                for change in self._changes():
                    self._show(self.view.after(change))
            except Error as error:
                self._show(replace(self.view, trouble=error))
                if not isinstance(error, TrackerAwayError):
                    return
            time.sleep(_RETRY_SECONDS)

    def _changes(self) -> Iterator[wire.LabChange]:
        client = self._client
        try:
            yield from client._receive(lambda: client._stub.Watch(wire.Empty(), metadata=client._metadata))
        except TrackerTooOldError:
            while True:
                # Such a tracker does not say who is an admin. It refuses those who are not.
                yield wire.LabChange(whole=True, changed=client._status(), has_queue=True, is_admin=True)
                time.sleep(_POLL_SECONDS)

    def _show(self, view: LabView) -> None:
        self.view = view
        self._has_answer.set()
