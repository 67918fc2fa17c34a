"""Taking the maximum of quantised values as integers, which are a quarter of the bytes and never NaN."""

import math

from ...language.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    load_at,
    loads,
    substitute,
    variables,
)
from ...language.functions import cast, if_then_else
from ...language.reductions import Reduction
from ...language.sizes import is_sized
from ...language.tensor import Tensor, define, producers_first
from ...reference import evaluate_stage
from ..graph import Graph
from ..rewriting import axis_values
from .parts import Quantised, as_quantised


def pooled_as_integers(graph: Graph, stage: Tensor) -> tuple[Tensor, Tensor] | None:
    """The integer maximum and its dequantisation, if the stage is a maximum over one positive scale."""
    if not (stage.reduction and stage.reduction.kind == "max" and isinstance(load := stage.body, Load)):
        return None
    if len(stage.expressions) > 1 or None in load.forms or (value := _as_quantised(stage, load)) is None:
        return None
    if variables(*value.parameters) or not 0 < _value_of(graph, value.scale) < math.inf:
        return None
    largest = define(stage.name, stage.axes, value.integer, stage.reduction)
    result = Quantised(load_at(largest, [axis.form for axis in stage.axes]), value.zero, value.scale)
    return largest, define(stage.name, stage.axes, result.centred * result.scale)


def _as_quantised(stage: Tensor, load: Load) -> Quantised | None:
    """Padding with minus infinity becomes padding with the least integer, if no window is all padding."""
    match source := load.tensor:
        case Tensor(
            body=Operation(name="select", operands=(is_inside, value, Constant(value=fill))), reduction=None
        ):
            inner = as_quantised(value)
        case _:
            return as_quantised(load)
    seen = substitute(is_inside, axis_values(source, load))
    if inner is None or fill != -math.inf or list(loads(seen)) or variables(*inner.parameters):
        return None
    axes = tuple(filter(variables(seen).__contains__, stage.axes))
    if is_sized(*(axis.extent for axis in axes)):
        return None
    if not evaluate_stage(define("seen", axes, seen, Reduction("any", stage.reduce_axes)), {}).all():
        return None
    least = cast(int(inner.integer.dtype.limits[0]), inner.integer.dtype)
    padded = define(source.name, source.axes, if_then_else(is_inside, inner.integer, least))
    return Quantised(Load(padded, load.operands), inner.zero, inner.scale)


def _value_of(graph: Graph, scalar: Expression) -> float:
    """NaN if it depends on an input."""
    values = dict(graph.weights)
    for tensor in producers_first([result := define("scale", (), scalar)]):
        if tensor.body is not None:
            values[tensor] = evaluate_stage(tensor, values)
        elif tensor not in values:
            return math.nan
    return float(values[result])
