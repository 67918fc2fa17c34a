"""Reading and writing the element types that the language lacks: 8-bit floats, and those of fewer bits."""

from typing import Any

import ml_dtypes
import numpy as np

from .....compiler import nn
from .....compiler.language.expression import Expression
from .....compiler.language.functions import cast, clip, if_then_else, isnan, maximum, nearbyint, reinterpret
from .....compiler.language.tensor import Tensor
from .....compiler.nn.stages import stage
from .....runtime.dtypes import DType
from .....runtime.module.arguments import Array
from ...reading import NARROW_DTYPES
from ...registry import NodeContext, refuse
from ...values import NarrowTensor
from ..common import chosen

#: A tensor of any element type that holds numbers. An array is a constant of a narrow one.
AnyTensor = Tensor | NarrowTensor | Array
NarrowType = np.dtype[Any]

# Rounding works on the bits of a float64. That holds every source exactly, and none of them as a subnormal.
_FRACTION_BITS, _BIAS = 52, 1023


def is_integer(dtype: NarrowType) -> bool:
    return "int" in dtype.name


def numbers(node: NodeContext, given: AnyTensor) -> Tensor:
    """The tensor, in a dtype of the language that holds all its values."""
    if isinstance(given, Tensor):
        return given
    if given.dtype not in NARROW_DTYPES.values():
        refuse(f"the element type {given.dtype} is not supported.")
    wide = DType.FLOAT32
    if is_integer(given.dtype):
        wide = DType.UINT8 if given.dtype.name.startswith("u") else DType.INT8
    if not isinstance(given, NarrowTensor):
        return node.constant(given, wide)
    if 0 in given.shape:
        return node.constant(np.empty(given.shape), wide)
    table = node.constant(np.arange(256, dtype=np.uint8).view(given.dtype), wide)
    return stage(given.shape, lambda at: table[given.bits[at]], "decoded")


def narrowed(x: Tensor, dtype: NarrowType, saturate: bool, round_mode: str = "up") -> NarrowTensor:
    """x as Cast converts it: integers wrap, and floats round to the nearest, with halves to the even one."""

    def element(x: Expression) -> Expression:
        if is_integer(dtype):
            return _small_integer(x, dtype)
        if dtype == ml_dtypes.float8_e8m0fnu:
            return _power_of_two(cast(x, DType.FLOAT64), saturate, round_mode)
        return _small_float(cast(x, DType.FLOAT64), dtype, saturate)

    return NarrowTensor(nn.elementwise(lambda x: cast(element(x), DType.UINT8), x, name="encoded"), dtype)


def _small_integer(x: Expression, dtype: NarrowType) -> Expression:
    """The standard leaves a float that is out of range undefined. Its reference implementation gives 0."""
    info, whole = ml_dtypes.iinfo(dtype), cast(x, DType.INT64)
    if x.dtype.is_float:
        whole = if_then_else((whole >= info.min) & (whole <= info.max), whole, 0)
    return whole & ((1 << int(info.bits)) - 1)


def _small_float(x: Expression, dtype: NarrowType, saturate: bool) -> Expression:
    def code(value: float) -> int:
        return int(np.array(value, np.float32).astype(dtype).view(np.uint8))

    info = ml_dtypes.finfo(dtype)
    greatest = float(info.max)
    size, digits, largest = clip(abs(x), max=2 * greatest), int(info.nmant), code(greatest)
    exponent = maximum((reinterpret(size, DType.INT64) >> _FRACTION_BITS) - _BIAS, int(info.minexp))
    per_step = reinterpret((digits - exponent + _BIAS) << _FRACTION_BITS, DType.FLOAT64)
    # The steps include the leading 1 of a normal number, which so carries into the exponent.
    magnitude = ((exponent - int(info.minexp)) << digits) + cast(nearbyint(size * per_step), DType.INT64)
    magnitude = if_then_else(magnitude > largest, largest if saturate else code(np.inf), magnitude)
    # A type with no negative zero uses that code for NaN.
    is_negative = (reinterpret(x, DType.INT64) < 0) & ((magnitude != 0) | bool(code(-0.0)))
    signed = if_then_else(is_negative, magnitude | 2 ** (int(info.bits) - 1), magnitude)
    return if_then_else(isnan(x), code(np.nan), signed)


def _power_of_two(x: Expression, saturate: bool, round_mode: str) -> Expression:
    """The code of 2**e is e + 127, and that of NaN is 255."""
    unit = 2**_FRACTION_BITS
    carry = chosen("round_mode", round_mode, {"up": unit - 1, "nearest": unit // 2, "down": 0})
    code = ((reinterpret(abs(x), DType.INT64) + carry) >> _FRACTION_BITS) - _BIAS + 127
    inside = clip(code, 0, 254)
    return if_then_else(isnan(x) | ((code != inside) & (not saturate)), 255, inside)
