"""Moving constant factors to where they cost least: out of a sum's terms, and then into its weights."""

from collections import Counter

import numpy as np

from ...language.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    load_at,
    loads,
    nodes,
    rewrite,
    substitute,
    variables,
)
from ...language.linear import Variable
from ...language.sizes import is_size, is_sized
from ...language.tensor import Tensor, define
from ...reference import evaluate_stage
from ..graph import Graph
from ..rewriting import Rewriter, axis_values, redefined
from ..structure import is_heavy, is_product, weight_loads


def hoist_scales(graph: Graph) -> Graph:
    """Scale the result of a product in place of its operands, which then need no copy.

        sum((q[i, k] * s) * (key[j, k] * s))      ->      sum(q[i, k] * key[j, k]) * s * s

    Exporters write attention this way, and the copy would be of a decoder's whole cache.
    """
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        hoists = is_product(stage) and is_heavy(stage) and len(stage.expressions) == 1
        scaled = {
            factor: parts
            for factor in (stage.expressions[0].operands if hoists else ())
            if (parts := _scaled_view(graph, factor))
        }
        if scaled and len(set(stage.expressions[0].operands)) == 2:
            factors = stage.expressions[0].operands
            operands = tuple(scaled[each][0] if each in scaled else each for each in factors)
            product = redefined(stage, lambda term: term.with_operands(operands))  # noqa: B023
            rewriter.credit(product, stage)
            value: Expression = load_at(product, [axis.form for axis in stage.axes])
            for _, scale in scaled.values():
                value = value * scale
            new = define(stage.name, stage.axes, value)
            rewriter.credit(new, *(factor.tensor for factor in scaled if isinstance(factor, Load)))
            stage = new
        rewriter.store(old, stage)
    return rewriter.finish()


def _scaled_view(graph: Graph, factor: Expression) -> tuple[Expression, Expression] | None:
    """If a factor reads a stage that is a load times a constant scalar: that load, and the scalar."""
    if not isinstance(factor, Load) or None in factor.forms or factor.tensor.reduction:
        return None
    body = factor.tensor.body
    if not (isinstance(body, Operation) and body.name == "multiply" and body.dtype.is_float):
        return None
    for view, scale in (body.operands, body.operands[::-1]):
        is_scalar = not variables(scale) and all(load.tensor in graph.weights for load in loads(scale))
        if is_scalar and isinstance(view, Load) and None not in view.forms:
            return substitute(view, axis_values(factor.tensor, factor)), scale
    return None


def fold_scales(graph: Graph, epilogues: dict[Tensor, Tensor]) -> Graph:
    """Move constant factors from an epilogue into the weights of its sum. Batch norm goes this way.

        sum(x[k] * w[f, k]) * scale[f] + shift[f]      ->      sum(x[k] * scaled[f, k]) + shift[f]

    Each epilogue has the axes of its reduction. The new weights are constant stages, left to be folded.
    """
    rewriter = Rewriter(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        if (reduction := epilogues.get(old)) and (weight := _own_weight(graph, reduction)) is not None:
            total = next(load for load in stage.loads if load.tensor is rewriter.successor(reduction))
            features = weight.variables.intersection(stage.axes)
            affine = _affine_chain(graph, stage, total, features)
            if affine and _is_finite(graph, affine[1], stage.axes):
                top, scale, shift = affine
                product = _scaled(total.tensor, weight.tensor, scale)
                rewriter.credit(product, total.tensor)
                value: Expression = Load(product, total.operands)
                value = value if shift is None else value + tabulated("shift", shift, stage.axes)
                new = redefined(stage, lambda body: _substituted(body, top, value))  # noqa: B023
        rewriter.store(old, new)
    return rewriter.finish()


def _own_weight(graph: Graph, reduction: Tensor) -> Load | None:
    """The factor of a float sum that is a weight. Scaling one that others read too would store it twice."""
    if not (is_product(reduction) and reduction.dtype.is_float and len(reduction.expressions) == 1):
        return None
    factors = reduction.expressions[0].operands
    for load in weight_loads(graph, reduction):
        is_alone = sum(other.tensor is load.tensor for other in reduction.loads) == 1
        is_factor = sum(factor is load for factor in factors) == 1
        if any(is_size(each) or is_sized(each.extent) for each in load.variables):
            continue
        if is_alone and is_factor and len(graph.readers[load.tensor]) == 1 and None not in load.forms:
            return load
    return None


def _affine_chain(
    graph: Graph, epilogue: Tensor, total: Load, features: frozenset[Variable]
) -> tuple[Expression, Expression, Expression | None] | None:
    """The largest subexpression that is `total * scale + shift`, with that scale and shift."""
    order = nodes(*epilogue.expressions)
    uses = Counter(id(operand) for node in order for operand in node.operands)
    top: Expression = total
    scale: Expression | None = None
    shift: Expression | None = None
    while uses[id(top)] == 1:
        user = next(node for node in order if any(operand is top for operand in node.operands))
        if not (isinstance(user, Operation) and user.name in ("add", "subtract", "multiply", "divide")):
            break
        is_first = user.operands[0] is top
        other = user.operands[is_first]
        is_fixed = all(load.tensor in graph.weights for load in loads(other)) and variables(other) <= features
        if not is_fixed or not (is_first or user.name in ("add", "multiply")):
            break
        if user.name in ("add", "subtract"):
            shift = Operation(
                user.name, (Constant(0.0, top.dtype) if shift is None else shift, other), top.dtype
            )
        else:
            scale = Operation(
                user.name, (Constant(1.0, top.dtype) if scale is None else scale, other), top.dtype
            )
            shift = None if shift is None else Operation(user.name, (shift, other), top.dtype)
        top = user
    return None if scale is None else (top, scale, shift)


def _is_finite(graph: Graph, scale: Expression, axes: tuple[Variable, ...]) -> bool:
    """An infinite scale stays outside the sum. Inside, terms of both signs would add up to NaN."""
    return bool(np.isfinite(evaluate_stage(tabulated("scale", scale, axes).tensor, graph.weights)).all())


def _scaled(reduction: Tensor, weight: Tensor, scale: Expression) -> Tensor:
    load = next(load for load in reduction.loads if load.tensor is weight)
    scaled = tabulated(weight.name, load * scale, reduction.axes + reduction.reduce_axes)
    return redefined(reduction, lambda term: _substituted(term, load, scaled))


def tabulated(name: str, value: Expression, axes: tuple[Variable, ...]) -> Load:
    """A load of a new stage that holds the value, over those of the axes that it depends on."""
    used = tuple(filter(variables(value).__contains__, axes))
    return load_at(define(name, used, value), [axis.form for axis in used])


def _substituted(root: Expression, old: Expression, new: Expression) -> Expression:
    return rewrite(root, lambda node: new if node is old else node)
