"""Double-double arithmetic: a number held as the sum of two float64, which doubles its precision."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from .number import Number, has_fused_multiply_add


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

    @staticmethod
    def product(a: Number, b: Number) -> Pair:
        """Exact with a fused multiply-add. Without one, Dekker's halves come within 2**-100 of that."""
        high = a * b
        if has_fused_multiply_add(a.writer.target):
            return Pair(high, a.multiply_add(b, -high))
        (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
        return Pair(high, a_high * b_high - high + a_high * b_low + a_low * b_high + a_low * b_low)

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
        leading = Pair.product(self.high, other.high)
        low = self.high.multiply_add(other.low, self.low.multiply_add(other.high, leading.low))
        return Pair(leading.high, low)


def _halves(x: Number) -> tuple[Number, Number]:
    high = (x.bits >> 27 << 27).view(x.dtype)
    return high, x - high


def inverse_series(divisor: int, sign: int, bits: int) -> Fraction:
    """atanh(1 / divisor) if the sign is 1, and atan(1 / divisor) if it is -1, to nearly so many bits."""
    total, power, order = 0, (1 << bits) // divisor, 0
    while power:
        total += sign**order * (power // (2 * order + 1))
        power, order = power // divisor**2, order + 1
    return Fraction(total, 1 << bits)
