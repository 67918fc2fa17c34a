"""Running candidates on one device: one that is leased from a lab, or one behind a user's own Runner."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol
from weakref import WeakKeyDictionary

from ... import rpc
from ...rpc.measurement import Failure, RunResult
from ...runtime.errors import ArgumentError, DeviceLostError
from ..jobs import LOST, Problem, RunInput, Runner


class DeviceRunner(Runner, Protocol):
    """A Runner for a device that must be acquired before use, and that others may want."""

    def acquire(self, wait: float) -> bool:
        """Take the device, or give up after `wait` seconds."""

    def race(self, inputs: list[RunInput], seconds: float) -> list[RunResult]:
        """Check and time candidates for one problem against each other. Their `seconds` can be compared."""

    def is_wanted(self) -> bool:
        """Whether to hand the device back, because others wait for it or it is gone."""

    def release(self) -> None: ...

    def close(self) -> None:
        """Release the device for good. It may be called from another thread, and interrupts a call."""


class LabRunner:
    """Measures on one of a tracker's devices, for as long as it has the lease."""

    def __init__(self, client: rpc.Client, key: str, name: str, priority: int) -> None:
        self._client = client
        self._key, self._name, self._priority = key, name, priority
        self._device: rpc.Device | None = None
        # A bench holds its problem's arrays, and must not keep them once the run has let go of the problem.
        self._benches: WeakKeyDictionary[Problem, rpc.Bench] = WeakKeyDictionary()

    def acquire(self, wait: float) -> bool:
        with contextlib.suppress(rpc.WaitExpiredError, DeviceLostError):
            self._device = self._client.lease(self._key, name=self._name, priority=self._priority, wait=wait)
        return self._device is not None

    def run(self, inputs: list[RunInput], /) -> list[RunResult]:
        return [self._run(job) for job in inputs]

    def race(self, inputs: list[RunInput], seconds: float) -> list[RunResult]:
        modules, first = [job.module for job in inputs], inputs[0]
        return self._results(
            lambda: self._bench(first.problem).race(
                modules, seconds=seconds, time_limit=first.time_limit, counters=True
            ),
            len(inputs),
        )

    def is_wanted(self) -> bool:
        try:
            return self._device is None or self._device.others_waiting()
        except DeviceLostError:
            return True

    def release(self) -> None:
        device, self._device, self._benches = self._device, None, WeakKeyDictionary()
        if device:
            device.close()

    close = release

    def _run(self, job: RunInput) -> RunResult:
        [result] = self._results(
            lambda: [
                self._bench(job.problem).measure(job.module, rival=job.rival, time_limit=job.time_limit)
            ],
            1,
        )
        return result

    def _bench(self, problem: Problem) -> rpc.Bench:
        if (device := self._device) is None:
            raise DeviceLostError("the lease has ended")
        if problem not in (benches := self._benches):
            benches[problem] = device.bench(
                problem.cases,
                threads=problem.threads,
                flush=problem.flush,
                streamed_bytes=problem.streamed_bytes,
            )
        return benches[problem]

    def _results(self, measure: Callable[[], list[rpc.Measurement]], count: int) -> list[RunResult]:
        try:
            measurements = measure()
        except DeviceLostError as error:
            self.release()
            return [RunResult(failure=Failure(LOST, str(error)))] * count
        return [_lost_if_killed(measurement) for measurement in measurements]


def _lost_if_killed(measurement: rpc.Measurement) -> RunResult:
    """No kernel raises SIGKILL. An operator or the out-of-memory killer did, so the job gets another try."""
    if (failure := measurement.failure) and failure.signal == "SIGKILL":
        return RunResult(failure=Failure(LOST, failure.message))
    return measurement


class UserRunner:
    """A user's Runner, adapted to look like a device that is always available."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def acquire(self, wait: float) -> bool:
        return True

    def run(self, inputs: list[RunInput], /) -> list[RunResult]:
        results = self._runner.run(inputs)
        if not isinstance(results, list | tuple) or len(results) != len(inputs):
            raise ArgumentError(f"a runner must return a list of {len(inputs)} results, one for each input.")
        for result in results:
            if not isinstance(result, RunResult) or not (result.failure or _is_time(result)):
                raise ArgumentError(
                    f"a runner must give a RunResult with seconds above 0 or a failure: {result!r}"
                )
        return results

    def race(self, inputs: list[RunInput], seconds: float) -> list[RunResult]:
        first, *others = self.run([inputs[0], *(replace(job, rival=inputs[0].module) for job in inputs[1:])])
        return [first] + [
            replace(result, seconds=result.ratio * first.seconds)
            if result.ratio and first.seconds
            else result
            for result in others
        ]

    def is_wanted(self) -> bool:
        return False

    def release(self) -> None:
        pass

    close = release


def _is_time(result: RunResult) -> bool:
    ratio = 1.0 if result.ratio is None else result.ratio
    return result.seconds is not None and all(0 < value < float("inf") for value in (result.seconds, ratio))
