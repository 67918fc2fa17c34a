"""The Schedule class: holds the stages, and records each primitive that is applied to them."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...runtime.errors import ArgumentError, suggest
from .. import limits
from ..analysis.attachment import enclosing_loops
from ..display import Code
from ..language.ordered.recurrences import steps_among
from ..language.tensor import Tensor
from ..language.workload import Workload
from ..naming import Names
from ..stages.refusal import refuse
from ..stages.stage import Loop, RangeSchedule, Stage, StageLike
from . import views
from .instruction import KINDS, Arguments, Kind
from .primitives import (
    binding,
    blocking,
    caching,
    flattening,
    joining,
    looping,
    marking,
    ordering,
    placing,
    ranging,
    sampling,
    storing,
)
from .trace import StageAt, Step, StepResult, Trace, map_leaves

# Picks one of the options, given the name of the decision or its position among the schedule's decisions.
Chooser = Callable[[str | int, Sequence[Any]], Any]


class Schedule(Code):
    """How a workload is computed. A step that is refused leaves the schedule as it was.

    `seed` drives the sampling instructions.
    """

    loops = looping.loops
    split = looping.split
    fuse = looping.fuse
    reorder = looping.reorder
    tile = looping.tile
    parallel = marking.parallel
    unroll = marking.unroll
    vectorize = marking.vectorize
    tensorize = marking.tensorize
    accumulate_at = marking.accumulate_at
    prefetch = marking.prefetch
    stream = marking.stream
    annotate = marking.annotate
    compute_at = placing.compute_at
    compute_inline = placing.compute_inline
    compute_root = placing.compute_root
    cache_read = caching.cache_read
    cache_write = caching.cache_write
    reindex = caching.reindex
    rebias = caching.rebias
    rfactor = caching.rfactor
    flatten_product = flattening.flatten_product
    scan_in_blocks = ordering.scan_in_blocks
    count_ranks = ordering.count_ranks
    reduce_together = joining.reduce_together
    block_softmax = blocking.block_softmax
    set_layout = storing.set_layout
    pad_storage = storing.pad_storage
    bind = binding.bind
    set_scope = binding.set_scope
    cooperate = binding.cooperate
    double_buffer = binding.double_buffer
    keep_for = ranging.keep_for
    sample_choice = sampling.sample_choice
    sample_tile_sizes = sampling.sample_tile_sizes
    sample_compute_location = sampling.sample_compute_location

    def __init__(self, workload: Workload, *, seed: int = 0) -> None:
        if not isinstance(workload, Workload):
            raise ArgumentError(f"a Schedule needs a kf.Workload, but got {workload!r:.80}.")
        self.workload = workload
        self._stages = self._plain_stages()
        self._ranges: tuple[RangeSchedule, ...] = ()
        self._steps: list[Step] = []
        self._trace: Trace | None = None
        self._handles: dict[Loop | Tensor, StepResult] = {}
        self._decisions: list[Any] = []
        self._depth = 0
        self._choose: Chooser = lambda key, options: random.Random(f"{seed} {key}").choice(options)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """A read-only snapshot of the stages, producers before their consumers."""
        return tuple(self._stages.values())

    @property
    def trace(self) -> Trace:
        self._trace = self._trace or Trace.of(self._steps)
        return self._trace

    def stage(self, stage: StageLike) -> Stage:
        """The present state of a stage, given its name or its tensor."""
        key = stage.tensor if isinstance(stage, Stage) else stage
        if isinstance(key, Tensor) and key in self._stages:
            return self._stages[key]
        if not isinstance(key, str):
            refuse(
                f"{stage!r:.80} is not a stage of this schedule.", "Name a stage by its tensor or its name."
            )
        named = {known.name: known for known in self._stages.values()}
        if key not in named:
            refuse(f"there is no stage called {key}.", suggest(key, named))
        return named[key]

    def to_dot(self) -> str:
        """The stages, their loops and how those were derived, in Graphviz's language."""
        return views.dot(self._stages)

    def __str__(self) -> str:
        return views.ranges(self.workload, self._ranges, self._stages)

    def __getattr__(self, name: str) -> Any:
        """Reach the instruction kinds that users register."""
        if name not in KINDS:
            raise AttributeError(f"a Schedule has no {name}. {suggest(name, KINDS)}")
        return functools.partial(self._call, KINDS[name])

    def __reduce__(self) -> tuple[Any, ...]:
        return _replay, (self.workload, self.trace.to_json())

    # What follows is for the primitives. Code outside this folder uses internals.py.

    def _plain_stages(self) -> dict[Tensor, Stage]:
        workload = self.workload
        parameters = workload.inputs + workload.outputs
        names = Names(*(tensor.name for tensor in parameters))
        stages = {
            tensor: Stage.of(tensor, tensor.name if tensor in parameters else names.claim(tensor.name))
            for tensor in workload.tensors
        }
        for tensor, recurrence in steps_among(workload.tensors).items():
            stages[tensor] = replace(stages[tensor], location=stages[recurrence].loops[0])
        return stages

    def _owner(self, loop: Loop) -> Stage:
        """The stage that has this loop now."""
        if not isinstance(loop, Loop) or loop.tensor not in self._stages:
            if isinstance(loop, tuple):
                refuse(f"expected one loop, but got {loop!r:.80}.", "Unpack them, as in s.reorder(*loops).")
            refuse(f"{loop!r:.80} is not a loop of this schedule.", "Take loops from s.loops(stage).")
        stage = self._stages[loop.tensor]
        if stage.location == "inlined":
            refuse(
                f"{loop} does not run, because the stage is inlined.", "Undo that with s.compute_root first."
            )
        if loop not in stage.loops:
            present = ", ".join(each.name for each in stage.loops)
            refuse(
                f"{loop} no longer exists, or belongs to another schedule.", f"The loops are now: {present}."
            )
        return stage

    def _update(self, stage: Stage, **changes: Any) -> None:
        self._stages[stage.tensor] = Stage(**vars(stage) | changes)  # `replace` takes twice as long.

    def _insert(self, name: str, definition: Tensor, *, before: Stage) -> Tensor:
        if len(self._stages) >= limits.STAGES:
            refuse(f"a schedule may have at most {limits.STAGES} stages.")
        tensor = replace(definition, name=Names(*(stage.name for stage in self.stages)).claim(name))
        items = list(self._stages.items())
        items.insert(list(self._stages).index(before.tensor), (tensor, Stage.of(tensor, tensor.name)))
        self._stages = dict(items)
        return tensor

    def _call(self, kind: Kind, /, *positional: Any, **named: Any) -> Any:
        return self._perform(kind, kind.bind(*positional, **named))

    def _perform(self, kind: Kind, arguments: Arguments) -> Any:
        """Apply an instruction atomically. The instructions that it calls are not recorded."""
        arguments = map_leaves(arguments, _plain)
        for name in arguments.keys() & kind.stages:
            arguments[name] = map_leaves(arguments[name], self._tensor_or_loop)
        before, steps, decisions = self._stages, len(self._steps), len(self._decisions)
        if steps >= limits.TRACE_STEPS:
            refuse(f"a trace may have at most {limits.TRACE_STEPS} steps.")
        recorded, ranges = None, self._ranges
        try:
            recorded = None if self._depth else map_leaves(arguments, self._reference)
            self._stages = dict(before)
            result = self._apply(kind, arguments)
        except BaseException:
            self._stages, self._ranges = before, ranges
            del self._steps[steps:], self._decisions[decisions:]
            self._trace = None
            self._handles = {
                handle: source for handle, source in self._handles.items() if source.step < steps
            }
            raise
        if recorded is not None:
            if len(self._decisions) > decisions:
                recorded["decision"] = self._decisions[-1]
            self._record(kind, recorded, result)
        return result

    def _apply(self, kind: Kind, arguments: Arguments) -> Any:
        bound, before = kind.unbind(arguments), dict(self._stages) if kind.pure else None
        self._depth += 1
        try:
            result = kind.apply(self, *bound.args, **bound.kwargs)
        except limits.LimitError as error:
            refuse(f"{kind.name} makes an expression too large: {error}")
        finally:
            self._depth -= 1
        if before is not None and before != self._stages:
            refuse(f"{kind.name} is declared pure, yet it changed the schedule.")
        if before is None and any(isinstance(stage.location, Loop) for stage in self._stages.values()):
            enclosing_loops(self._stages)
        return result

    def _tensor_or_loop(self, given: Any) -> Any:
        return given if given is None or isinstance(given, Loop) else self.stage(given).tensor

    def _reference(self, value: Any) -> Any:
        """An argument as the trace stores it: a loop or a stage becomes a reference that can be replayed."""
        if isinstance(value, Loop):
            if value not in self._handles:
                self.loops(self._owner(value))
            return self._handles[value]
        if isinstance(value, Stage | Tensor):
            stage = self.stage(value)
            return self._handles.get(stage.tensor) or StageAt(
                list(self._stages).index(stage.tensor), stage.name
            )
        return value

    def _record(self, kind: Kind, arguments: Arguments, result: Any) -> None:
        self._trace = None
        name = functools.partial(self._name_result, len(self._steps))
        if isinstance(result, tuple | list):
            names = tuple(name(position, item) for position, item in enumerate(result))
            self._steps.append(Step(kind.name, arguments, names if any(names) else None))
        else:
            self._steps.append(Step(kind.name, arguments, name(None, result) or None))

    def _name_result(self, step: int, item: int | None, value: Any) -> str:
        if not isinstance(value, Loop | Tensor):
            return ""
        self._handles.setdefault(value, StepResult(step, item))
        return value.name


def _plain(value: Any) -> Any:
    """Convert NumPy's numbers, arrays and dtypes to the plain values that a trace can store."""
    if isinstance(value, np.generic | np.ndarray):
        return map_leaves(value.tolist(), lambda leaf: leaf)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return value


def _replay(workload: Workload, trace: str) -> Schedule:
    return Trace.from_json(trace).apply(workload)
