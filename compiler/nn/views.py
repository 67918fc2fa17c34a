"""Views: stages whose body is one load at linear indices, so they can be inlined into their readers.

A view that would change nothing returns its argument.
"""

import builtins
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence

from ..language.expression import Expression, Operand
from ..language.tensor import Tensor
from . import arguments
from .arguments import Integers, operator
from .stages import Indices, Shape, broadcast_load, check_broadcasts, stage

#: One end of a slice, or one for each of several axes. None leaves that end open.
Bounds = int | Sequence[int | None] | None


@operator
def reshape(x: Tensor, shape: Integers, *, name: str = "reshape") -> Tensor:
    """The same elements in row-major order, in another shape. One extent may be -1, to be inferred."""
    given = [arguments.integer("each extent of shape", each, -1) for each in arguments.listed(shape)]
    size, known = math.prod(x.shape), abs(math.prod(given))
    new = tuple(size // (known or 1) if extent == -1 else extent for extent in given)
    if given.count(-1) > 1 or math.prod(new) != size:
        arguments.refuse(f"shape {tuple(given)} does not hold the {size} elements of x, with at most one -1.")
    if new == x.shape:
        return x

    def element(index: Indices) -> Expression:
        source: list[Operand] = [0] * len(x.shape)
        for old_axes, new_axes in _matching_runs(x.shape, new):
            position = index[new_axes[0]]
            for axis in new_axes[1:]:
                position = position * new[axis] + index[axis]
            stride = math.prod(x.shape[axis] for axis in old_axes)
            for axis in old_axes:
                stride //= x.shape[axis]
                source[axis] = position // stride % x.shape[axis]
        return x[tuple(source)]

    return stage(new, element, name)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements. Axes of extent 1 are in none.

    Indices are mixed only within a run, so an axis that a reshape leaves whole keeps its plain variable.
    """
    old_axes, new_axes = ((axis for axis, extent in enumerate(shape) if extent > 1) for shape in (old, new))
    for first in old_axes:
        old_run, new_run = [first], [next(new_axes)]
        while excess := math.prod(old[axis] for axis in old_run) - math.prod(new[axis] for axis in new_run):
            if excess > 0:
                new_run.append(next(new_axes))
            else:
                old_run.append(next(old_axes))
        yield old_run, new_run


@operator
def flatten(x: Tensor, *, start: int = 0, end: int = -1, name: str = "flatten") -> Tensor:
    """Merge the axes from `start` to `end`, both included, into one."""
    shape = x.shape or (1,)
    first, last = (
        arguments.axis_number("start", start, len(shape)),
        arguments.axis_number("end", end, len(shape)),
    )
    if first > last:
        arguments.refuse(f"start ({start}) must not come after end ({end}).")
    return reshape(x, (*shape[:first], -1, *shape[last + 1 :]), name=name)


@operator
def squeeze(x: Tensor, axis: Integers | None = None, *, name: str = "squeeze") -> Tensor:
    """Remove axes of extent 1: those given, or all."""
    axes = arguments.axis_numbers("axis", axis, len(x.shape))
    if axis is not None and any(x.shape[each] > 1 for each in axes):
        arguments.refuse(f"axis must name only axes of extent 1, but is {axis}.")
    kept = [extent for each, extent in enumerate(x.shape) if extent > 1 or each not in axes]
    return reshape(x, kept, name=name)


@operator
def unsqueeze(x: Tensor, axis: Integers, *, name: str = "unsqueeze") -> Tensor:
    """Insert axes of extent 1, at the given positions of the result."""
    given, extents = arguments.listed(axis), iter(x.shape)
    rank = len(x.shape) + len(given)
    axes = arguments.axis_numbers("axis", given, rank)
    return reshape(x, [1 if each in axes else next(extents) for each in range(rank)], name=name)


@operator
def transpose(x: Tensor, axes: Sequence[int] | None = None, *, name: str = "transpose") -> Tensor:
    """Permute the axes as numpy.transpose does; by default, reverse them."""
    every = range(len(x.shape))
    order = arguments.axis_numbers("axes", every[::-1] if axes is None else axes, len(every))
    if len(order) < len(every):
        arguments.refuse(f"axes must name all {len(every)} axes of shape {x.shape}, but is {axes}.")
    if order == tuple(every):
        return x
    shape = [x.shape[axis] for axis in order]
    return stage(shape, lambda index: x[tuple(index[order.index(axis)] for axis in every)], name)


@operator
def broadcast_to(x: Tensor, shape: Integers, *, name: str = "broadcast_to") -> Tensor:
    """Repeat x along new leading axes, and along its axes of extent 1."""
    new = tuple(arguments.integer("each extent of shape", each) for each in arguments.listed(shape))
    check_broadcasts("x", x, new)
    return x if new == x.shape else stage(new, lambda index: broadcast_load(x, index), name)


@operator
def slice(
    x: Tensor,
    start: Bounds = None,
    stop: Bounds = None,
    *,
    step: Integers = 1,
    axis: Integers | None = None,
    name: str = "slice",
) -> Tensor:
    """Python's `start:stop:step` along one axis or several, by default the first ones."""
    given = {"start": start, "stop": stop, "step": step}
    if axis is None:
        axis = range(max(len(arguments.listed(each)) for each in given.values()))
    axes = arguments.axis_numbers("axis", axis, len(x.shape))
    columns = [arguments.for_each_axis(label, each, len(axes)) for label, each in given.items()]
    kept = [range(extent) for extent in x.shape]
    for each, *bounds in zip(axes, *columns, strict=True):
        # Bounds past either end are cut back, so they may be of any size.
        if not all(isinstance(bound, numbers.Integral | None) for bound in bounds) or bounds[2] == 0:
            arguments.refuse(
                f"start, stop and step must be integers, and step not 0, but are {bounds!r:.80}."
            )
        kept[each] = kept[each][builtins.slice(*bounds)]
        if not kept[each]:
            cause = f"start {bounds[0]}, stop {bounds[1]} and step {bounds[2]} select nothing on axis {each}."
            arguments.refuse(cause, "Each extent of a tensor must be at least 1.")
    if kept == [range(extent) for extent in x.shape]:
        return x

    def element(index: Indices) -> Expression:
        pairs = zip(index, kept, strict=True)
        return x[tuple(i * run.step + run.start if len(run) > 1 else run.start for i, run in pairs)]

    return stage([len(run) for run in kept], element, name)


@operator
def split(x: Tensor, sections: Integers, *, axis: int = 0, name: str = "split") -> tuple[Tensor, ...]:
    """Cut x into a number of equal pieces, or into pieces of the listed extents: name_0, name_1, ..."""
    axis = arguments.axis_number("axis", axis, len(x.shape))
    extent = x.shape[axis]
    if isinstance(sections, tuple | list):
        extents = [arguments.integer("each of sections", each) for each in sections]
    else:
        count = arguments.integer("sections", sections, 1, extent)
        extents = [extent // count] * count
    if sum(extents) != extent:
        arguments.refuse(
            f"sections ({sections!r:.80}) must divide up the extent of axis {axis}, which is {extent}."
        )
    ends = itertools.pairwise(itertools.accumulate(extents, initial=0))
    return tuple(slice(x, *each, axis=axis, name=f"{name}_{number}") for number, each in enumerate(ends))
