"""From text to a workload. The text is parsed, and its syntax tree is interpreted: none of it is run.

It can call only the functions of the language, and has no loops, no imports and no calls of its own
functions. So it reaches nothing outside the workload, and its work is bounded by its length.
"""

from __future__ import annotations

import ast
import inspect
import math
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ....runtime.errors import ArgumentError, DefinitionError, Error, suggest
from ....runtime.text import escaped
from ... import limits
from ...diagnostics import quoting
from ..expression import Expression
from ..tensor import Tensor, compute, placeholder
from ..workload import Workload
from .vocabulary import BINARY, FUNCTIONS, UNARY

_Scope = MutableMapping[str, Any]

_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.USub: "-",
    ast.UAdd: "+",
    ast.Invert: "~",
}
_IMPORTS = {("kernelfarm", "kf"), ("math", None)}
_NUMBERS = {f"math.{name}": getattr(math, name) for name in ("inf", "nan", "pi", "e")}
# These stand only outside functions, so that one stage's definition cannot start another's.
_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "placeholder": placeholder,
    "compute": compute,
    "Workload": Workload,
}
_LARGEST_BITS = 1024


def read_text(text: str | bytes, file: str = "") -> Workload:
    """`file` is the name by which errors refer to the text."""
    if not isinstance(text, str | bytes):
        raise ArgumentError(f"from_text takes text, but got {text!r:.80}. For a file, pass path.read_text().")
    if len(text) > limits.TEXT_BYTES:
        raise limits.LimitError(f"the text is past the limit of {limits.TEXT_BYTES >> 20} MiB.")
    # Python ends lines at fewer characters than `splitlines` does.
    decoded = text if isinstance(text, str) else text.decode(errors="replace")
    return _Reader(decoded.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), file).workload()


class _Function:
    """A lambda or a def, in the form that `kf.compute` calls."""

    def __init__(self, node: ast.Lambda | ast.FunctionDef, call: Callable[[dict[str, Any]], Any]) -> None:
        self._names, self._call = [parameter.arg for parameter in node.args.args], call
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in self._names])

    def __call__(self, *indices: Expression) -> Any:
        return self._call(dict(zip(self._names, indices, strict=True)))

    def __repr__(self) -> str:
        return "a function"


