"""Recurrences: stages that are computed step by step, each step from the state that the last one left.

    before = kf.compute((T, H), lambda t, h: kf.previous(initial[h]))
    mixed  = kf.compute((T, H), lambda t, h: kf.sum(before[t, k] * W[h, k], k))
    after  = kf.compute((T, H), lambda t, h: kf.recur(kf.tanh(mixed[t, h] + x[t, h]), t))

`after` is the recurrence, and `before` its carry. The carry, and the stages that lead from it to the
recurrence, are the step. Nothing says that the carry reads the recurrence, so stages still form no cycle.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..linear import Variable
from .checks import refuse
from .nodes import Previous, Recur, Scan, Scatter, Sort

if TYPE_CHECKING:
    from ..tensor import Tensor


def step_of(recurrence: Tensor) -> list[Tensor]:
    """The stages of the step, producers first, and so beginning with the carry."""
    return _after_carries(recurrence.sources)


def steps_among(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Each stage of a step, with its recurrence."""
    return {stage: each for each in tensors if isinstance(each.body, Recur) for stage in step_of(each)}


def needs(stage: Tensor) -> Sequence[Tensor]:
    """What must be at hand to evaluate a stage: its sources, and for a recurrence those of its step too."""
    if not isinstance(stage.body, Recur):
        return stage.sources
    return list(dict.fromkeys(source for each in (*step_of(stage), stage) for source in each.sources))


def _after_carries(roots: Iterable[Tensor]) -> list[Tensor]:
    """Among the roots and all that they read, what depends on a carry whose recurrence has not ended."""
    depends: dict[Tensor, bool] = {}
    stack = [(tensor, False) for tensor in roots][::-1]
    while stack:
        tensor, sources_done = stack.pop()
        if sources_done:
            depends[tensor] = isinstance(tensor.body, Previous) or any(map(depends.get, tensor.sources))
        elif tensor not in depends and not isinstance(tensor.body, Recur):
            stack += [(tensor, True), *((source, False) for source in reversed(tensor.sources))]
    return [tensor for tensor, is_inside in depends.items() if is_inside]


def checked_recurrence(recurrence: Tensor) -> Tensor:
    """Refuse a step that could not be computed one value of the first index at a time.

    A state that does not depend on the last one is an ordinary stage.
    """
    assert isinstance(recurrence.body, Recur)
    step, name = step_of(recurrence), recurrence.name
    if not step:
        return replace(recurrence, body=recurrence.body.value)
    if len(carries := [stage.name for stage in step if isinstance(stage.body, Previous)]) != 1:
        refuse(
            f"recurrence {name} must follow from one stage of kf.previous, but follows from {carries}.",
            "Stack several states along an axis, as kf.nn.recurrence does. Recurrences do not nest.",
        )
    if (step[0].shape, step[0].dtype) != (recurrence.shape, recurrence.dtype):
        refuse(f"a recurrence and its previous state must be alike, but are {recurrence} and {step[0]}.")
    inside = set(step)
    for stage in (*step, recurrence):
        reads = [load for load in stage.loads if load.tensor in inside]
        if stage.shape[:1] != recurrence.shape[:1] or any(
            load.forms[0] != stage.axes[0].form for load in reads
        ):
            refuse(
                f"stage {stage.name} is part of recurrence {name}, so it must keep to one step.",
                "Give it the steps as its first axis, and read the step's other stages at that index.",
            )
        if isinstance(stage.body, Scatter | Sort) or _scanned_axis(stage) is stage.axes[0]:
            refuse(
                f"stage {stage.name} is part of recurrence {name}, so cannot scatter, sort or scan the steps."
            )
    return recurrence


def check_steps_are_private(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """A step's stages are overwritten by the next step, so only their one recurrence may read them."""
    if not (carries := [tensor for tensor in tensors if isinstance(tensor.body, Previous)]):
        return
    for stage in _after_carries(outputs)[-1:]:
        refuse(
            f"stage {stage.name} follows from kf.previous, but is needed outside of a recurrence.",
            "Only the stage of kf.recur outlives a step, so make the value a part of the state.",
        )
    if sum(isinstance(tensor.body, Recur) for tensor in tensors) > len(carries):
        refuse("two recurrences follow from the same stage of kf.previous.", "Give each its own.")


def independent_axes(recurrence: Tensor) -> list[Variable]:
    """The axes along which a new state needs only the same element of the old one, such as a batch."""
    carry, *others = step_of(recurrence)
    inside = {carry, *others}

    def is_independent(dimension: int) -> bool:
        followed: dict[Tensor, set[Variable]] = {recurrence: {recurrence.axes[dimension]}}
        for stage in (recurrence, *reversed(others)):
            axis, *more = followed[stage]
            reads = [load for load in stage.loads if load.tensor in inside]
            if more or axis is _scanned_axis(stage) or any(axis.form not in load.forms for load in reads):
                return False
            for load in reads:
                if load.tensor.shape[load.forms.index(axis.form)] != recurrence.shape[dimension]:
                    return False
                followed.setdefault(load.tensor, set()).add(load.tensor.axes[load.forms.index(axis.form)])
        return followed[carry] == {carry.axes[dimension]}

    return [
        axis for number, axis in enumerate(recurrence.axes) if number and axis.high and is_independent(number)
    ]


def _scanned_axis(stage: Tensor) -> Variable | None:
    return stage.axes[stage.body.dimension(stage.axes)] if isinstance(stage.body, Scan) else None
