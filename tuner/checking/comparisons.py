"""What a workload compares its integer inputs with, and so which of their values matter."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from ...compiler.language.expression import Constant, Expression, Index, Load, Operation, nodes
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload

_EQUALITIES = {"equal", "not_equal"}
_ORDERINGS = {"less", "less_equal", "minimum", "maximum"}
# How many operations and stages may lie between a comparison and an input. Expressions share their nodes, so
# a walk with no limit could take exponential time.
_DEPTH = 8

Span = tuple[float, float]


@dataclass
class Thresholds:
    """The values at which an input changes the outcome of some comparison."""

    # The least and the greatest, where it is compared with an index: a length, or the row to scatter to.
    span: tuple[int, int] | None = None
    # Where it is compared with constants: a padding token, or the limits of a clamp.
    constants: set[int] = field(default_factory=set)


def thresholds(workload: Workload) -> dict[Tensor, Thresholds]:
    found: defaultdict[Tensor, Thresholds] = defaultdict(Thresholds)
    if not any(tensor.dtype.is_integer for tensor in workload.inputs):
        return {}
    for stage in workload.tensors[len(workload.inputs) :]:
        for node in nodes(*stage.expressions):
            if isinstance(node, Operation) and node.name in _EQUALITIES | _ORDERINGS:
                for side, other in (node.operands, node.operands[::-1]):
                    for tensor, span in _solve(side, _span(other, _DEPTH), _DEPTH):
                        _note(found[tensor], tensor, span, node.name in _ORDERINGS)
    return dict(found)


def _note(known: Thresholds, tensor: Tensor, span: Span, is_ordering: bool) -> None:
    lowest, highest = tensor.dtype.limits
    # A length passes every index only if it is one more than the last.
    ends = span[0], span[1] + (is_ordering and span[0] < span[1])
    low, high = (int(min(max(end, lowest, -(2**52)), highest, 2**52)) for end in ends)
    if span[0] == span[1]:
        known.constants.add(low)
    else:
        known.span = (min(low, known.span[0]), max(high, known.span[1])) if known.span else (low, high)


def _span(expression: Expression, depth: int) -> Span:
    """The range of the part of an expression that does not depend on data."""
    match expression:
        case Index(form=form):
            return form.low, form.high
        case Constant(value=value) if math.isfinite(value):
            return float(value), float(value)
        case Load(tensor=Tensor(body=Expression() as body, reduction=None)) if depth:
            return _span(body, depth - 1)
        case Operation(name="cast", operands=(operand,)) if depth:
            return _span(operand, depth - 1)
        case Operation(name="add" | "subtract" | "multiply" as name, operands=(left, right)) if depth:
            ends = [
                a + b if name == "add" else a - b if name == "subtract" else a * b
                for a, b in _corners(_span(left, depth - 1), _span(right, depth - 1))
            ]
            return (min(ends), max(ends)) if all(map(math.isfinite, ends)) else (0, 0)
    return 0, 0


def _corners(first: Span, second: Span) -> list[Span]:
    return [(a, b) for a in first for b in second]


def _solve(expression: Expression, target: Span, depth: int) -> list[tuple[Tensor, Span]]:
    """The integer inputs of an expression, each with the values that bring it into the `target` range."""
    low, high = target

    def within(operand: Expression, *ends: float) -> list[tuple[Tensor, Span]]:
        return _solve(operand, (min(ends), max(ends)), depth - 1) if depth else []

    def against(operand: Expression) -> list[Span]:
        return _corners(target, _span(operand, depth))

    match expression:
        case Load(tensor=Tensor(body=None) as tensor) if tensor.dtype.is_integer:
            return [(tensor, target)]
        case Load(tensor=Tensor(body=Expression() as body, reduction=None)):
            return within(body, low, high)
        case Operation(name="add", operands=(left, right)):
            return within(left, *(a - b for a, b in against(right))) + within(
                right, *(a - b for a, b in against(left))
            )
        case Operation(name="subtract", operands=(left, right)):
            return within(left, *(a + b for a, b in against(right))) + within(
                right, *(b - a for a, b in against(left))
            )
        case Operation(
            name="multiply", operands=(operand, Constant(value=factor)) | (Constant(value=factor), operand)
        ) if factor and math.isfinite(factor):
            return within(operand, low / factor, high / factor)
        case Operation(name="floordiv" | "truncdiv", operands=(operand, Constant(value=divisor))) if (
            0 < divisor < math.inf
        ):
            return within(operand, low * divisor, high * divisor + (divisor - 1) * (low < high))
        case Operation(name="cast" | "abs" | "minimum" | "maximum" | "select" as name, operands=operands):
            return [pair for operand in operands[name == "select" :] for pair in within(operand, low, high)]
    return []
