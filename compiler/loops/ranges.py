"""Joining the schedules for several ranges of a kernel's run-time sizes into one program."""

from collections.abc import Sequence
from dataclasses import replace

from ..analysis.packing import prepared_contents
from ..language.linear import Linear
from ..language.workload import Workload
from ..stages.refusal import refuse
from ..stages.stage import Bounds
from .nests import Nests, build_program
from .program import Body, If, Program


def build_with_ranges(workload: Workload, general: Nests, others: Sequence[tuple[Bounds, Nests]]) -> Program:
    """The first of the others whose bounds hold runs a call, or else the general one. That alone prepares."""
    program = build_program(workload, general)
    body = program.body
    for bounds, nests in reversed(others):
        _share_buffers(workload, general, nests)
        body = _branch(_conditions(workload, bounds), build_program(workload, nests).body, body)
    return replace(program, body=body)


def _share_buffers(workload: Workload, general: Nests, other: Nests) -> None:
    prepared = {
        content: general.buffers[each] for each, content in prepared_contents(general.placements).items()
    }
    for tensor, content in prepared_contents(other.placements).items():
        if (own := other.buffers[tensor]).role != "prepared":
            continue
        if content not in prepared or prepared[content].role != "prepared":
            refuse(
                f"the schedule for a range of sizes prepares {own.name}, but the last schedule does not, "
                "or not in the same way.",
                "They share one copy of their constants, so give those the same steps in each.",
            )
        other.buffers[tensor] = prepared[content]
    other.buffers |= {tensor: general.buffers[tensor] for tensor in workload.inputs + workload.outputs}


def _conditions(workload: Workload, bounds: Bounds) -> list[Linear]:
    forms = (
        form
        for size, (least, most) in zip(workload.sizes, bounds, strict=True)
        for form in (size.form - least, -size.form + most)
    )
    return [form for form in forms if form.low < 0]


def _branch(conditions: Sequence[Linear], taken: Body, otherwise: Body) -> Body:
    """One test for all the conditions, as nested tests would each need a copy of `otherwise`."""
    if len(conditions) < 2:
        return (If(conditions[0], taken, otherwise),) if conditions else taken
    # Each quotient is -1 where its condition fails, and 0 where it holds.
    failures = Linear.combine((form // (max(form.high + 1, -form.low)), 1) for form in conditions)
    return (If(failures, taken, otherwise),)