class _Reader:
    def __init__(self, text: str, file: str) -> None:
        self._text, self._file, self._lines = text, file, text.split("\n")
        self._globals: dict[str, Any] = {}
        self._line = self._depth = self._steps = 0

    def workload(self) -> Workload:
        with quoting(self._place):
            self._run(self._parsed().body, self._globals)
        found = list(
            {id(each): each for each in self._globals.values() if isinstance(each, Workload)}.values()
        )
        if len(found) != 1:
            raise DefinitionError(
                f"{self._file or 'the text'} must define one workload, but defines {len(found)}. "
                "End it with a line such as: workload = kf.Workload([x], [y])"
            )
        return found[0]

    def _place(self) -> str:
        line = "".join(self._lines[self._line - 1 : self._line]).strip()
        return escaped(f"{f'{self._file}:' if self._file else 'line '}{self._line}   {line:.200}")

    def _refuse(self, cause: str, remedy: str = "", kind: type[Error] = DefinitionError) -> NoReturn:
        raise kind("\n  ".join(part for part in (escaped(cause), self._place(), remedy) if part)) from None

    def _parsed(self) -> ast.Module:
        if "\0" in self._text:
            self._line = self._text.count("\n", 0, self._text.index("\0")) + 1
            self._refuse("this is not text: it has a null character.")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._text)
        except (SyntaxError, ValueError) as error:
            self._line = getattr(error, "lineno", None) or 1
            self._refuse(f"this is not valid Python: {getattr(error, 'msg', error)}.")
        except (RecursionError, MemoryError):
            self._line = 1 + self._lines.index(max(self._lines, key=len))
            self._refuse("the text is nested too deeply for Python's parser.", kind=limits.LimitError)

    def _run(self, statements: Sequence[ast.stmt], scope: _Scope) -> Any:
        """What a function's statements return."""
        for statement in statements:
            self._line, is_outermost = statement.lineno, scope is self._globals
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    scope[self._bindable(name)] = self._value(value, scope)
                case ast.FunctionDef(name=name, decorator_list=[], returns=None) if is_outermost:
                    scope[self._bindable(name)] = self._function(statement)
                case ast.Return(value=ast.expr() as value) if not is_outermost:
                    return self._value(value, scope)
                case ast.Import(names=names) if {(each.name, each.asname) for each in names} <= _IMPORTS:
                    pass
                case ast.Expr(value=ast.Constant(value=str())):
                    pass
                case _:
                    self._refuse(
                        "the text form does not have this statement.",
                        "It has NAME = ..., def with a return, import kernelfarm as kf, and import math.",
                    )
        return None

    def _bindable(self, name: str) -> str:
        if name in ("kf", "math", "abs"):
            self._refuse(f"the name {name} is reserved.")
        return name

    def _function(self, node: ast.Lambda | ast.FunctionDef) -> _Function:
        given = node.args
        names = [self._bindable(each.arg) for each in given.args if each.annotation is None]
        extras = given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg or given.defaults
        if extras or len(set(names)) < len(given.args):
            self._refuse("a function takes plain, different names: one for each index of its stage.")

        def call(indices: dict[str, Any]) -> Any:
            scope, caller = ChainMap(indices, self._globals), self._line
            result = (
                self._run(node.body, scope) if isinstance(node.body, list) else self._value(node.body, scope)
            )
            if result is None:
                self._refuse("the function ends without returning an element.")
            self._line = caller
            return result

        return _Function(node, call)

    def _value(self, node: ast.expr, scope: _Scope) -> Any:
        outer, self._line = self._line, node.lineno
        self._depth, self._steps = self._depth + 1, self._steps + 1
        if self._depth > limits.TEXT_NESTING or self._steps > limits.TEXT_STEPS:
            cause = f"the text nests more than {limits.TEXT_NESTING} deep, or evaluates more than "
            self._refuse(f"{cause}{limits.TEXT_STEPS} expressions.", kind=limits.LimitError)
        value = self._evaluated(node, scope)
        self._line, self._depth = outer, self._depth - 1
        return value

    def _evaluated(self, node: ast.expr, scope: _Scope) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None):
                return self._bounded(node.value)
            case ast.Name(id=name):
                if name not in scope:
                    self._refuse(f"{name:.80} is not defined.", suggest(name, scope))
                return scope[name]
            case ast.Attribute() if _dotted(node) in _NUMBERS:
                return _NUMBERS[_dotted(node)]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                values = [self._item(each, scope) for each in items]
                return tuple(values) if isinstance(node, ast.Tuple) else values
            case ast.Dict(keys=keys, values=items):
                pairs = zip(keys, items, strict=True)
                return {self._tensor(key or node, scope): self._tensor(item, scope) for key, item in pairs}
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _SYMBOLS:
                return self._applied(UNARY[_SYMBOLS[type(sign)]], self._operand(operand, scope))
            case (
                ast.BinOp(left=left, op=sign, right=right)
                | ast.Compare(left=left, ops=[sign], comparators=[right])
            ) if type(sign) in _SYMBOLS:
                return self._binary(
                    _SYMBOLS[type(sign)], self._operand(left, scope), self._operand(right, scope)
                )
            case ast.Subscript(value=tensor, slice=index):
                return self._applied(self._tensor(tensor, scope).__getitem__, self._value(index, scope))
            case ast.Lambda() if scope is self._globals:
                return self._function(node)
            case ast.Call():
                return self._called(node, scope)
        return self._refuse(
            f"the text form does not have this kind of expression ({type(node).__name__}).",
            "For if, and, or, not and a < b < c, use kf.if_then_else, &, | and ~.",
        )

    def _item(self, node: ast.expr, scope: _Scope) -> Any:
        """Named lists could double at each level, so a list's own lists must be written out."""
        value = self._value(node, scope)
        if isinstance(value, tuple | list | dict) and not isinstance(node, ast.Tuple | ast.List):
            self._refuse("a list inside another must be written out, not named.")
        return value

    def _tensor(self, node: ast.expr, scope: _Scope) -> Tensor:
        if isinstance(node, ast.Dict) or not isinstance(value := self._value(node, scope), Tensor):
            self._refuse("only a tensor can be indexed, or stand in `updates`.")
        return value

    def _operand(self, node: ast.expr, scope: _Scope) -> Any:
        if not isinstance(value := self._value(node, scope), int | float | Expression):
            self._refuse(f"an operator takes numbers and elements of tensors, not {value!r:.80}.")
        return value

    def _binary(self, symbol: str, left: Any, right: Any) -> Any:
        if (
            symbol in ("**", "<<")
            and isinstance(left, int)
            and isinstance(right, int)
            and right > _LARGEST_BITS
        ):
            self._refuse(f"a number may have at most {_LARGEST_BITS} bits.", kind=limits.LimitError)
        return self._bounded(self._applied(BINARY[symbol], left, right))

    def _bounded(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _LARGEST_BITS:
            self._refuse(f"a number may have at most {_LARGEST_BITS} bits.", kind=limits.LimitError)
        return value

    def _called(self, call: ast.Call, scope: _Scope) -> Any:
        function = self._callee(call.func, scope)
        named = {each.arg: each.value for each in call.keywords if each.arg}
        if len(named) < len(call.keywords):
            self._refuse("give each named argument once, as NAME=VALUE.")
        positional = [self._value(each, scope) for each in call.args]
        values = {name: self._value(each, scope) for name, each in named.items()}
        with self._blamed():
            return function(*positional, **values)

    def _callee(self, node: ast.expr, scope: _Scope) -> Callable[..., Any]:
        path = _dotted(node)
        name = path.removeprefix("kf.")
        if path == "abs":
            return FUNCTIONS["abs"]
        if name != path and name in FUNCTIONS:
            return FUNCTIONS[name]
        if name != path and name in _DEFINITIONS:
            if scope is not self._globals:
                self._refuse(f"{path} cannot stand inside a function.", "Give its result a name first.")
            return _DEFINITIONS[name]
        is_cast = isinstance(node, ast.Attribute) and node.attr == "astype"
        if is_cast and isinstance(value := self._value(node.value, scope), Expression | Tensor):  # type: ignore[attr-defined]
            return value.astype
        known = [f"kf.{each}" for each in (*_DEFINITIONS, *FUNCTIONS)]
        return self._refuse(
            f"the text form can call only the language's functions, not {path or 'this':.80}.",
            suggest(path, known),
        )

    def _applied(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._blamed():
            return function(*arguments)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Give any failure of a function of the language the line that called it."""
        try:
            yield
        except Error as error:
            if self._place() in str(error):
                raise
            self._refuse(str(error), kind=type(error))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            self._refuse(f"{error!s:.300}.")


def _dotted(node: ast.expr) -> str:
    """A name such as `kf.exp`; empty for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""
