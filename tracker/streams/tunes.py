"""The running tunes: their progress, and for each its roster, the devices that it should lease.

A tune queues for every device on its roster, and hands one over when another client wants it. So tunes with
the same roster take turns, and one that is short of work leaves the devices to the others. In a crowded lab
those turns would fill the queue and use up the tracker's time, so there each roster is a share of its own.
"""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from ...proto import tracker_pb2 as wire
from ...rpc.transport import limits
from ...rpc.transport.tasks import first
from ...rpc.transport.text import check_name, printable
from .. import messages
from ..broker import Broker
from ..calls import Call, Refusal
from ..entities import End, Phase, Reason, RegisteredDevice
from .shares import deal

# A lab is crowded if taking turns would keep more requests than this waiting.
CROWD = 64
# A device that has been leased for this long to a client that is no tune does not count towards a share.
_LONG_LEASE_SECONDS = 5.0


@dataclass(eq=False)
class _Tune:
    number: int
    report: wire.TuneReport
    started: float = field(default_factory=time.monotonic)
    # For each device, whatever about it the tune must hear of if it changes.
    roster: dict[str, object] = field(default_factory=dict)
    wanted: list[str] = field(default_factory=list)
    notices: list[wire.Notice] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    def status(self) -> wire.TuneStatus:
        return wire.TuneStatus(id=self.number, report=self.report, age=time.monotonic() - self.started)


class Tunes:
    def __init__(self, broker: Broker):
        self._broker = broker
        self._tunes: dict[int, _Tune] = {}
        self._changed: dict[int, _Tune] = {}
        self._numbers = itertools.count(1)
        # When every roster is next drawn up. Until then, only those of keys whose devices change are.
        self._review_at = 0.0

    def __len__(self) -> int:
        return len(self._tunes)

    def statuses(self) -> list[wire.TuneStatus]:
        return [tune.status() for tune in self._tunes.values()]

    def take_changes(self) -> tuple[list[wire.TuneStatus], list[wire.TuneStatus]]:
        """The tunes that have begun or progressed since the last call, and those that have ended."""
        changed, self._changed = self._changed.values(), {}
        return (
            [tune.status() for tune in changed if tune.number in self._tunes],
            [tune.status() for tune in changed if tune.number not in self._tunes],
        )

    async def serve(self, call: Call) -> None:
        hello = await call.read_first(wire.TuneReport)
        check_name("key", hello.key)
        call.caller.require(hello.key)
        if len(self._tunes) >= limits.TUNES:
            raise Refusal(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"the tracker has {limits.TUNES:,} tunes already"
            )
        report = wire.TuneReport(
            key=hello.key, holder=call.caller.signed(hello.holder), priority=hello.priority
        )
        tune = _Tune(next(self._numbers), report)
        self._tunes[tune.number] = tune
        try:
            self._note_progress(tune, hello)
            self._draw_up_rosters({hello.key})
            self._review_at = 0.0
            await first(self._read_progress(tune, call), self._send_changes(tune, call))
        finally:
            self._changed[tune.number] = self._tunes.pop(tune.number)
            self._review_at = 0.0

    def publish(self) -> None:
        """Wake the tunes whose rosters have changed, or whose devices others want."""
        keys = self._broker.take_changed_keys()
        if not self._tunes:
            return
        if time.monotonic() >= self._review_at:
            self._review_at = time.monotonic() + _LONG_LEASE_SECONDS
            keys = {tune.report.key for tune in self._tunes.values()}
        self._draw_up_rosters(keys)
        wanted: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in sorted(self._broker.awaited()):
            if claim := (device := self._broker.devices[name]).claim:
                wanted[claim.holder, device.identity.key].append(name)
        for tune in self._tunes.values():
            if (names := wanted.get((tune.report.holder, tune.report.key), [])) != tune.wanted:
                tune.wanted = names
                tune.has_news.set()

    def notify(self, end: End) -> None:
        """Tell a tune what an admin has done to it. It would otherwise take that for a passing fault."""
        if end.reason not in (Reason.RELEASED_BY_ADMIN, Reason.CANCELLED):
            return
        selector, is_cancelled = end.claim.selector, end.reason is Reason.CANCELLED
        for tune in self._tunes.values():
            if (tune.report.holder, tune.report.key) == (end.claim.holder, selector.key):
                tune.notices.append(
                    wire.Notice(device=selector.name, text=end.message, cancelled=is_cancelled)
                )
                tune.has_news.set()

    def _draw_up_rosters(self, keys: set[str]) -> None:
        # Tunes of different priorities are left to compete in the queue.
        groups: dict[tuple[str, int], list[_Tune]] = defaultdict(list)
        for tune in self._tunes.values():
            groups[tune.report.key, tune.report.priority].append(tune)
        of_key = self._broker.devices.of_key
        waiting = sum((len(tunes) - 1) * len(of_key(key)) for (key, _), tunes in groups.items())
        holders = {tune.report.holder for tune in self._tunes.values()}
        for (key, _), tunes in groups.items():
            if key not in keys:
                continue
            devices = {name: device for name, device in of_key(key).items() if _is_in_service(device)}
            shares = _shares(devices, tunes, holders) if waiting > CROWD else {}
            for tune in tunes:
                roster = {name: _traits(devices[name]) for name in shares.get(tune, devices)}
                if roster != tune.roster:
                    tune.roster = roster
                    tune.has_news.set()

    async def _read_progress(self, tune: _Tune, call: Call) -> None:
        while (data := await call.read()) is not None:
            self._note_progress(tune, messages.parse(wire.TuneReport, data))

    def _note_progress(self, tune: _Tune, progress: wire.TuneReport) -> None:
        tune.report.name = printable(progress.name, limits.NAME_CHARACTERS)
        tune.report.trials = progress.trials
        if 0 < progress.best_seconds < math.inf:
            tune.report.best_seconds = progress.best_seconds
        self._changed[tune.number] = tune

    async def _send_changes(self, tune: _Tune, call: Call) -> None:
        sent: dict[str, object] = {}
        with suppress(grpc.aio.BaseError):
            while True:
                tune.has_news.clear()
                devices = self._broker.devices
                roster = {name: traits for name, traits in tune.roster.items() if name in devices}
                change = wire.RosterChange(
                    added=[
                        messages.device_status(devices[name])
                        for name in roster
                        if roster[name] != sent.get(name)
                    ],
                    removed=sent.keys() - roster.keys(),
                    wanted=tune.wanted,
                    notices=tune.notices,
                )
                sent, tune.notices = roster, []
                await call.write(change.SerializeToString())
                await tune.has_news.wait()


def _is_in_service(device: RegisteredDevice) -> bool:
    return device.phase is not Phase.OFFLINE and device.usable


def _traits(device: RegisteredDevice) -> object:
    return device.report.target, device.report.cores, device.identity.host


def _shares(
    devices: dict[str, RegisteredDevice], tunes: list[_Tune], holders: set[str]
) -> dict[_Tune, Iterable[str]]:
    """Only devices that a tune can expect to use are dealt. The others stay with whoever has them."""
    long_ago = time.monotonic() - _LONG_LEASE_SECONDS
    doubtful = {
        name
        for name, device in devices.items()
        if device.complaint
        or (device.claim and device.claim.holder not in holders and (device.since or 0.0) < long_ago)
    }
    sound = [name for name in devices if name not in doubtful]
    if not sound:
        sound, doubtful = list(devices), set()
    shares = deal(sound, {tune: tune.roster for tune in tunes})
    return {tune: [*share, *doubtful.intersection(tune.roster)] for tune, share in shares.items()}
