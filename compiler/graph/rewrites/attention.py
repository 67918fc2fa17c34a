"""Bringing attention to the form that is cheapest to compute, however its file spelt it."""

import math

import numpy as np

from ...analysis.followers import find_follower, is_alike, opened
from ...analysis.masks import implied_by, unmasking_conditions
from ...language.expression import (
    Expression,
    Load,
    Operation,
    load_at,
    loads,
    non_negative,
    rewrite,
    substitute,
    variables,
)
from ...language.functions import isnan
from ...language.linear import Linear, Variable
from ...language.operations import fold_all, select
from ...language.promotion import as_expression
from ...language.sizes import size_variables
from ...language.tensor import Tensor, define
from ...reference import evaluate_stage
from ...reference.arithmetic import Array
from ..graph import Graph
from ..rewriting import Rewriter, axis_values, redefined
from ..structure import is_heavy, is_product
from .scales import tabulated

# A score with this added is far below any other. Exporters write the lowest float for -inf.
_MASKING = -1e30
_DEEPEST_MASK = 8


def divide_after_mixing(graph: Graph) -> Graph:
    """Divide the product of a softmax's weights, in place of each weight. Keys can then be taken in blocks.

        sum(powers[i, k] / total[i] * v[k, d])      ->      sum(powers[i, k] * v[k, d]) / total[i]

    Exporters replace the NaN weights of a row that is all masked by 0. That becomes one test of its total.
    Weights in half floats are no longer rounded.
    """
    rewriter = Rewriter(graph)
    for old in graph.stages:
        new = stage = rewriter.updated(old)
        is_plain = is_product(stage) and len(stage.expressions) == len(stage.reduce_axes) == 1
        for number, factor in enumerate(stage.expressions[0].operands if is_plain else ()):
            source = _uncast(old.expressions[0].operands[number])
            is_private = isinstance(source, Load) and graph.readers[source.tensor] == [old]
            if is_private and new is stage and (parts := _normalised(graph, factor, stage.reduce_axes[0])):
                power, total, zeroes_nan = parts
                mixed = _with_factor(stage, number, power)
                rewriter.credit(mixed, stage, *(load.tensor for load in loads(factor)))
                value = load_at(mixed, [axis.form for axis in stage.axes]) / total
                new = define(stage.name, stage.axes, select(total > 0, value, 0) if zeroes_nan else value)
        rewriter.store(old, new)
    return rewriter.finish()


def _uncast(node: Expression) -> Expression:
    """The operand of a cast between float32 and a half float. Any other node is returned as it is."""
    match node:
        case Operation(name="cast", operands=(x,)) if x.dtype.is_float and node.dtype.is_float:
            return x if {x.dtype.bits, node.dtype.bits} == {16, 32} else node
    return node


def _with_factor(product: Tensor, number: int, factor: Expression) -> Tensor:
    factors = list(product.expressions[0].operands)
    factors[number] = factor
    return redefined(product, lambda term: term.with_operands(tuple(factors)))


def _normalised(
    graph: Graph, weight: Expression, key: Variable
) -> tuple[Expression, Expression, bool] | None:
    """If this is a softmax's weight: its power, its row's total, and whether a NaN is replaced by 0."""
    node, zeroes_nan = opened(_uncast(weight)), False
    if isinstance(node, Operation) and node.name == "select":
        test, fill, kept = node.operands
        if (
            not is_alike(opened(test), isnan(kept))
            or (values := _values(graph, fill)) is None
            or values.any()
        ):
            return None
        node, zeroes_nan = opened(kept), True
    node = opened(_uncast(node))
    if not (
        isinstance(node, Operation) and node.name in ("divide", "multiply") and node.dtype is weight.dtype
    ):
        return None
    power, by = node.operands
    total = by if node.name == "divide" else _reciprocal(graph, by)
    if not isinstance(total, Load) or None in total.forms or key in total.variables:
        return None
    follower = find_follower(total.tensor)
    if (
        follower is None
        or follower.kind != "softmax"
        or len(total.tensor.expressions + total.tensor.reduce_axes) > 2
    ):
        return None
    (axis,) = total.tensor.reduce_axes
    term = substitute(total.tensor.expressions[0], axis_values(total.tensor, total) | {axis: key.form})
    is_whole = axis.extent == key.extent and not list(loads(follower.payload))
    return (power, total, zeroes_nan) if is_whole and is_alike(term, power) else None


def _reciprocal(graph: Graph, scale: Expression) -> Expression | None:
    match opened(scale):
        case Operation(name="divide", operands=(one, total)):
            return total if (values := _values(graph, one)) is not None and (values == 1).all() else None
    return None


def simplify_scores(graph: Graph) -> Graph:
    """Scale the scores of a softmax by one multiplication, and show what their mask hides.

    A constant mask that hides nothing is dropped. Where a mask hides every key past some diagonal, as a
    causal one does, a condition on indices says so, and blocks of keys get skipped.
    """
    keys = {
        load.tensor: load.tensor.axes[load.forms.index(stage.reduce_axes[0].form)]
        for stage in graph.stages
        if stage.reduction and stage.reduction.kind == "max"
        if isinstance(load := _uncast(stage.expressions[0]), Load)
        if not load.tensor.reduction and any(map(_is_product_of_activations, load.tensor.sources))
        if stage.reduce_axes[0].form in load.forms and _feeds_softmax(graph, load.tensor)
    }
    rewriter = Rewriter(graph)
    for old in graph.stages:
        stage = rewriter.updated(old)
        if old in keys and not stage.is_ordered:
            stage = redefined(stage, lambda body: _masked(graph, _scaled_once(graph, body), keys[old]))  # noqa: B023
        rewriter.store(old, stage)
    return rewriter.finish()


