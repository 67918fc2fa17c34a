"""The nodes that make a stage ordered. Each is the whole body of its stage.

A node's operands hold all that it depends on, so whatever rewrites expressions carries it along. An axis that
is run in reverse is held negated. A scatter and a sort are reductions, whose axes number their terms.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....runtime.dtypes import DType
from ..expression import Expression, Index, Operation
from ..linear import Linear, Variable
from ..reductions import Reduction

#: The kinds of reduction by which a scan or a scatter may combine.
COMBINATIONS = ("sum", "prod", "min", "max")
#: The kind of a scatter that assigns: of several updates of one element, it keeps the last.
LAST = "last"
#: The kind of a sort's reduction.
SORT = "sort"


class Ordered(Operation):
    """Its first operand is the term, or the state."""

    #: The function of the language that makes it.
    function: str

    @property
    def value(self) -> Expression:
        return self.operands[0]

    def text(self, operands: list[str]) -> str:
        return f"{self.name}({operands[0]})"

    def _form(self, number: int) -> Linear:
        operand = self.operands[number]
        assert isinstance(operand, Index)
        return operand.form


class Sequential(Ordered):
    """Its stage is computed in order along one of its own axes, which is the second operand."""

    @property
    def direction(self) -> Linear:
        return self._form(1)

    @property
    def is_reversed(self) -> bool:
        return min(self.direction.terms.values(), default=0) < 0

    def dimension(self, axes: Sequence[Variable]) -> int:
        return next(number for number, axis in enumerate(axes) if axis in self.direction.terms)


class Scan(Sequential):
    """The third operand says whether an element's own term is left out."""

    function = "scan"

    @property
    def reduction(self) -> Reduction:
        return Reduction(self.name.removeprefix("running_"), ())

    @property
    def is_exclusive(self) -> bool:
        return bool(self.operands[2])

    def text(self, operands: list[str]) -> str:
        return f"{self.name}({operands[0]}{', exclusive' * self.is_exclusive})"


class Recur(Sequential):
    """The new state of a recurrence. See recurrences.py."""

    function = "recur"


class Previous(Ordered):
    """The state that a step of a recurrence starts from. The operand is the state before the first."""

    function = "previous"


class Scatter(Ordered):
    """The term of a reduction, which reaches only the element that the other operands index."""

    function = "scatter"

    @property
    def place(self) -> tuple[Expression, ...]:
        return self.operands[1:]

    def text(self, operands: list[str]) -> str:
        return f"scatter({operands[0]}, at=[{', '.join(operands[1:])}])"

    def dimensions(self, axes: Sequence[Variable]) -> list[int]:
        """The scattered dimensions. Along the others, an update stays at the stage's own index."""
        return [
            number
            for number, (position, axis) in enumerate(zip(self.place, axes, strict=True))
            if not (isinstance(position, Index) and position.form == axis.form)
        ]


class Sort(Ordered):
    """The position of the term with some rank. Its operands: term, rank, position, and whether descending."""

    function = "argsort"

    @property
    def rank(self) -> Linear:
        return self._form(1)

    @property
    def position(self) -> Linear:
        return self._form(2)

    @property
    def is_descending(self) -> bool:
        return bool(self.operands[3])

    def text(self, operands: list[str]) -> str:
        return f"argsort({operands[0]}, rank={operands[1]}{', descending' * self.is_descending})"

    def dimensions(self, axes: Sequence[Variable]) -> list[int]:
        """The dimension that counts the ranks, or none if only the first rank is wanted."""
        return [number for number, axis in enumerate(axes) if axis in self.rank.terms]


#: Each node's class and its number of operands, by its name. A scatter has any number.
NODES: dict[str, tuple[type[Ordered], int | None]] = {
    **{f"running_{kind}": (Scan, 3) for kind in COMBINATIONS},
    "recur": (Recur, 2),
    "previous": (Previous, 1),
    "scatter": (Scatter, None),
    "argsort": (Sort, 4),
}


def ordered_node(name: str, operands: Sequence[Expression]) -> Ordered:
    """A node, new or saved. Its operands are judged when its stage is defined."""
    kind, count = NODES[name]
    if count not in (None, len(operands)):
        raise ValueError(f"{name} has {len(operands)} operands")
    return kind(name, tuple(operands), DType.INT64 if kind is Sort else operands[0].dtype)
