"""Leaving a local optimum.

Some decisions pick a structure: a tile's axes, whether an operand is packed, where a stage is computed. The
best tile and blocks for one structure are poor for another, so changing that decision alone always loses, and
local search never crosses over. An excursion holds such a decision at another option, fits the rest to it by
the estimate, and then gets a local search of its own, for as long as it keeps near the lead.
"""

import math
import random
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

from ..spaces.plan import position_of
from .descent import descend
from .points import Key, Point, Points

Move = tuple[Key, Any]

# After n trials, an excursion goes on only if it is within exp(this / sqrt(n + 1)) of the best time: 42%
# after one trial, and 18% after eight.
_OPTIMISM = 0.5
# A structure is not tried if its defaults are estimated at more than this multiple of the best point.
_HOPELESS = 3.0
# How many points a descent may estimate, and how many neighbours are drawn for one trial.
_BUDGET, _DRAWS = 30, 8


class Excursions:
    def __init__(self, points: Points, generator: random.Random) -> None:
        self._points, self._random = points, generator
        self._trials: Counter[Move] = Counter()

    def candidates(
        self, ranking: Sequence[Point], seconds: Mapping[Point, float], taken: Container[int]
    ) -> list[Point]:
        """New points for the next trial, all of one excursion. `ranking` has the fastest points first."""
        best = ranking[0]
        moves = [move for move in best.moves() if move[0] in self._points.major or _is_structural(move[1])]
        for move in moves:
            if not self._trials[move]:
                self._trials[move] += 1
                if (point := self._set_out(best, move)) and point.estimate.signature not in taken:
                    return [point]
        leaders = {
            move: point for move in moves for point in reversed(ranking) if move in point.decisions.items()
        }

        def lag(move: Move) -> float:
            return math.log(seconds[leaders[move]] / seconds[best]) - _OPTIMISM / math.sqrt(
                self._trials[move] + 1
            )

        if not leaders or lag(move := min(leaders, key=lag)) > 0:
            return []
        self._trials[move] += 1
        return [
            each for each in self._neighbours(leaders[move], move[0]) if each.estimate.signature not in taken
        ]

    def _set_out(self, best: Point, move: Move) -> Point | None:
        key, option = move
        majors = {each: choice for each, choice in best.decisions.items() if each in self._points.major}
        # The other stages of a long workload keep what has been found for them.
        others = {each: choice for each, choice in best.decisions.items() if not _are_near(each, key)}
        start = self._points.at({**others, **majors, key: option})
        if start is None or start.estimate.cycles > _HOPELESS * best.estimate.cycles:
            return None
        return descend(self._points, start, _BUDGET, held={key, *others})

    def _neighbours(self, parent: Point, held: Key) -> list[Point]:
        keys = [key for key in parent.options if key != held and key not in self._points.major]
        changes = {
            (key, self._random.choice(parent.options[key])): None
            for key in self._random.choices(keys, k=_DRAWS if keys else 0)
        }
        return [
            point for key, option in changes if (point := self._points.at({**parent.decisions, key: option}))
        ]


def _is_structural(option: Any) -> bool:
    """A word or a flag, unlike a size."""
    return isinstance(option, str | bool)


def _are_near(first: Key, second: Key) -> bool:
    """Whether two decisions may be about one operator: its padding, its reduction or its epilogue."""
    return abs(position_of(first) - position_of(second)) <= 2
