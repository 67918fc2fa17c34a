"""Checks candidates against their cases on a backend, and hands those that pass to the stopwatch."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ...proto import session_pb2 as wire
from ...rpc.compare import Tolerance, compare, poison_for
from ...rpc.measurement import Cause, DeviceFailure, Measurement
from ...runtime.counters import EMULATED, NOT_A_CPU, Counters, calls_to_count, none_counted
from ...runtime.errors import ArgumentError
from ...runtime.module.arguments import Array, check_threads, prefix
from ...runtime.module.manifest import Kernel, Parameter
from ...runtime.module.module import Module
from ...runtime.module.sizes import check_sizes
from ..backends import margins
from ..backends.backend import Backend, BoundKernel, DeviceBuffer, OutputCheck
from ..backends.pages import Pages
from . import stopwatch

# Counting makes many calls at once, and first waits for each of the kernel's threads to name itself.
_COUNTING_GRACE_SECONDS = 15.0
# A finalist is counted as if it had been timed for this long.
_FINALIST_SECONDS = 0.01


class WrongOutput(Exception):
    """Ends a request as soon as a kernel fails a check."""

    def __init__(self, failure: DeviceFailure):
        self.failure = failure


@contextmanager
def limited(seconds: float) -> Iterator[None]:
    """End this process with SIGALRM if the block takes longer. Nothing gentler stops native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class LimitedLaunch:
    """A launch whose every run is under a time limit."""

    def __init__(
        self,
        backend: Backend,
        module: Module,
        inputs: Sequence[DeviceBuffer],
        outputs: Sequence[DeviceBuffer],
        threads: int,
        time_limit: float,
        *,
        is_checked: bool = True,
    ):
        (kernel,) = module.kernels
        for parameters, buffers in ((kernel.inputs, inputs), (kernel.outputs, outputs)):
            wanted, given = [each.bytes for each in parameters], [each.size for each in buffers]
            if wanted != given:
                raise ArgumentError(f"{kernel.name} takes tensors of {wanted} bytes, not of {given}")
        backend.target.check_runs(module.target)
        self.time_limit, self._backend, self._is_streamed = time_limit, backend, False
        threads = check_threads(threads or kernel.threads or backend.target.cores)
        # Loading and packing are not the kernel's run, so a tight limit does not apply to them.
        with limited(time_limit + 10):
            launch = backend.launch if is_checked else getattr(backend, "launch_unchecked", backend.launch)
            self._launch: BoundKernel = launch(module, inputs, outputs, threads)

    def stream_constants(self, streamed_bytes: int) -> None:
        """From now on, run as inside a model that reads so many bytes in each call, if the backend can."""
        if streamed_bytes and hasattr(self._backend, "streamed"):
            self._launch, self._is_streamed = self._backend.streamed(self._launch, streamed_bytes), True

    def time(self, calls: int, flush: bool = False) -> float:
        with limited(self.time_limit + (1 if calls > 1 or flush or self._is_streamed else 0)):
            return self._launch.time(calls, flush)

    def count(self, seconds: float, seconds_a_call: float, flush: bool = False) -> Counters:
        """Count some more calls, after timing has taken `seconds`."""
        if self._backend.target.emulated or not hasattr(self._launch, "count"):
            return none_counted(EMULATED if self._backend.target.emulated else NOT_A_CPU)
        calls = calls_to_count(seconds, seconds_a_call, apart=flush or self._is_streamed)
        with limited(self.time_limit + _COUNTING_GRACE_SECONDS):
            return cast(Counters, self._launch.count(calls, flush))

    def count_steps(self, seconds: float, seconds_a_call: float) -> list[Counters]:
        if not hasattr(self._launch, "count_steps"):
            return []
        with limited(self.time_limit + _COUNTING_GRACE_SECONDS):
            return list(self._launch.count_steps(calls_to_count(seconds, seconds_a_call, apart=True)))


@dataclass(frozen=True)
class _CheckOnHost:
    buffer: DeviceBuffer
    start: Array

    def poison(self) -> None:
        self.buffer.write(0, self.start.reshape(-1).view(np.uint8).data)

    def passes(self) -> bool:
        return False


