"""Coordinate descent on the estimate. Nothing is built or measured."""

from collections import defaultdict

from .points import Decisions, Key, Point, Points

# The budget of one descent, in stages estimated. An estimate also costs about three stages' worth of set-up.
_BUDGET, _SET_UP = 250, 3


def starting_points(points: Points, origin: Point) -> list[Point]:
    """The origin, and each change of one major decision, the most promising first."""
    starts = [origin]
    for key, option in origin.moves():
        if key in points.major:
            starts += filter(None, [points.at({**origin.overrides, key: option})])
    return sorted(starts, key=lambda point: point.estimate.cycles)


def descend(points: Points, point: Point, budget: int | None = None) -> Point:
    """Change one decision at a time, `budget` times at most. Every decision's earlier options go first."""
    budget = _BUDGET // (points.stages + _SET_UP) if budget is None else budget
    ranks: dict[Key, int] = defaultdict(int)
    while budget:
        fixed = points.major | points.unestimated
        open_keys = [
            key for key, options in point.options.items() if ranks[key] < len(options) and key not in fixed
        ]
        if not open_keys:
            break
        key = min(open_keys, key=ranks.__getitem__)
        option = point.options[key][ranks[key]]
        ranks[key] += 1
        if option != point.decisions[key]:
            budget -= 1
            point = better(points, point, {**point.overrides, key: option})
    # Drop any override that later ones have made harmful.
    for moved in [key for key in point.overrides if key not in points.major]:
        point = better(points, point, {key: each for key, each in point.overrides.items() if key != moved})
    return point


def better(points: Points, point: Point, overrides: Decisions) -> Point:
    """The point with these overrides if the estimate prefers it, and otherwise the given one."""
    other = points.at(overrides)
    return other if other and other.estimate.cycles < point.estimate.cycles * 0.999 else point
