"""The learned cost model: a Gaussian process over the decisions, fitted to the estimate's residuals.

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
# The length scale of the exponential covariance function, in decisions that differ.
_LENGTH_SCALE = 7.0
# The distance, in decisions, between two points whose estimates differ by a factor of e.
_ESTIMATE_DISTANCE = 2.0
# Times and failures are clipped to this multiple of the best, so that outliers do not dominate the fit.
_SLOWEST = 3.0
# The least standard deviation of the residuals, and the noise's share of their variance.
_LEAST_DEVIATION, _NOISE = 0.1, 0.01
# The feature of a decision that a point lacks, and of the first categorical option.
_ABSENT, _FIRST_LABEL = -1, 64


class TimeModel:
    #: The prior mean of log(time) is this times log(estimate), plus a constant.
    prior_slope = 0.25
    #: The lower confidence bound is the mean less this many standard deviations. A larger one explores more.
    kappa = 1.5

    def __init__(self) -> None:
        self._columns: dict[object, int] = {}
        self._labels: dict[object, int] = {}
        self._rows: WeakKeyDictionary[Point, Array] = WeakKeyDictionary()

    def lower_confidence_bounds(
        self, candidates: Sequence[Point], times: Mapping[Point, float], pending: Sequence[Point]
    ) -> Array:
        """The lower confidence bound of each candidate's log(time).

        `pending` points are being measured. They reduce the variance near them, which spreads a batch out.
        """
        known, count = [*times, *pending], len(times)
        seconds = np.array(list(times.values()))
        clipped = np.minimum(seconds, _SLOWEST * seconds.min())
        residuals = np.log(clipped) - self.prior_slope * _estimates(list(times))
        covariance = self._covariance([*known, *candidates], len(known))
        among, towards = covariance[: len(known)] + _NOISE * np.eye(len(known)), covariance[len(known) :]
        weights = np.linalg.solve(among[:count, :count], residuals - residuals.mean())
        # einsum multiplies without OpenBLAS.
        learnt = residuals.mean() + np.einsum("ck,k->c", towards[:, :count], weights)
        explained = (np.einsum("ck,kl->cl", towards, np.linalg.inv(among)) * towards).sum(axis=1)
        deviation = max(residuals.std(), _LEAST_DEVIATION) * np.sqrt(np.maximum(1 - explained, 0))
        return np.asarray(self.prior_slope * _estimates(candidates) + learnt - self.kappa * deviation)

    def _covariance(self, points: Sequence[Point], count: int) -> Array:
        """The covariance of each point with each of the first few."""
        estimates = _estimates(points)
        distance = (_ESTIMATE_DISTANCE * np.abs(estimates[:, None] - estimates[:count])).astype(np.float32)
        for column in self.features(points).T:
            if column.min() < column.max():
                distance += np.minimum(np.abs(column[:, None] - column[:count]), 1)
                if (absent := column == _ABSENT).any():
                    # A decision that only one point has follows from another, which is already counted.
                    distance -= np.float32(0.5) * (absent[:, None] != absent[:count])
        return np.asarray(np.exp(-distance / _LENGTH_SCALE), np.float64)

    def features(self, points: Sequence[Point]) -> Array:
        """A row for each point. Sizes four times apart, and any two categories, differ by 1 or more."""
        encoded = [self._row(point) for point in points]
        table = np.full((len(points), len(self._columns)), _ABSENT, np.float32)
        for row, own in zip(table, encoded, strict=True):
            row[: len(own)] = own
        return table

    def _row(self, point: Point) -> Array:
        if (row := self._rows.get(point)) is None:
            values = {
                self._columns.setdefault((key, position), len(self._columns)): self._value(part)
                for key, choice in point.decisions.items()
                for position, part in enumerate(choice if _is_sizes(choice) else [choice])
            }
            row = np.array([values.get(column, _ABSENT) for column in range(len(self._columns))])
            self._rows[point] = row
        return row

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
