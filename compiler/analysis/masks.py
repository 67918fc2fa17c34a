"""Where a condition on indices makes a softmax's term -inf, as a causal mask does."""

import math
from collections.abc import Iterator

from ..language.expression import Constant, Expression, NonNegative, Operation, non_negative
from ..language.linear import Linear, Variable
from ..language.operations import fold_all
from .bounds import relax
from .followers import Definitions, opened, widened_half


def unmasked_somewhere(term: Expression, axis: Variable, definitions: Definitions) -> Expression | None:
    """A condition on the other axes. Where it fails, the term is -inf all along `axis`."""
    tests = [non_negative(at_most(form, {axis})) for form in unmasking_conditions(term, definitions)]
    return fold_all("and", tests) if tests else None


def unmasking_conditions(term: Expression, definitions: Definitions = lambda tensor: tensor) -> list[Linear]:
    """Forms that are all at least 0 wherever the term is not -inf."""
    found: list[Linear] = []
    while isinstance(node := _as_stored(term, definitions), Operation) and node.name == "select":
        test, taken, otherwise = node.operands
        if not (_is_minus_infinity(otherwise) or _is_minus_infinity(taken)):
            break
        outcome = _is_minus_infinity(otherwise)
        found += implied_by(test, outcome, definitions)
        term = taken if outcome else otherwise
    return found


def _as_stored(term: Expression, definitions: Definitions) -> Expression:
    half = widened_half(node := opened(term, definitions))
    return node if half is None else opened(half, definitions)


def implied_by(
    test: Expression, outcome: bool = True, definitions: Definitions = lambda tensor: tensor
) -> list[Linear]:
    """Forms that are at least 0 wherever the test has this outcome."""
    return list(dict.fromkeys(_conjuncts(test, outcome, definitions)))


def _conjuncts(root: Expression, wanted: bool, definitions: Definitions) -> Iterator[Linear]:
    stack, seen = [(root, wanted)], {}
    while stack:
        given, outcome = stack.pop()
        if (id(given), outcome) in seen:
            continue
        seen[id(given), outcome] = given
        match opened(given, definitions):
            case NonNegative(form=form):
                yield form if outcome else -form - 1
            case Operation(name="not", operands=(operand,)):
                stack.append((operand, not outcome))
            case Operation(name=name, operands=operands) if name == ("and" if outcome else "or"):
                stack += [(operand, outcome) for operand in operands]


def at_most(form: Linear, free: set[Variable]) -> Linear:
    """An upper bound on a form as the `free` variables take every value, in terms of the others."""
    start, width = relax(form, form.variables - free)
    return start + width


def _is_minus_infinity(node: Expression) -> bool:
    return isinstance(node, Constant) and node.value == -math.inf
