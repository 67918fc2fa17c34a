"""Following a model's plan: stretches of work that the GPU does alone, and what the host does between them.

The host comes in for a copy, for a step on the CPU, and to read the results of assertions. It reads those as
late as it can, since it must wait for the GPU to do so. That is safe because kernels clamp their indices.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ...cpu.running import call_step
from ...errors import ArgumentError
from ...module.arguments import address, aligned_bytes
from ...module.file import Contents
from ...module.manifest import FIRST_ASSERTION, Kernel, StepAddress, StepCall
from ...module.plan import Site
from ..driver import Gpu, Resource
from ..timing import Stopwatch
from .replaying import GpuStep, Replayed
from .resident import ResidentModel


@dataclass
class _Stretch:
    steps: list[GpuStep] = field(default_factory=list)
    #: Those of the assertions among the steps.
    faults: list[int] = field(default_factory=list)
    #: The copies and the steps on the CPU that come next.
    on_host: list[tuple[Site, StepCall]] = field(default_factory=list)


class ModelInvocation:
    """As `GpuInvocation`, for a model. It has its own pools, and shares the weights."""

    def __init__(self, gpu: Gpu, contents: Contents, tensors: Sequence[int]) -> None:
        gpu.target.check_runs(contents.target)
        (model,) = contents.kernels
        assert model.plan
        self._gpu, self._model, self._plan = gpu, model, model.plan
        self._resident, self._stopwatch = ResidentModel(gpu, contents), Stopwatch(gpu)
        self._is_split = model.plan.is_split
        sizes = [pool.bytes for pool in model.plan.pools]
        self._host_pool = aligned_bytes(sizes.pop() if self._is_split else 0)
        self._pools = [gpu.allocate(size) for size in sizes]
        for pool, size in zip(self._pools, sizes, strict=True):
            gpu.fill(int(pool), 0xFF, size)  # Memory left over from another model could hide a fault.
        self._verdicts = gpu.allocate(len(model.assertions))
        self._weights_base = len(model.storage) - model.is_profiler
        self._stretches = self._divide()
        given = range(self._weights_base)
        self._replayed = [Replayed.of(gpu, each.steps, given) for each in self._stretches]
        self.point_at(tensors)
        if not model.sizes:
            self.follow(model)

    def point_at(self, tensors: Sequence[int]) -> None:
        stored = [tensors[position] for position in self._model.storage]
        self._timestamps = stored.pop() if self._model.is_profiler else None
        self._bases = [*stored, int(self._resident.gpu_weights), *map(int, self._pools)]

    def follow(self, kernel: Kernel) -> None:
        self._shapes = kernel.shapes

    def prepare(self) -> None:
        """The weights were packed when the model was compiled."""

    def run(self, threads: int | None = None) -> None:
        if self._timestamps is not None:
            self._run_timing_each_step(self._timestamps, threads)
            return
        if self._is_split and self._gpu.is_capturing():
            raise ArgumentError(
                f"{self._model.name} has steps on the CPU, so it cannot be captured in a CUDA graph."
            )
        for stretch, replayed in zip(self._stretches, self._replayed, strict=True):
            if stretch.steps:
                replayed.enqueue(self._bases, self._shapes)
            self._check(stretch.faults)
            for each in stretch.on_host:
                self._run_on_host(*each, threads)

    def time(self, calls: int, flush: bool = False, threads: int | None = None) -> float:
        """By the GPU's clock if it works alone. Where the host takes part, its time counts too."""
        first, *others = self._stretches
        if others or first.on_host or self._model.is_profiler:
            return self._stopwatch.time_with_host(lambda: self.run(threads), calls, flush)
        seconds = self._stopwatch.time(
            lambda: self._replayed[0].enqueue(self._bases, self._shapes),
            len(first.steps),
            calls,
            flush,
            may_repeat=not self._model.updates,
        )
        self._check(first.faults)
        return seconds

    def _divide(self) -> list[_Stretch]:
        """A call that an assertion refuses must leave the state as it was, so the verdicts come first."""
        model, stretches = self._model, [_Stretch()]
        state = {each for new, old in model.updates for each in (old, len(model.inputs) + new)}
        for call, step in zip(model.calls, self._plan.steps, strict=True):
            latest = stretches[-1]
            if step.site is not Site.GPU:
                latest.on_host.append((step.site, call))
                continue
            if latest.on_host or (latest.faults and call.arguments[-1].base in state):
                stretches.append(latest := _Stretch())
            verdict = int(self._verdicts) + call.fault - FIRST_ASSERTION if call.fault else None
            latest.steps.append(GpuStep(self._gpu, call, self._resident.launches[call.symbol], verdict))
            latest.faults += [call.fault] if call.fault else []
        return stretches

    def _check(self, faults: Sequence[int]) -> None:
        """Inside a caller's own graph nothing runs now, so there is nothing to read."""
        if not faults or self._gpu.is_capturing():
            return
        verdicts = bytearray(len(self._model.assertions))
        self._gpu.download(memoryview(verdicts), int(self._verdicts))
        for fault in faults:
            if not verdicts[fault - FIRST_ASSERTION]:
                raise self._model.error_for(fault)

    def _run_on_host(self, site: Site, call: StepCall, threads: int | None) -> None:
        shapes = [formula.value(self._shapes) for formula in call.shapes]
        source, result = call.arguments[0], call.arguments[-1]
        if site is Site.TO_CPU:
            self._gpu.download(self._host_pool.data[result.offset :][: shapes[0]], self._on_gpu(source))
        elif site is Site.TO_GPU:
            self._gpu.upload(self._on_gpu(result), self._host_pool.data[source.offset :][: shapes[0]])
        else:
            arguments = [self._on_host(each) for each in call.arguments]
            function = self._resident.host_functions[call.symbol]
            call_step(function, arguments, shapes, self._on_host(call.workspace), threads, self._plan.threads)
            if call.fault and not self._host_pool[result.offset]:
                raise self._model.error_for(call.fault)

    def _on_gpu(self, place: StepAddress) -> int:
        return self._bases[place.base] + place.offset

    def _on_host(self, place: StepAddress) -> int:
        block = self._resident.host_weights if place.base == self._weights_base else self._host_pool
        return address(block) + place.offset

    def _run_timing_each_step(self, timestamps: int, threads: int | None) -> None:
        """An event follows each of the GPU's steps, so no graph is used."""
        gpu, seconds = self._gpu, [0.0]
        for stretch in self._stretches:
            self._stopwatch.pause(2 * len(stretch.steps))
            marks: list[Resource] = [gpu.mark()]
            for step in stretch.steps:
                step.enqueue(self._bases, self._shapes)
                marks.append(gpu.mark())
            seconds += [gpu.seconds_between(*pair) for pair in pairwise(marks)]
            gpu.wait()
            self._check(stretch.faults)
            for each in stretch.on_host:
                started = time.perf_counter()
                self._run_on_host(*each, threads)
                seconds.append(time.perf_counter() - started)
        gpu.upload(timestamps, (np.cumsum(seconds) * 1e9).astype(np.int64).data.cast("B"))
