"""A capacity for each of Dynamo's dynamic sizes, most of which have no upper bound."""

import math
from collections.abc import Iterable, Mapping

import sympy
import torch
from torch.fx import Node

from ...compiler import limits
from ...compiler.language.linear import Extent
from ...compiler.language.sizes import size
from ...frontends.pytorch.expansion import example, tensors_in
from ...frontends.pytorch.sizes import formula_of, is_strided

# A module reserves address space for its capacities, though it touches only what a call's sizes need.
_LARGEST_TENSOR_BYTES = 256 << 20
_LARGEST_SIZE = 4096
# However large the sizes already are, they have room to double.
_LEAST_ROOM = 2


def can_be_size(number: torch.SymInt) -> bool:
    """Dynamo also makes a module's integer arguments dynamic, and may know one to be negative or huge."""
    bounds = number.node.shape_env.bound_sympy(formula_of(number))
    return bool(number.node.has_hint() and bounds.upper >= 1 and bounds.lower <= limits.EXTENT)


def run_time_sizes(
    numbers: Mapping[sympy.Symbol, torch.SymInt],
    usual: Mapping[sympy.Symbol, int],
    former: Mapping[sympy.Symbol, int],
    nodes: Iterable[Node],
) -> dict[sympy.Symbol, Extent]:
    """All sizes double in turn, until they meet Dynamo's own bounds or a tensor grows too large.

    None ends below its `former` capacity.
    """
    volumes = {
        math.prod(map(formula_of, each.shape)) * sympy.Integer(each.element_size())
        for node in (nodes if numbers else ())
        for each in tensors_in(example(node))
        if is_strided(each)
    }
    volumes = {each for each in volumes if each.free_symbols and each.free_symbols <= numbers.keys()}
    ranges = {each: number.node.shape_env.bound_sympy(each) for each, number in numbers.items()}
    bounds = {each: min(ranges[each].upper, limits.EXTENT) for each in numbers}
    most = {each: int(min(max(usual[each] * _LEAST_ROOM, former[each], 1), bounds[each])) for each in numbers}
    growing = list(numbers)
    while growing:
        symbol = growing.pop(0)
        larger = int(min(1 << most[symbol].bit_length(), bounds[symbol], _LARGEST_SIZE))
        values = {each: sympy.Integer(n) for each, n in {**most, symbol: larger}.items()}
        if larger > most[symbol] and all(each.xreplace(values) <= _LARGEST_TENSOR_BYTES for each in volumes):
            most[symbol] = larger
            growing.append(symbol)
    return {
        each: size(
            str(each), least=int(max(ranges[each].lower, 0)), most=most[each], usual=max(usual[each], 1)
        )
        for each in numbers
    }
