"""Primitives that say how a loop runs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ....runtime.errors import suggest
from ...intrinsics import INTRINSICS, factors_of, matrix_factors_of
from ...stages.order import check_ordered_loops
from ...stages.refusal import checked_count, refuse
from ...stages.stage import BOUND, Loop, LoopKind, PrefetchRequest, Stage, StageLike
from ..instruction import instruction

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction
def parallel(schedule: Schedule, loop: Loop) -> None:
    """Share a loop's iterations among the threads. Inside another parallel loop, it runs serially."""
    stage = schedule._owner(loop)
    if loop.is_reduction and not stage.op.is_ordered:
        element = f"{stage.name}[{', '.join(axis.name for axis in stage.op.axes)}]"
        refuse(
            f"cannot run {loop} in parallel: it is a reduction, so threads would race on {element}.",
            f"Use s.rfactor({loop.name}) first, then run the partial results in parallel.",
        )
    set_mark(schedule, loop, LoopKind.PARALLEL)


@instruction
def unroll(schedule: Schedule, loop: Loop) -> None:
    """Unroll a loop completely. To unroll it by a factor, split it first."""
    set_mark(schedule, loop, LoopKind.UNROLLED)


@instruction
def vectorize(schedule: Schedule, loop: Loop) -> None:
    """Vectorise the innermost loop, over as many registers as its extent needs.

    A reduction loop keeps a partial result in each lane, and ends with one horizontal reduction.
    """
    set_mark(schedule, loop, LoopKind.VECTORIZED)


@instruction
def tensorize(schedule: Schedule, loop: Loop, intrinsic: str | None = None) -> None:
    """Compute a short sum of integer products with a dot-product instruction.

    The loop must directly enclose the vectorised one. By default any intrinsic that fits is used. Where the
    target has none, the loop is unrolled, with the same result.

    On a GPU, half floats, TF32 and 8-bit integers use the tensor cores. docs/tensor-cores.md has their loops.
    """
    stage = schedule._owner(loop)
    reduction, term = stage.op.reduction, stage.op.body
    if not (
        loop.is_reduction
        and reduction
        and reduction.kind == "sum"
        and term is not None
        and (factors_of(term) or matrix_factors_of(term))
    ):
        refuse(
            f"cannot tensorize {loop}: it is not a reduction loop in a sum of products of integers, "
            "of half floats widened to float32, or of float32 rounded to TF32."
        )
    if intrinsic is not None and (not isinstance(intrinsic, str) or intrinsic not in INTRINSICS):
        refuse(f"there is no intrinsic called {intrinsic}.", suggest(str(intrinsic), INTRINSICS))
    set_mark(schedule, loop, LoopKind.TENSORIZED)
    schedule._update(schedule.stage(stage), intrinsic=intrinsic)


@instruction
def accumulate_at(schedule: Schedule, loop: Loop) -> None:
    """Accumulate the outputs of one iteration of the loop in a local tile, and store them at its end.

    It is a register tile if its loops are unrolled or vectorised.
    """
    stage = schedule._owner(loop)
    if not stage.op.reduction:
        refuse(f"cannot accumulate at {loop}: the stage is not a reduction.")
    schedule._update(stage, accumulates_at=loop)
    check_order(schedule.stage(stage))


@instruction
def prefetch(schedule: Schedule, stage: StageLike, loop: Loop, distance: int = 1) -> None:
    """In each iteration of the loop, prefetch the part of a stage that is used `distance` iterations on."""
    checked_count(distance, "the distance of a prefetch", least=0, most=2**16)
    _request_prefetch(schedule, stage, loop, distance)


@instruction
def stream(schedule: Schedule, stage: StageLike, loop: Loop) -> None:
    """While one block of a stage is in use, prefetch the next in memory, a little in each iteration.

    It is for weights that are packed in the order of their use, and come from main memory in every call.
    """
    _request_prefetch(schedule, stage, loop, None)


def _request_prefetch(schedule: Schedule, stage: StageLike, loop: Loop, distance: int | None) -> None:
    owner, source = schedule._owner(loop), schedule.stage(stage)
    if source is not owner and source.tensor not in owner.op.sources:
        used = ", ".join(schedule.stage(tensor).name for tensor in (*owner.op.sources, owner.tensor))
        refuse(f"cannot prefetch {source.name} at {loop}, which does not use it.", f"It uses: {used}.")
    schedule._update(owner, prefetches=(*owner.prefetches, PrefetchRequest(loop, source.tensor, distance)))
    check_order(schedule.stage(owner))


@instruction(stages=("subject",))
def annotate(schedule: Schedule, subject: StageLike | Loop, key: str, value: Any = True) -> None:
    """Annotate a stage or a loop. The value is printed and stored, and a custom pass can read it."""
    plain = isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value))
    if not isinstance(key, str) or not key.isprintable() or not plain:
        refuse(
            f"cannot annotate with {key!r:.40}: {value!r:.40}.",
            "Give a text key, and a number, text or bool.",
        )
    if isinstance(subject, Loop):
        stage = schedule._owner(subject)
        notes = {**stage.loop_attributes.get(subject, {}), key: value}
        schedule._update(stage, loop_attributes={**stage.loop_attributes, subject: notes})
    else:
        stage = schedule.stage(subject)
        schedule._update(stage, attributes={**stage.attributes, key: value})


def set_mark(schedule: Schedule, loop: Loop, mark: LoopKind) -> None:
    stage = schedule._owner(loop)
    if stage.mark(loop) not in (LoopKind.SERIAL, mark):
        refuse(f"{loop} cannot be {mark}: it is already {stage.mark(loop)}.", "Split it, and mark each part.")
    schedule._update(stage, marks={**stage.marks, loop: mark})
    check_order(schedule.stage(stage))


def check_order(stage: Stage) -> None:
    """Refuse an ordered, vectorised or tensorized loop that stands where it cannot be lowered."""
    check_ordered_loops(stage)
    for loop, mark in stage.marks.items():
        inner = stage.loops[stage.loops.index(loop) + 1 :]
        if mark is LoopKind.VECTORIZED and inner:
            refuse(
                f"{loop} cannot be vectorized with {inner[0].name} inside it.",
                "Only the innermost loop can be: use s.reorder.",
            )
        if mark is LoopKind.TENSORIZED and (stage.tensor.dtype.is_float or BOUND & {*stage.marks.values()}):
            if any(each.is_reduction for each in inner):
                refuse(f"{loop} cannot be tensorized there.", "It must be the innermost reduction loop.")
        elif mark is LoopKind.TENSORIZED and (len(inner) != 1 or inner[0].is_reduction):
            refuse(
                f"{loop} cannot be tensorized there.",
                "It must directly enclose the innermost loop, and that must be a spatial one. "
                "For a GPU, bind the stage's loops first.",
            )
        used = [stage.accumulates_at, *(prefetch.loop for prefetch in stage.prefetches)]
        if mark in (LoopKind.VECTORIZED, LoopKind.TENSORIZED) and loop in used:
            refuse(f"{loop} cannot be {mark}, and also accumulate or prefetch.", "Do those at an outer loop.")
