"""Who gets which device: a state machine with no I/O, and no clock but the one it is given.

A claim is a client's request for a device, and a lease is a claim that has been given one.

Each method takes an event and returns the effects that the caller must carry out. Between events these hold:

- a device has at most one lease, and a claim at most one device;
- no available device fits a queued claim;
- a device is not offered again until its agent has reported the previous lease cleaned.

          offer             accept            release             cleaned
    IDLE -------> OFFERED --------> LEASED ---------> CLEANING ---------> IDLE
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from ..runtime.errors import suggest
from .settings import TrackerSettings

SECONDS_PER_PRIORITY = 3.0
ACCEPT_SECONDS = 5.0
CLEAN_SECONDS = 90.0
FORGET_SECONDS = 24 * 3600.0
SET_ASIDE_SECONDS = 3600.0


@dataclass(frozen=True)
class Identity:
    name: str
    key: str
    labels: Mapping[str, str] = field(default_factory=dict)
    host: str = ""


@dataclass(frozen=True)
class Report:
    """An agent's state, as in the AgentReport message."""

    target: str = ""
    fault: str = ""
    last_error: str = ""
    draining: bool = False
    cleaned: str = ""
    cores: tuple[int, ...] = ()


@dataclass(frozen=True)
class Selector:
    key: str = ""
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)

    def fits(self, device: Identity) -> bool:
        return (
            self.key in ("", device.key)
            and self.name in ("", device.name)
            and self.labels.items() <= device.labels.items()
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


@dataclass
class RegisteredDevice:
    identity: Identity
    report: Report
    phase: Phase = Phase.IDLE
    lease: str = ""
    claim: Claim | None = None
    # When the present phase times out.
    deadline: float = math.inf
    # Why it last went offline.
    lost: str = ""
    complaint: Complaint | None = None

    @property
    def usable(self) -> bool:
        return not (self.report.fault or self.report.draining)

    @property
    def state(self) -> str:
        """The phase as users see it."""
        if self.phase not in (Phase.IDLE, Phase.OFFLINE):
            return "leased"
        if self.phase is Phase.OFFLINE or self.report.draining:
            return "offline"
        return "quarantined" if self.report.fault else "idle"


class Reason(StrEnum):
    """Why a claim ended."""

    RELEASED = "released"
    UNKNOWN = "unknown"
    QUEUE_FULL = "queue_full"
    WAIT_OVER = "wait_over"
    HOLD_OVER = "hold_over"
    DEVICE_LOST = "device_lost"
    REVOKED = "revoked"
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


Effect = Offer | Withdraw | End | Evict


class Broker:
    def __init__(self, settings: TrackerSettings, clock: Callable[[], float], new_id: Callable[[], str]):
        self._settings, self._clock, self._new_id = settings, clock, new_id
        self._grace_ends = clock() + settings.grace
        self.devices: dict[str, RegisteredDevice] = {}
        # When each claim arrived. One whose offer fails goes back to its place in the queue.
        self._arrived: dict[Claim, float] = {}
        self._queue: dict[Claim, None] = {}
        # The queued claims that no known device has fitted yet.
        self._unproven: set[Claim] = set()
        # By name, the longest idle first.
        self._available: dict[str, RegisteredDevice] = {}
        self._assigned: dict[Claim, RegisteredDevice] = {}
        self._leases: dict[str, RegisteredDevice] = {}

    def has_room_for(self, name: str) -> bool:
        devices = self.devices
        return name in devices or len(devices) < self._settings.max_devices or bool(self._offline())

    def join(self, identity: Identity, report: Report) -> list[Effect]:
        """An agent has registered. It takes the place of any other of that name."""
        effects = self.leave(identity.name, "it registered again")
        earlier = self.devices.get(identity.name)
        if earlier is None and len(self.devices) >= self._settings.max_devices:
            del self.devices[min(self._offline(), key=lambda device: device.deadline).identity.name]
        device = self.devices[identity.name] = RegisteredDevice(identity, report)
        self._unproven = {claim for claim in self._unproven if not claim.selector.fits(identity)}
        return effects + self._place_device(device)

    def update(self, name: str, report: Report) -> list[Effect]:
        device = self.devices[name]
        device.report = report
        effects: list[Effect] = []
        if device.lease and report.cleaned == device.lease:
            effects = self._detach(device, report.fault or "its agent ended the lease")
            device.phase, device.deadline = Phase.IDLE, math.inf
        return effects + self._place_device(device)

    def leave(self, name: str, why: str) -> list[Effect]:
        device = self.devices.get(name)
        if device is None or device.phase is Phase.OFFLINE:
            return []
        self._available.pop(name, None)
        effects = self._detach(device, why)
        device.phase, device.deadline, device.lost = Phase.OFFLINE, self._clock() + FORGET_SECONDS, why
        return effects

    def request(self, claim: Claim) -> list[Effect]:
        self._arrived[claim] = self._clock()
        if effects := self._place_claim(claim):
            return effects
        if not self._fitting(claim):
            self._unproven.add(claim)
        if effects := self._expire(claim):
            return effects
        if len(self._queue) > (limit := self._settings.max_queue):
            return self._refuse(claim, Reason.QUEUE_FULL, f"the queue is full: {limit} requests are waiting")
        return []

    def accept(self, lease: str) -> tuple[Claim, RegisteredDevice] | None:
        """An agent has acknowledged an offer. None if that has been withdrawn."""
        device = self._leases.get(lease)
        if device is None or device.claim is None or device.phase is not Phase.OFFERED:
            return None
        device.phase, device.deadline = Phase.LEASED, self._clock() + self.hold(device.claim)
        return device.claim, device

    def release(self, claim: Claim) -> list[Effect]:
        """A client has gone, whatever the state of its claim."""
        device = self._assigned.get(claim)
        self._forget(claim)
        if device is None:
            return []
        device.phase, device.deadline, device.claim = Phase.CLEANING, self._clock() + CLEAN_SECONDS, None
        return [Withdraw(device.identity.name, device.lease)]

    def set_aside(self, name: str, holder: str, cause: str) -> None:
        """Make a device the last choice for a while. With no cause, a holder withdraws its own complaint."""
        device = self.devices[name]
        if cause:
            device.complaint = Complaint(holder, cause, self._clock() + SET_ASIDE_SECONDS)
        elif device.complaint and device.complaint.holder == holder:
            device.complaint = None

    def tick(self) -> list[Effect]:
        """Expire whatever has passed its deadline."""
        now = self._clock()
        effects: list[Effect] = []
        for device in self.devices.values():
            if device.complaint and device.complaint.expires <= now:
                device.complaint = None
        for device in [device for device in self.devices.values() if device.deadline <= now]:
            name, claim = device.identity.name, device.claim
            if device.phase is Phase.OFFLINE:
                del self.devices[name]
            elif device.phase is Phase.LEASED and claim:
                message = f"the lease on {name} reached its limit of {self.hold(claim):g} s"
                effects += [End(claim, Reason.HOLD_OVER, message), *self.release(claim)]
            else:
                why = f"it did not {'accept' if claim else 'clean up after'} a lease in time"
                effects += [Evict(name, why), *self.leave(name, why)]
        for claim in list(self._queue):
            effects += self._expire(claim)
        return effects

    def hold(self, claim: Claim) -> float:
        return min(claim.hold, self._settings.max_hold)

    def is_wanted(self, lease: str) -> bool:
        """Whether the holder of a lease should give it up when convenient."""
        device = self._leases.get(lease)
        if device is None or device.claim is None:
            return False
        others = (claim for claim in self._queue if claim.holder != device.claim.holder)
        return device.report.draining or any(claim.selector.fits(device.identity) for claim in others)

    def queue(self) -> list[tuple[Claim, float]]:
        """The waiting claims in the order of service, each with the seconds that it has waited."""
        now = self._clock()
        return [(claim, now - self._arrived[claim]) for claim in sorted(self._queue, key=self._rank)]

    def _rank(self, claim: Claim) -> float:
        # Priority is a head start, so a claim that has waited long enough outranks every newcomer.
        return self._arrived[claim] - claim.priority * SECONDS_PER_PRIORITY

    def _fitting(self, claim: Claim) -> list[RegisteredDevice]:
        return [device for device in self.devices.values() if claim.selector.fits(device.identity)]

    def _offline(self) -> list[RegisteredDevice]:
        return [device for device in self.devices.values() if device.phase is Phase.OFFLINE]

    def _place_claim(self, claim: Claim) -> list[Effect]:
        last_choice = None
        for device in self._available.values():
            if claim.selector.fits(device.identity):
                if not device.complaint:
                    return self._offer(device, claim)
                last_choice = last_choice or device
        if last_choice:
            return self._offer(last_choice, claim)
        self._queue[claim] = None
        return []

    def _place_device(self, device: RegisteredDevice) -> list[Effect]:
        if device.phase is not Phase.IDLE or not device.usable:
            self._available.pop(device.identity.name, None)
        elif claims := [claim for claim in self._queue if claim.selector.fits(device.identity)]:
            return self._offer(device, min(claims, key=self._rank))
        else:
            self._available[device.identity.name] = device
        return []

    def _offer(self, device: RegisteredDevice, claim: Claim) -> list[Effect]:
        self._queue.pop(claim, None)
        self._available.pop(device.identity.name, None)
        device.phase, device.deadline = Phase.OFFERED, self._clock() + ACCEPT_SECONDS
        device.claim, device.lease = claim, self._new_id()
        self._assigned[claim] = self._leases[device.lease] = device
        return [Offer(device.identity.name, device.lease, claim)]

    def _detach(self, device: RegisteredDevice, why: str) -> list[Effect]:
        """Take a device's lease away. A client that was never granted it simply goes on waiting."""
        self._leases.pop(device.lease, None)
        claim, device.claim, device.lease = device.claim, None, ""
        if claim is None:
            return []
        if device.phase is Phase.LEASED:
            return self._refuse(claim, Reason.DEVICE_LOST, f"device {device.identity.name} was lost: {why}")
        del self._assigned[claim]
        return self._place_claim(claim)

    def _expire(self, claim: Claim) -> list[Effect]:
        now = self._clock()
        overdue = now >= self._arrived[claim] + claim.wait
        if claim in self._unproven and (overdue or now >= self._grace_ends):
            return self._refuse(claim, Reason.UNKNOWN, self._explain_unknown(claim.selector))
        if not overdue:
            return []
        fitting = self._fitting(claim)
        # A device that has just been released is as good as idle, so that `wait=0` works back to back.
        cleaning = any(device.phase is Phase.CLEANING and device.usable for device in fitting)
        if cleaning and now < self._arrived[claim] + claim.wait + ACCEPT_SECONDS:
            return []
        states = "; ".join(_describe(device) for device in fitting[:5])
        message = f"no device with {claim.selector} came free in {claim.wait:g} s: {states or 'none is left'}"
        return self._refuse(claim, Reason.WAIT_OVER, message)

    def _explain_unknown(self, selector: Selector) -> str:
        known = [device.identity for device in self.devices.values()]
        keys, names = {device.key for device in known}, {device.name for device in known}
        if not known:
            hint = "The tracker has no devices: start one with `kernelfarm device`."
        elif selector.key and selector.key not in keys:
            hint = f"Known keys: {', '.join(sorted(keys))}."
        elif selector.name and selector.name not in names:
            hint = suggest(selector.name, names)
        else:
            hint = "`kernelfarm status` lists the devices with their keys and labels."
        return f"no device has {selector}. {hint}"

    def _refuse(self, claim: Claim, reason: Reason, message: str) -> list[Effect]:
        self._forget(claim)
        return [End(claim, reason, message)]

    def _forget(self, claim: Claim) -> None:
        self._arrived.pop(claim, None)
        self._queue.pop(claim, None)
        self._assigned.pop(claim, None)
        self._unproven.discard(claim)


def _describe(device: RegisteredDevice) -> str:
    holder = f" to {device.claim.holder}" if device.claim else ""
    fault = f" ({device.report.fault})" if device.state == "quarantined" else ""
    return f"{device.identity.name} is {device.state}{holder}{fault}"
