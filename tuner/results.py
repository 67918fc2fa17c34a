"""What `kf.tune` returns."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..compiler import Schedule, Workload, build
from ..compiler.schedule.internals import trace_at
from ..frontends.model import Model
from ..runtime.module.module import Module
from ..runtime.targets.target import Target

if TYPE_CHECKING:
    from .models.kernels import KernelTask
    from .models.state import ModelBuild, ModelState
    from .run.task import Task


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """The best kernel found for one workload on one key."""

    workload: Workload
    key: str
    target: Target
    threads: int
    # "warm", "flushed", "emulated" or, for a model's kernel with cold weights, "streamed". An emulator's
    # times say nothing of real hardware.
    mode: str
    schedule: Schedule = field(repr=False)
    module: Module = field(repr=False)
    best_seconds: float
    # The interquartile range of the best kernel's samples, over their median.
    spread: float | None
    # This run's trials, their failures by cause, and how many each device took.
    trials: int
    failures: Mapping[str, int]
    devices: Mapping[str, int]
    # What the output check could not cover, in words, or None if it covered every element.
    unchecked: str | None = None
    # With run-time sizes, `best_seconds` is at the usual ones. These are at others, such as {"n=1": 4e-06}.
    seconds_at: Mapping[str, float] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"seconds_at": {}} | state)  # A pickle from release 0.1 lacks it.


@dataclass(frozen=True, kw_only=True)
class TunedModel:
    """A whole model, tuned for one key. Where `TuneResult` has the same field, it means the same."""

    model: Model
    key: str
    target: Target
    threads: int
    mode: str
    module: Module = field(repr=False)
    best_seconds: float
    # The time with each kernel's first choice, from the same race.
    untuned_seconds: float
    spread: float | None
    trials: int
    failures: Mapping[str, int]
    devices: Mapping[str, int]
    # How many distinct kernels have no record, and so keep the search's first choice.
    unmeasured: int
    unchecked: str | None
    seconds_at: Mapping[str, float]
    _kernel_results: Callable[[], list[TuneResult]] = field(repr=False, compare=False)

    @functools.cached_property
    def kernels(self) -> list[TuneResult]:
        """A result for each distinct kernel, with the schedule that `module` has for it."""
        return self._kernel_results()


def workload_result(workload: Workload, task: Task) -> TuneResult:
    assert task.best
    stored, schedule, module = task.stored, task.best.schedule, task.best.module
    if workload.to_json() != stored.workload.to_json():
        # The task was tuned under another use's names. Rebuild, so that the module takes this use's.
        schedule = schedule.trace.apply(workload)
        module = build(schedule, stored.target, threads=stored.threads)
    return TuneResult(
        workload=workload,
        key=task.key,
        target=stored.target,
        threads=stored.threads,
        mode=stored.mode,
        schedule=schedule,
        module=module,
        best_seconds=task.best.seconds,
        spread=task.best.spread,
        trials=task.trials,
        failures=dict(task.failures),
        devices=dict(task.devices),
        unchecked=task.unchecked,
        seconds_at=dict(task.seconds_at),
    )


def model_result(model: Model, state: ModelState, final: ModelBuild) -> TunedModel:
    assert state.untuned
    kernels = [_kernel_result(task, final) for task in state.tasks]
    return TunedModel(
        model=model,
        key=state.key,
        target=state.target,
        threads=state.threads,
        mode=state.mode,
        module=final.module,
        best_seconds=final.timing.seconds,
        untuned_seconds=state.untuned.timing.seconds,
        spread=final.timing.spread,
        trials=state.trials,
        failures=dict(sum((task.failures for task in state.tasks), Counter[str]())),
        devices=dict(sum((task.devices for task in state.tasks), Counter[str]())),
        unmeasured=state.unmeasured,
        unchecked=state.unchecked,
        seconds_at=final.timing.seconds_at,
        _kernel_results=functools.partial(_build_kernels, kernels),
    )


def _kernel_result(task: KernelTask, final: ModelBuild) -> dict[str, Any]:
    """A kernel's result, but for its module. Without a time of its own, it has that inside the model."""
    stored = task.stored
    schedule = final.schedules[stored.workload]
    general = trace_at(schedule, stored.workload.usual_sizes).to_json()
    timed = next((each for each in task.leaders if each.schedule.trace.to_json() == general), None)
    return {
        "workload": stored.workload,
        "key": task.key,
        "target": stored.target,
        "threads": stored.threads,
        "mode": stored.mode,
        "schedule": schedule,
        "best_seconds": timed.seconds
        if timed
        else final.seconds_of(task) or task.seconds_in_model / task.weight,
        "spread": timed and timed.spread,
        "trials": task.trials,
        "failures": dict(task.failures),
        "devices": dict(task.devices),
        "unchecked": task.unchecked if timed else "this run checked it only as a part of the whole model",
    }


def _build_kernels(kernels: list[dict[str, Any]]) -> list[TuneResult]:
    """Dozens of kernels take seconds to build, so that waits until they are asked for."""
    return [
        TuneResult(module=build(each["schedule"], each["target"], threads=each["threads"]), **each)
        for each in kernels
    ]
