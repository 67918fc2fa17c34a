"""Index arithmetic: quasi-affine forms, linear in variables and in their `//` and `%` by constants.

A form is normalised as it is built and knows its own range, so strides, footprints and alignment are
look-ups rather than proofs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from .. import limits
from ..diagnostics import explain

#: An integer, or a `sizes.Size`. A size takes the same arithmetic, so code is type-checked as for an integer.
Extent: TypeAlias = int | Any


class Variable:
    """Runs from 0 to `extent - 1`. Two variables are the same only if they are one object."""

    __slots__ = ("extent", "high", "name")
    low = 0
    size = 1
    nesting = 0

    def __init__(self, name: str, extent: Extent) -> None:
        self.name, self.extent = name, extent
        self.high: int = getattr(extent, "most", extent) - 1

    @property
    def capacity(self) -> int:
        """The extent, or the most that it can be if it is a size."""
        return self.high + 1

    @property
    def variables(self) -> frozenset[Variable]:
        return frozenset((self,))

    @property
    def form(self) -> Linear:
        return Linear({} if isinstance(self.extent, int) and self.extent < 2 else {self: 1})

    def __repr__(self) -> str:
        return self.name


class SizeVariable(Variable):
    """What `kf.size` declares: a number from `low` to `high` that is fixed throughout a call."""

    _made: ClassVar[WeakValueDictionary[object, SizeVariable]] = WeakValueDictionary()
    usual: int
    is_named: bool

    @classmethod
    def of(cls, name: str, least: int, most: int, usual: int, is_named: bool = True) -> SizeVariable:
        """The one variable that has these properties."""
        new = cls(name, most + 1)
        new.low, new.usual, new.is_named = least, usual, is_named
        return cls._made.setdefault((name, least, most, usual, is_named), new)

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeVariable.of, (self.name, self.low, self.high, self.usual, self.is_named)


class SizeProduct(Variable):
    """The product of some forms of sizes. As a variable of its own, it leaves every form linear."""

    _made: ClassVar[WeakValueDictionary[object, SizeProduct]] = WeakValueDictionary()
    factors: tuple[Linear, ...]

    @classmethod
    def of(cls, factors: tuple[Linear, ...]) -> SizeProduct:
        """The one variable that has these factors."""
        corners = [
            math.prod(ends) for ends in itertools.product(*((each.low, each.high) for each in factors))
        ]
        new = cls(
            " * ".join(f"({text})" if " " in text else text for text in map(repr, factors)), max(corners) + 1
        )
        new.low, new.factors = min(corners), factors
        return cls._made.setdefault(factors, new)

    @property
    def form(self) -> Linear:
        return Linear({self: 1})

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeProduct.of, (self.factors,)


@dataclass(frozen=True)
class Division:
    """The floored quotient, or the remainder, of a form and a positive constant."""

    dividend: Linear
    divisor: int
    remainder: bool

    def __post_init__(self) -> None:
        if self.size > limits.INDEX_TERMS or self.nesting > limits.INDEX_NESTING:
            raise limits.LimitError(
                explain(
                    f"an index has more than {limits.INDEX_TERMS} terms, or nests // and % more than "
                    f"{limits.INDEX_NESTING} deep."
                )
            )

    @property
    def low(self) -> int:
        return 0 if self.remainder else self.dividend.low // self.divisor

    @property
    def high(self) -> int:
        return self.divisor - 1 if self.remainder else self.dividend.high // self.divisor

    @property
    def variables(self) -> frozenset[Variable]:
        return self.dividend.variables

    @cached_property
    def size(self) -> int:
        return 1 + sum(atom.size for atom in self.dividend.terms)

    @cached_property
    def nesting(self) -> int:
        return 1 + max(atom.nesting for atom in self.dividend.terms)

    def of(self, dividend: Any) -> Any:
        """The same division of something else: a form, an integer or an array."""
        return dividend % self.divisor if self.remainder else dividend // self.divisor


Atom = Variable | Division


class Linear:
    """`constant + sum(coefficient * atom)`, immutable, with no zero coefficient."""

    __slots__ = ("_hash", "_variables", "constant", "high", "low", "terms")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        low = high = constant
        for atom, coefficient in terms.items():
            if coefficient > 0:
                low += coefficient * atom.low
                high += coefficient * atom.high
            else:
                low += coefficient * atom.high
                high += coefficient * atom.low
        self.terms, self.constant, self.low, self.high = terms, constant, low, high
        self._hash: int | None = None
        self._variables: frozenset[Variable] | None = None

    @staticmethod
    def of(constant: int) -> Linear:
        return Linear({}, constant)

    @staticmethod
    def combine(parts: Iterable[tuple[Linear, int]], constant: int = 0) -> Linear:
        """The sum of forms, each times its factor."""
        terms: dict[Atom, int] = {}
        divides = False
        for form, factor in parts:
            constant += factor * form.constant
            for atom, coefficient in form.terms.items():
                divides = divides or type(atom) is Division
                if total := terms.get(atom, 0) + factor * coefficient:
                    terms[atom] = total
                else:
                    terms.pop(atom, None)
        total_form = Linear(terms, constant)
        return total_form._rejoined() if divides else total_form

    def _rejoined(self) -> Linear:
        """Turn `x // c * c + x % c` back into `x`, so that fusing contiguous dimensions costs nothing."""
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Division) and atom.remainder:
                quotient = atom.dividend // atom.divisor
                scale = coefficient * atom.divisor
                if all(self.terms.get(part) == scale * factor for part, factor in quotient.terms.items()):
                    rest = self.part(lambda other: other != atom and other not in quotient.terms)  # noqa: B023
                    constant = self.constant - scale * quotient.constant
                    return Linear.combine([(rest, 1), (atom.dividend, coefficient)], constant)
        return self

    @property
    def variables(self) -> frozenset[Variable]:
        if self._variables is None:
            self._variables = frozenset().union(*(atom.variables for atom in self.terms))
        return self._variables

    @property
    def step(self) -> int:
        """Any two values of the form differ by a multiple of this; 0 for a constant."""
        return math.gcd(*self.terms.values())

    def part(self, keep: Callable[[Atom], bool]) -> Linear:
        """The chosen terms, without the constant."""
        return Linear({atom: coefficient for atom, coefficient in self.terms.items() if keep(atom)})

    def stride(self, variable: Variable) -> int | None:
        """How much the form grows with `variable`; None if that is not one number."""
        for atom in self.terms:
            if type(atom) is Division and variable in atom.variables:
                return None
        return self.terms.get(variable, 0)

    def substitute(self, values: Mapping[Variable, Linear]) -> Linear:
        parts = []
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Division):
                value = atom.of(atom.dividend.substitute(values))
            else:
                value = values[atom] if atom in values else Linear({atom: 1})
            if coefficient == 1 and len(self.terms) == 1 and not self.constant:
                return value  # type: ignore[no-any-return]
            parts.append((value, coefficient))
        return Linear.combine(parts, self.constant)

    def evaluate(self, values: Mapping[Variable, Any]) -> Any:
        """The form's value, given an integer or an integer array for each variable."""
        total = self.constant
        for atom, coefficient in self.terms.items():
            value = atom.of(atom.dividend.evaluate(values)) if isinstance(atom, Division) else values[atom]
            total = total + coefficient * value
        return total

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        return Linear.combine([(self, 1), (other, 1)])

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other

    def __neg__(self) -> Linear:
        return self * -1

    def __mul__(self, factor: int) -> Linear:
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items() if factor}
        return Linear(terms, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Linear:
        return self._divide(divisor, remainder=False)

    def __mod__(self, divisor: int) -> Linear:
        return self._divide(divisor, remainder=True)

    def _divide(self, divisor: int, *, remainder: bool) -> Linear:
        whole, rest = self._separate(divisor)
        if rest.low // divisor == rest.high // divisor:
            carry = rest.low // divisor
            return rest - carry * divisor if remainder else whole + carry
        # Where the form is `unit * coarse + fine` with 0 <= fine < unit, only `coarse` needs dividing.
        # That keeps the inner loop of a split out of the division, and so keeps vectors contiguous.
        for unit in sorted({math.gcd(divisor, factor) for factor in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._separate(unit)
            if fine.low >= 0 and fine.high < unit:
                if remainder:
                    return coarse % (divisor // unit) * unit + fine
                return whole + coarse // (divisor // unit)
        atom = Linear({Division(rest, divisor, remainder): 1})
        return atom if remainder else whole + atom

    def _separate(self, unit: int) -> tuple[Linear, Linear]:
        """`(whole, rest)` such that the form is `unit * whole + rest`."""
        whole = {atom: factor // unit for atom, factor in self.terms.items() if factor % unit == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % unit}
        return Linear(whole, self.constant // unit), Linear(rest, self.constant % unit)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Linear, (self.terms, self.constant)

    def __repr__(self) -> str:
        text = ""
        for atom, coefficient in self.terms.items():
            term = _atom_text(atom) + (f" * {abs(coefficient)}" if abs(coefficient) != 1 else "")
            if text:
                text += f" {'+' if coefficient > 0 else '-'} {term}"
            else:
                text = term if coefficient > 0 else f"-{term}" if type(atom) is Variable else f"-({term})"
        if text and self.constant:
            return f"{text} {'+' if self.constant > 0 else '-'} {abs(self.constant)}"
        return text or str(self.constant)


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, Variable):
        return atom.name
    dividend = repr(atom.dividend)
    return (
        f"{f'({dividend})' if ' ' in dividend else dividend} {'%' if atom.remainder else '//'} {atom.divisor}"
    )


def row_major(indices: Iterable[Linear], shape: Iterable[int]) -> Linear:
    """The position of an element in a dense array."""
    parts, stride = [], 1
    for index, extent in reversed(list(zip(indices, shape, strict=True))):
        parts.append((index, stride))
        stride *= extent
    return Linear.combine(reversed(parts))


def within(index: Linear, extent: Extent) -> tuple[Linear, ...]:
    """The guards, each of them `form >= 0`, for `0 <= index < extent`. Those that always hold are omitted."""
    lower = (index,) if index.low < 0 else ()
    if isinstance(extent, int):
        return (*lower, -index + (extent - 1)) if index.high >= extent else lower
    upper = -index + extent.form - 1
    return (*lower, upper) if upper.low < 0 else lower
