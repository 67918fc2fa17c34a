"""Double-double arithmetic: a number held as the sum of two float64, which doubles its precision."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from .....llvm.maths.number import Number


@dataclass(frozen=True)
class Pair:
    high: Number
    low: Number

    @staticmethod
    def of(number: Number) -> Pair:
        return Pair(number, number.like(0))

    @staticmethod
    def sum(a: Number, b: Number) -> Pair:
        """Knuth's two-sum, which is exact whichever of the two is larger."""
        total = a + b
        part = total - a
        return Pair(total, (a - (total - part)) + (b - part))

    @property
    def rounded(self) -> Number:
        return self.high + self.low

    def like(self, other: Pair | Fraction) -> Pair:
        if isinstance(other, Pair):
            return other
        high = float(other)
        return Pair(self.high.like(high), self.high.like(float(other - Fraction(high))))

    def __add__(self, other: Pair) -> Pair:
        leading = Pair.sum(self.high, other.high)
        return Pair.sum(leading.high, leading.low + (self.low + other.low))

    def __mul__(self, factor: Pair | Fraction) -> Pair:
        other = self.like(factor)
        high = self.high * other.high
        error = fused(self.high, other.high, -high)
        return Pair(high, fused(self.high, other.low, fused(self.low, other.high, error)))


def fused(a: Number, b: Number | float, c: Number) -> Number:
    """`a * b + c` with one rounding, even where the simulating processor has no instruction for it."""
    return a.intrinsic("fma", a.like(b), c)


def inverse_series(divisor: int, sign: int, bits: int) -> Fraction:
    """atanh(1 / divisor) if the sign is 1, and atan(1 / divisor) if it is -1, to nearly so many bits."""
    total, power, order = 0, (1 << bits) // divisor, 0
    while power:
        total += sign**order * (power // (2 * order + 1))
        power, order = power // divisor**2, order + 1
    return Fraction(total, 1 << bits)
