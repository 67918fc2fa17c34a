"""The run-time sizes at which a kernel or a model is checked, and its inputs at those sizes."""

from collections.abc import Callable, Sequence

import numpy as np

from ...compiler.language.sizes import Size
from ...runtime.module.arguments import Array

Sizes = dict[str, int]
#: Whether a call may have these sizes.
Allows = Callable[[Sizes], bool]

# A prime leaves a tail after every tile. Each size takes another, so that mistaking one for another shows.
_SHORT_TAILS, _LONG_TAILS = (3, 5, 7, 11, 13), (37, 41, 43, 47, 53)


def small_sizes(sizes: Sequence[Size], allows: Allows) -> list[Sizes]:
    """All sizes at 1, each at 0, and all at a tail; or as near to those as is allowed."""
    short = {size.name: _SHORT_TAILS[number % 5] for number, size in enumerate(sizes)}
    # Several long sizes would multiply, so one that is usually short stays so.
    tails = short | {
        size.name: _LONG_TAILS[number % 5]
        for number, size in enumerate(sizes)
        if len(sizes) == 1 or size.usual > max(_SHORT_TAILS)
    }
    wanted = [dict.fromkeys(short, 1), *(short | {size.name: 0} for size in sizes if size.least == 0), tails]
    return distinct(sizes, [nearest_allowed(sizes, allows, each) for each in wanted])


def capacities(sizes: Sequence[Size], allows: Allows) -> Sizes:
    return nearest_allowed(sizes, allows, {size.name: size.most for size in sizes})


def large_sizes(
    sizes: Sequence[Size], allows: Allows, is_affordable: Allows
) -> tuple[list[Sizes], str | None]:
    """All sizes at their capacities, or else each in turn; and in words, what even that could not reach."""
    full = capacities(sizes, allows)
    if is_affordable(full):
        return distinct(sizes, [full]), None
    found, short = [], []
    for size in sizes:
        values = nearest_allowed(sizes, allows, dict.fromkeys(full, 1) | {size.name: size.most})
        while values[size.name] > 2 * size.usual and not is_affordable(values):
            smaller = nearest_allowed(sizes, allows, values | {size.name: values[size.name] // 2})
            if smaller == values:
                break
            values = smaller
        is_taken = is_affordable(values)
        found += [values] * is_taken
        if (reached := values[size.name] if is_taken else size.usual) < full[size.name]:
            short.append(f"{size.name} above {reached:,}")
    together = "all sizes at their capacities at once"
    return distinct(
        sizes, found
    ), f"it would take too much time or memory to check {' or '.join(short or [together])}"


def nearest_allowed(sizes: Sequence[Size], allows: Allows, wanted: Sizes) -> Sizes:
    """Move each size from its usual value towards the wanted one. One's move may make room for another's."""
    goal = {size.name: min(max(wanted[size.name], size.least), size.most) for size in sizes}
    if allows(goal):
        return goal
    values = {size.name: size.usual for size in sizes}
    for name in [*goal, *goal]:
        near, far = values[name], goal[name]
        if allows(values | {name: far}):
            near = far
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if allows(values | {name: middle}) else (near, middle)
        values[name] = near
    return values


def distinct(sizes: Sequence[Size], listed: Sequence[Sizes]) -> list[Sizes]:
    """Without repeats, and without the usual sizes."""
    usual = {size.name: size.usual for size in sizes}
    return [each for number, each in enumerate(listed) if each != usual and each not in listed[:number]]


def resized(array: Array, shape: Sequence[int]) -> Array:
    """An array cut or repeated along each dimension, so that token numbers and masks stay valid."""
    for dimension, extent in enumerate(shape):
        if array.shape[dimension] != extent:
            array = np.take(array, np.arange(extent), dimension, mode="wrap")
    return array
