"""The log of who held what, and the counts behind the metrics."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from .broker import Reason

# Each message is one JSON object, so no name can forge a line.
log = logging.getLogger("kernelfarm.leases")


class Ledger:
    def __init__(self) -> None:
        self.grants = 0
        self.leased_seconds = 0.0
        self.relayed_bytes = 0
        self.endings: Counter[Reason] = Counter()

    @contextmanager
    def lease(self, holder: str, device: str, reason: Callable[[], Reason]) -> Iterator[None]:
        """Log a lease's start as well as its end, so that a crash of the tracker does not hide it."""
        start = time.monotonic()
        self.grants += 1
        _record(event="granted", device=device, holder=holder)
        try:
            yield
        finally:
            seconds = time.monotonic() - start
            self.leased_seconds += seconds
            _record(event="ended", device=device, holder=holder, seconds=round(seconds, 3), reason=reason())


def _record(**fields: object) -> None:
    if log.isEnabledFor(logging.INFO):
        log.info("%s", json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields}))
