"""The log of what happened in a lab, its recent leases, and the counts behind the metrics."""

import json
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from ..rpc.transport import limits
from .entities import Reason

# Each message is one JSON object, so no name can forge a line.
log = logging.getLogger("kernelfarm.leases")

# Anyone who can reach the port can be refused, so only so many refusals are logged in so many seconds.
_LOGGED_REFUSALS, _REFUSAL_SECONDS = 30, 10.0


@dataclass(frozen=True)
class PastLease:
    device: str
    key: str
    holder: str
    # On the monotonic clock.
    began: float
    ended: float
    reason: Reason


class Ledger:
    def __init__(self) -> None:
        self.grants = self.ended_leases = self.refusals = 0
        self.leased_seconds = 0.0
        self.relayed_bytes = 0
        self.endings: Counter[Reason] = Counter()
        self.history: deque[PastLease] = deque(maxlen=limits.PAST_LEASES)
        self._started = time.monotonic()
        self._logged_refusals: deque[float] = deque(maxlen=_LOGGED_REFUSALS)
        self._unlogged_refusals = 0

    @property
    def history_start(self) -> float:
        """No lease that ended after this is missing from the history."""
        return self.history[0].ended if self.ended_leases > len(self.history) else self._started

    @contextmanager
    def lease(self, holder: str, device: str, key: str, reason: Callable[[], Reason]) -> Iterator[None]:
        """Log a lease's start as well as its end, so that a crash of the tracker does not hide it."""
        began = time.monotonic()
        self.grants += 1
        record("granted", device=device, holder=holder)
        try:
            yield
        finally:
            self.history.append(past := PastLease(device, key, holder, began, time.monotonic(), reason()))
            self.ended_leases += 1
            self.leased_seconds += past.ended - began
            record(
                "ended",
                device=device,
                holder=holder,
                seconds=round(past.ended - began, 3),
                reason=past.reason,
            )

    def refusal(self, token: str | None, peer: str, reason: str) -> None:
        self.refusals += 1
        now, logged = time.monotonic(), self._logged_refusals
        if len(logged) == _LOGGED_REFUSALS and now < logged[0] + _REFUSAL_SECONDS:
            self._unlogged_refusals += 1
            return
        logged.append(now)
        record("refused", token=token, peer=peer, reason=reason, skipped=self._unlogged_refusals)
        self._unlogged_refusals = 0


def record(event: str, **fields: object) -> None:
    if log.isEnabledFor(logging.INFO):
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        log.info("%s", json.dumps({"time": now, "event": event, **fields}))
