"""A tune's link to its tracker: it hears which devices to lease, and tells how far it has come."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ...proto import tracker_pb2 as wire
from ..transport import limits
from ..transport.text import printable
from .client import Client, TrackerTooOldError
from .status import DeviceInfo, is_online, read_device

REPORT_SECONDS = 1.0
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Progress:
    name: str = ""
    trials: int = 0
    best_seconds: float | None = None


class Roster:
    """The devices that a tune should lease for one key, kept up to date by a thread."""

    def __init__(self, client: Client, key: str, priority: int, progress: Callable[[], Progress]):
        self._client, self._key, self._priority, self._progress = client, key, priority, progress
        # Replaced whole, so that any thread may read it. A device's state and holder are not kept current.
        self.devices: Mapping[str, DeviceInfo] = {}
        self._wanted: frozenset[str] | None = None
        self._notices: deque[wire.Notice] = deque()
        self._is_current = False
        self._failure: Exception | None = None
        self._changed, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._keep_current, daemon=True).start()

    def wait(self, seconds: float) -> float | None:
        """Wait for a change, and return how long that took, or None if the tracker is away.

        Raises if the tracker refuses the tune, or stays away for longer than the client allows.
        """
        started = time.monotonic()
        self._changed.wait(seconds)
        self._changed.clear()
        if self._failure:
            raise self._failure
        return min(time.monotonic() - started, seconds) if self._is_current else None

    def is_wanted(self, name: str) -> bool | None:
        """Whether to hand a leased device back. None if only asking the tracker can tell."""
        wanted = self._wanted
        return None if wanted is None else name in wanted or name not in self.devices

    def take_notices(self) -> list[wire.Notice]:
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def close(self) -> None:
        self._closed.set()
        self._changed.set()

    def _keep_current(self) -> None:
        try:
            try:
                while not self._closed.is_set():
                    self._follow()
            except TrackerTooOldError:
                self._poll()
        except Exception as error:
            self._failure = error
            self._changed.set()

    def _follow(self) -> None:
        """Apply one stream's changes, until the tracker goes away."""
        client, devices = self._client, dict[str, DeviceInfo]()
        for change in client._receive(self._start):
            devices = devices | {device.name: read_device(device) for device in change.added}
            for name in change.removed:
                devices.pop(name, None)
            self._notices += change.notices
            self.devices, self._wanted, self._is_current = devices, frozenset(change.wanted), True
            self._changed.set()
        self._wanted, self._is_current = None, False

    def _start(self) -> Iterator[wire.RosterChange]:
        ended = threading.Event()
        stream = self._client._stub.Follow(self._reports(ended), metadata=self._client._metadata)
        stream.add_done_callback(lambda _: ended.set())  # type: ignore[attr-defined]
        return stream

    def _reports(self, ended: threading.Event) -> Iterator[wire.TuneReport]:
        reported = None
        while not self._closed.is_set():
            if (progress := self._progress()) != reported:
                yield wire.TuneReport(
                    key=self._key,
                    holder=self._client._holder,
                    priority=self._priority,
                    name=printable(progress.name, limits.NAME_CHARACTERS),
                    trials=progress.trials,
                    best_seconds=progress.best_seconds,
                )
                reported = progress
            if ended.wait(REPORT_SECONDS):
                return

    def _poll(self) -> None:
        """A tracker of the first release has no such stream."""
        while not self._closed.is_set():
            self._is_current = False
            listed = self._client.status().devices
            self.devices = {each.name: each for each in listed if each.key == self._key and is_online(each)}
            self._is_current = True
            self._changed.set()
            self._closed.wait(_POLL_SECONDS)
