"""Storing two weights in a byte, where they fit in four bits each. The language has no narrower type.

A byte holds a term from each half of the sum, so that neighbouring bytes still hold neighbouring terms, which
is what a dot-product instruction takes:

    sum(x[k] * w[k], axis=k)
    sum(x[half * n + j] * (packed[j] >> 4 if half else packed[j] & 15), axis=[j, half])
"""

from ....runtime.dtypes import DType
from ...language.expression import Expression, Index, Load, load_at, rewrite, substitute
from ...language.functions import cast, if_then_else
from ...language.linear import Variable
from ...language.tensor import Tensor, define
from ..graph import Graph
from ..rewriting import Rewriter, redefined
from ..structure import flat_offset, is_heavy, is_product, weight_loads

# What is added to a weight, so that it is stored as 0 to 15.
_OFFSETS = {DType.UINT8: 0, DType.INT8: 8}
# Each half of a sum is then whole groups of a dot product.
_TERMS = 8


def pack_nibbles(graph: Graph) -> Graph:
    """The packed weights are constant stages, left to be folded."""
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        for load in weight_loads(graph, stage) if is_product(stage) and is_heavy(stage) else ():
            if (axis := _axis_to_halve(graph, stage, load)) and _fits(graph, load.tensor):
                stage = _with_packed(stage, load, axis)
                break
        rewriter.store(old, stage)
    return rewriter.finish()


def _axis_to_halve(graph: Graph, stage: Tensor, load: Load) -> Variable | None:
    """The innermost axis of the sum that steps through this weight, and through no other."""
    if load.dtype not in _OFFSETS or (offset := flat_offset(load)) is None:
        return None
    others = {axis for each in weight_loads(graph, stage) if each is not load for axis in each.variables}
    axes = [
        axis for axis in stage.reduce_axes if axis in load.variables - others and axis.extent % _TERMS == 0
    ]
    return min(axes, key=lambda axis: abs(offset.terms[axis]), default=None)


def _fits(graph: Graph, weight: Tensor) -> bool:
    values, offset = graph.weights[weight], _OFFSETS[weight.dtype]
    return bool(values.max() < 16 - offset and values.min() >= -offset)


def _with_packed(stage: Tensor, load: Load, axis: Variable) -> Tensor:
    offset, term, half = _OFFSETS[load.dtype], Variable(axis.name, axis.extent // 2), Variable("half", 2)
    low, high = (
        cast(substitute(load, {axis: term.form + start}) + offset, DType.UINT8) for start in (0, term.extent)
    )
    axes = [
        term if each is axis else each for each in stage.axes + stage.reduce_axes if each in load.variables
    ]
    byte = load_at(define(load.tensor.name, tuple(axes), low | high << 4), [each.form for each in axes])
    nibble = if_then_else(Index(half.form) < 1, byte & 15, byte >> 4)
    value = cast(nibble, load.dtype) - offset if offset else nibble

    def changed(part: Expression) -> Expression:
        unpacked = rewrite(part, lambda node: value if node is load else node)
        return substitute(unpacked, {axis: half.form * term.extent + term.form})

    return redefined(
        stage, changed, reduce_axes=[*(each for each in stage.reduce_axes if each is not axis), term, half]
    )
