"""Primitives that reshape a stage's loops."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ... import limits
from ...analysis.attachment import check_nesting
from ...language.ordered.nodes import Recur
from ...naming import Names
from ...stages.refusal import checked_count, refuse
from ...stages.stage import Fuse, Loop, Split, Stage, StageLike
from ..instruction import instruction
from .marking import check_order

if TYPE_CHECKING:
    from ..schedule import Schedule

_LONGEST_NAME = 40


@instruction(pure=True)
def loops(schedule: Schedule, stage: StageLike) -> tuple[Loop, ...]:
    """The stage's loops, outermost first. At the start: its own axes, then those that it reduces over."""
    found = schedule.stage(stage)
    if found.kind == "placeholder":
        refuse(
            f"{found.name} is an input, so it has no loops.", "To schedule a copy of it, use s.cache_read."
        )
    return found.loops


@instruction
def split(schedule: Schedule, loop: Loop, factor: int) -> tuple[Loop, Loop]:
    """Divide a loop into an outer one and an inner one of `factor` iterations. A tail is allowed.

    for i in 10:      ->      for i_outer in 3:
                                  for i_inner in 4:     # 2 iterations in the tail
    """
    stage = _reshapable(schedule, loop, "split")
    checked_count(factor, f"the factor that splits {loop}")
    names = _names(stage)
    outer = _like(loop, names.claim(f"{loop.name}_outer"), -(-loop.extent // factor))
    inner = _like(loop, names.claim(f"{loop.name}_inner"), min(factor, loop.extent))
    position = stage.loops.index(loop)
    schedule._update(
        stage,
        loops=(*stage.loops[:position], outer, inner, *stage.loops[position + 1 :]),
        relations=(*stage.relations, Split(loop, outer, inner, factor)),
    )
    check_nesting(schedule.stage(stage), 0)
    if isinstance(stage.op.body, Recur) and loop in stage.ordered_loops:
        # A recurrence's step is attached from the start, so it follows the loop that now counts the steps.
        for attached in (each for each in schedule.stages if each.location is loop):
            schedule._update(attached, location=inner)
    return outer, inner


@instruction
def fuse(schedule: Schedule, *loops: Loop) -> Loop:
    """Merge adjacent loops, outermost first, into one.

    for i in 3:        ->      for i_j in 12:           # i = i_j // 4, j = i_j % 4
        for j in 4:
    """
    if not loops:
        refuse("fuse needs at least one loop.")
    outer, *others = loops
    schedule._owner(outer)
    for inner in others:
        stage = _reshapable(schedule, outer, "fuse")
        _reshapable(schedule, inner, "fuse")
        position = stage.loops.index(outer)
        if stage.loops[position + 1 : position + 2] != (inner,):
            refuse(
                f"cannot fuse {outer} with {inner}, which is not directly inside it.", "Use s.reorder first."
            )
        if outer.is_reduction != inner.is_reduction:
            refuse(
                f"cannot fuse {outer} with {inner}: only one of them is a reduction.",
                "Fuse spatial loops with spatial ones, and reductions with reductions.",
            )
        if outer.extent * inner.extent > limits.TENSOR_BYTES:
            refuse(f"cannot fuse {outer} with {inner}: the loop would pass {limits.TENSOR_BYTES} iterations.")
        # Splitting and fusing in turn would otherwise double the length of the name each time.
        joined = f"{outer.name}_{inner.name}"
        name = _names(stage).claim(joined if len(joined) <= _LONGEST_NAME else "fused")
        whole = _like(outer, name, outer.extent * inner.extent)
        schedule._update(
            stage,
            loops=(*stage.loops[:position], whole, *stage.loops[position + 2 :]),
            relations=(*stage.relations, Fuse(whole, outer, inner)),
        )
        check_order(schedule.stage(stage))
        outer = whole
    return outer


@instruction
def reorder(schedule: Schedule, *loops: Loop) -> None:
    """Put some loops of one stage in the given order, outermost first. The others keep their places."""
    if not loops:
        refuse("reorder needs at least one loop.")
    stage = schedule._owner(loops[0])
    for position, loop in enumerate(loops):
        if schedule._owner(loop) is not stage:
            refuse(
                f"cannot reorder {loops[0]} with {loop}.", "To nest one stage in another, use s.compute_at."
            )
        if loop in loops[:position]:
            refuse(f"reorder was given {loop} twice.")
    wanted = iter(loops)
    schedule._update(stage, loops=tuple(next(wanted) if loop in loops else loop for loop in stage.loops))
    check_order(schedule.stage(stage))


@instruction
def tile(schedule: Schedule, x: Loop, y: Loop, x_factor: int, y_factor: int) -> tuple[Loop, Loop, Loop, Loop]:
    """Split two loops, and order the parts as they are returned: x_outer, y_outer, x_inner, y_inner."""
    x_outer, x_inner = schedule.split(x, x_factor)
    y_outer, y_inner = schedule.split(y, y_factor)
    schedule.reorder(x_outer, y_outer, x_inner, y_inner)
    return x_outer, y_outer, x_inner, y_inner


def _reshapable(schedule: Schedule, loop: Loop, verb: str) -> Stage:
    stage = schedule._owner(loop)
    if use := stage.use_of(loop):
        refuse(f"cannot {verb} {loop}: {use}.", "Split and fuse loops first, and put them to use afterwards.")
    return stage


def _like(loop: Loop, name: str, extent: int) -> Loop:
    return Loop(name, extent, loop.is_reduction, loop.tensor, loop.stage_name)


def _names(stage: Stage) -> Names:
    return Names(*(loop.name for loop in stage.loops))
