"""Merging neighbouring sized axes that a kernel walks as one.

A dense layer over (batch, length) becomes one over batch * length rows, so its tiles are full however short
the sentences are. The product is a size of the kernel's own, which the model works out in each call.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ... import limits
from ...language.expression import Expression, Index, Load, NonNegative, nodes, rewrite
from ...language.linear import Extent, Linear, Variable
from ...language.sizes import capacity, extent_form, extent_of, factors_of, is_sized, size, with_sizes
from ...language.tensor import Tensor
from ...language.workload import Workload
from ...naming import identifier
from ..rewriting import redefined

_Pair = tuple[Extent, Extent]
_Item = TypeVar("_Item")


def merge_sized_axes(workload: Workload, rigid: Mapping[int, int]) -> tuple[Workload, tuple[Extent, ...]]:
    """The merged workload, and what each of its sizes stands for in the sizes of the given one.

    `rigid` is for the parameters that may not be dense, by position: how many of their last dimensions stay.
    """
    products: dict[Variable, Linear] = {}
    while pair := next((each for each in _pairs(workload) if _can_merge(workload, each, rigid)), None):
        number, factors = factors_of(pair[0] * pair[1])
        if len(factors) > 1:
            product = math.prod(factors[1:], start=factors[0])
            name = identifier("_".join(factor.name for factor in factors))
            while name in workload.usual_sizes:
                name += "_"
            own = size(name, least=max(product.least, 0), most=product.most, usual=max(product.usual, 1))
            products[next(iter(own.form.variables))] = with_sizes(product.form, products)
            factors = (own,)
        workload = _merged(workload, pair, factors[0] * number)
    return workload, tuple(extent_of(with_sizes(extent_form(each), products)) for each in workload.sizes)


def _pairs(workload: Workload) -> list[_Pair]:
    """An axis that can only be 0 or 1 long leaves no trace in an index, and so cannot be followed."""
    return [
        pair
        for stage in reversed(workload.tensors)
        for extents in (stage.shape, [axis.extent for axis in stage.reduce_axes])
        for pair in itertools.pairwise(extents)
        if is_sized(*pair)
        and min(map(capacity, pair)) > 1
        and math.prod(map(capacity, pair)) <= limits.EXTENT
    ]


def _place(extents: Sequence[Extent], pair: _Pair) -> int | None:
    return next((number for number, own in enumerate(itertools.pairwise(extents)) if own == pair), None)


def _axis_pairs(stage: Tensor, pair: _Pair) -> list[Sequence[Variable]]:
    places = (
        (axes, _place([axis.extent for axis in axes], pair)) for axes in (stage.axes, stage.reduce_axes)
    )
    return [axes[place : place + 2] for axes, place in places if place is not None]


def _can_merge(workload: Workload, pair: _Pair, rigid: Mapping[int, int]) -> bool:
    """Whether such axes serve only to index such dimensions, and nothing else indexes those."""
    if any(stage.is_ordered for stage in workload.tensors):
        return False
    for position, parameter in enumerate((*workload.inputs, *workload.outputs)):
        place = _place(parameter.shape, pair)
        if place is not None and len(parameter.shape[place + 2 :]) < rigid.get(position, 0):
            return False
    for stage in workload.tensors:
        own = _axis_pairs(stage, pair)
        others = list(stage.expressions)
        for node in nodes(*stage.expressions):
            operands = list(node.operands)
            if isinstance(node, Load) and (place := _place(node.tensor.shape, pair)) is not None:
                if node.forms[place : place + 2] not in [(outer.form, inner.form) for outer, inner in own]:
                    return False
                del operands[place : place + 2]
            others += operands
        used = (node.form.variables for node in others if isinstance(node, Index | NonNegative))
        if not frozenset().union(*used).isdisjoint(itertools.chain(*own)):
            return False
    return True


def _merged(workload: Workload, pair: _Pair, extent: Extent) -> Workload:
    copies: dict[Tensor, Tensor] = {}
    for tensor in workload.tensors:
        if tensor.body is None:
            copies[tensor] = replace(tensor, shape=_joined(tensor.shape, _place(tensor.shape, pair), extent))
        else:
            copies[tensor] = _merged_stage(tensor, pair, extent, copies)
    inputs, outputs = ([copies[each] for each in side] for side in (workload.inputs, workload.outputs))
    return Workload(inputs, outputs, workload.name)


def _merged_stage(stage: Tensor, pair: _Pair, extent: Extent, copies: Mapping[Tensor, Tensor]) -> Tensor:
    merged = {inner.form: Variable(inner.name, extent) for _, inner in _axis_pairs(stage, pair)}

    def joined(axes: Sequence[Variable]) -> Sequence[Variable]:
        place = _place([axis.extent for axis in axes], pair)
        return axes if place is None else _joined(axes, place, merged[axes[place + 1].form])

    def changed(node: Expression) -> Expression:
        if not isinstance(node, Load):
            return node
        if (place := _place(node.tensor.shape, pair)) is None or (inner := node.forms[place + 1]) is None:
            return Load(copies[node.tensor], node.operands)
        return Load(copies[node.tensor], _joined(node.operands, place, Index(merged[inner].form)))

    return redefined(
        stage, lambda part: rewrite(part, changed), joined(stage.axes), joined(stage.reduce_axes)
    )


def _joined(items: Sequence[_Item], place: int | None, item: _Item) -> tuple[_Item, ...]:
    return tuple(items) if place is None else (*items[:place], item, *items[place + 2 :])
