"""Bounds checking of a definition's loads.

There are three cases for an index whose range goes out of bounds. If the conditions around the load provably
keep it in bounds, the load is marked conditional. If some point provably reads out of bounds, the definition
is refused. If the index depends on data, it is clamped.

With sizes there is a fourth. A load such as `x[n - 1]` is in bounds at the usual sizes, but not at all of
them. It becomes a requirement on the sizes, which each call checks.
"""

from collections.abc import Sequence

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
from .linear import Extent, Linear, Variable, within
from .points import Path, evaluate_at, is_static, paths_to, points_of, reached_at, sized_points_of
from .proofs import axis_facts, implies, lower_bound
from .sizes import extent_form, is_size, is_sized, value_at


def check_accesses(
    root: Expression, stage: str, axes: Sequence[Variable]
) -> tuple[Expression, tuple[Linear, ...]]:
    """The expression with its loads marked or clamped, and the forms of sizes that must be at least 0."""
    suspects = {id(load): load for load in loads(root) if _dimensions_to_check(load)}
    if not suspects:
        return root, ()
    requirements: list[Linear] = []
    unproven = [
        (load, dimension, path)
        for load, path in paths_to(root, set(suspects))
        if isinstance(load, Load)
        for dimension in _dimensions_to_check(load)
        if not _stays_inside(load, dimension, path, stage, axes, requirements)
    ]
    if requirements:
        # One that a later use brought about may settle an earlier use too.
        unproven = [each for each in unproven if not _stays_inside(*each, stage, axes, requirements)]
    clamped = {id(load.operands[dimension]) for load, dimension, _ in unproven}

    def settle(node: Expression) -> Expression:
        if not isinstance(node, Load):
            return node
        operands = list(node.operands)
        for dimension in _dimensions_to_check(node):
            index = operands[dimension]
            if isinstance(index, Index) and id(index) in clamped:
                operands[dimension] = Operation("maximum", (index, Constant(0, index.dtype)), index.dtype)
        settled = Load(node.tensor, tuple(operands))
        leaves = any(
            isinstance(operands[each], Index) for each in _dimensions_to_check(settled, requirements)
        )
        return Load(node.tensor, settled.operands, leaves)

    return rewrite(root, settle), tuple(requirements)


def may_read_outside(root: Expression) -> bool:
    """Whether some load could depend on the conditions around it to stay inside its tensor."""
    return any(map(_dimensions_to_check, loads(root)))


def _dimensions_to_check(load: Load, requirements: Sequence[Linear] = ()) -> list[int]:
    """The dimensions whose index does not depend on data, and whose range does not prove it in bounds."""
    return [
        dimension
        for dimension, (index, extent) in enumerate(zip(load.operands, load.tensor.shape, strict=True))
        if (_open_needs(index.form, extent, requirements) if isinstance(index, Index) else is_static(index))
    ]


def _open_needs(index: Linear, extent: Extent, facts: Sequence[Linear]) -> list[Linear]:
    """The forms that must be at least 0 for an index to be in bounds, less those that sizes settle."""
    return [need for need in within(index, extent) if not (_has_sizes(need) and implies(facts, need))]


def _has_sizes(*forms: Linear) -> bool:
    return any(is_size(each) or is_sized(each.extent) for form in forms for each in form.variables)


def _stays_inside(
    load: Load, dimension: int, tests: Path, stage: str, axes: Sequence[Variable], requirements: list[Linear]
) -> bool:
    """True if proven, False if undecided. Raises if some point is sure to read outside.

    A proof may add to the `requirements`.
    """
    index, extent = load.operands[dimension], load.tensor.shape[dimension]
    facts = [
        test.form if outcome else -test.form - 1 for test, outcome in tests if isinstance(test, NonNegative)
    ]
    if isinstance(index, Index) and all(_implied(need, facts) for need in within(index.form, extent)):
        return True
    static = tuple((test, outcome) for test, outcome in tests if is_static(test))
    involved = variables(index, *(test for test, _ in static))
    needs: list[Linear] = []
    if sized := _has_sizes(extent_form(extent), *(variable.form for variable in involved)):
        known = [*facts, *axis_facts(axes), *requirements]
        if isinstance(index, Index):
            needs = [need for need in within(index.form, extent) if not implies(known, need)]
            if not needs:
                return True
        points, complete = sized_points_of(involved | extent_form(extent).variables, known[len(facts) :])
    else:
        points, complete = points_of(involved)
    value, end = evaluate_at(index, points), extent_form(extent).evaluate(points)
    outside = ((value < 0) | (value >= end)) & reached_at(static, points)
    if sized and not isinstance(index, Index):
        outside &= end > 0  # It is clamped as a gather is, and a gather from an empty tensor gives 0.
    if not outside.any():
        return complete
    if len(static) < len(tests):
        return False
    match index:
        case Operation(name="maximum", operands=(Index(form=form), Constant(value=0))) if sized:
            # Another use of the load may have had it clamped, before the definition was saved or copied.
            needs = [extent_form(extent) - 1 - form]
    enough = [_requirement(need, facts) for need in needs]
    if needs and all(value_at(form, {}) >= 0 for form in enough):
        requirements += enough
        return True
    first = int(outside.argmax())
    where = ", ".join(f"{variable.name} = {values[first]}" for variable, values in points.items())
    cause = (
        f"stage {stage} reads {load} outside {load.tensor.name}, whose shape is {load.tensor.shape}: index "
        f"{dimension} is {np.broadcast_to(value, outside.shape)[first]}{f' at {where}' if where else ''}."
    )
    raise DefinitionError(explain(cause, "Shrink the stage, or guard the load with kf.if_then_else."))


def _requirement(need: Linear, facts: list[Linear]) -> Linear:
    """The mildest condition on sizes alone that was found to give `need >= 0`."""
    candidates = [lower_bound(need), *(lower_bound(need - fact) for fact in facts)]
    return max(candidates, key=lambda form: value_at(form, {}))


def _implied(need: Linear, facts: list[Linear]) -> bool:
    """Whether `need >= 0` follows from one of the facts."""
    for fact in facts:
        for atom, coefficient in fact.terms.items():
            wanted = need.terms.get(atom, 0)
            if wanted * coefficient > 0 and (need * abs(coefficient) - fact * abs(wanted)).low >= 0:
                return True
    return False
