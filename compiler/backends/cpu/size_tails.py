"""The cases of a tail that ends at a run-time size.

A condition is again `outer + tile + constant >= 0`, but now `outer` holds a size and may take any value. The
tile is specialised for each number of its unrolled rows that can be left, so it stays in registers. Its
vector lanes are masked, except in scratch memory. Any other unrolled loop becomes serial in the tail, where
it can stop at any point.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...language.linear import Linear, Variable
from ...loops.assuming import ALWAYS, NEVER, assume
from ...loops.program import Body, For, Statement, stores, transform, walk
from ...stages.stage import LoopKind
from .spare_lanes import fill_spare_lanes
from .workspace import LARGEST_ON_STACK

# A tail leaves out whole runs of this many lanes, and masks the rest.
_LANES = 16
_MOST_POINTS = 1024
#: The most cases for one group of conditions. The tallest register tile has about as many rows.
MOST_CASES = 18


@dataclass(frozen=True)
class Case:
    """The values of `outer` from `low` to `high`. It is steady if no condition is left to test there."""

    low: int
    high: int
    is_steady: bool


class SizeTail:
    """The conditions in a body that share their outer part."""

    def __init__(self, body: Body, outer: Linear, conditions: Sequence[Linear]) -> None:
        self.outer = outer
        self._loops = {each.variable: each for each in walk(body) if isinstance(each, For)}
        # Indexing a buffer with these at run time would take it out of the registers.
        self._pinned = {
            variable
            for store in stores(body)
            for access in store.accesses
            if access.buffer.role == "scratch" and access.buffer.bytes <= LARGEST_ON_STACK
            for variable in access.offset.variables
        }
        atom, factor = next(iter(outer.terms.items()))
        #: Each condition as `sign * outer + rest`.
        self._parts = {
            condition: (sign, condition - outer * sign)
            for condition in conditions
            for sign in [condition.terms[atom] // factor]
        }

    def cases(self, facts: Sequence[Linear], most: int) -> list[Case]:
        """The cases that the facts allow, in rising order. Rather than pass `most`, they get coarser."""
        low, high = self.outer.low, self.outer.high
        for fact in facts:
            low = max(low, (self.outer - fact).low)
            high = min(high, (self.outer + fact).high)
        for values_of in (self._steps, lambda rest: (rest.low, rest.high)):
            turns = {
                -value if sign > 0 else value + 1
                for sign, rest in self._parts.values()
                for value in values_of(rest)
            }
            starts = [low, *sorted(turn for turn in turns if low < turn <= high)]
            if len(starts) <= most:
                break
        ranges = zip(starts, [start - 1 for start in starts[1:]] + [high], strict=True)
        return [Case(first, last, self._is_steady(first, last)) for first, last in ranges]

    def specialise(self, body: Body, case: Case) -> Body:
        known, implied, counts = {}, {}, {}
        for condition, (sign, rest) in self._parts.items():
            least, most = sorted((sign * case.low, sign * case.high))
            if least + rest.low >= 0 or most + rest.high < 0:
                known[condition] = ALWAYS if least + rest.low >= 0 else NEVER
            elif (values := _values(rest)) and not any(least < -value <= most for value in values):
                known[condition] = rest + least
            elif most + rest.low < 0:
                implied[condition] = rest + most
            if condition not in known and len(rest.terms) == 1 and least + rest.constant >= 0:
                counts[condition] = -(-(most + rest.constant + 1) // _LANES) * _LANES
        body = assume(fill_spare_lanes(body, counts), known, implied)
        return body if case.is_steady else self._rolled(body, self._parts.keys() - known.keys())

    def _is_steady(self, low: int, high: int) -> bool:
        ends = ((sorted((sign * low, sign * high)), rest) for sign, rest in self._parts.values())
        return all(least + rest.low >= 0 or most + rest.high < 0 for (least, most), rest in ends)

    def _steps(self, rest: Linear) -> set[int]:
        """The values of a condition's tile part at which the code that is needed changes."""
        ranges: dict[Variable, range] = {}
        for variable in rest.variables:
            step = _LANES if self._loops[variable].mark is LoopKind.VECTORIZED else 1
            is_cut = variable in self._pinned or step > 1
            ranges[variable] = range(0, variable.extent if is_cut else 1, step)
        return {rest.low, rest.high, *_values(rest, ranges)}

    def _rolled(self, body: Body, open_conditions: set[Linear]) -> Body:
        """Unrolled loops made serial: those with a tail to test, and reductions, to keep the copy small."""
        tested = frozenset().union(*(each.variables for store in stores(body) for each in store.conditions))
        with_tail = frozenset().union(*(condition.variables for condition in open_conditions))

        def change(loop: Statement) -> Body:
            if not isinstance(loop, For) or loop.variable in self._pinned:
                return (loop,)
            has_tail = loop.variable in with_tail and loop.mark in (LoopKind.UNROLLED, LoopKind.TENSORIZED)
            is_plain = loop.mark is LoopKind.UNROLLED and loop.variable not in tested
            if has_tail or (is_plain and all(store.combiner for store in stores(loop.body))):
                return (replace(loop, mark=LoopKind.SERIAL),)
            return (loop,)

        return transform(body, change)


def _values(rest: Linear, ranges: Mapping[Variable, range] | None = None) -> set[int]:
    """The values that a form takes; none if there are too many points to try."""
    ranges = ranges or {variable: range(variable.extent) for variable in rest.variables}
    if math.prod(map(len, ranges.values())) > _MOST_POINTS:
        return set()
    return {
        rest.evaluate(dict(zip(ranges, point, strict=True))) for point in itertools.product(*ranges.values())
    }
