"""The geometry of a chart of trials against time."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...units import duration

WIDTH, HEIGHT = 720, 280
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 20, 12, HEIGHT - 30
# The vertical axis ends at this multiple of the best time. Slower trials are drawn at its top edge, so that
# they do not squash the fast ones together.
_TALLEST = 8.0
_MOST_DOTS = 1500


@dataclass(frozen=True)
class TrialPoint:
    elapsed: float
    # None for a failure.
    seconds: float | None
    label: str


@dataclass(frozen=True)
class Marker:
    """A dot or a tick, in the SVG's coordinates."""

    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    trials: list[Marker]
    failures: list[Marker]
    # The best time so far, as an SVG path.
    best: str
    x_ticks: list[Marker]
    y_ticks: list[Marker]


def chart(points: Sequence[TrialPoint], line: Sequence[TrialPoint] = ()) -> Chart:
    """At least one of the points must have passed. The time of a call is on a logarithmic axis.

    Without a `line` to follow, the chart's line is the best of the points so far.
    """
    points = sorted(points, key=lambda point: point.elapsed)
    times = [point.seconds for point in (*points, *line) if point.seconds]
    low, high = min(times) / 1.06, min(max(times), _TALLEST * min(times)) * 1.06
    end = max(1e-3, *(point.elapsed for point in (*points, *line))) * 1.02

    def x(elapsed: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * elapsed / end, 1)

    def y(seconds: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * math.log(min(seconds, high) / low) / math.log(high / low), 1)

    improvements: list[Marker] = []
    best = math.inf
    for point in line or points:
        if point.seconds and (line or point.seconds < best):
            best = point.seconds
            improvements.append(Marker(x(point.elapsed), y(best), point.label))
    steps = "".join(f"H{marker.x}V{marker.y}" for marker in improvements[1:])
    drawn = points[:: math.ceil(len(points) / _MOST_DOTS)]
    return Chart(
        trials=[Marker(x(point.elapsed), y(point.seconds), point.label) for point in drawn if point.seconds],
        failures=[Marker(x(point.elapsed), TOP, point.label) for point in drawn if not point.seconds],
        best=f"M{improvements[0].x},{improvements[0].y}{steps}H{RIGHT}",
        x_ticks=[Marker(x(value), BOTTOM, f"{value:g} s") for value in round_values(0, end)],
        y_ticks=[Marker(LEFT, y(value), duration(value)) for value in round_values(low, high)],
    )


def round_values(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 7)
    multiples = (step * multiple for multiple in itertools.count(math.ceil(low / step)))
    return list(itertools.takewhile(lambda value: value <= high, multiples))
