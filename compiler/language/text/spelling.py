"""One node as Python. Each way to write it is tried, and the first that gives the node back is taken.

The language folds constants, widens arithmetic on indices and converts Python's numbers, so the obvious text
may define another node, and so change the workload's hash. Trying it is surer than predicting that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ....runtime.dtypes import DType
from ....runtime.errors import DefinitionError
from ..expression import Constant, Expression, Index, NonNegative, Operation
from ..linear import Atom, Division, Linear, SizeProduct, Variable
from ..operations import index
from ..printing import ATOM, COMPARISON, INFIX, PREFIX, UNARY
from ..sizes import extent_of, is_size
from . import vocabulary
from .vocabulary import FUNCTIONS

_SUM, _PRODUCT = INFIX["add"][1], INFIX["multiply"][1]
_FUNCTION_NAMES = {"select": "if_then_else", "nearbyint": "round"}


@dataclass(frozen=True, eq=False)
class Spelling:
    text: str
    precedence: int
    #: What reading the text gives: a Python number or an expression.
    value: Any

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


#: The ways to write one node, the most readable first.
Spellings = list[Spelling]
#: The text for each variable: a name, or an expression in parentheses.
Scope = Mapping[Variable, str]


def call_text(function: str, *arguments: str) -> str:
    return f"kf.{function}({', '.join(arguments)})"


def call(function: str, *operands: Spelling) -> Spelling:
    value = FUNCTIONS[function](*(operand.value for operand in operands))
    return Spelling(call_text(function, *(operand.text for operand in operands)), ATOM, value)


def literal(value: Any) -> Spelling:
    if isinstance(value, str):
        return Spelling(quoted(value), ATOM, value)
    text = repr(value) if math.isfinite(value) else "-" * (value < 0) + f"math.{abs(value)}"
    return Spelling(text, UNARY if text.startswith("-") else ATOM, value)


def quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def shortest(value: Any, dtype: DType) -> Any:
    """The number with the fewest digits that is this one in its dtype."""
    if not dtype.is_float:
        return bool(value) if dtype is DType.BOOL else int(value)
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 17))
    return next((each for each in candidates if FUNCTIONS["cast"](each, dtype).value == value), float(value))


def form_text(form: Linear, scope: Scope) -> tuple[str, int]:
    """The text, and its precedence."""
    text, precedence = "", ATOM
    for atom, coefficient in form.terms.items():
        term, own = _atom_text(atom, scope)
        if not text and coefficient < 0:
            term, own = f"-{term}" if own == ATOM else f"-({term})", UNARY
        if abs(coefficient) != 1:
            term, own = f"{term} * {abs(coefficient)}", _PRODUCT
        text, precedence = (f"{text} {'+-'[coefficient < 0]} {term}", _SUM) if text else (term, own)
    if not text:
        return str(form.constant), UNARY
    return (
        (f"{text} {'+-'[form.constant < 0]} {abs(form.constant)}", _SUM)
        if form.constant
        else (text, precedence)
    )


def _atom_text(atom: Atom, scope: Scope) -> tuple[str, int]:
    def factor(form: Linear) -> str:
        text, precedence = form_text(form, scope)
        return text if precedence == ATOM else f"({text})"

    if isinstance(atom, Division):
        return f"{factor(atom.dividend)} {'%' if atom.remainder else '//'} {atom.divisor}", _PRODUCT
    if isinstance(atom, SizeProduct):
        return " * ".join(map(factor, atom.factors)), _PRODUCT
    return scope[atom], ATOM


def spell_leaf(node: Constant | Index | NonNegative, scope: Scope) -> Spellings:
    dtype = literal(str(node.dtype))
    if isinstance(node, Constant):
        number = literal(shortest(node.value, node.dtype))
        return [number] if node.dtype is DType.BOOL else [number, call("cast", number, dtype)]
    form = node.form
    plain = Spelling(
        *form_text(form, scope), extent_of(form) if all(map(is_size, form.variables)) else index(form)
    )
    if isinstance(node, Index):
        if form.terms and plain.value.dtype is node.dtype:
            # A product of sizes would become a size, and as a plain index it does not.
            return [plain, call("experimental.verbatim", literal("index"), dtype, plain)]
        return [plain] * (not form.terms) + [call("experimental.verbatim", literal("index"), dtype, plain)]
    if not form.low < 0 <= form.high:
        return [call("experimental.verbatim", literal("holds"), dtype, plain)]
    return [Spelling(_condition_text(form, scope), COMPARISON, NonNegative(form))]


def _condition_text(form: Linear, scope: Scope) -> str:
    rising = form.part(lambda atom: form.terms[atom] > 0)
    falling = -form.part(lambda atom: form.terms[atom] < 0)
    if not falling.terms:
        return f"{form_text(rising, scope)[0]} >= {-form.constant}"
    is_strict = not rising.terms or form.constant == -1
    bound = form_text(rising + (form.constant + is_strict), scope)[0]
    return f"{form_text(falling, scope)[0]} {'<' if is_strict else '<='} {bound}"


def spell_operation(node: Operation, operands: Sequence[Spellings]) -> Spellings:
    def exactly(*chosen: Spelling) -> Spelling:
        return call("experimental.verbatim", literal(node.name), literal(str(node.dtype)), *chosen)

    def gives_node(spelling: Spelling) -> bool:
        value = spelling.value
        alike = isinstance(value, Operation) and (value.name, value.dtype) == (node.name, node.dtype)
        return alike and are_same(value.operands, node.operands, operands)

    spelling = first_that(gives_node, [*_ways(node), exactly], operands)
    if spelling.value.span is None:
        return [spelling]
    # An expression of indices widens whatever is made from it, unless a cast has settled its dtype.
    return [spelling, call("cast", spelling, literal(str(node.dtype)))]


def _ways(node: Operation) -> Iterator[Callable[..., Spelling]]:
    name, dtype = node.name, literal(str(node.dtype))
    if len(node.operands) == 2 and node.operands[0] is node.operands[1]:
        if name == "not_equal":
            yield lambda x, _: call("isnan", x)
        if name == "multiply":
            yield lambda x, _: Spelling(f"{x.within(ATOM)} ** 2", UNARY, x.value**2)
    if name in INFIX:
        symbol, precedence = INFIX[name]
        if precedence == COMPARISON and isinstance(node.operands[0], Constant) and "<" in symbol:
            yield lambda a, b: _infix(b, symbol.replace("<", ">"), precedence, a)
        yield lambda a, b: _infix(a, symbol, precedence, b)
    elif name in PREFIX:
        yield lambda x: Spelling(
            PREFIX[name] + x.within(ATOM), UNARY, vocabulary.UNARY[PREFIX[name]](x.value)
        )
    elif name in ("cast", "reinterpret"):
        yield lambda x: call(name, x, dtype)
    else:
        yield lambda *chosen: call(_FUNCTION_NAMES.get(name, name), *chosen)


def _infix(a: Spelling, symbol: str, precedence: int, b: Spelling) -> Spelling:
    text = f"{a.within(precedence + (precedence == COMPARISON))} {symbol} {b.within(precedence + 1)}"
    return Spelling(text, precedence, vocabulary.BINARY[symbol](a.value, b.value))


def first_that(
    is_right: Callable[[Spelling], bool],
    ways: Iterable[Callable[..., Spelling]],
    operands: Sequence[Spellings],
) -> Spelling:
    for way in ways:
        for chosen in _combinations(operands):
            with suppress(DefinitionError, ArithmeticError, TypeError, ValueError):
                if is_right(spelling := way(*chosen)):
                    return spelling
    shown = ", ".join(each[0].text for each in operands)
    raise DefinitionError(f"an operation on {shown:.200} has no text form. Save the workload with to_json.")


def _combinations(operands: Sequence[Spellings]) -> Iterable[Sequence[Spelling]]:
    """The most readable first. Only the first few operands, which are the values, affect each other."""
    return itertools.product(*operands[:3], *([each[0]] for each in operands[3:]))


def are_same(
    made: Sequence[Expression], wanted: Sequence[Expression], spellings: Sequence[Spellings]
) -> bool:
    """Whether each node that was made is the wanted one, as one of its spellings reads."""
    return len(made) == len(wanted) and all(map(_is_same, made, wanted, spellings))


def _is_same(made: Expression, wanted: Expression, spellings: Spellings) -> bool:
    if isinstance(wanted, Constant):
        is_typed = isinstance(made, Constant) and made.dtype is wanted.dtype and not made.weak
        return is_typed and repr(shortest(made.value, made.dtype)) == repr(spellings[0].value)  # type: ignore[attr-defined]
    if isinstance(wanted, Index):
        return isinstance(made, Index) and (made.form, made.dtype) == (wanted.form, wanted.dtype)
    return any(made is spelling.value for spelling in spellings)


def renamed(spellings: Spellings, name: str) -> Spellings:
    """The spellings of a node, once its first has been assigned to a variable."""
    first, *others = spellings
    named = replace(first, text=name, precedence=ATOM)
    return [named, *(replace(each, text=each.text.replace(first.text, name, 1)) for each in others)]
