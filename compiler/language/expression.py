"""The nodes of the scalar expression that defines a tensor's element.

Nodes are compared by identity and shared freely, so an expression is a graph: walk it with `nodes` or
`rewrite`, which visit each node once and do not recurse.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError
from .. import limits
from ..diagnostics import explain
from .linear import Linear, Variable

if TYPE_CHECKING:
    from .tensor import Tensor

#: The lowest and the highest value of an integer expression.
Span = tuple[int, int]


def _operator(name: str, *, swapped: bool = False) -> Callable[..., Expression]:
    def method(*operands: Operand) -> Expression:
        from .widths import apply  # which builds these nodes, and so imports this module

        return apply(name, *(reversed(operands) if swapped else operands))

    return method


class Expression:
    """A scalar computed from indices and tensor elements. Python's operators build larger ones."""

    dtype: DType
    operands: tuple[Expression, ...]
    depth = 0
    #: Known only for a non-linear expression of indices, and only while its stage is being defined.
    span: Span | None = None
    # Makes `numpy.float32(2) * expression` call `__rmul__` rather than build an array of objects.
    __array_ufunc__: ClassVar[None] = None

    def __post_init__(self) -> None:
        if self.operands:
            depth = 1 + max(operand.depth for operand in self.operands)
            if depth > limits.EXPRESSION_DEPTH:
                raise limits.LimitError(
                    explain(
                        f"an expression is nested more than {limits.EXPRESSION_DEPTH} deep.",
                        "Use a reduction, or compute a part of it in a stage of its own.",
                    )
                )
            object.__setattr__(self, "depth", depth)

    def with_operands(self, operands: tuple[Expression, ...]) -> Expression:
        return replace(self, operands=operands)  # type: ignore[type-var]

    def astype(self, dtype: Any) -> Expression:
        """The same as `kf.cast(self, dtype)`."""
        from .functions import cast  # which builds these nodes, and so imports this module

        return cast(self, dtype)

    def text(self, operands: list[str]) -> str:
        """How a node that is defined outside this module prints."""
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", swapped=True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("not")
    __hash__ = object.__hash__

    def __pos__(self) -> Expression:
        return self

    def __bool__(self) -> bool:
        raise DefinitionError(
            explain(
                f"{self} is only known when the kernel runs, so Python cannot branch on it.",
                "For if, and, or, not, min, max and a < b < c, use kf.if_then_else, &, |, ~, kf.minimum "
                "and kf.maximum.",
            )
        )

    def __float__(self) -> float:
        self._refuse_as_number()

    def __index__(self) -> int:
        self._refuse_as_number()

    def _refuse_as_number(self) -> NoReturn:
        raise DefinitionError(
            explain(
                f"{self} is only known when the kernel runs, so it cannot stand for a Python number.",
                "Use kf's functions (kf.exp, kf.cast, ...) and index tensors, not Python's or NumPy's.",
            )
        )

    def __repr__(self) -> str:
        from .printing import expression_text  # which reads these nodes, and so imports this module

        return expression_text(self)


Operand = Expression | float


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expression):
    """A `weak` constant came from a Python number, and takes the dtype of what it is combined with."""

    value: Any
    dtype: DType
    weak: bool = False
    operands = ()

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expression):
    """The exact value of a linear form."""

    form: Linear
    dtype: DType = DType.INT32
    operands = ()


@dataclass(frozen=True, eq=False, repr=False)
class NonNegative(Expression):
    """True where `form >= 0`. Every comparison of indices comes down to this."""

    form: Linear
    dtype = DType.BOOL
    operands = ()


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expression):
    """An element of a tensor. An index that is not an `Index` depends on data, and is clamped to the tensor.

    A `conditional` load has an `Index` that leaves the tensor, but only where its value is discarded.
    """

    tensor: Tensor
    operands: tuple[Expression, ...]
    conditional: bool = False

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @cached_property
    def forms(self) -> tuple[Linear | None, ...]:
        """Each index as a linear form, or None where it depends on data."""
        return tuple(index.form if isinstance(index, Index) else None for index in self.operands)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return variables(*self.operands)


@dataclass(frozen=True, eq=False, repr=False)
class Operation(Expression):
    """One of `operations.OPERATIONS`, or "cast", "reinterpret" or "select". Operands are already promoted."""

    name: str
    operands: tuple[Expression, ...]
    dtype: DType
    span: Span | None = None

    def with_operands(self, operands: tuple[Expression, ...]) -> Expression:
        # Lowering proves conditions one by one. Folding the select leaves a loop's interior with no test.
        if self.name == "select" and isinstance(operands[0], Constant):
            return operands[1] if operands[0].value else operands[2]
        if self.dtype is DType.BOOL and self.name in ("and", "or"):
            for known, other in (operands, reversed(operands)):
                if isinstance(known, Constant):
                    return other if known.value == (self.name == "and") else known
        if self.name == "not" and self.dtype is DType.BOOL and isinstance(operands[0], Constant):
            return Constant(not operands[0].value, DType.BOOL)
        return type(self)(self.name, operands, self.dtype)


def non_negative(form: Linear) -> Expression:
    """The condition `form >= 0`, folded to a constant where the form's range decides it."""
    return Constant(form.low >= 0, DType.BOOL) if form.low >= 0 or form.high < 0 else NonNegative(form)


def nodes(*roots: Expression) -> list[Expression]:
    """Every node once, operands before their users."""
    order: list[Expression] = []
    seen: set[int] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            if node.operands:
                stack.append((node, True))
                stack.extend([(operand, False) for operand in reversed(node.operands)])
            else:
                order.append(node)
    return order


def rewrite(root: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """Pass each node through `change`, after its operands have been."""
    done: dict[int, Expression] = {}
    for node in nodes(root):
        operands = tuple([done[id(operand)] for operand in node.operands])
        if all(map(operator.is_, operands, node.operands)):
            done[id(node)] = change(node)
        else:
            rebuilt = node.with_operands(operands)
            done[id(node)] = rebuilt if any(rebuilt is new for new in operands) else change(rebuilt)
    return done[id(root)]


def substituted(node: Expression, values: dict[Variable, Linear]) -> Expression:
    """One node with its own variables replaced; hand it to `rewrite` to reach a whole expression."""
    if isinstance(node, Index):
        return Index(node.form.substitute(values), node.dtype)
    return non_negative(node.form.substitute(values)) if isinstance(node, NonNegative) else node


def substitute(root: Expression, values: dict[Variable, Linear]) -> Expression:
    return rewrite(root, lambda node: substituted(node, values))


def loads(*roots: Expression) -> Iterator[Load]:
    return (node for node in nodes(*roots) if isinstance(node, Load))


def variables(*roots: Expression) -> frozenset[Variable]:
    return frozenset().union(
        *(node.form.variables for node in nodes(*roots) if isinstance(node, Index | NonNegative))
    )


def load_at(tensor: Tensor, forms: Sequence[Linear]) -> Load:
    return Load(tensor, tuple(Index(form) for form in forms))
