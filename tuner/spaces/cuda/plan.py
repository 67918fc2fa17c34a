"""What the rules share while they schedule one candidate."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ....compiler.language.expression import Load
from ....compiler.language.linear import Linear
from ....compiler.language.tensor import Tensor
from ....compiler.schedule.schedule import Schedule
from ....compiler.stages.stage import Loop
from ....runtime.cuda.target import GpuTarget

Option = TypeVar("Option")

_LONGEST_UNROLLED = 16


class Plan:
    def __init__(self, schedule: Schedule, target: GpuTarget) -> None:
        self.schedule, self.target = schedule, target
        #: Decisions are named by position, so that they carry over to a renamed or resized workload.
        self.labels = {tensor: str(position) for position, tensor in enumerate(schedule.workload.tensors)}
        #: The stages that a rule has dealt with.
        self.done: set[Tensor] = set()
        #: The stages that hold partial results. Their last axis counts the parts.
        self.partials: set[Tensor] = set()

    def choose(self, tensor: Tensor, what: str, options: Iterable[Option]) -> Option:
        distinct = list(dict.fromkeys(options))
        if len(distinct) == 1:
            return distinct[0]
        return self.schedule.sample_choice(distinct, name=f"{self.labels[tensor]}.{what}")

    def op(self, tensor: Tensor) -> Tensor:
        return self.schedule.stage(tensor).op

    def loops(self, tensor: Tensor) -> tuple[list[Loop], list[Loop]]:
        """The spatial loops, with that over the parts of a reduction outermost, and the reduction loops."""
        loops = self.schedule.loops(tensor)
        spatial = [loop for loop in loops if not loop.is_reduction]
        if tensor in self.partials:
            spatial.insert(0, spatial.pop())
        return spatial, [loop for loop in loops if loop.is_reduction]

    def bind(self, loops: Sequence[Loop], axis: str) -> Loop:
        fused = self.schedule.fuse(*loops) if len(loops) > 1 else loops[0]
        self.schedule.bind(fused, axis)
        return fused

    def attach(self, tensor: Tensor, loop: Loop) -> None:
        self.schedule.compute_at(tensor, loop)
        self.done.add(tensor)

    def unroll_inner(self, loops: Sequence[Loop], most: int = _LONGEST_UNROLLED) -> None:
        """Unroll the innermost loops, for as long as that writes out at most `most` iterations."""
        for position, loop in enumerate(loops):
            if math.prod(each.extent for each in loops[position:]) <= most:
                self.schedule.unroll(loop)

    def runs_along_memory(self, tensor: Tensor) -> bool:
        """Whether a reduction's last axis steps through neighbouring elements of its largest operand."""
        op = self.op(tensor)
        axes = [axis for axis in op.reduce_axes if axis.extent > 1]
        if not (axes and op.loads):
            return False
        load = max(op.loads, key=lambda each: math.prod(each.tensor.shape))
        if self.schedule.stage(load.tensor).layout.axes:
            return False
        return any(form and not form.variables.isdisjoint(axes[-1:]) for form in _last_form(load))


def _last_form(load: Load) -> list[Linear | None]:
    return [form for form, extent in zip(load.forms, load.tensor.shape, strict=True) if extent > 1][-1:]


def terms_of(op: Tensor) -> int:
    return math.prod(axis.extent for axis in op.reduce_axes)


def vector_widths(op: Tensor, extent: int) -> list[int]:
    """The runs of elements that stay aligned along an axis of this extent, the longest first."""
    size = max((load.dtype.bytes for load in op.loads), default=op.dtype.bytes)
    return [width for width in (8, 4, 2, 1) if width * size <= 16 and extent % width == 0]


def up_to(options: Iterable[int], most: int) -> list[int]:
    """The options that are no larger than `most`, or else the smallest."""
    listed = list(options)
    return [option for option in listed if option <= most] or [min(listed)]


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()
