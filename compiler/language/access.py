"""Bounds checking of a definition's loads.

There are three cases for an index whose range goes out of bounds. If the conditions around the load provably
keep it in bounds, the load is marked conditional. If some point provably reads out of bounds, the definition
is refused. If the index depends on data, it is clamped.
"""

import numpy as np

from ...runtime.errors import DefinitionError
from ..diagnostics import explain
from .expression import (
    Constant,
    Expression,
    Index,
    Load,
    NonNegative,
    Operation,
    loads,
    rewrite,
    variables,
)
from .linear import Linear, within
from .points import Path, evaluate_at, is_static, paths_to, points_of, reached_at


def check_accesses(root: Expression, stage: str) -> Expression:
    suspects = {id(load): load for load in loads(root) if _dimensions_to_check(load)}
    if not suspects:
        return root
    unproven: dict[int, set[int]] = {key: set() for key in suspects}
    for load, path in paths_to(root, set(suspects)):
        assert isinstance(load, Load)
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


def may_read_outside(root: Expression) -> bool:
    """Whether some load could depend on the conditions around it to stay inside its tensor."""
    return any(map(_dimensions_to_check, loads(root)))


def _dimensions_to_check(load: Load) -> list[int]:
    """The dimensions whose index does not depend on data, and whose range does not prove it in bounds."""
    return [
        dimension
        for dimension, (index, extent) in enumerate(zip(load.operands, load.tensor.shape, strict=True))
        if (within(index.form, extent) if isinstance(index, Index) else is_static(index))
    ]


def _stays_inside(load: Load, dimension: int, tests: Path, stage: str) -> bool:
    """True if proven, False if undecided. Raises if some point is sure to read outside."""
    index, extent = load.operands[dimension], load.tensor.shape[dimension]
    facts = [
        test.form if outcome else -test.form - 1 for test, outcome in tests if isinstance(test, NonNegative)
    ]
    if isinstance(index, Index) and all(_implied(need, facts) for need in within(index.form, extent)):
        return True
    static = tuple((test, outcome) for test, outcome in tests if is_static(test))
    involved = variables(index, *(test for test, _ in static))
    points, complete = points_of(involved)
    value = evaluate_at(index, points)
    outside = ((value < 0) | (value >= extent)) & reached_at(static, points)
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
