"""Operators whose results follow from shapes and numbers alone."""

from ....compiler.language.expression import Operand
from ....compiler.language.functions import cast
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import stage
from ....runtime.dtypes import DType
from ..registry import Call, lowering


@lowering("scalar_tensor")
def filled(call: Call, value: Operand) -> Tensor:
    return stage(call.shape, lambda _: cast(value, call.dtype), "full")


@lowering("fill.Scalar", "full", "full_like", "new_full", takes_empty=True)
def full(call: Call, *arguments: Operand) -> Tensor:
    return filled(call, arguments[-1])


@lowering("new_ones", "ones", "ones_like", takes_empty=True)
def ones(call: Call, *arguments: object) -> Tensor:
    return filled(call, 1)


@lowering("new_zeros", "zero", "zeros", "zeros_like", takes_empty=True)
@lowering("empty.memory_format", "empty_like", "empty_permuted", "empty_strided", takes_empty=True)
@lowering("new_empty", "new_empty_strided", takes_empty=True)
def zeros(call: Call, *arguments: object) -> Tensor:
    return filled(call, 0)


@lowering("arange.start", "arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand = 1) -> Tensor:
    wide = DType.FLOAT64 if call.dtype.is_float else DType.INT64
    return stage(call.shape, lambda at: cast(at[0], wide) * cast(step, wide) + cast(start, wide), "arange")


@lowering("arange")
def arange_from_zero(call: Call, end: Operand) -> Tensor:
    return arange(call, 0, end)


@lowering("prims.iota")
def iota(call: Call, length: int, *, start: int, step: int) -> Tensor:
    return arange(call, start, start + length * step, step)
