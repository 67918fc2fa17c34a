"""`kf.tune` and `kf.tune_all`."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

from ..compiler import Schedule, Workload, build
from ..compiler.language.tensor import Tensor
from ..runtime.errors import ArgumentError, LeaseError
from ..runtime.module.module import Module
from ..runtime.targets.target import Target
from .farm.farm import Farm
from .settings import DEFAULT_TRIALS, Options, Settings, takes_options

if TYPE_CHECKING:
    from .run.task import Task

Inputs = Sequence[Any] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """The best kernel found for one workload on one key."""

    workload: Workload
    key: str
    target: Target
    threads: int
    # "warm", "flushed" or "emulated". An emulator's times say nothing of real hardware.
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


@takes_options
def tune(
    workload: Workload, *, key: str | None = None, inputs: Inputs | None = None, **options: Unpack[Options]
) -> TuneResult:
    """Search for a fast schedule by building, checking and timing candidates.

    Args:
        trials: How many new candidates to try. The default is 64, or with `time_limit` as many as fit.
        time_limit: Seconds for the whole run.
        target: What to compile for and store records under, such as "x86-64-avx2" for a portable build. The
            device must be able to run it. The default is the device's own.
        threads: The threads that the kernel runs on. The default is all the device's cores.
        flush: Time with cold caches.
        seed: Seeds the search.
        db: A file to store records in and resume from. Without it nothing is stored.
        tracker: A lab's address. Without it, candidates run on this machine.
        key: Which of the lab's devices to use. All that have the key take trials at once.
        credentials: The file with the lab's credentials, if not the default one.
        priority: Leases of a higher priority are granted first.
        wait: Seconds to queue when all the key's devices are busy.
        ray: "local", or a Ray cluster's address, to run builders and runners as Ray actors.
        space: A function that samples schedules, in place of the built-in space.
        builder: Compiles candidates, in place of the built-in processes.
        runner: Checks and times candidates, in place of a device.
        inputs: Arrays to check and time on, by position or by name. Those left out are random.
    """
    [result] = tune_all([workload], keys=None if key is None else [key], inputs=[inputs], **options)
    return result


@takes_options
def tune_all(
    workloads: Sequence[Workload],
    *,
    keys: Sequence[str] | None = None,
    weights: Sequence[float] | None = None,
    inputs: Sequence[Inputs | None] | None = None,
    **options: Unpack[Options],
) -> list[TuneResult]:
    """Tune several workloads, for several keys at once, spending trials where they save most time.

    Each key has one budget of `trials` for all the workloads; the default is 64 times their number. `weights`
    says how often each workload is called. The other options are those of `tune`. The results come in the
    order of the workloads and, for each, of the keys.
    """
    started = time.monotonic()
    workloads = _listed("workloads", workloads, Workload)
    weights = _listed("weights", [1.0] * len(workloads) if weights is None else weights, Real, len(workloads))
    inputs = _listed("inputs", [None] * len(workloads) if inputs is None else inputs, object, len(workloads))
    if not all(0 < weight < math.inf for weight in weights):
        raise ArgumentError(f"weights must be above zero and finite, not {weights}.")
    # A network repeats its layers. Each distinct workload is tuned once, with the weight of all its uses.
    distinct = list(dict.fromkeys(workloads))
    if options.get("trials") is None and options.get("time_limit") is None:
        options["trials"] = DEFAULT_TRIALS * len(distinct)
    named_keys = () if keys is None else tuple(dict.fromkeys(_listed("keys", keys, str)))
    settings = Settings(named_keys, **options)
    if settings.budget < len(distinct):
        raise ArgumentError(f"{settings.trials} trials are too few for {len(distinct)} workloads.")

    with Farm(settings) as farm:
        from .run.run import Entry, Run

        entries = [
            Entry(
                workload,
                sum(weight for other, weight in zip(workloads, weights, strict=True) if other == workload),
                _inputs_of(workload, workloads, inputs),
            )
            for workload in distinct
        ]
        outcome = Run(farm, entries, started).execute()
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error:
        # Kernels that were found and checked before the lab went away are still worth having.
        if not (isinstance(outcome.error, LeaseError) and all(task.best for task in outcome.tasks)):
            raise outcome.error
        logging.getLogger("kernelfarm").warning("stopped after %d trials: %s", outcome.trials, outcome.error)
    return [
        _result(workload, task)
        for workload in workloads
        for task in outcome.tasks
        if task.stored.workload == workload
    ]


def _inputs_of(workload: Workload, workloads: list[Workload], inputs: list[Any]) -> dict[Tensor, Any]:
    """The arrays given for any use of a workload. Its uses are tuned as one task, so they must agree."""
    from .checking import given_inputs

    arrays: dict[Tensor, Any] = {}
    for use, given in zip(workloads, inputs, strict=True):
        for tensor, array in given_inputs(use, given).items() if use == workload else ():
            if (
                arrays.setdefault(workload.inputs[use.inputs.index(tensor)], array).tobytes()
                != array.tobytes()
            ):
                raise ArgumentError(
                    f"{use.name} is listed twice with different arrays for {tensor.name}, but is tuned once. "
                    "Give its inputs once, or tune each use by itself."
                )
    return arrays


def _result(workload: Workload, task: Task) -> TuneResult:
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
    )


def _listed(name: str, values: Any, kind: type, length: int | None = None) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (items := list(values)):
        raise ArgumentError(f"{name} must be a list that is not empty, not {values!r:.80}.")
    if length is not None and len(items) != length:
        raise ArgumentError(f"there are {length} workloads but {len(items)} {name}.")
    for item in items:
        if not isinstance(item, kind):
            raise ArgumentError(f"expected a {kind.__name__} among the {name}, but got {item!r:.80}.")
    return items
