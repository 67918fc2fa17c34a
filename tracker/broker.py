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
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..runtime.errors import suggest
from .entities import (
    Claim,
    Complaint,
    DeviceTable,
    Drain,
    Effect,
    End,
    Evict,
    Identity,
    Offer,
    Phase,
    Reason,
    RegisteredDevice,
    Remind,
    Report,
    Selector,
    Withdraw,
)
from .settings import TrackerSettings

SECONDS_PER_PRIORITY = 3.0
ACCEPT_SECONDS = 5.0
CLEAN_SECONDS = 90.0
FORGET_SECONDS = 24 * 3600.0
SET_ASIDE_SECONDS = 3600.0


@dataclass
class Changes:
    """What has changed since it was last asked for."""

    # The key of each device that has changed, or has been forgotten.
    devices: dict[str, str] = field(default_factory=dict)
    queue: bool = False


class Broker:
    def __init__(self, settings: TrackerSettings, clock: Callable[[], float], new_id: Callable[[], str]):
        self._settings, self._clock, self._new_id = settings, clock, new_id
        self._grace_ends = clock() + settings.grace
        self.devices = DeviceTable()
        # When each claim arrived. One whose offer fails goes back to its place in the queue.
        self._arrived: dict[Claim, float] = {}
        self._queue: dict[Claim, None] = {}
        # The queued claims that no known device has fitted yet.
        self._unproven: set[Claim] = set()
        # The longest idle first.
        self._available = DeviceTable()
        self._assigned: dict[Claim, RegisteredDevice] = {}
        self._leases: dict[str, RegisteredDevice] = {}
        # No device has a deadline before this.
        self._next_deadline = math.inf
        self._changes = Changes()
        self._changed_keys: set[str] = set()

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        return changes

    def take_changed_keys(self) -> set[str]:
        """The keys of the devices that have changed since this was last called."""
        keys, self._changed_keys = self._changed_keys, set()
        return keys

    def has_room_for(self, name: str) -> bool:
        devices = self.devices
        return name in devices or len(devices) < self._settings.max_devices or bool(self._forgettable())

    def join(self, identity: Identity, report: Report) -> list[Effect]:
        """An agent has registered. It takes the place of any other of that name."""
        effects = self.leave(identity.name, "it registered again")
        earlier = self.devices.get(identity.name)
        if earlier is None and len(self.devices) >= self._settings.max_devices:
            self._remove(min(self._forgettable(), key=lambda device: device.deadline))
        drain = earlier.drain if earlier else None
        if report.draining and not (earlier and earlier.resumed):
            drain = drain or Drain()  # This tracker has restarted, and the agent has not.
        self.devices.discard(identity.name)
        self.devices.add(device := RegisteredDevice(identity, report, drain=drain))
        self._enter(device, Phase.IDLE)
        self._unproven = {claim for claim in self._unproven if not claim.selector.fits(identity)}
        if report.draining != bool(drain):
            effects.append(Remind(identity.name, bool(drain)))
        return effects + self._place_device(device)

    def restore(self, identity: Identity, drain: Drain) -> None:
        """List a device that was drained before this tracker started."""
        lost = "its agent has not connected since the tracker started"
        self.devices.add(RegisteredDevice(identity, Report(), Phase.OFFLINE, lost=lost, drain=drain))

    def update(self, name: str, report: Report) -> list[Effect]:
        device = self.devices[name]
        if report != device.report:
            self._note_change(device)
        device.report = report
        effects: list[Effect] = []
        if device.lease and report.cleaned == device.lease:
            effects = self._detach(device, report.fault or "its agent ended the lease")
            self._enter(device, Phase.IDLE)
        return effects + self._place_device(device)

    def leave(self, name: str, why: str) -> list[Effect]:
        device = self.devices.get(name)
        if device is None or device.phase is Phase.OFFLINE:
            return []
        self._available.discard(name)
        effects = self._detach(device, why)
        # An agent that drained only in order to exit is not drained now.
        device.report, device.lost = replace(device.report, draining=False), why
        self._enter(device, Phase.OFFLINE, math.inf if device.drain else FORGET_SECONDS)
        return effects

    def drain(self, name: str, drain: Drain | None) -> list[Effect]:
        """Drain a device, or with None resume it. One that is drained is not forgotten, however long away."""
        device = self.devices[name]
        device.drain, device.resumed = drain, drain is None
        self._note_change(device)
        if device.phase is Phase.OFFLINE:
            device.deadline = math.inf if drain else self._due_in(FORGET_SECONDS)
            return []
        return [Remind(name, bool(drain)), *self._place_device(device)]

    def forget(self, name: str, message: str) -> list[Effect]:
        """Drop an offline device, and refuse the claims that no other fits."""
        self._remove(device := self.devices[name])
        waiting = [claim for claim in self._queue if claim.selector.fits(device.identity)]
        stranded = [claim for claim in waiting if not any(self.devices.fitting(claim.selector))]
        return [effect for claim in stranded for effect in self.end(claim, Reason.UNKNOWN, message)]

    def request(self, claim: Claim) -> list[Effect]:
        self._arrived[claim] = self._clock()
        if effects := self._place_claim(claim):
            return effects
        if not any(self.devices.fitting(claim.selector)):
            self._unproven.add(claim)
        if effects := self._expire_claim(claim):
            return effects
        if len(self._queue) > (limit := self._settings.max_queue):
            return self.end(claim, Reason.QUEUE_FULL, f"the queue is full: {limit} requests are waiting")
        return []

    def accept(self, lease: str) -> tuple[Claim, RegisteredDevice] | None:
        """An agent has acknowledged an offer. None if that has been withdrawn."""
        device = self._leases.get(lease)
        if device is None or device.claim is None or device.phase is not Phase.OFFERED:
            return None
        self._enter(device, Phase.LEASED, self.hold(device.claim))
        return device.claim, device

    def release(self, claim: Claim) -> list[Effect]:
        """A client has gone, whatever the state of its claim."""
        device = self._assigned.get(claim)
        self._drop(claim)
        if device is None:
            return []
        device.claim = None
        self._enter(device, Phase.CLEANING, CLEAN_SECONDS)
        return [Withdraw(device.identity.name, device.lease)]

    def end(self, claim: Claim, reason: Reason, message: str) -> list[Effect]:
        """End a claim, whatever its state, and tell its client why."""
        return [End(claim, reason, message), *self.release(claim)]

    def set_aside(self, name: str, holder: str, cause: str) -> None:
        """Make a device the last choice for a while. With no cause, a holder withdraws its own complaint."""
        device = self.devices[name]
        self._note_change(device)
        if cause:
            device.complaint = Complaint(holder, cause, self._due_in(SET_ASIDE_SECONDS))
        elif device.complaint and device.complaint.holder == holder:
            device.complaint = None

    def tick(self) -> list[Effect]:
        """Expire whatever has passed its deadline."""
        effects: list[Effect] = []
        if self._clock() >= self._next_deadline:
            self._next_deadline = math.inf
            for device in list(self.devices.values()):
                effects += self._expire_device(device)
                expires = device.complaint.expires if device.complaint else math.inf
                self._next_deadline = min(self._next_deadline, device.deadline, expires)
        for claim in list(self._queue):
            effects += self._expire_claim(claim)
        return effects

    def hold(self, claim: Claim) -> float:
        return min(claim.hold, self._settings.max_hold)

    def is_wanted(self, lease: str) -> bool:
        """Whether the holder of a lease should give it up when convenient."""
        device = self._leases.get(lease)
        if device is None or device.claim is None:
            return False
        others = (claim for claim in self._queue if claim.holder != device.claim.holder)
        return device.draining or any(claim.selector.fits(device.identity) for claim in others)

    def awaited(self) -> set[str]:
        """The leased devices that another holder is queueing for. Requests that are alike share a search."""
        alike: dict[object, list[Claim]] = defaultdict(list)
        for claim in self._queue:
            selector = claim.selector
            alike[selector.key, selector.name, frozenset(selector.labels.items()), selector.allowed].append(
                claim
            )
        return {
            device.identity.name
            for claims in alike.values()
            for device in self.devices.fitting(claims[0].selector)
            if device.claim and any(claim.holder != device.claim.holder for claim in claims)
        }

    def queue(self) -> list[tuple[Claim, float]]:
        """The waiting claims in the order of service, each with the seconds that it has waited."""
        now = self._clock()
        return [(claim, now - self._arrived[claim]) for claim in sorted(self._queue, key=self._rank)]

    def _rank(self, claim: Claim) -> float:
        # Priority is a head start, so a claim that has waited long enough outranks every newcomer.
        return self._arrived[claim] - claim.priority * SECONDS_PER_PRIORITY

    def _forgettable(self) -> list[RegisteredDevice]:
        return [each for each in self.devices.values() if each.phase is Phase.OFFLINE and not each.drain]

    def _enter(self, device: RegisteredDevice, phase: Phase, seconds: float = math.inf) -> None:
        device.phase, device.since, device.deadline = phase, self._clock(), self._due_in(seconds)
        self._note_change(device)

    def _due_in(self, seconds: float) -> float:
        deadline = self._clock() + seconds
        self._next_deadline = min(self._next_deadline, deadline)
        return deadline

    def _note_change(self, device: RegisteredDevice) -> None:
        self._changes.devices[device.identity.name] = device.identity.key
        self._changed_keys.add(device.identity.key)

    def _remove(self, device: RegisteredDevice) -> None:
        self.devices.discard(device.identity.name)
        self._note_change(device)

    def _place_claim(self, claim: Claim) -> list[Effect]:
        last_choice = None
        for device in self._available.fitting(claim.selector):
            if not device.complaint:
                return self._offer(device, claim)
            last_choice = last_choice or device
        if last_choice:
            return self._offer(last_choice, claim)
        self._queue[claim], self._changes.queue = None, True
        return []

    def _place_device(self, device: RegisteredDevice) -> list[Effect]:
        if device.phase is not Phase.IDLE or not device.usable:
            self._available.discard(device.identity.name)
        elif claims := [claim for claim in self._queue if claim.selector.fits(device.identity)]:
            return self._offer(device, min(claims, key=self._rank))
        else:
            self._available.add(device)
        return []

    def _offer(self, device: RegisteredDevice, claim: Claim) -> list[Effect]:
        self._unqueue(claim)
        self._available.discard(device.identity.name)
        self._enter(device, Phase.OFFERED, ACCEPT_SECONDS)
        device.claim, device.lease = claim, self._new_id()
        self._assigned[claim] = self._leases[device.lease] = device
        return [Offer(device.identity.name, device.lease, claim)]

    def _detach(self, device: RegisteredDevice, why: str) -> list[Effect]:
        """Take a device's lease away. A client that was never granted it simply goes on waiting."""
        self._leases.pop(device.lease, None)
        claim, device.claim, device.lease = device.claim, None, ""
        if claim is None:
            return []
        del self._assigned[claim]
        if device.phase is Phase.LEASED:
            return self.end(claim, Reason.DEVICE_LOST, f"device {device.identity.name} was lost: {why}")
        return self._place_claim(claim)

    def _expire_device(self, device: RegisteredDevice) -> list[Effect]:
        name, claim, now = device.identity.name, device.claim, self._clock()
        if device.complaint and device.complaint.expires <= now:
            device.complaint = None
            self._note_change(device)
        if now < device.deadline:
            return []
        if device.phase is Phase.OFFLINE:
            self._remove(device)
            return []
        if device.phase is Phase.LEASED and claim:
            message = f"the lease on {name} reached its limit of {self.hold(claim):g} s"
            return self.end(claim, Reason.HOLD_OVER, message)
        why = f"it did not {'accept' if claim else 'clean up after'} a lease in time"
        return [Evict(name, why), *self.leave(name, why)]

    def _expire_claim(self, claim: Claim) -> list[Effect]:
        now = self._clock()
        overdue = now >= self._arrived[claim] + claim.wait
        if claim in self._unproven and (overdue or now >= self._grace_ends):
            return self.end(claim, Reason.UNKNOWN, self._explain_unknown(claim.selector))
        if not overdue:
            return []
        fitting = list(self.devices.fitting(claim.selector))
        # A device that has just been released is as good as idle, so that `wait=0` works back to back.
        cleaning = any(device.phase is Phase.CLEANING and device.usable for device in fitting)
        if cleaning and now < self._arrived[claim] + claim.wait + ACCEPT_SECONDS:
            return []
        states = "; ".join(_describe(device) for device in fitting[:5])
        message = f"no device with {claim.selector} came free in {claim.wait:g} s: {states or 'none is left'}"
        return self.end(claim, Reason.WAIT_OVER, message)

    def _explain_unknown(self, selector: Selector) -> str:
        known = [device.identity for device in self.devices.values() if selector.may_use(device.identity)]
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

    def _drop(self, claim: Claim) -> None:
        self._arrived.pop(claim, None)
        self._unqueue(claim)
        self._assigned.pop(claim, None)
        self._unproven.discard(claim)

    def _unqueue(self, claim: Claim) -> None:
        if claim in self._queue:
            del self._queue[claim]
            self._changes.queue = True


def _describe(device: RegisteredDevice) -> str:
    holder = f" to {device.claim.holder}" if device.claim else ""
    note = f" ({device.report.fault})" if device.state == "quarantined" else ""
    if device.drain:
        note = f" (drained{device.drain.reason and f': {device.drain.reason}'})"
    return f"{device.identity.name} is {device.state}{holder}{note}"
