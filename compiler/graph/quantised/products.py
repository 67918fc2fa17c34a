"""Moving scales and zero points out of a product's sum, where a file dequantises its operands first (QDQ).

    sum(s * (a - p) * t * (b - q))    ->    s * t * (sum(a * b) - p * sum(b) - q * (sum(a) - n * p))

The main sum then multiplies plain 8-bit integers, as dot-product instructions do. It is exact, and so is the
same on every processor. If only the weight is quantised, the sum converts each element as it reads it.
Where a scale holds for one block of terms, each block gets such a sum, and a second sum adds those up.
"""

import math
from collections.abc import Container

from ....runtime.dtypes import DType
from ...language.expression import Expression, Load, Operation, load_at, loads, substitute, variables
from ...language.functions import cast
from ...language.linear import Linear, Variable
from ...language.reductions import Reduction
from ...language.tensor import Tensor, define
from ..constants import constant_tensors
from ..graph import Graph
from ..rewriting import Rewriter, axis_values, redefined
from ..structure import divisions, gathered, is_heavy, is_product
from .parts import Quantised, as_quantised

# More terms could overflow int32.
_MOST_TERMS = 2**31 // 255**2

Factor = Quantised | Expression


def sum_in_integers(graph: Graph) -> Graph:
    rewriter, constants = Rewriter(graph), constant_tensors(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        stays = old in constants or old in graph.steps
        if is_product(stage) and is_heavy(stage) and stage.dtype is DType.FLOAT32 and not stays:
            new = _with_narrow_weights(_Product(rewriter, stage, constants).rewritten() or stage, constants)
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


class _Product:
    def __init__(self, rewriter: Rewriter, stage: Tensor, constants: Container[Tensor]) -> None:
        self._rewriter, self._stage, self._constants = rewriter, stage, constants
        #: The axes of the main sum, and the one over its blocks if there is one.
        self._terms: tuple[Variable, ...] = stage.reduce_axes
        self._blocks: tuple[Variable, ...] = ()

    def rewritten(self) -> Tensor | None:
        stage = self._stage
        given = sorted(stage.expressions[0].operands, key=self._is_constant)
        # A depthwise layer has no use for a dot product, and few weights. It is faster in floats.
        if len(stage.expressions) > 1 or variables(given[0]).issuperset(stage.axes):
            return None
        data, weight = map(as_quantised, given)
        for first in ([data] if data else []) + [given[0]] * self._is_constant(given[1]):
            if weight and (factors := self._in_blocks(first, weight)):
                value = self._value(*factors)
                reduction = Reduction("sum", self._blocks) if self._blocks else None
                return define(stage.name, stage.axes, value, reduction)
        return None

    def _is_constant(self, factor: Expression) -> bool:
        return all(load.tensor in self._constants for load in loads(factor))

    def _in_blocks(self, data: Factor, weight: Quantised) -> tuple[Factor, Quantised] | None:
        """The factors over axes of which their scales and zero points depend on none but the blocks'."""
        reduced, values = self._stage.reduce_axes, {}
        parameters = [*weight.parameters, *(data.parameters if isinstance(data, Quantised) else ())]
        self._terms, self._blocks = reduced, ()
        if varying := [axis for axis in reduced if axis in variables(*parameters)]:
            axis, forms = varying[0], (form for load in loads(*parameters) for form in load.forms)
            length = math.gcd(*(each.divisor for each in divisions(forms) if axis in each.variables))
            if len(reduced) > 1 or length < 2 or axis.extent % length:
                return None
            block, term = Variable("block", axis.extent // length), Variable(axis.name, length)
            self._terms, self._blocks = (term,), (block,)
            values = {axis: Linear.combine([(block.form, length), (term.form, 1)])}

        def split(part: Expression) -> Expression:
            return substitute(part, values)

        is_legal = variables(*map(split, parameters)).isdisjoint(self._terms) and self._count <= _MOST_TERMS
        data = data.map(split) if isinstance(data, Quantised) else split(data)
        return (data, weight.map(split)) if is_legal else None

    @property
    def _count(self) -> int:
        return math.prod(axis.extent for axis in self._terms)

    def _value(self, data: Factor, weight: Quantised) -> Expression:
        real = self._stage.dtype
        if not isinstance(data, Quantised):
            centred = cast(weight.integer, real)
            centred = centred if weight.zero is None else centred - cast(weight.zero, real)
            return self._sum("products", data * centred) * weight.scale
        total = self._sum("products", _wide(data.integer) * _wide(weight.integer))
        if data.zero is not None:
            total = total - _wide(data.zero) * self._sum("column_sums", _wide(weight.integer))
        if weight.zero is not None:
            rows = self._sum("row_sums", _wide(data.integer))
            rows = rows if data.zero is None else rows - _wide(data.zero) * self._count
            total = total - _wide(weight.zero) * rows
        return cast(total, real) * (data.scale * weight.scale)

    def _sum(self, name: str, term: Expression) -> Expression:
        axes = tuple(filter(variables(term).__contains__, self._stage.axes + self._blocks))
        partial = define(name, axes, term, Reduction("sum", self._terms))
        self._rewriter.credit(partial, self._stage)
        return load_at(partial, [axis.form for axis in axes])


def _wide(value: Expression) -> Expression:
    return cast(value, DType.INT32)
