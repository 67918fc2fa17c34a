"""`kf.tune` and `kf.tune_all`."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

from ..compiler import Workload
from ..compiler.language.tensor import Tensor
from ..frontends.model import Model
from ..runtime.errors import ArgumentError, LeaseError
from .farm.farm import Farm
from .results import TunedModel, TuneResult, model_result, workload_result
from .settings import DEFAULT_TRIALS, Options, Settings, takes_options

if TYPE_CHECKING:
    from .run.run import Outcome

Inputs = Sequence[Any] | Mapping[str, Any]


@overload
def tune(
    workload: Workload, *, key: str | None = None, inputs: Inputs | None = None, **options: Unpack[Options]
) -> TuneResult: ...
@overload
def tune(
    workload: Model, *, key: str | None = None, inputs: Inputs | None = None, **options: Unpack[Options]
) -> TunedModel: ...
@takes_options
def tune(
    workload: Any, *, key: str | None = None, inputs: Inputs | None = None, **options: Unpack[Options]
) -> TuneResult | TunedModel:
    """Search for a fast schedule by building, checking and timing candidates.

    For a model, the trials go to its distinct kernels by their share of its time, and the run ends by
    checking and timing the whole model on the device.

    Args:
        trials: How many new candidates to try. The default is 64 (16 for each kernel of a model), or with
            `time_limit` as many as fit.
        time_limit: Seconds for the whole run.
        target: What to compile for and store records under, such as "x86-64-avx2" for a portable build. The
            device must be able to run it. The default is the device's own. With no tracker, "cuda" tunes on
            this machine's first GPU.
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
        on_cpu: Nodes of a GPU's model whose steps run on the CPU, as for `kf.compile`.
        inputs: Arrays to check and time on, by position or by name. Those left out are random.
    """
    results = tune_all([workload], keys=None if key is None else [key], inputs=[inputs], **options)
    return cast("TuneResult | TunedModel", results[0])


@overload
def tune_all(
    workloads: Sequence[Workload],
    *,
    keys: Sequence[str] | None = None,
    weights: Sequence[float] | None = None,
    inputs: Sequence[Inputs | None] | None = None,
    **options: Unpack[Options],
) -> list[TuneResult]: ...
@overload
def tune_all(
    workloads: Sequence[Model],
    *,
    keys: Sequence[str] | None = None,
    inputs: Sequence[Inputs | None] | None = None,
    **options: Unpack[Options],
) -> list[TunedModel]: ...
@takes_options
def tune_all(
    workloads: Sequence[Any],
    *,
    keys: Sequence[str] | None = None,
    weights: Sequence[float] | None = None,
    inputs: Sequence[Inputs | None] | None = None,
    **options: Unpack[Options],
) -> list[TuneResult] | list[TunedModel]:
    """Tune several workloads, for several keys at once, spending trials where they save most time.

    Each key has one budget of `trials` for all the workloads; the default is 64 times their number. `weights`
    says how often each workload is called. The other options are those of `tune`. The results come in the
    order of the workloads and, for each, of the keys. In place of the workloads, the list may hold one model.
    """
    started = time.monotonic()
    workloads = _listed("workloads", workloads, object)
    is_model = any(isinstance(each, Model) for each in workloads)
    if is_model and len(workloads) > 1:
        raise ArgumentError(
            "a model is tuned by itself. Make a call for it alone; calls can share a database."
        )
    workloads = _listed("workloads", workloads, Model if is_model else Workload)
    weights = _listed("weights", [1.0] * len(workloads) if weights is None else weights, Real, len(workloads))
    inputs = _listed("inputs", [None] * len(workloads) if inputs is None else inputs, object, len(workloads))
    if not all(0 < weight < math.inf for weight in weights):
        raise ArgumentError(f"weights must be above zero and finite, not {weights}.")
    named_keys = () if keys is None else tuple(dict.fromkeys(_listed("keys", keys, str)))
    if is_model:
        return _tune_model(workloads[0], inputs[0], Settings(named_keys, **options), started)
    if options.get("on_cpu"):
        raise ArgumentError(
            "on_cpu= is for a Model. To use it, wrap the tensors in kf.Model(inputs, outputs)."
        )
    # A network repeats its layers. Each distinct workload is tuned once, with the weight of all its uses.
    distinct = list(dict.fromkeys(workloads))
    if options.get("trials") is None and options.get("time_limit") is None:
        options["trials"] = DEFAULT_TRIALS * len(distinct)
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
    _raise_if_cut_short(outcome, has_results=all(task.best for task in outcome.tasks))
    return [
        workload_result(workload, task)
        for workload in workloads
        for task in outcome.tasks
        if task.stored.workload == workload
    ]


def _tune_model(model: Model, inputs: Inputs | None, settings: Settings, started: float) -> list[TunedModel]:
    with Farm(settings) as farm:
        from .checking import given_inputs
        from .models.run import ModelRun

        run = ModelRun(farm, model, given_inputs(model._graph, inputs), started)
        outcome = run.execute()
    _raise_if_cut_short(outcome, has_results=bool(run.states) and all(state.untuned for state in run.states))
    return [model_result(model, state, state.final or run.unchecked_build(state)) for state in run.states]


def _raise_if_cut_short(outcome: Outcome, *, has_results: bool) -> None:
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error:
        # Kernels that were found and checked before the lab went away are still worth having.
        if not (isinstance(outcome.error, LeaseError) and has_results):
            raise outcome.error
        logging.getLogger("kernelfarm").warning("stopped after %d trials: %s", outcome.trials, outcome.error)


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


def _listed(name: str, values: Any, kind: type, length: int | None = None) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (items := list(values)):
        raise ArgumentError(f"{name} must be a list that is not empty, not {values!r:.80}.")
    if length is not None and len(items) != length:
        raise ArgumentError(f"there are {length} workloads but {len(items)} {name}.")
    for item in items:
        if not isinstance(item, kind):
            raise ArgumentError(f"expected a {kind.__name__} among the {name}, but got {item!r:.80}.")
    return items
