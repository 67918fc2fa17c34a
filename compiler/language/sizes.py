"""Sizes that are known only when a kernel is called.

A size has a fixed capacity. Loops and scratch buffers are laid out for that, and the size itself appears only
in conditions, such as `n - 1 - i >= 0`. So to the rest of the compiler it is one more tail.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .checks import checked_integer, checked_text
from .expression import Constant, Expression, Index, NonNegative, Operation
from .linear import Division, Extent, Linear, SizeProduct, SizeVariable, Variable
from .operations import index

_unnamed = itertools.count(1)


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = getattr(Expression, name)(*operands)
        return extent_of(result.form) if _is_of_sizes(result) else result

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Size(Index):
    """A whole number that each call chooses: what `kf.size` returns, or arithmetic on such numbers.

    To Python, two sizes are equal if they are written alike, so shapes compare as tuples do. Inside a stage,
    the same comparison tests their values.
    """

    __add__, __radd__ = _arithmetic("__add__"), _arithmetic("__radd__")
    __sub__, __rsub__ = _arithmetic("__sub__"), _arithmetic("__rsub__")
    __floordiv__, __mod__ = _arithmetic("__floordiv__"), _arithmetic("__mod__")
    __neg__, __rmul__ = _arithmetic("__neg__"), _arithmetic("__rmul__")

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Size):
            return extent_of(_product([self.form, other.form]))
        return _arithmetic("__mul__")(self, other)

    def __pow__(self, other: Any) -> Any:
        if type(other) is int and 1 <= other <= limits.RANK:
            return extent_of(_product([self.form] * other))
        return Expression.__pow__(self, other)

    def __eq__(self, other: object) -> Any:
        return self._compared(Expression.__eq__, other, alike=False)

    def __ne__(self, other: object) -> Any:
        return self._compared(Expression.__ne__, other, alike=True)

    def __hash__(self) -> int:
        return hash(self.form)

    def _compared(self, compare: Callable[..., Any], other: object, *, alike: bool) -> Any:
        if not isinstance(other, Size | Integral):
            return compare(self, other) if isinstance(other, Expression | float) else NotImplemented
        match test := compare(self, other):
            case NonNegative():
                return _Bound(test.form, alike)
            case Operation():
                return _Bounds(test.name, test.operands, test.dtype)
        return test

    @property
    def name(self) -> str:
        return repr(self.form)

    @property
    def least(self) -> int:
        return self.form.low

    @property
    def most(self) -> int:
        return self.form.high

    @cached_property
    def usual(self) -> int:
        return value_at(self.form, {})

    @property
    def is_named(self) -> bool:
        """False if `kf.size` made up the name."""
        return all(variable.is_named for variable in sizes_in(self.form))


# What `==` and `!=` give for sizes that are not written alike. For those that are, they give a constant.
@dataclass(frozen=True, eq=False, repr=False)
class _Bound(NonNegative):
    outcome: bool

    def __bool__(self) -> bool:
        return self.outcome


class _Bounds(Operation):
    def __bool__(self) -> bool:
        return self.name == "or"


def size(name: str | None = None, *, most: int, usual: int | None = None, least: int = 0) -> Size:
    """An extent or a number from `least` to `most`, which each call reads from the shapes of its arrays.

    Schedules are chosen for the `usual` value, by default `most`. Sizes that agree in their name and these
    three numbers are one size.
    """
    text = f"size{next(_unnamed)}" if name is None else checked_text(name, "a size's name")
    most, least = (checked_integer(bound, f"each bound of size {text}") for bound in (most, least))
    usual = most if usual is None else checked_integer(usual, f"the usual value of size {text}")
    if not 0 <= least <= usual <= most or usual < 1:
        cause = f"size {text} has least={least}, usual={usual} and most={most}."
        raise DefinitionError(explain(cause, "It needs 0 <= least <= usual <= most, and usual >= 1."))
    return Size(SizeVariable.of(text, least, most, usual, is_named=name is not None).form)


def is_sized(*extents: Extent) -> bool:
    return any(isinstance(extent, Size) for extent in extents)


def capacity(extent: Extent) -> int:
    """The most that an extent can be."""
    return extent.most if isinstance(extent, Size) else extent


def usual(extent: Extent) -> int:
    return max(0, extent.usual) if isinstance(extent, Size) else extent


def extent_at(extent: Extent, values: Mapping[str, int]) -> int:
    """An extent in one call. A size that `values` does not name has its usual value."""
    return max(0, value_at(extent.form, values)) if isinstance(extent, Size) else extent


def value_at(form: Linear, values: Mapping[str, int]) -> int:
    named = {variable: values.get(variable.name, variable.usual) for variable in sizes_in(form)}
    return with_sizes(form, {variable: Linear.of(value) for variable, value in named.items()}).constant


def with_sizes(form: Linear, values: Mapping[Any, Linear]) -> Linear:
    """`form.substitute(values)`, which also reaches the sizes inside a product."""
    products: dict[Variable, Linear] = {
        variable: _product(with_sizes(factor, values) for factor in variable.factors)
        for variable in form.variables
        if isinstance(variable, SizeProduct)
    }
    return form.substitute({**values, **products} if products else values)


def extent_form(extent: Extent) -> Linear:
    return extent.form if isinstance(extent, Size) else Linear.of(extent)


def extent_of(form: Linear) -> Extent:
    """The extent whose value is a form of sizes."""
    return Size(form, index(form).dtype) if form.terms else form.constant


def factors_of(extent: Extent) -> tuple[int, tuple[Size, ...]]:
    """An extent as a number times sizes that are not themselves products."""
    number, factors = _factors(extent_form(extent))
    return number, tuple(Size(factor, index(factor).dtype) for factor in factors)


def sizes_in(*forms: Linear) -> tuple[SizeVariable, ...]:
    """The sizes from `kf.size` that the forms use, form by form."""
    found: dict[SizeVariable, None] = {}
    for form in forms:
        for variable in sorted(filter(is_size, form.variables), key=_order):
            if isinstance(variable, SizeProduct):
                found |= dict.fromkeys(sizes_in(*variable.factors))
            elif isinstance(variable, SizeVariable):
                found[variable] = None
    return tuple(found)


def is_size(variable: Variable) -> bool:
    """Whether a variable keeps one value throughout a call."""
    return isinstance(variable, SizeVariable | SizeProduct)


def size_variables(form: Linear) -> frozenset[Variable]:
    return frozenset(filter(is_size, form.variables))


def checked_extent(given: Any, what: str) -> Extent:
    """An integer or a size, within the limit. It may be negative."""
    if _is_of_sizes(given):
        given = extent_of(given.form)
    if isinstance(given, Size):
        if max(given.most, -given.least) > limits.EXTENT:
            raise DefinitionError(explain(f"{what} can pass the limit of {limits.EXTENT}."))
        return given
    if isinstance(given, Expression) and not isinstance(given, Constant):
        cause = f"{what} must be an integer or a size, but is {given!r:.80}."
        remedy = "An extent may add, subtract and multiply sizes, and take // or % of one by a number."
        raise DefinitionError(explain(cause, remedy))
    return checked_integer(given, what)


def _is_of_sizes(value: Any) -> bool:
    return isinstance(value, Index) and all(map(is_size, value.form.variables))


def _order(variable: Variable) -> tuple[int, int, int, str]:
    # The name comes last, so that renaming changes an order only among sizes that are otherwise alike.
    return variable.high, variable.low, getattr(variable, "usual", 0), variable.name


def _product(forms: Iterable[Linear]) -> Linear:
    number, factors = 1, list[Linear]()
    for own_number, own_factors in map(_factors, forms):
        number *= own_number
        factors += own_factors
    if len(factors) < 2:
        return factors[0] * number if factors else Linear.of(number)
    if len(factors) > limits.RANK:
        raise limits.LimitError(explain(f"a product has more than {limits.RANK} sizes as its factors."))
    factors.sort(key=lambda factor: (factor.high, factor.low, sorted(map(_atom_key, factor.terms))))
    return SizeProduct.of(tuple(factors)).form * number


def _atom_key(atom: Variable | Division) -> str:
    return repr(Linear({atom: 1}))


def _factors(form: Linear) -> tuple[int, tuple[Linear, ...]]:
    if not form.terms:
        return form.constant, ()
    number = math.gcd(form.step, form.constant)
    rest = form // number
    atom = next(iter(rest.terms))
    return number, atom.factors if isinstance(atom, SizeProduct) and rest == atom.form else (rest,)
