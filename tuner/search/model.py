"""Learning from measurements where the estimate is wrong, with a Gaussian process over the decisions.

Unlike boosted trees, it says something useful after ten trials, and it knows which points it is unsure of.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from .points import Point

Array = NDArray[np.floating]

#: The most points to learn from at once. Past 100, OpenBLAS would wake threads on the measured cores.
MOST_POINTS = 96
# The errors of two points are still alike when this many of their decisions differ.
_REACH = 7.0
# What a change of the estimate by a factor of e counts as, in decisions.
_ESTIMATE_DISTANCE = 2.0
# How much slower than this a point is says nothing about the good ones. Failures count as this too.
_SLOWEST = 3.0
# The least standard deviation of the estimate's logarithmic error, and the noise's share of its variance.
_LEAST_ERROR, _NOISE = 0.1, 0.01
_ABSENT, _FIRST_LABEL = -1, 64


class TimeModel:
    #: The power of the estimate that times are expected to follow, before anything is learnt.
    trust = 0.25
    #: How many standard deviations of the benefit of the doubt a point gets.
    optimism = 1.5

    def __init__(self) -> None:
        self._columns: dict[object, int] = {}
        self._labels: dict[object, int] = {}
        self._places: WeakKeyDictionary[Point, Array] = WeakKeyDictionary()

    def hopes(
        self, candidates: Sequence[Point], times: Mapping[Point, float], pending: Sequence[Point]
    ) -> Array:
        """The logarithm of the time that each candidate might reach.

        `pending` points are being measured, so there is less to learn from their likes.
        """
        known, count = [*times, *pending], len(times)
        seconds = np.array(list(times.values()))
        errors = np.log(np.minimum(seconds, _SLOWEST * seconds.min())) - self.trust * _estimates(list(times))
        likeness = self._likeness([*known, *candidates], len(known))
        among, towards = likeness[: len(known)] + _NOISE * np.eye(len(known)), likeness[len(known) :]
        weights = np.linalg.solve(among[:count, :count], errors - errors.mean())
        # einsum multiplies without OpenBLAS.
        learnt = errors.mean() + np.einsum("ck,k->c", towards[:, :count], weights)
        explained = (np.einsum("ck,kl->cl", towards, np.linalg.inv(among)) * towards).sum(axis=1)
        doubt = max(errors.std(), _LEAST_ERROR) * np.sqrt(np.maximum(1 - explained, 0))
        return np.asarray(self.trust * _estimates(candidates) + learnt - self.optimism * doubt)

    def _likeness(self, points: Sequence[Point], count: int) -> Array:
        """The covariance of each point with each of the first few."""
        estimates = _estimates(points)
        distance = (_ESTIMATE_DISTANCE * np.abs(estimates[:, None] - estimates[:count])).astype(np.float32)
        for column in self.table(points).T:
            if column.min() < column.max():
                distance += np.minimum(np.abs(column[:, None] - column[:count]), 1)
                if (absent := column == _ABSENT).any():
                    # A decision that only one point has follows from another, which is already counted.
                    distance -= np.float32(0.5) * (absent[:, None] != absent[:count])
        return np.asarray(np.exp(-distance / _REACH), np.float64)

    def table(self, points: Sequence[Point]) -> Array:
        """A row for each point. Sizes that are four times apart, and any two labels, differ by 1 or more."""
        places = [self._place(point) for point in points]
        table = np.full((len(points), len(self._columns)), _ABSENT, np.float32)
        for row, place in zip(table, places, strict=True):
            row[: len(place)] = place
        return table

    def _place(self, point: Point) -> Array:
        if (place := self._places.get(point)) is None:
            values = {
                self._columns.setdefault((key, position), len(self._columns)): self._value(part)
                for key, choice in point.decisions.items()
                for position, part in enumerate(choice if _is_sizes(choice) else [choice])
            }
            place = np.array([values.get(column, _ABSENT) for column in range(len(self._columns))])
            self._places[point] = place
        return place

    def _value(self, choice: Any) -> float:
        if _is_size(choice):
            return math.log2(1 + choice) / 2
        return self._labels.setdefault(choice, _FIRST_LABEL + len(self._labels))


def _is_size(choice: Any) -> bool:
    return type(choice) is int and choice >= 0


def _is_sizes(choice: Any) -> bool:
    return type(choice) is tuple and all(map(_is_size, choice))


def _estimates(points: Sequence[Point]) -> Array:
    return np.log([point.estimate.cycles for point in points])
