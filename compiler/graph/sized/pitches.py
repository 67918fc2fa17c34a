"""How tensors of run-time shape lie in memory.

Between steps they are dense at their real size. So a call touches only the memory that its sizes need, and a
reshape is still an alias. A model's own inputs and outputs may be prefixes of larger arrays, as a cache is of
its buffer. The call then gives the pitch of each sized dimension: its extent in memory.
"""

import itertools
import math
from collections.abc import Sequence

from ....runtime.module.formulas import Formula
from ....runtime.module.manifest import Kernel
from ...language.linear import Extent
from ...language.sizes import is_sized
from ...language.tensor import Tensor


def sized_dimensions(shape: Sequence[Extent]) -> list[int]:
    return [dimension for dimension, extent in enumerate(shape) if is_sized(extent)]


def pitched(shape: Sequence[Extent]) -> bool:
    """Whether a prefix of a larger array can have gaps, as it does if a sized dimension is not outermost."""
    return is_sized(*[extent for extent in shape if extent != 1][1:])


def given_pitches(model: Kernel, tensors: Sequence[Tensor]) -> dict[Tensor, list[Formula]]:
    """For each of a model's inputs and outputs that can have gaps, the pitch of each sized dimension.

    The formulas read the model's `shapes`, where the pitches follow the sizes.
    """
    places, found = itertools.count(len(model.sizes)), {}
    for parameter, tensor in zip((*model.inputs, *model.outputs), tensors, strict=True):
        given = {dimension: Formula("size", next(places)) for dimension in parameter.pitched}
        if any(math.prod(parameter.shape[:dimension]) > 1 for dimension in given):
            extents = enumerate(parameter.extents)
            found[tensor] = [given.get(dimension, extent) for dimension, extent in extents if extent.sizes]
    return found
