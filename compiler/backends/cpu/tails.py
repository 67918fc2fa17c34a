"""Loop partitioning: peeling tails and borders off, so that the steady state of a loop tests nothing.

    for o in 3:                            for o in 2:
        for i in vectorized(4):      ->        for i in vectorized(4): ...
            if o * 4 + i < 10: ...         for o in range(2, 3):
                                               for i in vectorized(2): ...

A condition is `outer + tile + constant >= 0`, where `tile` is its terms in the unrolled and vectorised loops
inside, and `outer` is the rest. Shapes are static, so for all but a few values of `outer` the condition is
true for the whole tile or false for all of it. `split_tails` specialises the code for each of those few
values, and for each range between them. What is left of the condition then depends on the tile alone, and
`shorten_loops` turns it into the extent of a loop. size_tails.py has the cases for a tail at a run-time size.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...language.linear import Linear, Variable
from ...language.sizes import is_size, size_variables
from ...loops.assuming import ALWAYS, NEVER, assume
from ...loops.limiting import limit_of
from ...loops.program import (
    Allocate,
    Body,
    For,
    If,
    Program,
    Statement,
    map_bodies,
    stores,
    transform,
    walk,
)
from ...stages.stage import LoopKind
from .size_tails import MOST_CASES, Case, SizeTail
from .spare_lanes import mark_spare_lanes

# Limits on code growth. Past them a condition stays a branch or a mask, which is slower but correct.
_MOST_CASES = 5
_MOST_COPIES = 48
_MOST_TRIED = 1024
# Whichever tail a size has may be all the work there is, so these get more room.
_MOST_SIZED_COPIES = 400


@dataclass(frozen=True)
class _Condition:
    """`sign * outer + rest >= 0`, where `outer` is the key of its group."""

    sign: int
    rest: Linear

    def given(self, low: int, high: int) -> Linear | None:
        """The condition simplified for `low <= outer <= high`; None if it still depends on `outer`."""
        least, most = sorted((self.sign * low, self.sign * high))
        if least + self.rest.low >= 0:
            return ALWAYS
        if most + self.rest.high < 0:
            return NEVER
        return self.rest + least if low == high else None


_Group = dict[Linear, _Condition]


def split_tails(program: Program) -> Program:
    program = program.map(lambda body: _split(body, 1))
    return program.map(mark_spare_lanes).map(_split_nests_at_sizes) if program.sizes else program


def _split(body: Body, copies: int) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and not statement.mark.is_written_out:
            result += _split_loop(statement, copies)
        else:
            result += map_bodies(statement, lambda inner: _split(inner, copies))
    return tuple(result)


def _split_loop(loop: For, copies: int) -> Body:
    pieces, most = [loop], copies
    for outer, group in _groups(loop.body, loop.variable).items():
        cases = None if size_variables(outer) else _cases(outer, list(group.values()))
        if cases and len(cases) <= _MOST_CASES and most * len(cases) <= _MOST_COPIES:
            pieces = [piece for whole in pieces for piece in _specialise_loop(whole, outer, group, cases)]
            most *= len(cases)
    return tuple(done for piece in pieces for done in map_bodies(piece, lambda inner: _split(inner, most)))


def _split_nests_at_sizes(body: Body) -> Body:
    """Where all of an axis is unrolled or vectorised, its tail is the same for a whole loop nest."""
    result: list[Statement] = []
    for statement in body:
        if not isinstance(statement, For):
            result += map_bodies(statement, _split_nests_at_sizes)
            continue
        nest: Body = (statement,)
        copies = 1
        for outer, group in _groups(nest, None).items():
            if size_variables(outer) and (found := _size_cases(nest, outer, group, (), copies)):
                nest, copies = _choose(nest, *found), copies * len(found[1])
        result += _split_at_sizes(nest, copies)
    return tuple(result)


def _split_at_sizes(body: Body, copies: int) -> Body:
    return tuple(done for statement in body for done in _split_one_at_sizes(statement, copies))


def _split_one_at_sizes(statement: Statement, copies: int) -> Body:
    pieces: Sequence[Statement] = [statement]
    if isinstance(loop := statement, For) and not loop.mark.is_written_out:
        loops = [loop]
        for outer, group in _groups(loop.body, loop.variable).items():
            if size_variables(outer) and (found := _size_cases(loop.body, outer, group, loop.needs, copies)):
                loops = [piece for whole in loops for piece in _peel(whole, group, *found)]
                copies *= len(found[1])
        pieces = loops
    return tuple(
        done for each in pieces for done in map_bodies(each, lambda inner: _split_at_sizes(inner, copies))
    )


def _size_cases(
    body: Body, outer: Linear, group: _Group, facts: Sequence[Linear], copies: int
) -> tuple[SizeTail, list[Case]] | None:
    """None if there is no room for more copies."""
    # With the size counting upwards, the case without a tail comes last.
    sign = next(factor for atom, factor in outer.terms.items() if any(map(is_size, atom.variables)))
    tail, room = SizeTail(body, outer if sign > 0 else -outer, list(group)), _MOST_SIZED_COPIES // copies
    cases = tail.cases(facts, min(MOST_CASES, room))
    return (tail, cases) if len(cases) <= room else None


def _peel(loop: For, group: _Group, tail: SizeTail, cases: list[Case]) -> list[For]:
    """A loop for each steady case, and one for each run of the others, in the order of the iterations."""
    stride = tail.outer.stride(loop.variable)
    if loop.mark is not LoopKind.SERIAL or loop.digits or not stride or not _spans(loop.body, group):
        return [replace(loop, body=_branch(loop.body, group, lambda part: _choose(part, tail, cases)))]
    runs = [
        run
        for is_steady, alike in itertools.groupby(cases, lambda case: case.is_steady)
        for run in ([[case] for case in alike] if is_steady else [list(alike)])
    ]
    pieces = []
    for run in runs:
        piece = replace(loop, body=_choose(loop.body, tail, run))
        for need in [tail.outer - run[0].low] * (run is not runs[0]) + [-tail.outer + run[-1].high] * (
            run is not runs[-1]
        ):
            if (limit := limit_of(need, loop.variable)) is not None:
                piece = replace(piece, limits=(*piece.limits, limit))
            elif (start := limit_of(-need - 1, loop.variable)) is not None:
                piece = replace(piece, starts=(*piece.starts, start))
        pieces.append(piece)
    return pieces if stride > 0 else pieces[::-1]


def _choose(body: Body, tail: SizeTail, cases: Sequence[Case]) -> Body:
    """A copy of the body for each case, with the last case tested first."""
    chain = tail.specialise(body, cases[0])
    for case in cases[1:]:
        copy = tail.specialise(body, case)
        chain = (If(tail.outer - case.low, copy, chain),) if copy or chain else ()
    return chain


def _groups(body: Body, variable: Variable | None) -> dict[Linear, _Group]:
    """The conditions whose outer part has this innermost variable, grouped by that part.

    With None, they are the conditions on a tile whose outer part has only sizes.
    """
    inner = [statement for statement in walk(body) if isinstance(statement, For)]
    tile = {each.variable for each in inner if each.mark.is_written_out}
    unsettled = {each.variable for each in inner}
    groups: dict[Linear, _Group] = {}
    for store in stores(body):
        for condition in store.conditions:
            if variable not in condition.variables if variable else tile.isdisjoint(condition.variables):
                continue
            outer = condition.part(lambda atom: not atom.variables <= tile)
            if outer.terms and outer.variables.isdisjoint(unsettled):
                sign = 1 if next(iter(outer.terms.values())) > 0 else -1
                groups.setdefault(outer * sign, {})[condition] = _Condition(sign, condition - outer)
    return groups


def _cases(outer: Linear, conditions: list[_Condition]) -> list[tuple[int, int]] | None:
    """Ranges of `outer`, within each of which no condition depends on it; None if there are too many."""
    step, starts = outer.step, {outer.low}
    for condition in conditions:
        rest = condition.rest
        first, last = (-rest.high, -rest.low - 1) if condition.sign > 0 else (rest.low + 1, rest.high)
        # From `first` to `last` it holds for part of the tile. Each such value is a range of its own.
        mixed = range(max(first + -first % step, outer.low), min(last + step, outer.high) + 1, step)
        if len(mixed) > _MOST_TRIED:
            return None
        starts.update(mixed)
    ordered = sorted(starts)
    runs = zip(ordered, [start - step for start in ordered[1:]] + [outer.high], strict=True)
    return [(low, high) for low, high in runs if low < high or _may_equal(outer, low)]


def _may_equal(form: Linear, value: int) -> bool:
    """False only if no values of the atoms give this sum. That avoids copies which would never run."""
    if len(form.terms) != 2:
        return True
    (coarse, wide), (fine, narrow) = sorted(form.terms.items(), key=lambda term: -abs(term[1]))
    return coarse.high - coarse.low > _MOST_TRIED or any(
        (value - wide * count) % narrow == 0 and fine.low <= (value - wide * count) // narrow <= fine.high
        for count in range(coarse.low, coarse.high + 1)
    )


def _specialise_loop(loop: For, outer: Linear, group: _Group, cases: list[tuple[int, int]]) -> list[For]:
    if (
        loop.mark is not LoopKind.SERIAL
        or loop.digits
        or outer.terms.keys() != {loop.variable}
        or not _spans(loop.body, group)
    ):
        return [replace(loop, body=_branch(loop.body, group, lambda part: _chain(part, outer, group, cases)))]
    step = outer.step
    runs = [
        (max(low // step, loop.start), min(high // step + 1, loop.stop), low, high) for low, high in cases
    ]
    return [
        replace(loop, start=start, stop=stop, body=_assume(loop.body, group, low, high))
        for start, stop, low, high in runs
        if start < stop
    ]


def _affected(body: Body, group: _Group) -> list[int]:
    return [
        position
        for position, statement in enumerate(body)
        if any(condition in group for store in stores((statement,)) for condition in store.conditions)
    ]


def _spans(body: Body, group: _Group) -> bool:
    """Whether both the first statement and the last test one of the conditions."""
    if len(body) == 1 and isinstance(body[0], Allocate):
        return _spans(body[0].body, group)
    return {0, len(body) - 1} <= set(_affected(body, group))


def _branch(body: Body, group: _Group, specialise: Callable[[Body], Body]) -> Body:
    """Branch to a specialised copy of the statements that test the conditions; the others are shared."""
    if not (affected := _affected(body, group)):
        return body
    start, stop = affected[0], affected[-1] + 1
    chosen = body[start:stop]
    if len(chosen) == 1 and isinstance(chosen[0], Allocate) and not _spans(chosen, group):
        chain = map_bodies(chosen[0], lambda inner: _branch(inner, group, specialise))
    else:
        chain = specialise(chosen)
    return body[:start] + chain + body[stop:]


def _chain(body: Body, outer: Linear, group: _Group, cases: list[tuple[int, int]]) -> Body:
    chain = _assume(body, group, *cases[-1])
    for low, high in reversed(cases[:-1]):
        copy = _assume(body, group, low, high)
        chain = (If(-outer + high, copy, chain),) if copy or chain else ()
    return chain


def _assume(body: Body, group: _Group, low: int, high: int) -> Body:
    known = {
        form: left for form, condition in group.items() if (left := condition.given(low, high)) is not None
    }
    return assume(body, known)


def shorten_loops(program: Program) -> Program:
    """Turn a guard on a loop's whole body into the loop's upper bound."""

    def change(statement: Statement) -> Body:
        return (_shortened(statement),) if isinstance(statement, For) else (statement,)

    return program.map(lambda body: transform(body, change))


def _shortened(loop: For) -> For:
    if loop.digits:
        return loop
    match loop.body:
        case (If(otherwise=()) as only,) if loop.mark is LoopKind.SERIAL:
            if (limit := _limit(only.condition, loop.variable)) is not None:
                loop = replace(loop, body=only.body, limits=(*loop.limits, limit))
    inside = list(stores(loop.body))
    for guard in inside[0].guards if inside else ():
        limit = _limit(guard, loop.variable)
        if limit is None or not all(guard in store.guards for store in inside):
            continue
        if not limit.terms:
            loop = _without(replace(loop, stop=min(loop.stop, limit.constant)), guard)
        elif loop.mark is LoopKind.SERIAL and limit.variables.isdisjoint(_loop_variables(loop.body)):
            loop = _without(replace(loop, limits=(*loop.limits, limit)), guard)
    return loop


def _limit(condition: Linear, variable: Variable) -> Linear | None:
    return limit_of(condition, variable) if condition.stride(variable) else None


def _loop_variables(body: Body) -> set[Variable]:
    return {statement.variable for statement in walk(body) if isinstance(statement, For)}


def _without(loop: For, guard: Linear) -> For:
    return replace(loop, body=assume(loop.body, {guard: ALWAYS}))
