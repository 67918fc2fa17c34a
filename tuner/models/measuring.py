"""Checking and timing whole models, on a leased device or through a user's own runner."""

import contextlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ... import rpc
from ...compiler import Workload, build, ops
from ...compiler.language.tensor import compute, placeholder
from ...rpc.measurement import Cause, Failure
from ...runtime.errors import ArgumentError, KernelError
from ...runtime.module.module import Module
from ...runtime.targets.target import Target
from ..checking.models import ModelCheck, Verdict
from ..checking.sized_models import ModelChecks
from ..farm.device_pool import DevicePool, Request
from ..jobs import Problem, RunInput
from ..records.models import Roofline
from ..search import first_choice
from ..spaces import search_backend
from ..units import joined_notes, sizes_text

# Two models take turns for this many rounds, or for as many as fit in these seconds.
_ROUNDS, RACE_SECONDS = 5, 1.0
# The fewest calls that one timing makes, warming up included.
_CALLS_IN_A_TIMING = 5
_PROFILE_SECONDS, _PROBE_SECONDS = 0.2, 0.05
# The bytes that the bandwidth probe moves: as many as the model has, within these limits.
_FEWEST_STREAMED, _MOST_STREAMED = 1 << 20, 64 << 20


@dataclass(frozen=True)
class ModelTiming:
    """One module's result. It has no time if its verdict is a failure."""

    verdict: Verdict
    seconds: float = float("inf")
    spread: float | None = None
    #: Each step's time inside a whole call.
    steps: Sequence[float] = ()
    #: Its time at other run-time sizes, by their text.
    seconds_at: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Stopwatch:
    """How a model is to be run: against which checks, on how many threads, and with which caches."""

    checks: ModelChecks
    threads: int
    flush: bool
    #: The seconds that one call may take.
    time_limit: float

    def on_device(self, device: rpc.Device, modules: Sequence[Module]) -> list[ModelTiming]:
        """Check each module, then time those that pass in turns, so that drift affects them alike."""
        loaded = [device.load(module) for module in modules]
        verdicts = [self._judge(remote) for remote in loaded]
        sound = [remote for remote, verdict in zip(loaded, verdicts, strict=True) if not verdict.failure]
        samples = self._take_turns(sound)
        return [
            self._timing(remote, verdict, samples[remote]) if remote in samples else ModelTiming(verdict)
            for remote, verdict in zip(loaded, verdicts, strict=True)
        ]

    def through_runner(self, pool: DevicePool, modules: Sequence[Module]) -> list[ModelTiming]:
        case, unchecked = self.checks.usual.as_case()
        problem = Problem(
            (case, *(each.as_case()[0] for each in self.checks.others)), self.threads, self.flush
        )
        unchecked = joined_notes(unchecked, self.checks.unchecked)
        jobs = [RunInput(module, problem, None, self.time_limit) for module in modules]
        answer = pool.submit(Request(jobs.copy, race_seconds=RACE_SECONDS)).result()
        return [
            ModelTiming(Verdict(result.failure, None, unchecked), result.seconds or float("inf"))
            for result in answer.results
        ]

    def _call(self, method: Callable[..., Any], check: ModelCheck | None = None, **options: object) -> Any:
        check = check or self.checks.usual
        # A model with state writes to its inputs.
        inputs = [array.copy() for array in check.inputs]
        return method(*inputs, threads=self.threads, time_limit=self.time_limit, **check.sizes, **options)

    def _judge(self, remote: rpc.RemoteModule) -> Verdict:
        verdict = self._judge_at(remote, self.checks.usual)
        for check in () if verdict.failure else self.checks.others:
            if failure := (other := self._judge_at(remote, check)).failure:
                return Verdict(replace(failure, message=f"at {sizes_text(check.sizes)}, {failure.message}"))
            verdict = replace(verdict, unchecked=verdict.unchecked or other.unchecked)
        return replace(verdict, unchecked=joined_notes(verdict.unchecked, self.checks.unchecked))

    def _judge_at(self, remote: rpc.RemoteModule, check: ModelCheck) -> Verdict:
        try:
            outputs = self._call(remote, check)
        except KernelError as error:
            return Verdict(Failure(Cause.CRASH, str(error)))
        return check.judge(outputs if isinstance(outputs, tuple) else (outputs,))

    def _take_turns(self, modules: list[rpc.RemoteModule]) -> dict[rpc.RemoteModule, list[float]]:
        samples: dict[rpc.RemoteModule, list[float]] = {remote: [] for remote in modules}
        turn, spent = RACE_SECONDS / _ROUNDS / 2, 0.0
        for number in range(_ROUNDS if len(modules) > 1 else 1):
            for remote in modules[:: -1 if number % 2 else 1]:
                timing = self._call(remote.time, seconds=turn, flush=self.flush)
                samples[remote] += timing.samples
                spent += max(turn, _CALLS_IN_A_TIMING * timing.median)
            if spent > 2 * RACE_SECONDS:
                break
        return samples

    def _timing(self, remote: rpc.RemoteModule, verdict: Verdict, samples: list[float]) -> ModelTiming:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        steps = [step.seconds for step in self._call(remote.profile, seconds=_PROFILE_SECONDS).steps]
        others = {
            sizes_text(check.sizes): self._call(
                remote.time, check, seconds=_PROBE_SECONDS, flush=self.flush
            ).median
            for check in self.checks.others
        }
        return ModelTiming(verdict, median, (high - low) / median, steps, others)


class RooflineProbes:
    """Two kernels that show how fast a device can compute, and move a model's worth of bytes."""

    def __init__(self, target: Target, threads: int, model_bytes: int) -> None:
        self._threads = threads
        self._elements = min(max(model_bytes, _FEWEST_STREAMED), _MOST_STREAMED) // 8
        x = placeholder((self._elements,), name="x")
        copy = Workload([x], [compute(x.shape, lambda i: x[i] + 1.0, name="y")], "copy")
        self._product = ops.dense(96 * search_backend(target).cores_used(threads), 192, 256, bias=False)
        self._modules = [
            build(first_choice(each, target, threads), target, threads=threads)
            for each in (self._product, copy)
        ]

    def measure(self, device: rpc.Device) -> Roofline | None:
        """None if the device lacks the memory, which must not end a run."""
        with contextlib.suppress(KernelError, ArgumentError):
            product, copy = map(device.load, self._modules)
            operands = [np.ones(tensor.shape, np.float32) for tensor in self._product.inputs]
            zeros, ones = (device.zeros(self._elements, "float32") for _ in range(2))
            # Memory that was never written may all be one page of zeros, which would stay in the cache.
            copy(zeros, out=ones)
            return Roofline(
                self._product.operations / self._fastest(product, *operands),
                8 * self._elements / self._fastest(copy, ones),
            )
        return None

    def _fastest(self, probe: rpc.RemoteModule, *inputs: object) -> float:
        return min(probe.time(*inputs, threads=self._threads, seconds=_PROBE_SECONDS).samples)
