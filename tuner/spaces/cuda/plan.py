"""What the GPU rules know about one candidate while they schedule it."""

import math
from collections.abc import Iterable, Sequence

from ....compiler.language.expression import Load
from ....compiler.language.linear import Extent, Linear
from ....compiler.language.sizes import is_sized
from ....compiler.language.tensor import Tensor
from ....compiler.schedule.schedule import Schedule
from ....compiler.stages.stage import Loop
from ....runtime.cuda.target import GpuTarget
from ..extents import elements, iterations
from ..plan import Plan

_LONGEST_UNROLLED = 16


class GpuPlan(Plan):
    def __init__(self, schedule: Schedule, target: GpuTarget) -> None:
        super().__init__(schedule)
        self.target = target
        #: The stages that are already inlined or attached, and so need no launch of their own.
        self.done: set[Tensor] = set()
        #: The stages that are never inlined, and among them the packed copies of constants.
        self.stored: set[Tensor] = set(schedule.workload.outputs)
        self.prepared: set[Tensor] = set()

    def is_tuned(self, tensor: Tensor) -> bool:
        """A packed constant is made once, so no time depends on its schedule."""
        return tensor not in self.prepared

    def loops(self, tensor: Tensor) -> tuple[list[Loop], list[Loop]]:
        """The spatial loops, with the one over rfactor's parts outermost, and the reduction loops."""
        loops = self.schedule.loops(tensor)
        spatial = [loop for loop in loops if not loop.is_reduction]
        if tensor in self.partials:
            spatial.insert(0, spatial.pop())
        return spatial, [loop for loop in loops if loop.is_reduction]

    def fuse(self, loops: Sequence[Loop]) -> Loop:
        return self.schedule.fuse(*loops) if len(loops) > 1 else loops[0]

    def bind(self, loops: Sequence[Loop], axis: str) -> Loop:
        fused = self.fuse(loops)
        self.schedule.bind(fused, axis)
        return fused

    def attach(self, tensor: Tensor, loop: Loop) -> None:
        self.schedule.compute_at(tensor, loop)
        self.done.add(tensor)

    def unroll_inner(self, loops: Sequence[Loop], most: int = _LONGEST_UNROLLED) -> None:
        """Unroll the innermost loops, as many as have at most `most` iterations together."""
        for position, loop in enumerate(loops):
            if math.prod(each.extent for each in loops[position:]) <= most:
                self.schedule.unroll(loop)

    def reduces_contiguous_axis(self, tensor: Tensor) -> bool:
        """Whether a reduction's largest operand is contiguous along the last reduction axis."""
        op = self.definition(tensor)
        axes = [axis for axis in op.reduce_axes if axis.capacity > 1]
        if not (axes and op.loads):
            return False
        load = max(op.loads, key=lambda each: elements(each.tensor))
        if self.schedule.stage(load.tensor).layout.axes:
            return False
        return any(form and not form.variables.isdisjoint(axes[-1:]) for form in _last_form(load))


def _last_form(load: Load) -> list[Linear | None]:
    return [form for form, extent in zip(load.forms, load.tensor.capacity, strict=True) if extent > 1][-1:]


def terms_of(op: Tensor) -> int:
    return iterations(op.reduce_axes)


def vector_widths(op: Tensor, extent: Extent) -> list[int]:
    """The vector widths, of up to 16 bytes, that stay aligned along an axis of this extent, widest first."""
    size = max((load.dtype.bytes for load in op.loads), default=op.dtype.bytes)
    return [width for width in (8, 4, 2, 1) if width * size <= 16 and is_multiple(extent, width)]


def is_multiple(extent: Extent, factor: int) -> bool:
    """A run-time extent never counts as one: a caller's array may have any pitch."""
    return factor == 1 or (not is_sized(extent) and extent % factor == 0)


def up_to(options: Iterable[int], most: int) -> list[int]:
    """The options that are no larger than `most`, or else the smallest."""
    listed = list(options)
    return [option for option in listed if option <= most] or [min(listed)]


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()
