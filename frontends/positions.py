"""Reading a tensor of indices as positions on an axis, for every importer's gathers."""

import operator
from collections.abc import Callable

import numpy as np

from ..compiler import nn
from ..compiler.language.expression import Operand
from ..compiler.language.functions import if_then_else
from ..compiler.language.sizes import is_sized
from ..compiler.language.tensor import Tensor
from ..compiler.nn.stages import Indices
from ..runtime.errors import DefinitionError
from .onnx.builder import GraphBuilder


def positions(
    builder: GraphBuilder, assertions: dict[Tensor, str], indices: Tensor, extent: int, *, from_end: bool
) -> Callable[[Indices], Operand]:
    """How to read an element of `indices`. Evenly spaced constants need no load, and so make a view.

    A negative index counts `from_end`, or else is out of range. Those that are not constants are checked in
    each call, by a condition that is added to `assertions`.
    """
    if not indices.dtype.is_signed:
        raise DefinitionError(f"its indices must be signed integers, but are {indices.dtype}.")
    least = -extent if from_end else 0
    if is_sized(extent) or not builder.is_constant(indices):
        inside = nn.elementwise(lambda i: (i >= least) & (i < extent), indices, name="in_range")
        fault = f"an index is out of range: it must be from {least} to {extent - 1}."
        assertions[nn.all(inside, name="all_in_range")] = fault
        if not from_end:
            return indices.__getitem__
        return lambda at: if_then_else(indices[at] < 0, indices[at] + extent, indices[at])
    known = builder.value(indices).astype(np.int64)
    if (outside := (known < least) | (known >= extent)).any():
        raise DefinitionError(f"its index {known[outside][0]} is out of range for the extent {extent}.")
    table = known % extent
    first = int(table.flat[0])
    steps = [int(np.take(table, min(1, n - 1), axis).flat[0]) - first for axis, n in enumerate(table.shape)]
    if np.array_equal(table, first + sum(map(operator.mul, np.indices(table.shape, sparse=True), steps))):
        return lambda at: sum(map(operator.mul, at, steps), first)
    # Upsampling repeats each position.
    times = int(np.count_nonzero(table == first))
    if table.size in table.shape and np.array_equal(table.ravel(), first + np.arange(table.size) // times):
        return lambda at: first + at[table.shape.index(table.size)] // times
    return builder.weight(np.asarray(table, np.int32)).__getitem__
