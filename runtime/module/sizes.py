"""Working out a call's sizes from the shapes of its arrays, and what to tell the kernel about them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from ..errors import ArgumentError
from .formulas import Formula
from .manifest import Kernel, Parameter

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Dimension:
    """One dimension of an array that the caller gave, which should be the value of a formula."""

    formula: Formula
    extent: int
    origin: str


def read_sizes(
    kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any] = (), given: Mapping[str, object] = {}
) -> tuple[int, ...]:
    """The value of each of the kernel's sizes. An array is anything with a shape, or None if there is none.

    Dimensions of fixed extent are left for the caller to check.
    """
    shapes = [None if array is None else array.shape for array in (*inputs, *outputs)]
    return sizes_from_shapes(kernel, shapes, given)


def sizes_from_shapes(
    kernel: Kernel,
    shapes: Sequence[Shape | None],
    given: Mapping[str, object] = {},
    causes: Mapping[str, str] = {},
) -> tuple[int, ...]:
    """As `read_sizes`, from the shapes of the inputs, and then of any outputs.

    `causes` says where each given size came from, if not from an argument of the call.
    """
    dimensions = _dimensions(kernel, shapes)
    values: list[Any] = [None] * len(kernel.sizes)
    origins = [""] * len(kernel.sizes)
    for position, size in enumerate(kernel.sizes):
        if size.name in given:
            if isinstance(value := given[size.name], bool) or not isinstance(value, Integral):
                raise ArgumentError(
                    f"size {size.name} of {kernel.name} must be a whole number, not {value!r:.80}."
                )
            values[position] = int(value)
            origins[position] = causes.get(size.name, f"the argument {size.name}={value}")
    # A dimension that is just a size goes first: an empty `n - 2` would not tell 0 from 2.
    waiting = sorted(dimensions, key=lambda each: bool(each.formula.operands))
    while solved := next(filter(None, (_solve(each, values) for each in waiting)), None):
        position, value, dimension = solved
        values[position], origins[position] = value, dimension.origin
    if missing := [size.name for size, value in zip(kernel.sizes, values, strict=True) if value is None]:
        raise ArgumentError(
            f"no array's shape gives size {', '.join(missing)} of {kernel.name}. "
            f"Pass it by name, as in {missing[0]}=1."
        )
    for dimension in dimensions:
        if (extent := max(0, dimension.formula.value(values))) != dimension.extent:
            raise _disagreement(kernel, dimension, extent, values, origins)
    check_sizes(kernel, values, origins)
    return tuple(values)


def inputs_give_sizes(kernel: Kernel) -> bool:
    """Whether the inputs' shapes settle every size, even at the least values, where a factor may be 0."""
    least = [size.least for size in kernel.sizes]
    dimensions = _dimensions(kernel, [each.shape_at(least) for each in kernel.inputs])
    values: list[Any] = [None] * len(least)
    while solved := next(filter(None, (_solve(each, values) for each in dimensions)), None):
        values[solved[0]] = least[solved[0]]
    return None not in values


def check_sizes(kernel: Kernel, values: Sequence[int], origins: Sequence[str] = ()) -> None:
    """Refuse sizes that the kernel was not built for. `origins` says where each came from."""
    if len(values) != len(kernel.sizes):
        raise ArgumentError(f"{kernel.name} takes {len(kernel.sizes)} sizes, not {len(values)}.")
    for position, (size, value) in enumerate(zip(kernel.sizes, values, strict=True)):
        if not size.least <= value <= size.most:
            limit = (
                f"past its capacity of {size.most}" if value > size.most else f"below its least, {size.least}"
            )
            raise ArgumentError(
                f"in {kernel.name}, {_story(kernel, [position], values, origins)}, which is {limit}."
            )
    for requirement in kernel.requirements:
        if requirement.formula.value(values) < 0:
            story = _story(kernel, sorted(requirement.formula.sizes), values, origins)
            raise ArgumentError(f"{kernel.name} needs {requirement.text}, but {story}.")


def with_own_sizes(kernel: Kernel, parameter: Parameter, shape: Shape | None) -> Parameter:
    """A parameter that is given ahead of the calls, with the sized extents that its array has."""
    if shape is None:
        return parameter
    if len(shape) != len(parameter.shape) or any(map(operator.gt, shape, parameter.shape)):
        raise ArgumentError(
            f"input {parameter.name} of {kernel.name} must have shape {kernel.shape_text(parameter)}, "
            f"which is at most {list(parameter.shape)}, not {list(shape)}."
        )
    triples = zip(parameter.extents, shape, parameter.shape, strict=True)
    return replace(parameter, shape=tuple(own if formula.sizes else fixed for formula, own, fixed in triples))


