"""Where the time of a call goes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..cores import usable_cores
from ..counters import Counters, excuses, label, shown
from ..dtypes import DType
from ..text import table
from .arguments import Array
from .manifest import Kernel, Parameter
from .plan import DEFAULT_POOL, MemoryPool, ModulePlan, PlanStep, Site

_FEWEST_CALLS, _MOST_CALLS = 3, 1000


@dataclass(frozen=True)
class ProfiledStep(PlanStep):
    #: The median over whole calls, so the step meets the caches as the steps before it leave them.
    seconds: float
    #: Its part of the time of all steps, from 0 to 1.
    share: float
    counters: Counters | None = field(default=None, hash=False)

    @property
    def gflops(self) -> float:
        return self.operations / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    steps: tuple[ProfiledStep, ...]
    #: The times come from an emulator, and say nothing of real hardware.
    emulated: bool = False
    #: Those of a whole call, if they were asked for.
    counters: Counters | None = field(default=None, hash=False)

    @staticmethod
    def of(plan: ModulePlan, seconds: list[float], emulated: bool) -> "Profile":
        total = sum(seconds) or 1.0
        steps = zip(plan.steps, seconds, strict=True)
        return Profile(
            tuple(ProfiledStep(**vars(step), seconds=each, share=each / total) for step, each in steps),
            emulated,
        )

    def _with_counters(self, whole: Counters, by_step: Sequence[Counters]) -> "Profile":
        """A device may be able to count only whole calls, which for a single step is enough."""
        by_step = [whole] if len(self.steps) == 1 else by_step
        if len(by_step) != len(self.steps):
            return replace(self, counters=whole)
        steps = tuple(replace(step, counters=each) for step, each in zip(self.steps, by_step, strict=True))
        return replace(self, steps=steps, counters=whole)

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __repr__(self) -> str:
        def row(
            number: str, kernel: str, seconds: float, gflops: float, share: float, label: str
        ) -> list[str]:
            return [number, kernel, f"{seconds * 1e3:.3f}", f"{gflops:.1f}", f"{share:.1%}", label]

        rows = [
            row(str(number), step.kernel, step.seconds, step.gflops, step.share, step.label)
            for number, step in enumerate(self.steps)
        ]
        gflops = sum(step.gflops * step.share for step in self.steps)
        total = row("", "total", self.seconds, gflops, 1, "emulated" if self.emulated else "")
        lines = [["step", "kernel", "ms", "GFLOP/s", "share", "nodes"], *rows, total]
        counted = [dict(step.counters or {}) for step in self.steps] + [dict(self.counters or {})]
        names = list(counted[0])
        lines[0][-1:-1] = map(label, names)
        for line, counts in zip(lines[1:], counted, strict=True):
            line[-1:-1] = (shown(name, counts[name]) if name in counts else "" for name in names)
        notes = [] if self.counters is None else excuses(self.counters) if names else [repr(self.counters)]
        return "\n".join([*table(lines, f"><>>>{'>' * len(names)}<"), *notes])


def plan_of(kernel: Kernel) -> ModulePlan:
    """A model's own plan, or a plan of one step for any other kernel."""
    if kernel.plan:
        return kernel.plan
    threads, result = kernel.threads or usable_cores(), kernel.outputs[0]
    workspace = kernel.workspace_bytes(threads)
    step = PlanStep(
        kernel=kernel.name,
        workload_hash="",
        nodes=(),
        layout=tuple((f"i{number}", extent) for number, extent in enumerate(result.shape)),
        dtype=result.dtype,
        operations=kernel.operations,
        bytes_read=sum(each.bytes for each in kernel.inputs),
        bytes_written=sum(each.bytes for each in kernel.outputs),
        live_bytes=workspace,
        site=Site.GPU if kernel.launches else Site.CPU,
    )
    return ModulePlan((step,), (MemoryPool(DEFAULT_POOL, workspace, None),), (), 0, threads)


def with_timestamps(model: Kernel) -> Kernel:
    """A model's second entry point. Its last output is the clock before the first step and after each."""
    assert model.plan
    timestamps = Parameter("timestamps", (len(model.plan.steps) + 1,), DType.INT64)
    return replace(model, symbol=model.profile_symbol, outputs=(*model.outputs, timestamps), is_profiler=True)


def time_steps(call: Callable[[], Array], seconds: float) -> list[float]:
    """Warm up, then give each step's median over about `seconds` of calls. `call` returns the timestamps."""
    call()
    deadline, samples = time.perf_counter() + seconds, list[Array]()
    while len(samples) < _FEWEST_CALLS or (time.perf_counter() < deadline and len(samples) < _MOST_CALLS):
        samples.append(np.diff(call()))
    return [float(nanoseconds) / 1e9 for nanoseconds in np.median(samples, axis=0)]
