"""Primitives that say where a stage is computed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...language.expression import Load
from ...stages.layout import Layout
from ...stages.order import check_location
from ...stages.refusal import refuse
from ...stages.stage import Location, Stage, StageLike
from ..instruction import instruction

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction
def compute_at(schedule: Schedule, stage: StageLike, loop: Location) -> None:
    """Compute, in each iteration of a loop, only the part of a stage that the iteration reads.

    Every reader must lie inside that loop. "root" and "inlined", which sample_compute_location may return,
    are accepted too.
    """
    if isinstance(loop, str) and loop in ("root", "inlined"):
        return schedule.compute_root(stage) if loop == "root" else schedule.compute_inline(stage)
    moved = intermediate(schedule, stage, "attach")
    if schedule._owner(loop) is moved:
        refuse(f"cannot compute stage {moved.name} inside its own {loop.name}.", "Name a loop of a reader.")
    return schedule._update(moved, location=loop)


@instruction
def compute_inline(schedule: Schedule, stage: StageLike) -> None:
    """Inline a stage: nothing is stored, and each reader computes the elements that it needs."""
    moved = intermediate(schedule, stage, "inline")
    if moved.op.reduction:
        refuse(f"cannot inline stage {moved.name}: it is a reduction.", "Use s.compute_at an inner loop.")
    if moved.layout != Layout():
        refuse(f"cannot inline stage {moved.name}: it was given a layout, so it must be stored.")
    refuse_if_gathered(schedule, moved, "inline")
    schedule._update(moved, location="inlined")
    check_location(schedule.stage(moved))


@instruction
def compute_root(schedule: Schedule, stage: StageLike) -> None:
    """Compute the whole stage before its readers start. This is where every stage begins."""
    schedule._update(computed(schedule, stage, "place"), location="root")
    check_location(schedule.stage(stage))


def computed(schedule: Schedule, stage: StageLike, verb: str) -> Stage:
    found = schedule.stage(stage)
    if found.kind == "placeholder":
        refuse(f"cannot {verb} {found.name}: it is an input.", "Use s.cache_read, and schedule the copy.")
    return found


def intermediate(schedule: Schedule, stage: StageLike, verb: str) -> Stage:
    found = computed(schedule, stage, verb)
    if found.tensor in schedule.workload.outputs:
        refuse(
            f"cannot {verb} stage {found.name}: it is an output, so all of it must reach the caller's array.",
            "Use s.cache_write, and schedule the stage that it returns.",
        )
    return found


def gathers_of(schedule: Schedule, stage: Stage) -> list[Load]:
    """The loads of a stage at indices that are not linear."""
    reading = (reader for reader in schedule.stages if stage.tensor in reader.op.sources)
    return [
        load
        for each in reading
        for load in each.op.loads
        if load.tensor is stage.tensor and None in load.forms
    ]


def refuse_if_gathered(schedule: Schedule, stage: Stage, verb: str) -> None:
    if gathers := gathers_of(schedule, stage):
        refuse(
            f"cannot {verb} stage {stage.name}: it is read as {gathers[0]}, at an index that is not linear.",
            "Leave it stored in row-major order; s.compute_at and s.pad_storage still work.",
        )
