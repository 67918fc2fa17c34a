"""Calls in which an output takes over an input's memory."""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import ArgumentError
from . import arguments
from .arguments import Array, prefix
from .manifest import Kernel, Parameter


def default_outputs(
    declared: Kernel,
    kernel: Kernel,
    given: Sequence[object],
    allocate: Callable[[Parameter], object] = arguments.allocate,
) -> list[object]:
    """What a call without `out` writes to: the updated input itself, unless the output may be longer."""
    outputs: list[object] = []
    updated = dict(kernel.updates)
    for position, parameter in enumerate(kernel.outputs):
        if position in updated and keeps_shape(declared, position, old := updated[position]):
            value = given[old]
            if isinstance(value, int | float | np.generic) or (
                isinstance(value, np.ndarray) and not value.flags.writeable
            ):
                raise ArgumentError(
                    f"{kernel.name} updates input {kernel.inputs[old].name} in place, so that must be a "
                    "writable array. To leave it as it is, pass out=."
                )
            outputs.append(value)
        else:
            outputs.append(allocate(parameter))
    return outputs


def keeps_shape(kernel: Kernel, output: int, updated: int) -> bool:
    new, old = kernel.outputs[output], kernel.inputs[updated]
    return (new.shape, new.extents) == (old.shape, old.extents)


def start_from_inputs(kernel: Kernel, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Have each output that updates an input begin with that input's content. Mostly it is there already."""
    for new, old in kernel.updates:
        if not _is_prefix(inputs[old], outputs[new]):
            outputs[new][prefix(inputs[old].shape)] = inputs[old]


def new_outputs(kernel: Kernel, inputs: Sequence[Array]) -> list[Array]:
    """Outputs for a call that leaves the inputs as they are."""
    outputs = [arguments.allocate(parameter) for parameter in kernel.outputs]
    start_from_inputs(kernel, inputs, outputs)
    return outputs


def _is_prefix(part: Array, whole: Array) -> bool:
    if part.strides != whole.strides:
        steps = zip(part.shape, part.strides, whole.strides, strict=True)
        if any(extent > 1 and own != other for extent, own, other in steps):
            return False
    return arguments.address(part) == arguments.address(whole)
