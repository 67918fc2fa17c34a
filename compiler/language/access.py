"""Bounds checking of a definition's loads.

There are three cases for an index whose range goes out of bounds. If the conditions around the load provably
keep it in bounds, the load is marked conditional. If some point provably reads out of bounds, the definition
is refused. If the index depends on data, it is clamped.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .expression import (
    Constant,
    Expression,
    Index,
    Load,
    NonNegative,
    Operation,
    loads,
    nodes,
    rewrite,
    variables,
)
from .linear import Linear, Variable, within
from .operations import OPERATIONS

# The conditions under which a node is used: each is a select's test, and the outcome that leads here.
Path = tuple[tuple[Expression, bool], ...]

_POINTS_TRIED = 2**18


def check_accesses(root: Expression, stage: str) -> Expression:
    suspects = {id(load): load for load in loads(root) if _dimensions_to_check(load)}
    if not suspects:
        return root
    unproven: dict[int, set[int]] = {key: set() for key in suspects}
    for load, path in _paths(root, set(suspects)):
        for dimension in _dimensions_to_check(load):
            if not _stays_inside(load, dimension, path, stage):
                unproven[id(load)].add(id(load.operands[dimension]))
    clamped = set().union(*unproven.values())

    def settle(node: Expression) -> Expression:
        if not isinstance(node, Load):
            return node
        operands = list(node.operands)
        for dimension in _dimensions_to_check(node):
            index = operands[dimension]
            if isinstance(index, Index) and id(index) in clamped:
                operands[dimension] = Operation("maximum", (index, Constant(0, index.dtype)), index.dtype)
        settled = Load(node.tensor, tuple(operands))
        leaves = any(isinstance(operands[dimension], Index) for dimension in _dimensions_to_check(settled))
        return Load(node.tensor, settled.operands, leaves)

    return rewrite(root, settle)


def _dimensions_to_check(load: Load) -> list[int]:
    """The dimensions whose index does not depend on data, and whose range does not prove it in bounds."""
    return [
        dimension
        for dimension, (index, extent) in enumerate(zip(load.operands, load.tensor.shape, strict=True))
        if (within(index.form, extent) if isinstance(index, Index) else _is_static(index))
    ]


def _is_static(expression: Expression) -> bool:
    return all(not isinstance(node, Load) and not node.dtype.is_float for node in nodes(expression))


def _paths(root: Expression, wanted: set[int]) -> Iterator[tuple[Load, Path]]:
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
            raise limits.LimitError(explain("too many combinations of conditions lead to one load."))
        if isinstance(node, Load) and id(node) in wanted:
            yield node, path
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


def _stays_inside(load: Load, dimension: int, path: Path, stage: str) -> bool:
    """True if proven, False if undecided. Raises if some point is sure to read outside."""
    index, extent = load.operands[dimension], load.tensor.shape[dimension]
    tests = _conjuncts(path)
    facts = [
        test.form if outcome else -test.form - 1 for test, outcome in tests if isinstance(test, NonNegative)
    ]
    if isinstance(index, Index) and all(_implied(need, facts) for need in within(index.form, extent)):
        return True
    static = [(test, outcome) for test, outcome in tests if _is_static(test)]
    involved = variables(index, *(test for test, _ in static))
    points, complete = _points(sorted(involved, key=lambda variable: (variable.name, variable.extent)))
    value = _evaluate(index, points)
    outside = functools.reduce(
        np.logical_and,
        [_evaluate(test, points) == outcome for test, outcome in static],
        (value < 0) | (value >= extent),
    )
    if not outside.any():
        return complete
    if len(static) < len(tests):
        return False
    first = int(outside.argmax())
    where = ", ".join(f"{variable.name} = {values[first]}" for variable, values in points.items())
    cause = (
        f"stage {stage} reads {load} outside {load.tensor.name}, whose shape is {load.tensor.shape}: index "
        f"{dimension} is {np.broadcast_to(value, outside.shape)[first]}{f' at {where}' if where else ''}."
    )
    raise DefinitionError(explain(cause, "Shrink the stage, or guard the load with kf.if_then_else."))


def _implied(need: Linear, facts: list[Linear]) -> bool:
    """Whether `need >= 0` follows from one of the facts."""
    for fact in facts:
        for atom, coefficient in fact.terms.items():
            wanted = need.terms.get(atom, 0)
            if wanted * coefficient > 0 and (need * abs(coefficient) - fact * abs(wanted)).low >= 0:
                return True
    return False


def _points(involved: list[Variable]) -> tuple[dict[Variable, Any], bool]:
    """Values to try for the variables, and whether they are exhaustive."""
    extents = [variable.extent for variable in involved]
    if math.prod(extents) <= _POINTS_TRIED:
        grid = np.indices(extents).reshape(len(extents), math.prod(extents))
        return dict(zip(involved, grid, strict=True)), True
    # Out-of-bounds reads are likeliest at the borders, so two thirds of the values drawn lie on one.
    random = np.random.default_rng(0)
    return {
        variable: random.integers(-variable.extent, 2 * variable.extent, _POINTS_TRIED).clip(0, variable.high)
        for variable in involved
    }, False


def _evaluate(root: Expression, points: dict[Variable, Any]) -> Any:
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