@dataclass(frozen=True)
class _Output:
    parameter: Parameter
    buffer: DeviceBuffer
    expected: Array
    tolerance: Tolerance
    check: OutputCheck

    def mismatch(self) -> DeviceFailure | None:
        if self.check.passes():
            return None
        return compare(self.parameter.name, _view(self.buffer, self.parameter), self.expected, self.tolerance)


@dataclass(frozen=True)
class _Fixture:
    """A case that is ready to run, with its tensors in the device's memory."""

    sizes: tuple[int, ...]
    # For each input that an output updates, the shape of that output, whose buffer it shares.
    stored: Mapping[int, tuple[int, ...]]
    inputs: list[DeviceBuffer]
    outputs: list[_Output]


@dataclass(frozen=True)
class _Entrant:
    """A module that has passed its checks, and is ready to be timed."""

    module: Module
    launch: LimitedLaunch
    sampler: stopwatch.Sampler


class Trials:
    """A problem, set up on the device for modules with the given kernel's parameters."""

    def __init__(self, backend: Backend, problem: wire.Problem, blobs: Sequence[Pages], kernel: Kernel):
        if not problem.cases:
            raise ArgumentError("the problem has no cases")
        self._backend, self._threads, self._flush = backend, problem.threads, problem.flush
        self._streamed_bytes = problem.streamed_bytes
        self._fixtures = list(map(_FixtureMaker(backend, kernel, blobs).make, problem.cases))
        # The latest rival and candidate, either of which is likely to be the next rival.
        self._entrants: list[_Entrant] = []

    def measure(
        self, module: Module, rival: Module | None, time_limit: float, once: bool
    ) -> list[Measurement]:
        if once or rival is None:
            candidate = self._enter(module, time_limit)
            first_run = candidate.sampler.first_run
            if once:
                return [stopwatch.from_samples([first_run])]
            self._entrants, results = [candidate], [stopwatch.solo(candidate.sampler)]
        else:
            known = [entrant for entrant in self._entrants if entrant.module is rival]
            self._entrants = known[:1] or [self._enter(rival, time_limit)]
            self._entrants[0].launch.time_limit = time_limit
            candidate = self._enter(module, time_limit)
            self._entrants.append(candidate)
            results = stopwatch.duel(candidate.sampler, self._entrants[0].sampler)
        if len(self._entrants) == 1 or (results[0].ratio or math.inf) <= 1:
            # It may become the best, so check it again: a kernel can be right at first and wrong once its
            # workspace holds the data of earlier runs.
            self._check(candidate.launch, self._fixtures[0])
        return results

    def race(
        self, modules: Sequence[Module], seconds: float, time_limit: float, counters: bool = False
    ) -> list[Measurement]:
        self._entrants = []
        entrants = [self._enter(module, time_limit) for module in modules]
        results = stopwatch.race([entrant.sampler for entrant in entrants], seconds)
        for place, entrant in enumerate(entrants):
            if counters:
                counted = entrant.launch.count(_FINALIST_SECONDS, entrant.sampler.fastest, self._flush)
                results[place] = replace(results[place], counters=counted)
            self._check(entrant.launch, self._fixtures[0])
        return results

    def _enter(self, module: Module, time_limit: float) -> _Entrant:
        """Check a module on every case. The timed case comes last, so its run is also the warm-up."""
        runs = []
        for fixture in reversed(self._fixtures):
            check_sizes(module.kernels[0], fixture.sizes)
            fixed = module._at(fixture.sizes, fixture.stored)
            outputs = [output.buffer for output in fixture.outputs]
            launch = LimitedLaunch(self._backend, fixed, fixture.inputs, outputs, self._threads, time_limit)
            if fixture is self._fixtures[0]:
                launch.stream_constants(self._streamed_bytes)
            seconds = self._check(launch, fixture)
            runs += [seconds] * (fixture.sizes == self._fixtures[0].sizes)
        # The other cases ran with warm constants, so their times say little of a streamed run.
        first_run = runs[-1] if self._streamed_bytes else min(runs)
        sampler = stopwatch.Sampler(lambda calls: launch.time(calls, self._flush), first_run, self._flush)
        return _Entrant(module, launch, sampler)

    def _check(self, launch: LimitedLaunch, fixture: _Fixture) -> float:
        """Run once on poisoned outputs, compare them, and return the seconds that the run took."""
        for output in fixture.outputs:
            output.check.poison()
        pairs = ((output.buffer, output.parameter) for output in fixture.outputs)
        guarded = [(buffer, parameter) for buffer, parameter in pairs if isinstance(buffer, margins.Margined)]
        for margined, _ in guarded:
            margins.mark(margined)
        seconds = launch.time(1, self._flush)
        for output in fixture.outputs:
            if failure := output.mismatch():
                raise WrongOutput(failure)
        for margined, parameter in guarded:
            if (offset := margins.stray_write(margined)) is not None:
                raise WrongOutput(_written_outside(parameter, offset))
        return max(seconds, 1e-10)


