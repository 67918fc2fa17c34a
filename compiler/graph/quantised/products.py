"""Letting a product read narrow operands itself, where a file widens or dequantises them first (QDQ)."""

import math
from collections.abc import Container

from ....runtime.dtypes import DType
from ...language.expression import Expression, Load, Operation, loads, substitute, variables
from ...language.linear import Variable
from ...language.reductions import Reduction
from ...language.sizes import is_sized
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewrites.constants import constant_tensors
from ..rewriting import Rewriter, axis_values, redefined
from ..structure import divisions, gathered, is_heavy, is_product
from .parts import Quantised, as_quantised
from .pooling import pooled_as_integers
from .sums import MOST_TERMS, Factor, Sums


def sum_in_integers(graph: Graph) -> Graph:
    rewriter, constants = Rewriter(graph), constant_tensors(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        stays = old in constants or old in graph.steps or is_sized(*(axis.extent for axis in old.reduce_axes))
        if not stays and is_heavy(stage) and is_product(stage) and stage.dtype is DType.FLOAT32:
            new = _with_narrow_weights(_with_integers(rewriter, stage, constants) or stage, constants)
        elif not stays and (pooled := pooled_as_integers(graph, stage)):
            integers, new = pooled
            rewriter.credit(integers, stage)
        rewriter.store(old, new)
    return _inline_dequantising(rewriter.finish())


def _with_narrow_weights(stage: Tensor, constants: Container[Tensor]) -> Tensor:
    """Let a sum widen 16-bit weights itself, before they are folded into twice the bytes."""

    def narrow(factor: Expression) -> Expression:
        match factor:
            case Load(tensor=Tensor(body=Operation(name="cast", operands=(Load() as half,)) as body) as wide):
                is_weight = wide in constants and not wide.reduction and None not in factor.forms
                if is_weight and half.dtype.bits < factor.dtype.bits:
                    return substitute(body, axis_values(wide, factor))
        return factor

    term = stage.expressions[0]
    factors = tuple(map(narrow, term.operands))
    if not is_product(stage) or all(new is old for new, old in zip(factors, term.operands, strict=True)):
        return stage
    return redefined(stage, lambda part: term.with_operands(factors) if part is term else part)


def _inline_dequantising(graph: Graph) -> Graph:
    """Let each elementwise reader convert for itself. It then reads a quarter of the bytes."""
    rewriter, stored = Rewriter(graph), {*graph.results, *gathered(graph), *constant_tensors(graph)}
    for old in graph.stages:
        stage = rewriter.updated(old)
        is_reduced = any(each.reduction for each in (old, *graph.readers[old]))
        is_free = not is_reduced and old not in stored and isinstance(stage.body, Operation)
        (rewriter.inline if is_free and as_quantised(stage.expressions[0]) else rewriter.store)(old, stage)
    return rewriter.finish()


def _with_integers(rewriter: Rewriter, stage: Tensor, constants: Container[Tensor]) -> Tensor | None:
    def is_constant(factor: Expression) -> bool:
        return all(load.tensor in constants for load in loads(factor))

    given = sorted(stage.expressions[0].operands, key=is_constant)
    # A depthwise layer has no use for a dot product, and few weights. It is faster in floats.
    if len(stage.expressions) > 1 or variables(given[0]).issuperset(stage.axes):
        return None
    data, weight = map(as_quantised, given)
    for first in ([data] if data else []) + [given[0]] * is_constant(given[1]):
        if weight is None:
            break
        parameters = [*weight.parameters, *(first.parameters if isinstance(first, Quantised) else ())]
        if not variables(*parameters).isdisjoint(stage.reduce_axes):
            if blocked := _in_blocks(stage, first, weight, parameters):
                return blocked
        elif math.prod(axis.extent for axis in stage.reduce_axes) <= MOST_TERMS:
            sums = Sums(stage.axes, stage.reduce_axes)
            value = sums.of_products(first, weight)
            for each in sums.stages:
                rewriter.credit(each, stage)
            return define(stage.name, stage.axes, value)
    return None


def _in_blocks(stage: Tensor, data: Factor, weight: Quantised, parameters: list[Expression]) -> Tensor | None:
    """The sum over blocks and their terms, where a scale holds for a block. blocks.py takes it from there."""
    (axis, *others), forms = stage.reduce_axes, (form for load in loads(*parameters) for form in load.forms)
    length = math.gcd(*(each.divisor for each in divisions(forms) if axis in each.variables))
    if others or not 1 < length <= MOST_TERMS or axis.extent % length:
        return None
    block, term = Variable("block", axis.extent // length), Variable(axis.name, length)
    values = {axis: block.form * length + term.form}
    if term in variables(*(substitute(each, values) for each in parameters)):
        return None
    first, second = (
        each.centred * each.scale if isinstance(each, Quantised) else each for each in (data, weight)
    )
    return define(stage.name, stage.axes, substitute(first * second, values), Reduction("sum", (block, term)))
