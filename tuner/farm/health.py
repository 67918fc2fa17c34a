"""Telling a faulty device from a faulty candidate.

One failure does not say which of the two is at fault, so two more things are tried:

- A control: the device runs code that has passed before. If it fails that too, it is at fault.
- A second opinion: other devices run the candidate. If one of them passes it, the first is at fault.

A device at fault is set aside, and is tested again from time to time on the job that it failed.
"""

import logging
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from ...rpc.measurement import Cause, Failure, RunResult
from ...rpc.transport.text import printable
from ..jobs import LOST, Problem, RunInput, Runner

log = logging.getLogger("kernelfarm")

# A failure is the candidate's once this many devices that pass their controls agree on it.
_QUORUM = 3
# How many modules that passed are kept as controls for each problem. A single one might itself be erratic.
_CONTROLS = 3
# A kernel with a data race is wrong only at times, so it takes this many more passes to overrule a failure.
_CONFIRMATIONS = 4
# Near its time limit a candidate may pass on one healthy device and not on another. Below this share of the
# limit it may not.
_WELL_WITHIN_LIMIT = 0.25
# Any device may be lost in an outage. One that loses this many jobs with no answer between them is at fault.
_LOSSES_IN_A_ROW = 3
# The pause before a device that was set aside is tested again. It doubles with each failure.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 120.0
# How long a failure waits for a second opinion from devices that other clients hold: if the device that
# reported it passed a control, and if there was none to run.
_SHORT_PATIENCE_SECONDS, _LONG_PATIENCE_SECONDS = 10.0, 60.0


def loss_in(results: Sequence[RunResult]) -> Failure | None:
    return next((each.failure for each in results if each.failure and each.failure.cause == LOST), None)


def _failed_positions(results: Sequence[RunResult]) -> set[int]:
    return {position for position, result in enumerate(results) if result.failure}


@dataclass
class Inquiry:
    """What the devices have said so far of one job."""

    # Set by the first failure, so that every later device gets the same candidate, rival and time limit.
    inputs: list[RunInput] = field(default_factory=list)
    failed_on: dict[str, list[RunResult]] = field(default_factory=dict)
    lost_on: dict[str, Failure] = field(default_factory=dict)
    # Those of `failed_on` that passed a control straight afterwards.
    credible: set[str] = field(default_factory=set)
    # One device has both passed and failed it.
    erratic: bool = False
    patience_ends: float = math.inf

    def note_failure(self, name: str, inputs: list[RunInput], results: list[RunResult]) -> None:
        # In a race, an earlier device may have passed more of the entrants. It is asked to confirm that.
        kept = {
            other: earlier
            for other, earlier in self.failed_on.items()
            if not _failed_positions(earlier) < _failed_positions(results)
        }
        self.inputs, self.failed_on = inputs, {**kept, name: results}

    def confirm(self, runner: Runner, results: list[RunResult]) -> list[RunResult]:
        """Repeat each input that passed here but was wrong or crashed elsewhere, and keep any failure."""
        disputed = {
            position
            for earlier in self.failed_on.values()
            for position, result in enumerate(earlier)
            if result.failure and result.failure.cause in (Cause.WRONG_OUTPUT, Cause.CRASH)
        }
        confirmed = list(results)
        for position in disputed:
            for _ in range(0 if results[position].failure else _CONFIRMATIONS):
                [again] = runner.run([self.inputs[position]])
                if again.failure:
                    confirmed[position] = again
                    self.erratic |= again.failure.cause != LOST
                    break
        return confirmed


@dataclass(frozen=True)
class _Suspicion:
    cause: str
    # The job to test the device on, and when.
    evidence: RunInput
    retest_at: float


