"""The three matrices of Winograd's minimal filtering F(m, 3), and their products written out as sums.

F(m, 3) gets m outputs of a 3-tap filter from m + 2 multiplications. It evaluates the input and the filter as
polynomials at m + 2 points, one of them infinity, multiplies the values, and interpolates (Toom-Cook).
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from numpy.polynomial.polynomial import polyfromroots

from ..language.expression import Expression
from ..language.functions import if_then_else

TAPS = 3
# Opposite points share their partial sums, and powers of two multiply exactly.
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)

Matrix = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Transforms:
    """`outputs = of_products @ ((of_input @ inputs) * (of_filter @ taps))`."""

    of_input: Matrix
    of_filter: Matrix
    of_products: Matrix

    @staticmethod
    def for_tile(outputs: int) -> "Transforms":
        points = _POINTS[: outputs + TAPS - 2]
        others = {point: [each for each in points if each != point] for point in points}
        divisors = {point: math.prod(point - each for each in others[point]) for point in points}
        return Transforms(
            [*([*polyfromroots(others[point]), 0] for point in points), list(polyfromroots(points))],
            [*([point**tap / divisors[point] for tap in range(TAPS)] for point in points), [0, 0, 1]],
            [[*(point**power for point in points), power == outputs - 1] for power in range(outputs)],
        )

    def doubled(self) -> "Transforms":
        """With twice the filter's matrix. For tiles of 2, every coefficient is then a whole number."""
        return replace(self, of_filter=[[2 * each for each in row] for row in self.of_filter])


def transformed(matrix: Matrix, row: Expression, element: Callable[[int], Expression]) -> Expression:
    """One element of `matrix @ elements`. Where the loop over `row` is unrolled, the choice folds away."""
    elements = [element(column) for column in range(len(matrix[0]))]
    value = _combination(matrix[-1], elements)
    for number in reversed(range(len(matrix) - 1)):
        value = if_then_else(row <= number, _combination(matrix[number], elements), value)
    return value


def _combination(coefficients: Sequence[float], elements: Sequence[Expression]) -> Expression:
    """Elements whose coefficients differ only in sign are added first, and then scaled once."""
    alike: dict[float, list[tuple[bool, Expression]]] = defaultdict(list)
    for coefficient, element in zip(coefficients, elements, strict=True):
        if coefficient:
            alike[float(abs(coefficient))].append((coefficient > 0, element))
    parts = []
    for magnitude, terms in alike.items():
        is_positive, total = functools.reduce(_signed_sum, terms)
        factor = magnitude if total.dtype.is_float else int(magnitude)
        parts.append((is_positive, total if factor == 1 else total * factor))
    is_positive, total = functools.reduce(_signed_sum, sorted(parts, key=lambda part: not part[0]))
    return total if is_positive else -total


def _signed_sum(first: tuple[bool, Expression], second: tuple[bool, Expression]) -> tuple[bool, Expression]:
    """The sum takes the first term's sign, so a row and its negation are the same expression."""
    return first[0], (operator.add if first[0] == second[0] else operator.sub)(first[1], second[1])