def shapes_argument(kernel: Kernel, arrays: Sequence[Any]) -> list[int]:
    """The `shapes` for a kernel of fixed shapes, given inputs and outputs that `pitches_of` accepts."""
    shapes = list(kernel.size_values)
    for parameter, position in zip((*kernel.inputs, *kernel.outputs), kernel.storage, strict=True):
        if parameter.pitched:
            shapes += pitches_of(parameter, arrays[position]) or ()
    return shapes


def check_stored(kernel: Kernel, stored: Mapping[int, Shape]) -> None:
    """Refuse a larger shape if the kernel, whose shapes are fixed, cannot use a prefix of it in place."""
    parameters = (*kernel.inputs, *kernel.outputs)
    for position, shape in stored.items():
        parameter = parameters[position]
        if len(shape) != len(parameter.shape) or not all(
            whole == own or (whole > own and dimension in (0, *parameter.pitched))
            for dimension, (whole, own) in enumerate(zip(shape, parameter.shape, strict=True))
        ):
            raise ArgumentError(
                f"{parameter.name} of {kernel.name} cannot be the first {list(parameter.shape)} of "
                f"{list(shape)}. Only the first dimension, and those with run-time sizes, may be cut short."
            )


def pitches_of(parameter: Parameter, array: Any) -> list[int] | None:
    """The pitches with which a kernel can use an array in place; None if no pitches describe its layout."""
    shape, strides, pitched = array.shape, array.strides, parameter.pitched
    if array.flags.c_contiguous:
        return [shape[dimension] for dimension in pitched]
    pitches = {dimension: shape[dimension] for dimension in pitched}
    # The stride of a dimension of extent 1 is arbitrary, so a pitch follows from the next longer one.
    expected, adjustable = array.itemsize, None
    for dimension in reversed(range(len(shape))):
        if shape[dimension] > 1:
            if adjustable is not None and strides[dimension] > expected:
                unit = expected // pitches[adjustable]
                pitches[adjustable] = strides[dimension] // unit
                expected = pitches[adjustable] * unit
            if strides[dimension] != expected:
                return None
            adjustable = None
        expected *= shape[dimension]
        if dimension in pitches and adjustable is None:
            adjustable = dimension
    return list(pitches.values())


def _dimensions(kernel: Kernel, shapes: Sequence[Shape | None]) -> list[_Dimension]:
    dimensions = []
    for position, (parameter, shape) in enumerate(
        zip((*kernel.inputs, *kernel.outputs), shapes, strict=False)
    ):
        if shape is None or not parameter.extents:
            continue
        subject = f"{'input' if position < len(kernel.inputs) else 'output'} {parameter.name}"
        if len(shape) != len(parameter.shape):
            wanted = kernel.shape_text(parameter)
            raise ArgumentError(f"{subject} of {kernel.name} must have shape {wanted}, not {list(shape)}.")
        dimensions += [
            _Dimension(formula, extent, f"dimension {number} of {subject}")
            for number, (formula, extent) in enumerate(zip(parameter.extents, shape, strict=True))
            if formula.sizes
        ]
    return dimensions


def _solve(dimension: _Dimension, values: Sequence[Any]) -> tuple[int, int, _Dimension] | None:
    """The position and the value of a size that this dimension settles, given those already known."""
    unknown = [position for position in dimension.formula.sizes if values[position] is None]
    if len(unknown) != 1 or not dimension.formula.is_linear_in(position := unknown[0]):
        return None
    first, second = (
        dimension.formula.value([*values[:position], trial, *values[position + 1 :]]) for trial in (0, 1)
    )
    return None if first == second else (position, (dimension.extent - first) // (second - first), dimension)


def _disagreement(
    kernel: Kernel, dimension: _Dimension, extent: int, values: Sequence[int], origins: Sequence[str]
) -> ArgumentError:
    text = dimension.formula.text([size.name for size in kernel.sizes])
    others = [each for each in sorted(dimension.formula.sizes) if origins[each] != dimension.origin]
    story = f"{_story(kernel, others, values, origins)}, but " if others else ""
    fault = f"{text} = {extent}" if len(others) == len(dimension.formula.sizes) else f"a value of {text}"
    return ArgumentError(
        f"in {kernel.name}, {story}{dimension.origin} is {dimension.extent}, and not {fault}."
    )


def _story(kernel: Kernel, positions: Sequence[int], values: Sequence[int], origins: Sequence[str]) -> str:
    return " and ".join(
        f"{f'{origins[each]} gives ' if origins else ''}{kernel.sizes[each].name} = {values[each]}"
        for each in positions
    )
