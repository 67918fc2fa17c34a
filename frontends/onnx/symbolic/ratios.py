"""A fraction whose numerator is a size, as in `floor(height / 2)`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from ....compiler.language.linear import Extent
from ....compiler.language.reshaping import exact_quotient
from ....compiler.language.sizes import factors_of


@dataclass(frozen=True)
class Ratio:
    """In lowest terms, if `of` made it. Arithmetic whose result is no such fraction raises ValueError."""

    numerator: Extent
    denominator: int = 1

    @staticmethod
    def of(numerator: Extent | Fraction, denominator: int = 1) -> Ratio:
        if isinstance(numerator, Fraction):
            return Ratio.of(numerator.numerator, numerator.denominator * denominator)
        unit = math.gcd(factors_of(numerator)[0], denominator)
        return Ratio(numerator // unit, denominator // unit)

    def __add__(self, other: Ratio) -> Ratio:
        total = self.numerator * other.denominator + other.numerator * self.denominator
        return Ratio.of(total, self.denominator * other.denominator)

    def __neg__(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio.of(self.numerator * other.numerator, self.denominator * other.denominator)

    def __truediv__(self, other: Ratio) -> Ratio:
        number, factors = factors_of(other.numerator)
        if not number or (left := exact_quotient(self.numerator, math.prod(factors))) is None:
            raise ValueError(f"{other.numerator} does not divide {self.numerator}")
        return Ratio.of(left * other.denominator * (1 if number > 0 else -1), self.denominator * abs(number))

    def __floordiv__(self, other: Ratio) -> Ratio:
        return (self / other).floor()

    def __mod__(self, other: Ratio) -> Ratio:
        return self - self // other * other

    def floor(self) -> Ratio:
        return Ratio(self.numerator // self.denominator)

    def ceil(self) -> Ratio:
        return Ratio((self.numerator + self.denominator - 1) // self.denominator)
