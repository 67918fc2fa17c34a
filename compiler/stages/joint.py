"""Joint reductions, which keep several values and so do in one pass what would take two.

Each kind has leaders, which are plain reductions, and followers, whose terms need the leaders' results:

    kind       leaders        followers
    argmax     the maximum    the first position that has it
    moments    count, sum     the sum of squared deviations from the mean
    softmax    the maximum    sums of w * exp(x - maximum)

A partial result's followers are relative to its own leaders. Rebased on common leaders, they combine as plain
reductions too. That makes the whole associative and commutative, so every loop order is legal.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from ...runtime.dtypes import DType
from ..language.expression import Constant, Expression, Load, Operation, rewrite
from ..language.functions import cast, isnan, max_value, maximum, min_value, reinterpret
from ..language.operations import operate, select
from ..language.reductions import Reduction
from ..language.softmax_exp import NonPositiveExp, flushed

#: One result, whole or partial: its leaders, and then its followers.
Values = Sequence[Expression]


class JointKind(ABC):
    #: The kind of reduction of each leader, and of all the followers.
    leaders: tuple[str, ...]
    follower = "sum"

    @abstractmethod
    def rebased(self, values: Values, leaders: Values) -> list[Expression]:
        """The followers of `values`, as a share of a result that has these leaders."""

    def merged(self, a: Values, b: Values) -> list[Expression]:
        """The result of two. No value depends on a later one, so they can be stored last first."""
        leaders = self._merged_leaders(a, b)
        pairs = zip(self.rebased(a, leaders), self.rebased(b, leaders), strict=True)
        return leaders + [operate(self.reduction(len(leaders)).combiner, *pair) for pair in pairs]

    def reduction(self, number: int) -> Reduction:
        return Reduction(self.leaders[number] if number < len(self.leaders) else self.follower, ())

    def _merged_leaders(self, a: Values, b: Values) -> list[Expression]:
        return [operate(self.reduction(each).combiner, a[each], b[each]) for each in range(len(self.leaders))]


class _Position(JointKind):
    follower = "min"

    def __init__(self, extreme: str) -> None:
        self.leaders = (extreme,)

    def rebased(self, values: Values, leaders: Values) -> list[Expression]:
        best, position = values
        return [select((best == leaders[0]) | isnan(best), position, max_value(position.dtype))]


class _Moments(JointKind):
    leaders = ("sum", "sum")

    def rebased(self, values: Values, leaders: Values) -> list[Expression]:
        return [self.squares_about(values, leaders[1] / maximum(leaders[0], 1))]

    @staticmethod
    def squares_about(values: Values, centre: Expression) -> Expression:
        count, total, squares = values
        shift = total / maximum(count, 1) - centre
        return squares + count * shift * shift

    def merged(self, a: Values, b: Values) -> list[Expression]:
        """Youngs and Cramer's update. It takes one division, and unlike Welford's it keeps the plain sum."""
        count, total = self._merged_leaders(a, b)
        gap = a[1] * b[0] - b[1] * a[0]
        return [count, total, a[2] + (b[2] + gap / maximum(a[0] * b[0] * count, 1) * gap)]


class _Softmax(JointKind):
    leaders = ("max",)

    def rebased(self, values: Values, leaders: Values) -> list[Expression]:
        scale = decay(values[0], leaders[0])
        return [total * scale for total in values[1:]]

    def merged(self, a: Values, b: Values) -> list[Expression]:
        """Only the side with the lower maximum shrinks, so one exponential serves."""
        (peak,), rises = self._merged_leaders(a, b), a[0] < b[0]
        scale = decay(select(rises, a[0], b[0]), peak)
        first, second = select(rises, scale, 1), select(rises, 1, scale)
        return [peak, *(x * first + y * second for x, y in zip(a[1:], b[1:], strict=True))]


class Decay(NonPositiveExp):
    """The exp in `decay`. The checker allows it a few more roundoffs, which a GPU's own instruction needs."""


def decay(x: Expression, peak: Expression) -> Expression:
    """exp(x - peak), for an x up to the peak. It is 0 where both are -inf, or it would be subnormal."""
    return Decay("exp", (flushed(x - maximum(peak, min_value(peak.dtype))),), x.dtype)


MOMENTS = _Moments()
KINDS: dict[str, JointKind] = {
    "argmax": _Position("max"),
    "argmin": _Position("min"),
    "moments": MOMENTS,
    "softmax": _Softmax(),
}


class Joint(Operation):
    """The whole body of a joint reduction: the values of one term. Its name is its kind's.

    The stage's last dimension holds the values, and has a loop of one iteration, which computes them all. The
    last operand is a condition on indices. Where it fails, the term changes nothing, and so may be skipped.
    """

    @staticmethod
    def of(kind: str, values: Values, matters: Expression | None = None) -> Joint:
        dtypes = {value.dtype for value in values}
        stored = values[0].dtype if len(dtypes) == 1 else DType(f"uint{max(each.bits for each in dtypes)}")
        return Joint(kind, (*values, Constant(True, DType.BOOL) if matters is None else matters), stored)

    @property
    def kind(self) -> JointKind:
        return KINDS[self.name]

    @property
    def values(self) -> tuple[Expression, ...]:
        return self.operands[:-1]

    @property
    def matters(self) -> Expression:
        return self.operands[-1]

    def identity(self, number: int) -> Expression:
        return self.kind.reduction(number).identity(self.values[number].dtype)

    def packed(self, value: Expression) -> Expression:
        """A value as the stage stores it. Values of different dtypes are kept as their bits."""
        if value.dtype not in (self.dtype, DType.BOOL):
            value = reinterpret(value, f"uint{value.dtype.bits}")
        return cast(value, self.dtype)

    def unpacked(self, stored: Expression, number: int) -> Expression:
        dtype = self.values[number].dtype
        if dtype in (self.dtype, DType.BOOL):
            return cast(stored, dtype)
        return reinterpret(cast(stored, f"uint{dtype.bits}"), dtype)


class Guarded(Operation):
    """A select around a reduction's term, whose other side is the identity and whose test is one inequality.

    Bounds inference makes a guard of it, so the loop ends early and its loads need no test of their own.
    """

    @property
    def unguarded(self) -> Expression:
        return rewrite(
            self.operands[1],
            lambda node: replace(node, conditional=False) if isinstance(node, Load) else node,
        )
