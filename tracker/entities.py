"""What the broker deals in: devices and claims, why a claim ends, and the effects of an event."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto


@dataclass(frozen=True)
class Identity:
    name: str
    key: str
    labels: Mapping[str, str] = field(default_factory=dict)
    host: str = ""
    version: str = ""
    # The name of its agent's token.
    token: str = ""


@dataclass(frozen=True)
class Report:
    """An agent's state, as in the AgentReport message."""

    target: str = ""
    fault: str = ""
    last_error: str = ""
    draining: bool = False
    cleaned: str = ""
    cores: tuple[int, ...] = ()
    power_cycles: int = 0


@dataclass(frozen=True)
class Selector:
    key: str = ""
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # The keys that the client's token is limited to, if it is.
    allowed: tuple[str, ...] = ()

    def may_use(self, device: Identity) -> bool:
        return not self.allowed or device.key in self.allowed

    def fits(self, device: Identity) -> bool:
        return (
            self.key in ("", device.key)
            and self.name in ("", device.name)
            and self.labels.items() <= device.labels.items()
            and self.may_use(device)
        )

    def __str__(self) -> str:
        parts = [f"{what} {value}" for what, value in (("key", self.key), ("name", self.name)) if value]
        parts += [f"{label}={value}" for label, value in sorted(self.labels.items())]
        return ", ".join(parts) or "any device"


@dataclass(frozen=True, eq=False)
class Claim:
    """One client's request for one device. Two claims are never equal."""

    selector: Selector
    holder: str
    priority: int = 0
    wait: float = math.inf
    hold: float = math.inf
    # What an admin calls it by.
    number: int = 0


class Phase(Enum):
    IDLE = auto()
    OFFERED = auto()
    LEASED = auto()
    CLEANING = auto()
    OFFLINE = auto()


@dataclass(frozen=True)
class Complaint:
    """A client's report that a device fails code which should pass."""

    holder: str
    cause: str
    expires: float


@dataclass(frozen=True)
class Drain:
    """An admin's order that a device get no leases."""

    by: str = ""
    reason: str = ""
    # Why the lab's folder does not have it, if that is so.
    unsaved: str = ""


@dataclass
class RegisteredDevice:
    identity: Identity
    report: Report
    phase: Phase = Phase.IDLE
    lease: str = ""
    claim: Claim | None = None
    # When the present phase began, if that is known, and when it times out.
    since: float | None = None
    deadline: float = math.inf
    # Why it last went offline.
    lost: str = ""
    complaint: Complaint | None = None
    drain: Drain | None = None
    # An admin has resumed it, which an agent that was cut off meanwhile has yet to hear.
    resumed: bool = False

    @property
    def draining(self) -> bool:
        """An agent also drains by itself, before it exits."""
        return self.drain is not None or self.report.draining

    @property
    def usable(self) -> bool:
        return not (self.report.fault or self.draining)

    @property
    def state(self) -> str:
        """The phase as users see it."""
        if self.phase not in (Phase.IDLE, Phase.OFFLINE):
            return "leased"
        if self.phase is Phase.OFFLINE or self.draining:
            return "offline"
        return "quarantined" if self.report.fault else "idle"


class DeviceTable(Mapping[str, RegisteredDevice]):
    """Devices by name, in the order that they were added. Finding a key's does not visit the others."""

    def __init__(self) -> None:
        self._by_name: dict[str, RegisteredDevice] = {}
        self._by_key: dict[str, dict[str, RegisteredDevice]] = {}

    def __getitem__(self, name: str) -> RegisteredDevice:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def add(self, device: RegisteredDevice) -> None:
        identity = device.identity
        self._by_name[identity.name] = self._by_key.setdefault(identity.key, {})[identity.name] = device

    def discard(self, name: str) -> None:
        if device := self._by_name.pop(name, None):
            del self._by_key[device.identity.key][name]
            if not self._by_key[device.identity.key]:
                del self._by_key[device.identity.key]

    def of_key(self, key: str) -> Mapping[str, RegisteredDevice]:
        return self._by_key.get(key, {})

    def fitting(self, selector: Selector) -> Iterator[RegisteredDevice]:
        among = self.of_key(selector.key) if selector.key else self._by_name
        if selector.name:
            among = {selector.name: among[selector.name]} if selector.name in among else {}
        return (device for device in among.values() if selector.fits(device.identity))


class Reason(StrEnum):
    """Why a claim ended."""

    RELEASED = "released"
    UNKNOWN = "unknown"
    QUEUE_FULL = "queue_full"
    WAIT_OVER = "wait_over"
    HOLD_OVER = "hold_over"
    DEVICE_LOST = "device_lost"
    REVOKED = "revoked"
    EXPIRED = "expired"
    RELEASED_BY_ADMIN = "released_by_admin"
    CANCELLED = "cancelled"
    TRACKER_STOPPED = "tracker_stopped"


@dataclass(frozen=True)
class Offer:
    """Ask an agent to serve a lease."""

    device: str
    lease: str
    claim: Claim


@dataclass(frozen=True)
class Withdraw:
    """Tell an agent that a lease is over."""

    device: str
    lease: str


@dataclass(frozen=True)
class End:
    """Tell a client that its claim is over."""

    claim: Claim
    reason: Reason
    message: str


@dataclass(frozen=True)
class Evict:
    """Disconnect an agent, which the broker now counts as offline."""

    device: str
    message: str


@dataclass(frozen=True)
class Remind:
    """Tell an agent whether it is drained, so that it can tell a tracker that has restarted."""

    device: str
    draining: bool


Effect = Offer | Withdraw | End | Evict | Remind
