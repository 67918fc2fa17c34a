"""The values of the stores that do more than set one element: those of scans, scatters and sorts.

Each is the root of a `Store`'s value, so the passes see all its operands. llvm/effects.py emits them.
"""

from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..language.expression import Expression
from ..language.linear import Variable
from ..language.ordered.keys import sort_key
from ..language.ordered.nodes import Sort
from ..language.reductions import Reduction
from ..language.tensor import Tensor
from .program import Read


@dataclass(frozen=True, eq=False, repr=False)
class Effect(Expression):
    operands: tuple[Expression, ...]
    dtype: DType

    def read(self, number: int) -> Read:
        """An operand that names memory which the effect also writes."""
        operand = self.operands[number]
        assert isinstance(operand, Read)
        return operand


@dataclass(frozen=True, eq=False, repr=False)
class Running(Effect):
    """Combines a term into a total, and stores the new total or else the old. Its operands are those two."""

    reduction: Reduction
    is_exclusive: bool

    def text(self, operands: list[str]) -> str:
        term, total = operands
        return f"running_{self.reduction.kind}({total}, {term}{', exclusive' * self.is_exclusive})"


@dataclass(frozen=True, eq=False, repr=False)
class Scattered(Effect):
    """A term, and a value for each of the `places` in its store's offset. A first value of -1 drops it."""

    places: tuple[Variable, ...]

    def text(self, operands: list[str]) -> str:
        term, *values = operands
        named = (f"{place} = {value}" for place, value in zip(self.places, values, strict=True))
        return f"{term} at {', '.join(named)}" if values else term


@dataclass(frozen=True, eq=False, repr=False)
class Offered(Effect):
    """Adds a key and its position to the entries of a sort, unless the key exceeds the bar.

    Once there are `capacity` entries, they are sorted and only the first `wanted` stay. The bar, which is
    what the store writes, then falls to just below the last of those. The operands are the key, the position,
    the entries and their count.
    """

    wanted: int
    capacity: int

    def text(self, operands: list[str]) -> str:
        return f"keep_least({', '.join(operands)}, wanted={self.wanted})"


@dataclass(frozen=True, eq=False, repr=False)
class Sorted(Effect):
    """Sorts as many of its store's entries as its operand says. Their keys are of its dtype."""

    capacity: int

    def text(self, operands: list[str]) -> str:
        return f"sorted(count={operands[0]})"


def entry_words(key: DType) -> int:
    """The int64s in an entry of a sort: one integer, with a key in its high half and a position below."""
    return key.bits // 32


def sort_capacity(stage: Tensor) -> int:
    """How many entries a sort holds: a power of two, with enough room that it is seldom full."""
    assert isinstance(stage.body, Sort)
    wanted, terms = stage.body.rank.high + 1, stage.reduce_axes[0].high + 1
    return 1 << (min(terms, max(2 * wanted, 16)) - 1).bit_length()


def sort_bytes(stage: Tensor) -> int:
    """The memory in which one row is sorted: twice the entries, their count and the bar."""
    assert isinstance(stage.body, Sort)
    return 8 * (2 * sort_capacity(stage) * entry_words(sort_key(stage.body).dtype) + 2)
