"""Recognising a dequantised value, `scale * (integer - zero)`, through the stages that only move it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ....runtime.dtypes import DType
from ...language.expression import (
    Constant,
    Expression,
    Index,
    Load,
    Operation,
    load_at,
    loads,
    nodes,
    substitute,
    variables,
)
from ...language.functions import cast, if_then_else
from ...language.tensor import Tensor, define
from ..rewriting import axis_values

_BYTES = (DType.INT8, DType.UINT8)
# These hold any difference of two bytes.
_EXACT = (DType.INT16, DType.INT32, DType.INT64, DType.FLOAT32)


@dataclass(frozen=True)
class Quantised:
    #: Eight bits wide, as `zero` is.
    integer: Expression
    zero: Expression | None
    scale: Expression

    @property
    def parameters(self) -> list[Expression]:
        return [self.scale] if self.zero is None else [self.scale, self.zero]

    @property
    def centred(self) -> Expression:
        integer = cast(self.integer, DType.FLOAT32)
        return integer if self.zero is None else integer - cast(self.zero, DType.FLOAT32)

    def map(self, change: Callable[[Expression], Expression]) -> "Quantised":
        zero = None if self.zero is None else change(self.zero)
        return Quantised(change(self.integer), zero, change(self.scale))


def as_quantised(value: Expression) -> Quantised | None:
    match value:
        case Load(tensor=Tensor(body=Expression() as body, reduction=None) as source):
            if None in value.forms:
                return None
            if padded := _as_padded(source):
                assert isinstance(padded.integer, Load)
                return replace(padded, integer=Load(padded.integer.tensor, value.operands))
            return as_quantised(substitute(body, axis_values(source, value)))
        case Operation(name="multiply", dtype=DType.FLOAT32, operands=(first, second)):
            for centred, scale in ((first, second), (second, first)):
                integer, *zero = _uncast_terms(centred)
                if _is_stored(integer) and all(each.dtype in _BYTES for each in (integer, *zero)):
                    return Quantised(integer, zero[0] if zero else None, scale)
    return None


def _is_stored(integer: Expression) -> bool:
    """Whether it is a load, or a bit field of one."""
    return len(list(loads(integer))) == 1 and all(
        node.dtype in (*_BYTES, DType.BOOL) or isinstance(node, Index) for node in nodes(integer)
    )


def _as_padded(stage: Tensor) -> Quantised | None:
    """Padding with zeros, as padding of the integers with their zero point."""
    match stage.body:
        case Operation(name="select", operands=(is_inside, value, Constant(value=0))):
            inner = as_quantised(value)
        case _:
            return None
    if inner is None or variables(*inner.parameters):
        return None
    fill = cast(0, inner.integer.dtype) if inner.zero is None else inner.zero
    if fill.dtype is not inner.integer.dtype:
        return None
    padded = define(stage.name, stage.axes, if_then_else(is_inside, inner.integer, fill))
    return replace(inner, integer=load_at(padded, [axis.form for axis in stage.axes]))


def _uncast_terms(value: Expression) -> list[Expression]:
    """The terms of `a` or `a - b`, without their conversions."""
    value = _uncast(value)
    is_difference = isinstance(value, Operation) and value.name == "subtract" and value.dtype in _EXACT
    return list(map(_uncast, value.operands)) if is_difference else [value]


def _uncast(value: Expression) -> Expression:
    while isinstance(value, Operation) and value.name == "cast" and value.dtype in _EXACT:
        value = value.operands[0]
    return value
