"""Extents as the rules and the estimates see them: with each run-time size at its usual value.

What must hold in every call, such as the length of a sum's runs or of an unrolled loop, goes by capacities.
"""

import math
from collections.abc import Iterable

from ...compiler.language.linear import Variable
from ...compiler.language.sizes import usual
from ...compiler.language.tensor import Tensor


def length(axis: Variable) -> int:
    return max(usual(axis.extent), 1)


def iterations(axes: Iterable[Variable]) -> int:
    return math.prod(map(length, axes))


def elements(tensor: Tensor) -> int:
    return math.prod(max(usual(extent), 1) for extent in tensor.shape)


def bytes_of(tensor: Tensor) -> int:
    return elements(tensor) * tensor.dtype.bytes
