"""Making the work follow the run-time sizes: a loop skips the iterations that lie wholly past them.

    for o in range(128):                     for o in range(min(128, (n + 3) // 4)):
        for i in unrolled(4):        ->          for i in unrolled(4):
            if o * 4 + i < n: ...                    if o * 4 + i < n: ...

A fused loop's variable has a digit for each loop that went into it, and each digit gets a limit of its own.
"""

from collections.abc import Iterable
from dataclasses import replace

from ..analysis.bounds import relax
from ..language.linear import Atom, Division, Linear, Variable
from ..language.sizes import size_variables
from ..stages.stage import BLOCKS, THREADS, LoopKind
from .assuming import assume_fact
from .program import Body, Digit, For, If, Program, Statement, map_bodies

#: A vectorised loop of up to this many lanes is written out, with masks. A longer one gets a limit.
LONGEST_MASKED = 64


def limit_loops(program: Program) -> Program:
    return program.map(lambda body: _limited(body, frozenset())) if program.sizes else program


def _limited(body: Body, outer: frozenset[Variable]) -> Body:
    result: list[Statement] = []
    for statement in body:
        inner = outer
        if isinstance(statement, For):
            statement = _with_limits(statement, outer)
            # The threads of a block must agree on every loop, because it may hold a barrier.
            inner = outer if statement.mark in THREADS else outer | {statement.variable}
        result += map_bodies(statement, lambda each: _limited(each, inner))  # noqa: B023
    return tuple(result)


def needs_of(loop: For, outer: frozenset[Variable] = frozenset()) -> list[Linear]:
    """What one iteration must satisfy for any of its work to count, in its own and the `outer` variables."""
    fixed = outer | {loop.variable}
    relaxed = (-relax(-need, fixed | size_variables(need))[0] for need in loop.needs)
    return [need for need in dict.fromkeys(relaxed) if loop.variable in need.variables and need.low < 0]


def _with_limits(loop: For, outer: frozenset[Variable]) -> For:
    variable = loop.variable
    # A grid is sized before any block's index is known.
    needs = needs_of(loop, frozenset() if loop.mark in BLOCKS else outer)
    limits = {need: limit for need in needs if (limit := limit_of(need, variable)) is not None}
    starts = {need: start for need in needs if (start := limit_of(-need - 1, variable)) is not None}
    if loop.mark is LoopKind.VECTORIZED and variable.extent > LONGEST_MASKED:
        needs = list(limits)
        loop = replace(loop, limits=tuple(limits.values()))
    elif loop.mark.is_written_out or loop.mark in THREADS:
        needs = []
    elif loop.mark is LoopKind.SERIAL and not loop.runs_once and len(limits) + len(starts) == len(needs):
        loop = replace(loop, limits=(*loop.limits, *limits.values()), starts=tuple(starts.values()))
    else:
        digits = _digits(loop, needs)
        loop = replace(loop, digits=_covering(digits.values(), variable.extent) if digits else ())
        if loop.runs_once:
            needs = []
        for need in needs:
            if need not in digits:
                loop = replace(loop, body=(If(need, loop.body),))
    body = loop.body
    for need in needs:
        body = assume_fact(body, need)
    return replace(loop, body=body, needs=tuple(needs))


def limit_of(condition: Linear, variable: Variable) -> Linear | None:
    """The value of the variable from which on a condition fails, if it holds up to there."""
    match _falling_atom(condition, variable):
        case Division(remainder=False) as quotient, limit:
            return limit_of(limit * quotient.divisor - 1 - quotient.dividend, variable)
        case Variable(), limit:
            return limit
    return None


def _falling_atom(condition: Linear, variable: Variable) -> tuple[Atom, Linear] | None:
    """The one atom that has the variable, and a limit, if the condition says that it is below that."""
    match [(atom, factor) for atom, factor in condition.terms.items() if variable in atom.variables]:
        case [(atom, factor)] if factor < 0:
            return atom, (condition - Linear({atom: factor})) // -factor + 1
    return None


def _digits(loop: For, needs: list[Linear]) -> dict[Linear, Digit]:
    """A digit for as many of the needs as have digits that do not overlap."""
    variable, found = loop.variable, {}
    for need in needs:
        if (falling := _falling_atom(need, variable)) and (place := _place(falling[0], variable)):
            found[need] = Digit(*place, falling[1])
        elif (limit := limit_of(need, variable)) is not None:
            found[need] = Digit(1, variable.extent, limit)
    chosen: dict[Linear, Digit] = {}
    below = 1
    for need, digit in sorted(
        found.items(), key=lambda pair: (pair[1].stride * pair[1].radix, -pair[1].stride)
    ):
        if digit.stride % below == 0:
            chosen[need], below = digit, digit.stride * digit.radix
    return chosen


def _place(atom: Atom, variable: Variable) -> tuple[int, int] | None:
    """The stride and the radix of the variable's digit that an atom is, if it is one."""
    if not isinstance(atom, Division):
        return (1, variable.extent) if atom is variable else None
    inner = next(iter(atom.dividend.terms))
    if (
        atom.dividend != Linear({inner: 1})
        or not (place := _place(inner, variable))
        or place[1] % atom.divisor
    ):
        return None
    stride, radix = place
    return (stride, atom.divisor) if atom.remainder else (stride * atom.divisor, radix // atom.divisor)


def _covering(limited: Iterable[Digit], extent: int) -> tuple[Digit, ...]:
    """The digits, lowest first, with digits of no limit in the gaps."""
    digits, below = [], 1
    for digit in (*limited, Digit(extent, 1, Linear.of(1))):
        if gap := digit.stride // below if digit.stride > below else 0:
            digits.append(Digit(below, gap, Linear.of(gap)))
        digits.append(digit)
        below = digit.stride * digit.radix
    return tuple(digits[:-1])
