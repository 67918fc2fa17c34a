"""Evaluating expressions of indices while a stage is defined, at the points where their values are used."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from .. import limits
from ..diagnostics import explain
from .expression import Constant, Expression, Index, NonNegative, Operation, nodes
from .linear import Linear, SizeProduct, Variable
from .lookups import Lookup
from .operations import OPERATIONS
from .proofs import axis_facts
from .sizes import extent_form, is_size, is_sized, sizes_in

# The conditions under which a node is used: each is a select's test, and the outcome that leads here.
Path = tuple[tuple[Expression, bool], ...]

_POINTS_TRIED = 2**18


def is_static(*roots: Expression) -> bool:
    """Whether these depend on indices alone, through exact arithmetic."""
    return all(
        isinstance(node, Constant | Index | NonNegative | Operation)
        and not (node.dtype.is_float or isinstance(node, Lookup))
        for node in nodes(*roots)
    )


def paths_to(root: Expression, wanted: set[int]) -> Iterator[tuple[Expression, Path]]:
    """Each node whose id is wanted, once for each set of conditions under which it is used."""
    if not wanted:
        return
    leads: set[int] = set()
    for node in nodes(root):
        if id(node) in wanted or any(id(operand) in leads for operand in node.operands):
            leads.add(id(node))
    seen: set[object] = set()
    stack: list[tuple[Expression, Path]] = [(root, ())]
    while stack:
        node, path = stack.pop()
        key = (id(node), frozenset((id(test), outcome) for test, outcome in path))
        if id(node) not in leads or key in seen:
            continue
        seen.add(key)
        if len(seen) > limits.EXPRESSION_NODES:
            raise limits.LimitError(explain("too many combinations of conditions lead to one value."))
        if id(node) in wanted:
            yield node, _conjuncts(path)
        if isinstance(node, Operation) and node.name == "select":
            test, taken, otherwise = node.operands
            stack += [(test, path), (taken, (*path, (test, True))), (otherwise, (*path, (test, False)))]
        else:
            stack += [(operand, path) for operand in node.operands]


def _conjuncts(path: Path) -> Path:
    """The path's conditions as a flat conjunction: `a & b` gives both, and `~(a | b)` both negations."""
    parts: dict[tuple[int, bool], tuple[Expression, bool]] = {}
    seen, stack = set(), list(path)
    while stack:
        test, outcome = stack.pop()
        if (id(test), outcome) in seen:
            continue
        seen.add((id(test), outcome))
        if isinstance(test, Operation) and test.name == ("and" if outcome else "or"):
            stack += [(operand, outcome) for operand in test.operands]
        elif isinstance(test, Operation) and test.name == "not":
            stack.append((test.operands[0], not outcome))
        else:
            parts[id(test), outcome] = test, outcome
    return tuple(parts.values())


def points_of(variables: Iterable[Variable]) -> tuple[dict[Variable, Any], bool]:
    """Values to try for the variables, and whether they are exhaustive."""
    involved = sorted(variables, key=lambda variable: (variable.name, variable.high))
    extents = [variable.capacity - variable.low for variable in involved]
    if math.prod(extents) <= _POINTS_TRIED:
        grid = np.indices(extents).reshape(len(extents), math.prod(extents))
        return {each: values + each.low for each, values in zip(involved, grid, strict=True)}, True
    # Faults are likeliest at the borders, so two thirds of the values drawn lie on one.
    random = np.random.default_rng(0)
    return {
        variable: random.integers(-extent, 2 * extent, _POINTS_TRIED).clip(0, extent - 1) + variable.low
        for variable, extent in zip(involved, extents, strict=True)
    }, False


def sized_points_of(
    variables: Iterable[Variable], facts: Sequence[Linear]
) -> tuple[dict[Variable, Any], bool]:
    """As `points_of`, for points that some call reaches: each axis is below its extent, and the facts hold.

    A fact about another axis says only that it has an iteration.
    """
    axes = {variable for variable in variables if not is_size(variable)}
    others = {each: Linear.of(0) for fact in facts for each in fact.variables - axes if not is_size(each)}
    forms = [*axis_facts(axes), *(fact.substitute(others) for fact in facts)]
    every = [*forms, *(variable.form for variable in variables)]
    points, complete = points_of([*axes, *sizes_in(*every)])
    for form in every:
        _add_products(form, points)
    for axis in axes if not complete else ():
        if is_sized(axis.extent):
            points[axis] = np.minimum(points[axis], extent_form(axis.extent).evaluate(points) - 1).clip(0)
    reached = functools.reduce(np.logical_and, (form.evaluate(points) >= 0 for form in forms), np.True_)
    return {
        variable: values[np.broadcast_to(reached, values.shape)] for variable, values in points.items()
    }, complete


def _add_products(form: Linear, points: dict[Variable, Any]) -> None:
    for variable in form.variables - points.keys():
        if isinstance(variable, SizeProduct):
            for factor in variable.factors:
                _add_products(factor, points)
            points[variable] = math.prod(factor.evaluate(points) for factor in variable.factors)


def evaluate_at(root: Expression, points: dict[Variable, Any]) -> Any:
    values: dict[int, Any] = {}
    for node in nodes(root):
        operands = [values[id(operand)] for operand in node.operands]
        match node:
            case Constant():
                value = node.value
            case Index():
                value = node.form.evaluate(points)
            case NonNegative():
                value = node.form.evaluate(points) >= 0
            case Operation(name="select"):
                value = np.where(*operands)
            case Operation(name="cast" | "reinterpret"):
                value = operands[0]
            case Operation():
                with np.errstate(all="ignore"):
                    value = OPERATIONS[node.name].fold(*operands)
        dtype = DType.INT64 if node is root and isinstance(node, Index) else node.dtype
        values[id(node)] = np.atleast_1d(value).astype(dtype.numpy)
    return values[id(root)]


def reached_at(path: Path, points: dict[Variable, Any]) -> Any:
    """For each point, whether every test on a static path has its outcome there."""
    outcomes = (evaluate_at(test, points) == outcome for test, outcome in path)
    return functools.reduce(np.logical_and, outcomes, np.True_)
