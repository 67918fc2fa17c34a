"""Conversions from one element type to another."""

from .....compiler import nn
from .....compiler.language.functions import reinterpret
from .....compiler.language.tensor import Tensor
from .....runtime.dtypes import DType
from ...reading import NARROW_DTYPES, element_type_of
from ...registry import NodeContext, lowering, refuse
from ...values import NarrowTensor, kind_of
from .narrow import AnyTensor, NarrowType, narrowed, numbers


def _converted(
    node: NodeContext, x: AnyTensor, dtype: DType | NarrowType, saturate: bool, round_mode: str
) -> Tensor | NarrowTensor:
    if isinstance(dtype, DType):
        return nn.cast(numbers(node, x), dtype)
    return narrowed(numbers(node, x), dtype, saturate, round_mode)


@lowering("Cast")
def cast(
    node: NodeContext, x: AnyTensor, *, to: int, saturate: bool = True, round_mode: str = "up"
) -> Tensor | NarrowTensor:
    return _converted(node, x, element_type_of(to), saturate, round_mode)


@lowering("CastLike", takes_empty=True)
def cast_like(
    node: NodeContext, x: AnyTensor, like: AnyTensor, *, saturate: bool = True, round_mode: str = "up"
) -> Tensor | NarrowTensor:
    if not isinstance(like, Tensor) and like.dtype not in NARROW_DTYPES.values():
        refuse(f"its second input is {kind_of(like)}, which is not supported.")
    return _converted(node, x, like.dtype, saturate, round_mode)


@lowering("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    if DType.BOOL in (x.dtype, to) and x.dtype.bits == to.bits:
        # A bool is one byte, which is 0 or 1.
        return nn.cast(x, to)
    return nn.elementwise(lambda x: reinterpret(x, to), x, name="reinterpret")