class DeviceHealth:
    """Which of a run's devices are set aside. Each device's thread calls it."""

    def __init__(self, publish: Callable[[str, str | None], None]) -> None:
        """`publish` is given a device's name and why it is set aside, or None when it is back in service."""
        self._publish = publish
        self._lock = threading.Lock()
        self._controls: defaultdict[Problem, deque[RunInput]] = defaultdict(lambda: deque(maxlen=_CONTROLS))
        self._suspicions: dict[str, _Suspicion] = {}
        self._pauses: dict[str, float] = {}
        self._losses: Counter[str] = Counter()

    def cause(self, name: str) -> str | None:
        """Why a device is set aside, if it is."""
        return suspicion.cause if (suspicion := self._suspicions.get(name)) else None

    def forget(self, problem: Problem) -> None:
        """Drop a problem's controls, which hold its cases."""
        with self._lock:
            self._controls.pop(problem, None)

    def seconds_to_retest(self, name: str) -> float:
        suspicion = self._suspicions.get(name)
        return max(0.0, suspicion.retest_at - time.monotonic()) if suspicion else 0.0

    def retest(self, name: str, runner: Runner) -> bool:
        """Give a device that is set aside the job that it failed. If it passes, it is back in service."""
        suspicion = self._suspicions[name]
        [result] = runner.run([suspicion.evidence])
        if result.failure:
            self._suspicions[name] = replace(suspicion, retest_at=self._next_retest(name))
        else:
            del self._suspicions[name]
            log.warning("device %s is back in service: it passes the job that it failed.", name)
        self._publish(name, self.cause(name))
        return not result.failure

    def note_loss(self, name: str, inquiry: Inquiry, loss: Failure) -> None:
        inquiry.lost_on[name] = loss
        self._losses[name] += 1

    def note_passes(
        self, name: str, inquiry: Inquiry, inputs: list[RunInput], results: list[RunResult]
    ) -> None:
        """Keep what a device passed as controls, and set aside the devices that failed it."""
        self._losses[name] = 0
        for position, (job, result) in enumerate(zip(inputs, results, strict=True)):
            if result.failure:
                continue
            with self._lock:
                if not any(job.module is each.module for each in self._controls[job.problem]):
                    self._controls[job.problem].appendleft(replace(job, rival=None))
            near_limit = (result.seconds or 0.0) > _WELL_WITHIN_LIMIT * job.time_limit
            failures = {other: earlier[position].failure for other, earlier in inquiry.failed_on.items()}
            for other, loss in inquiry.lost_on.items():
                if self._losses[other] >= _LOSSES_IN_A_ROW:
                    failures[other] = loss
            for other, failure in failures.items():
                if failure and not (near_limit and failure.cause == Cause.TIME_LIMIT):
                    self._set_aside(other, f"it fails code that {name} passes", failure, job)

    def examine(
        self,
        name: str,
        runner: Runner,
        inquiry: Inquiry,
        inputs: list[RunInput],
        results: list[RunResult],
        *,
        alone: bool,
    ) -> bool:
        """Run controls on a device that has failed a job, and return whether its failure is worth noting."""
        passed = any(not result.failure for result in results)
        controls = [] if passed else self._controls_for(inputs, alone)
        for control in controls:
            [result] = runner.run([control])
            if not result.failure:
                passed = True
                break
            if result.failure.cause == LOST:
                return False
            if control is controls[-1]:
                self._set_aside(name, "it fails code that passed before", result.failure, control)
                return False
        inquiry.note_failure(name, inputs, results)
        if passed:
            inquiry.credible.add(name)
        patience = _SHORT_PATIENCE_SECONDS if passed else _LONG_PATIENCE_SECONDS
        inquiry.patience_ends = min(inquiry.patience_ends, time.monotonic() + patience)
        return True

    def witness(self, inquiry: Inquiry, online: Collection[str], held: Collection[str]) -> str | None:
        """The device whose failure of a job stands, once there is no further opinion to wait for."""
        witnesses = [name for name in inquiry.failed_on if not self.cause(name)]
        unheard = [name for name in online if name not in inquiry.failed_on and not self.cause(name)]
        waiting = unheard and (time.monotonic() < inquiry.patience_ends or set(unheard) & set(held))
        agreed = inquiry.erratic or len(inquiry.credible.intersection(witnesses)) >= _QUORUM
        return witnesses[-1] if witnesses and (agreed or not waiting) else None

    def _controls_for(self, inputs: list[RunInput], alone: bool) -> list[RunInput]:
        """A module in doubt is its own control only if there is neither another module nor another device."""
        with self._lock:
            known = list(self._controls[inputs[0].problem])
        others = [each for each in known if not any(each.module is job.module for job in inputs)]
        return others or (known if alone else [])

    def _set_aside(self, name: str, finding: str, failure: Failure, evidence: RunInput) -> None:
        cause = printable(f"{finding} ({failure.cause}: {failure.message.rstrip('.')})")
        with self._lock:
            if name in self._suspicions:
                return
            self._suspicions[name] = _Suspicion(cause, evidence, self._next_retest(name))
        log.warning("device %s is set aside: %s. Its failures are not counted as trials.", name, cause)
        self._publish(name, cause)

    def _next_retest(self, name: str) -> float:
        pause = self._pauses.get(name, _FIRST_PAUSE_SECONDS)
        self._pauses[name] = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return time.monotonic() + pause
