"""Recognising `exp(x - max(x))` and `exp(-abs(x))`, as in softmax and softplus. Neither can overflow."""

import math

import numpy as np

from .expression import Constant, Expression, Index, Load, NonNegative, Operation, rewrite
from .linear import Linear, Variable, within
from .lookups import Lookup
from .operations import select
from .proofs import implies


class NonPositiveExp(Operation):
    """An exp whose operand is at most 0, or NaN. It gives the same bits in two thirds of the instructions."""


class ApproximateExp2(Operation):
    """A float32 exp2 that may be 2 ULPs off, and 0 where it would be subnormal, as a GPU's ex2 is."""


def mark_non_positive_exp(root: Expression) -> Expression:
    def change(node: Expression) -> Expression:
        match unflushed(node.operands[0]) if isinstance(node, Operation) and node.name == "exp" else None:
            case Operation(name="subtract", operands=(term, Load() as peak)) if _is_maximum_of(peak, term):
                return NonPositiveExp("exp", node.operands, node.dtype)
            case Operation(name="negative", operands=(Operation(name="abs"),)):
                return NonPositiveExp("exp", node.operands, node.dtype)
        return node

    return rewrite(root, change)


def flushed(exponent: Expression) -> Expression:
    """The exponent, or -inf where its exponential would be subnormal, and so slow to multiply by on x86."""
    return select(exponent < _least_normal_exponent(exponent), -math.inf, exponent)


def unflushed(node: Expression) -> Expression:
    """The exponent that `flushed` was given. Any other node is returned as it is."""
    match node:
        case Operation(name="select", operands=(_, Constant(), exponent)) if exponent.dtype.is_float:
            pairs = paired_forms(node, flushed(exponent))
            if pairs is not None and all(first == second for first, second in pairs):
                return exponent
    return node


def _least_normal_exponent(exponent: Expression) -> float:
    return math.log(np.finfo(np.float64 if exponent.dtype.bits == 64 else np.float32).smallest_normal)


def _is_maximum_of(peak: Load, term: Expression) -> bool:
    """Whether `term` is provably one of the terms whose maximum `peak` reads."""
    stage = peak.tensor
    if stage.body is None or not stage.reduction or stage.reduction.kind != "max" or None in peak.forms:
        return False
    if (pairs := paired_forms(stage.body, term)) is None:
        return False
    values: dict[Variable, Linear] = {
        axis: form for axis, form in zip(stage.axes, peak.forms, strict=True) if form is not None
    }
    for axis in stage.reduce_axes:
        solved = (given - pattern.constant for pattern, given in pairs if pattern.terms == {axis: 1})
        values[axis] = next(solved, Linear.of(0))
        if not all(implies([], need) for need in within(values[axis], axis.extent)):
            return False
    return all(pattern.substitute(values) == given for pattern, given in pairs)


def paired_forms(pattern: Expression, given: Expression) -> list[tuple[Linear, Linear]] | None:
    """The forms at matching places in two expressions; None if anything else about them differs."""
    pairs, seen, stack = [], set(), [(pattern, given)]
    while stack:
        a, b = stack.pop()
        if (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if _label(a) != _label(b):
            return None
        if isinstance(a, Index | NonNegative) and isinstance(b, Index | NonNegative):
            pairs.append((a.form, b.form))
        stack += zip(a.operands, b.operands, strict=True)
    return pairs


def _label(node: Expression) -> tuple[object, ...]:
    match node:
        case Constant():
            return "constant", node.dtype, repr(node.value)
        case Load():
            return "load", node.tensor
        case Lookup():
            return "lookup", node.literals
        case Operation():
            return node.name, node.dtype
    return "index", node.dtype
