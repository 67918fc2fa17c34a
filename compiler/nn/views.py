"""Views: stages whose body is one load at linear indices, so they can be inlined into their readers.

A view that would change nothing returns its argument.
"""

import builtins
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from ..language.expression import Expression
from ..language.linear import Extent
from ..language.reshaping import exact_quotient, reshaped_index
from ..language.sizes import Size, capacity, is_sized
from ..language.tensor import Tensor
from . import arguments
from .arguments import Integers, operator
from .comparing import Comparer
from .stages import Indices, broadcast_load, check_broadcasts, stage

#: One end of a slice, or one for each of several axes. None leaves that end open.
Bounds = Extent | Sequence[Extent | None] | None


@operator
def reshape(x: Tensor, shape: Integers, *, name: str = "reshape") -> Tensor:
    """The same elements in row-major order, in another shape. One extent may be -1, to be inferred."""
    given = [arguments.extent("each extent of shape", each, -1) for each in arguments.listed(shape)]
    size, known = math.prod(x.shape), math.prod(extent for extent in given if extent != -1)
    inferred = exact_quotient(size, known)
    new: tuple[Any, ...] = tuple(inferred if extent == -1 else extent for extent in given)
    if given.count(-1) > 1 or inferred is None or math.prod(new) != size:
        always = " in every call" if is_sized(size, known) else ""
        arguments.refuse(
            f"shape {tuple(given)} does not hold the {size} elements of x{always}, with at most one -1.",
            "A size that is always a multiple of 4, say, is written 4 * kf.size(...)." if always else "",
        )
    if new == x.shape:
        return x
    return stage(new, lambda index: x[tuple(reshaped_index(index, x.shape, new))], name)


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
    return reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]), name=name)


@operator
def squeeze(x: Tensor, axis: Integers | None = None, *, name: str = "squeeze") -> Tensor:
    """Remove axes of extent 1: those given, or all. An axis whose extent is a size always stays."""
    axes = arguments.axis_numbers("axis", axis, len(x.shape))
    if axis is not None and any(x.shape[each] != 1 for each in axes):
        arguments.refuse(f"axis must name only axes of extent 1, but is {axis}.")
    kept = [extent for each, extent in enumerate(x.shape) if extent != 1 or each not in axes]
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
    new = tuple(arguments.extent("each extent of shape", each) for each in arguments.listed(shape))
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
    whole, comparer = [(0, 1, extent) for extent in x.shape], Comparer()
    kept = list(whole)
    for each, *bounds in zip(axes, *columns, strict=True):
        # Bounds past either end are cut back, so they may be of any size.
        are_bounds = all(isinstance(bound, numbers.Integral | Size | None) for bound in bounds)
        if not are_bounds or is_sized(bounds[2]) or bounds[2] == 0:
            arguments.refuse(
                f"start, stop and step must be integers, and step not 0, but are {bounds!r:.80}."
            )
        kept[each] = selection(x.shape[each], bounds[0], bounds[1], bounds[2] or 1, comparer)
        if capacity(kept[each][2]) < 1:
            cause = f"start {bounds[0]}, stop {bounds[1]} and step {bounds[2]} select nothing on axis {each}."
            arguments.refuse(cause, "Each extent of a tensor must be at least 1.")
    if kept == whole and not comparer.assumptions:
        return x

    def element(index: Indices) -> Expression:
        pairs = zip(index, kept, strict=True)
        return x[tuple(i * step + first if count != 1 else first for i, (first, step, count) in pairs)]

    return comparer.applied_to(stage([count for _, _, count in kept], element, name))


def selection(
    extent: Extent, start: Extent | None, stop: Extent | None, step: int, comparer: Comparer
) -> tuple[Extent, int, Extent]:
    """The first position, the step and the number of the elements that `start:stop:step` takes."""
    if not is_sized(extent, start, stop):
        run = range(extent)[builtins.slice(start, stop, step)]
        return (run.start, run.step, len(run)) if len(run) != 1 else (run.start, 1, 1)
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)

    def position(bound: Extent | None, default: Extent) -> Extent:
        if bound is None:
            return default
        if not is_sized(bound):
            bound = max(-capacity(extent) - 1, min(int(bound), capacity(extent)))
        if comparer.at_least(bound, 0):
            return comparer.smaller(bound, highest)
        return comparer.larger(bound + extent, lowest)

    first = position(start, lowest if step > 0 else highest)
    length = (position(stop, highest if step > 0 else lowest) - first) * (1 if step > 0 else -1)
    step = max(-capacity(extent), min(int(step), capacity(extent)))
    return first, step, (comparer.larger(length, 0) + abs(step) - 1) // abs(step)


@operator
def split(x: Tensor, sections: Integers, *, axis: int = 0, name: str = "split") -> tuple[Tensor, ...]:
    """Cut x into a number of equal pieces, or into pieces of the listed extents: name_0, name_1, ..."""
    axis = arguments.axis_number("axis", axis, len(x.shape))
    extent = x.shape[axis]
    if isinstance(sections, tuple | list):
        extents = [arguments.extent("each of sections", each) for each in sections]
    else:
        count = arguments.integer("sections", sections, 1, capacity(extent))
        extents = [extent // count] * count
    if sum(extents) != extent:
        arguments.refuse(
            f"sections ({sections!r:.80}) must divide up the extent of axis {axis}, which is {extent}."
        )
    ends = itertools.pairwise(itertools.accumulate(extents, initial=0))
    return tuple(slice(x, *each, axis=axis, name=f"{name}_{number}") for number, each in enumerate(ends))