def _written_outside(output: Parameter, offset: int) -> DeviceFailure:
    message = (
        f"the kernel wrote {'before the start' if offset < 0 else 'past the end'} of {output.name}, at flat "
        f"position {offset // output.dtype.bytes} of its {math.prod(output.shape)} elements"
    )
    return DeviceFailure(Cause.WRONG_OUTPUT, message)


class _FixtureMaker:
    """Cases share the buffers of inputs that they have in common, and the outputs' if their sizes agree."""

    def __init__(self, backend: Backend, kernel: Kernel, blobs: Sequence[Pages]) -> None:
        self._backend, self._kernel, self._blobs = backend, kernel, blobs
        self._inputs: dict[tuple[int, Pages], DeviceBuffer] = {}
        self._outputs: dict[tuple[int, ...], list[DeviceBuffer]] = {}

    def make(self, case: wire.Case) -> _Fixture:
        sizes, blobs = tuple(case.sizes), self._blobs
        check_sizes(self._kernel, sizes)
        kernel = self._kernel.at(sizes)
        wanted, given = (
            [each.bytes for each in kernel.outputs],
            [blobs[each.blob].size for each in case.outputs],
        )
        if wanted != given:
            raise ArgumentError(f"the kernel's outputs have {wanted} bytes, and the expected ones {given}")
        if sizes not in self._outputs:
            self._outputs[sizes] = list(map(self._backend.allocate, wanted))
        outputs, pairs = self._outputs[sizes], list(zip(kernel.outputs, case.outputs, strict=True))
        expected = [_view(blobs[output.blob], parameter) for parameter, output in pairs]
        tolerances = [_tolerance(parameter, output, blobs) for parameter, output in pairs]
        starts, updater = list(map(poison_for, expected)), {old: new for new, old in kernel.updates}
        for old, new in updater.items():
            # The output begins as the input that it takes over. Only what it appends is poisoned.
            before = _view(blobs[case.inputs[old]], kernel.inputs[old])
            starts[new] = starts[new].copy()
            starts[new][prefix(before.shape)] = before
        return _Fixture(
            sizes,
            {old: kernel.outputs[new].shape for old, new in updater.items()},
            [
                outputs[updater[number]] if number in updater else self._input(number, blobs[position])
                for number, position in enumerate(case.inputs)
            ],
            list(map(self._output, kernel.outputs, outputs, starts, expected, tolerances)),
        )

    def _output(
        self, parameter: Parameter, buffer: DeviceBuffer, start: Array, expected: Array, tolerance: Tolerance
    ) -> _Output:
        check: OutputCheck = _CheckOnHost(buffer, start)
        if hasattr(self._backend, "output_check"):
            with suppress(MemoryError):  # The device may have room for the tensors, but not for their copies.
                check = self._backend.output_check(buffer, start, expected, tolerance)
        return _Output(parameter, buffer, expected, tolerance, check)

    def _input(self, number: int, content: Pages) -> DeviceBuffer:
        if (number, content) not in self._inputs:
            buffer = self._inputs[number, content] = self._backend.allocate(content.size)
            buffer.write(0, content.read())
            buffer.protect()
        return self._inputs[number, content]


def _tolerance(parameter: Parameter, output: wire.Expected, blobs: Sequence[Pages]) -> Tolerance:
    absolute: float | Array = output.absolute
    if output.HasField("absolute_blob"):
        absolute = blobs[output.absolute_blob].array.view(np.float64).reshape(parameter.shape)
    return Tolerance(relative=output.relative, absolute=absolute)


def _view(buffer: DeviceBuffer, parameter: Parameter) -> Array:
    return np.frombuffer(buffer.read(), parameter.dtype.numpy).reshape(parameter.shape)
