"""Sampling instructions. A function that calls them is a search space; the trace keeps each decision."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ....runtime.errors import ScheduleError
from ... import limits
from ...analysis.attachment import enclosing_loops
from ...analysis.dataflow import Uses
from ...stages.layout import Layout
from ...stages.order import check_location
from ...stages.refusal import checked_count, refuse
from ...stages.stage import Location, Loop, StageLike
from ..instruction import instruction
from .placing import computed, gathers_of

if TYPE_CHECKING:
    from ..schedule import Schedule

Option = TypeVar("Option")
_MOST_PARTS = 6


@instruction
def sample_choice(
    schedule: Schedule,
    candidates: Sequence[Option],
    *,
    name: str | None = None,
    decision: Option | None = None,
) -> Option:
    """One of the candidates: numbers, text, bools, or lists of those. The tuner tries the first one first."""
    if not isinstance(candidates, tuple) or not candidates or not all(map(_is_plain, candidates)):
        refuse(
            f"cannot choose from {candidates!r:.80}.",
            "Give a list of numbers, text, bools or lists of those.",
        )
    return _decide(schedule, candidates, name, decision)


@instruction
def sample_tile_sizes(
    schedule: Schedule,
    loop: Loop,
    parts: int = 2,
    *,
    max_innermost: int = 64,
    name: str | None = None,
    decision: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """`parts` sizes, outermost first, whose product is the loop's extent."""
    schedule._owner(loop)
    checked_count(parts, "the number of parts", most=_MOST_PARTS)
    checked_count(max_innermost, "max_innermost")
    return tuple(_decide(schedule, _tilings(loop.extent, parts, max_innermost), name, decision))


@instruction
def sample_compute_location(
    schedule: Schedule, stage: StageLike, *, name: str | None = None, decision: int | None = None
) -> Location:
    """A legal place for a stage, to hand to compute_at: "root", "inlined" or a loop around its readers."""
    moved, stages = computed(schedule, stage, "place"), schedule._stages
    places: list[Location] = ["root"]
    if moved.tensor not in schedule.workload.outputs:
        if not (moved.op.reduction or gathers_of(schedule, moved) or moved.layout != Layout()):
            places.append("inlined")
        for reader in Uses.among(stages).readers(moved.tensor)[:1]:
            places += enclosing_loops(stages)[reader] + stages[reader].loops

    def is_legal(place: Location) -> bool:
        try:
            check_location(replace(moved, location=place))
            enclosing_loops({**stages, moved.tensor: replace(moved, location=place)})
        except ScheduleError:
            return False
        return True

    places = [place for place in places if is_legal(place)]
    return places[_decide(schedule, range(len(places)), name, decision)]


def _decide(
    schedule: Schedule, options: Sequence[Option], name: str | None, decision: Option | None
) -> Option:
    if name is not None and not isinstance(name, str):
        refuse(f"a decision's name must be text, but is {name!r:.80}.")
    if schedule._depth > 1:
        refuse(
            "an instruction cannot sample, since its decisions would not be recorded.", "Pass the value in."
        )
    if len(options) > limits.OPTIONS:
        refuse(f"a decision may have at most {limits.OPTIONS} options.", "Make it in several smaller steps.")
    if decision is None:
        decision = schedule._choose(name or len(schedule._decisions), options)
    if decision not in options:
        refuse(f"the decision {decision!r:.80} is not among the options, {list(options)!r:.200}.")
    schedule._decisions.append(options[options.index(decision)])
    return options[options.index(decision)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value))


@functools.lru_cache(maxsize=256)
def _tilings(extent: int, parts: int, max_innermost: int) -> list[tuple[int, ...]]:
    """The perfect tilings, largest inner size first. There can be billions, so it stops past the limit."""
    small = [divisor for divisor in range(1, math.isqrt(extent) + 1) if extent % divisor == 0]
    divisors = sorted({*small, *(extent // divisor for divisor in small)}, reverse=True)

    def factorings(whole: int, count: int, largest: int) -> Iterator[tuple[int, ...]]:
        if count == 1:
            yield (whole,)
            return
        for size in divisors:
            if size <= largest and whole % size == 0:
                yield from ((*outer, size) for outer in factorings(whole // size, count - 1, whole))

    return list(itertools.islice(factorings(extent, parts, max_innermost), limits.OPTIONS + 1))