def _is_product_of_activations(stage: Tensor) -> bool:
    return is_product(stage) and is_heavy(stage)


def _feeds_softmax(graph: Graph, scores: Tensor) -> bool:
    """Whether the scores matter only as exponents, so that any very low one is as good as -inf."""
    return scores not in graph.results and all(
        reader.reduction.kind == "max" and reader not in graph.results
        if reader.reduction
        else isinstance(reader.body, Operation) and reader.body.name == "exp"
        for reader in graph.readers[scores]
    )


def _scaled_once(graph: Graph, root: Expression) -> Expression:
    factors: dict[int, tuple[Expression, Expression | None, Expression]] = {}

    def change(node: Expression) -> Expression:
        if not (
            isinstance(node, Operation) and node.name in ("multiply", "divide") and node.dtype.bits >= 32
        ):
            return node
        x, by = node.operands
        if variables(by) or not _is_constant(graph, by):
            return node
        x, earlier, _ = factors.get(id(x), (x, None, x))
        scaled: Expression = node
        if node.name == "multiply" and earlier is None:
            scale = by
        else:
            scale = as_expression(1.0) if earlier is None else earlier
            scale = scale * by if node.name == "multiply" else scale / by
            if (value := _values(graph, scale)) is None or not 1e-20 < abs(value) < 1e20:
                return node
            scaled = x * (tabulated("scale", scale, ()) if list(loads(scale)) else scale)
        factors[id(scaled)] = x, scale, scaled
        return scaled

    return rewrite(root, change)


def _masked(graph: Graph, score: Expression, key: Variable) -> Expression:
    match score:
        case Operation(name="add", operands=(x, mask)) if (values := _values(graph, mask)) is not None:
            if not values.any():
                return x
            diagonal = _diagonal(graph, mask <= max(_MASKING, float(mask.dtype.finfo.min)), key)
            is_visible = diagonal is not None and _values(
                graph, select(non_negative(diagonal), mask != 0, False)
            )
            # Each query must see a key, or the lowest float would give its row equal weights, and -inf none.
            if (
                diagonal is not None
                and diagonal.substitute({key: Linear.of(0)}).low >= 0
                and not np.any(is_visible)
            ):
                return select(non_negative(diagonal), x, -math.inf)
    hidden = _hidden(graph, score, _DEEPEST_MASK)
    forms = implied_by(hidden, False) or [each for each in [_diagonal(graph, hidden, key)] if each]
    tests = [
        non_negative(form)
        for form in forms
        if form not in unmasking_conditions(score) and key in form.variables
    ]
    return select(fold_all("and", tests), score, -math.inf) if tests else score


def _hidden(graph: Graph, given: Expression, depth: int) -> Expression:
    """A condition on weights and indices, under which a score is -inf whatever the inputs are."""
    match node := opened(given):
        case _ if _is_constant(graph, node) and not variables(node):
            return as_expression(bool(np.all(_values(graph, node) == -math.inf)))
        case Operation(name="add", operands=(a, b)) if depth:
            return _hidden(graph, a, depth - 1) | _hidden(graph, b, depth - 1)
        case Operation(name="select", operands=(test, a, b)) if depth:
            taken, other = (_surely(graph, test, outcome, depth - 1) for outcome in (True, False))
            return (taken & _hidden(graph, a, depth - 1)) | (other & _hidden(graph, b, depth - 1))
    return node == -math.inf if _is_constant(graph, node) else as_expression(False)


def _surely(graph: Graph, given: Expression, outcome: bool, depth: int) -> Expression:
    """A condition on weights and indices, under which a test has this outcome whatever the inputs are."""
    match test := opened(given):
        case Operation(name="not", operands=(operand,)) if depth:
            return _surely(graph, operand, not outcome, depth - 1)
        case Operation(name="and" | "or" as name, operands=operands) if depth:
            parts = [_surely(graph, operand, outcome, depth - 1) for operand in operands]
            return fold_all("and" if outcome == (name == "and") else "or", parts)
    return (test if outcome else ~test) if _is_constant(graph, test) else as_expression(False)


def _diagonal(graph: Graph, hidden: Expression, key: Variable) -> Linear | None:
    """`query + offset - key`, if every key for which that is negative is hidden, and some are."""
    others = variables(hidden) - {key}
    if (
        len(others) != 1
        or key not in variables(hidden)
        or (values := _values(graph, hidden, (*others, key))) is None
    ):
        return None
    queries, keys = np.nonzero(~values)
    form = next(iter(others)).form - key.form + int((keys - queries).max(initial=-len(values)))
    return form if form.low < 0 <= form.high else None


def _is_constant(graph: Graph, expression: Expression) -> bool:
    return all(load.tensor in graph.weights for load in loads(expression))


def _values(graph: Graph, expression: Expression, axes: tuple[Variable, ...] | None = None) -> Array | None:
    """Its value at each index. None unless it depends on weights alone, and on no size."""
    axes = axes or tuple(variables(expression))
    is_fixed = all(isinstance(axis.extent, int) and not size_variables(axis.form) for axis in axes)
    if not (is_fixed and _is_constant(graph, expression)):
        return None
    shape = tuple(axis.extent for axis in axes)
    return evaluate_stage(Tensor("constant", shape, expression.dtype, False, axes, expression), graph.weights)
