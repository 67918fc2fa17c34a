"""What the owner of a tracker can choose."""

from dataclasses import dataclass
from pathlib import Path

from ..rpc.transport import address


@dataclass(frozen=True, kw_only=True)
class TrackerSettings:
    listen: str = address.DEFAULT
    # The folder that `kernelfarm lab` made. With it, the tracker speaks TLS and asks for tokens.
    lab: Path | None = None
    insecure: bool = False
    # Where to serve Prometheus metrics, as HOST:PORT.
    metrics: str | None = None
    max_hold: float = 3600.0
    max_queue: int = 1000
    max_devices: int = 10_000
    # For this many seconds after a start, an unknown key may belong to an agent that is reconnecting.
    grace: float = 5.0
