"""Whoever watches the whole lab. Each change is put into one message, which they all get."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from contextlib import suppress

import grpc

from ...proto import tracker_pb2 as wire
from .. import messages
from ..broker import Broker
from ..calls import Call
from ..ledger import Ledger, PastLease
from .tunes import Tunes

# A watcher that is this many messages behind gets the whole lab in their place, so that none pile up.
BACKLOG = 40


class Watchers:
    def __init__(self, broker: Broker, ledger: Ledger, tunes: Tunes):
        self._broker, self._ledger, self._tunes = broker, ledger, tunes
        self._outboxes: set[asyncio.Queue[wire.LabChange]] = set()
        self._published_leases = 0

    async def serve(self, call: Call) -> None:
        with suppress(grpc.aio.BaseError):
            while True:
                await self._send_until_behind(call)

    def publish(self) -> None:
        changes, (tunes, ended_tunes) = self._broker.take_changes(), self._tunes.take_changes()
        ended_leases = self._ledger.ended_leases - self._published_leases
        self._published_leases += ended_leases
        if not (
            self._outboxes and (changes.devices or changes.queue or tunes or ended_tunes or ended_leases)
        ):
            return
        devices = self._broker.devices
        forgotten = [(name, key) for name, key in changes.devices.items() if name not in devices]
        change = wire.LabChange(
            changed=wire.LabStatus(
                devices=[
                    messages.device_status(devices[name]) for name in changes.devices if name in devices
                ],
                queue=messages.waiters(self._broker) if changes.queue else (),
                tunes=tunes,
            ),
            has_queue=changes.queue,
            gone=wire.LabStatus(
                devices=[wire.DeviceStatus(name=name, key=key) for name, key in forgotten], tunes=ended_tunes
            ),
            history=_past(itertools.islice(reversed(self._ledger.history), ended_leases))[::-1],
        )
        for outbox in self._outboxes:
            if outbox.qsize() <= BACKLOG:
                outbox.put_nowait(change)

    async def _send_until_behind(self, call: Call) -> None:
        self.publish()  # The next change must not repeat a lease that the whole lab has.
        change = wire.LabChange(
            whole=True,
            changed=messages.lab_status(self._broker, self._tunes.statuses()),
            has_queue=True,
            history=_past(self._ledger.history),
            history_seconds=time.monotonic() - self._ledger.history_start,
            is_admin=call.caller.is_admin,
        )
        outbox: asyncio.Queue[wire.LabChange] = asyncio.Queue()
        self._outboxes.add(outbox)
        try:
            while outbox.qsize() < BACKLOG:
                await call.write(_limited(change, call.caller.keys).SerializeToString())
                change = await outbox.get()
        finally:
            self._outboxes.remove(outbox)


def _past(leases: Iterable[PastLease]) -> list[wire.PastLease]:
    now = time.monotonic()
    return [
        wire.PastLease(
            device=each.device,
            key=each.key,
            holder=each.holder,
            began=now - each.began,
            ended=now - each.ended,
            reason=each.reason,
        )
        for each in leases
    ]


def _limited(change: wire.LabChange, keys: tuple[str, ...]) -> wire.LabChange:
    if not keys:
        return change
    return wire.LabChange(
        whole=change.whole,
        changed=messages.limited(change.changed, keys),
        has_queue=change.has_queue,
        gone=messages.limited(change.gone, keys),
        history=[lease for lease in change.history if lease.key in keys],
        history_seconds=change.history_seconds,
        is_admin=change.is_admin,
    )
