"""What the primitives that add a stage, or redefine one, share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ... import limits
from ...language.expression import (
    Expression,
    Load,
    non_negative,
    rewrite,
)
from ...language.linear import Extent, Linear, Variable
from ...language.operations import fold_all, select
from ...language.promotion import constant
from ...language.reductions import Reduction
from ...language.sizes import capacity
from ...language.tensor import Tensor
from ...stages.refusal import refuse
from ...stages.stage import Loop, Stage, StageLike
from .marking import check_order
from .placing import computed

if TYPE_CHECKING:
    from ..schedule import Schedule


def add_stage(
    schedule: Schedule,
    name: str,
    axes: tuple[Variable, ...],
    body: Expression,
    reduction: Reduction | None = None,
    *,
    before: Stage,
    like: Stage,
    shape: tuple[Extent, ...] | None = None,
) -> Tensor:
    """Insert a stage. It is attached where `like` is, since what it reads may exist only there."""
    shape = shape or tuple(axis.extent for axis in axes)
    if len(shape) > limits.RANK or math.prod(map(capacity, shape)) * body.dtype.bytes > limits.TENSOR_BYTES:
        refuse(f"the new stage {name} would have shape {shape}, which is past the limits of a tensor.")
    tensor = schedule._insert(
        name, Tensor(name, shape, body.dtype, False, axes, body, reduction), before=before
    )
    if isinstance(like.location, Loop):
        schedule._update(schedule.stage(tensor), location=like.location)
    return tensor


def redefine(schedule: Schedule, stage: Stage, body: Expression, reduction: Reduction | None) -> None:
    """Replace a stage's definition and its reduction loops, and keep what was done to its spatial ones."""
    added = tuple(
        Loop(axis.name, axis.capacity, True, stage.tensor, stage.name)
        for axis in (reduction.axes if reduction else ())
    )
    schedule._update(
        stage,
        op=replace(stage.op, body=body, reduction=reduction),
        roots=tuple(loop for loop in stage.roots if not loop.is_reduction) + added,
        loops=tuple(loop for loop in stage.loops if not loop.is_reduction) + added,
        relations=tuple(relation for relation in stage.relations if not relation.whole.is_reduction),
    )
    check_order(schedule.stage(stage))


def rewritable(schedule: Schedule, stage: StageLike, verb: str) -> Stage:
    found = computed(schedule, stage, verb)
    if found.location == "inlined":
        refuse(f"cannot {verb} stage {found.name}: it is inlined.")
    for loop in found.loops:
        if (loop.is_reduction or loop is found.accumulates_at) and (use := found.use_of(loop)):
            refuse(f"cannot {verb} stage {found.name}, because of {loop.name}: {use}.", f"Use {verb} first.")
    return found


def fresh(axes: Sequence[Variable]) -> tuple[Variable, ...]:
    return tuple(Variable(axis.name, axis.extent) for axis in axes)


def conditionally(root: Expression) -> Expression:
    """The expression under a select, whose loads may leave their tensors where it is not chosen."""
    return rewrite(root, lambda node: replace(node, conditional=True) if isinstance(node, Load) else node)


def zero_unless(conditions: Sequence[Linear], value: Expression) -> Expression:
    """The value where no condition is below 0, and elsewhere zero."""
    if not conditions:
        return value
    test = fold_all("and", list(map(non_negative, conditions)))
    return select(test, conditionally(value), constant(0, value.dtype))
