"""Seeing a sum of products as a batch of matrix products, whatever its axes, as a convolution is one."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..intrinsics import matrix_factors_of
from ..language.expression import (
    Constant,
    Expression,
    Index,
    Load,
    NonNegative,
    Operation,
    loads,
    nodes,
    substitute,
    variables,
)
from ..language.linear import Division, Linear, Variable
from ..language.sizes import is_size, is_sized
from ..language.tensor import Tensor


@dataclass(frozen=True)
class MatrixProduct:
    """Only `left` is indexed by the rows, and only `right` by the columns. Unit axes are left out."""

    term: Expression
    left: Expression
    right: Expression
    #: The term counts only where none of these is below 0, as in the last part of an rfactor.
    conditions: tuple[Linear, ...]
    batch: tuple[Variable, ...]
    rows: tuple[Variable, ...]
    columns: tuple[Variable, ...]
    terms: tuple[Variable, ...]
    #: For an axis such as a grouped convolution's filters, the two that stand for it: group and member.
    groups: Mapping[Variable, tuple[Variable, Variable]]


def find_matrix_product(op: Tensor) -> MatrixProduct | None:
    """None unless the stage sums products that tensor cores take, with one linear load in each factor."""
    if not op.reduction or op.reduction.kind != "sum" or op.is_ordered:
        return None
    term, conditions = without_padding(op.expressions[0])
    if not (factors := matrix_factors_of(term)) or not all(map(_is_function_of_one_load, factors)):
        return None
    groups = _groups(op, factors)
    term = substitute(
        term, {axis: g.form * member.extent + member.form for axis, (g, member) in groups.items()}
    )
    sides = matrix_factors_of(term)
    assert sides
    axes = [part for axis in op.axes for part in groups.get(axis, [axis]) if part.form.terms]
    first, second = map(variables, sides)
    own = [
        [axis for axis in axes if axis in a and axis not in b] for a, b in ((first, second), (second, first))
    ]
    terms = [axis for axis in op.reduce_axes if axis.form.terms]
    if not (all(own) and terms) or _fusable(terms) != tuple(terms):
        return None
    left, right = sorted((0, 1), key=lambda side: axes.index(own[side][-1]))
    rows, columns = _fusable(own[left]), _fusable(own[right])
    batch = tuple(axis for axis in axes if axis not in rows + columns)
    if any(
        not is_size(each) and each not in (*batch, *terms) for form in conditions for each in form.variables
    ):
        return None
    return MatrixProduct(
        term, sides[left], sides[right], tuple(conditions), batch, rows, columns, tuple(terms), groups
    )


def _is_function_of_one_load(factor: Expression) -> bool:
    found = list(loads(factor))
    if len(found) != 1 or None in found[0].forms:
        return False
    others = (node for node in nodes(factor) if not isinstance(node, Load))
    return not any(isinstance(each, Index | NonNegative) for node in others for each in node.operands)


def _groups(op: Tensor, factors: tuple[Expression, Expression]) -> dict[Variable, tuple[Variable, Variable]]:
    shared = variables(factors[0]) & variables(factors[1])
    atoms = [atom for load in loads(*factors) for form in load.forms if form for atom in form.terms]
    return {
        axis: (Variable("group", axis.extent // atom.divisor), Variable(axis.name, atom.divisor))
        for axis in op.axes
        if axis in shared and not is_sized(axis.extent)
        for atom in atoms
        if isinstance(atom, Division) and atom.dividend == axis.form and axis.extent % atom.divisor == 0
    }


def _fusable(axes: list[Variable]) -> tuple[Variable, ...]:
    """The last axes, as many as one index can count. Only the outermost may have a run-time extent."""
    return tuple(axes[max((place for place, axis in enumerate(axes) if is_sized(axis.extent)), default=0) :])


def without_padding(value: Expression) -> tuple[Expression, list[Linear]]:
    """An expression, and conditions on indices: the value is the one where all hold, and else zero."""
    match value:
        case Operation(name="select", operands=(test, inner, Constant(value=fill))):
            if repr(fill) in ("0", "0.0") and (conditions := _conjuncts(test)) is not None:
                inner, others = without_padding(inner)
                return inner, list(dict.fromkeys(conditions + others))
    return value, []


def _conjuncts(test: Expression) -> list[Linear] | None:
    match test:
        case NonNegative():
            return [test.form]
        case Operation(name="and"):
            first, second = map(_conjuncts, test.operands)
            return None if first is None or second is None else first + second
    return None
