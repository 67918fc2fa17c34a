"""Casts. Half floats are converted bit by bit wherever LLVM would call a helper for them."""

import numpy as np

from ....runtime.dtypes import DType
from ....runtime.targets.target import Target
from .number import HALVES, Number

# float32 has 13 more bits of fraction than float16, and its exponent's bias is greater by 112.
_EXTRA_BITS = 13
_REBIAS = 112 << 23
_FLOAT16_INFINITY, _FLOAT16_NAN, _FLOAT16_LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400


def cast(x: Number, dtype: DType) -> Number:
    x = widen(x)
    if dtype is DType.BOOL:
        return x.differs(0)
    if dtype in HALVES:
        return narrow(_single_for_half(x), dtype)
    if not x.dtype.is_float:
        return (
            x.convert("sitofp" if x.dtype.is_signed else "uitofp", dtype)
            if dtype.is_float
            else x.resize(dtype)
        )
    if dtype.is_float:
        return x.convert("fpext" if dtype.bits > x.dtype.bits else "fptrunc", dtype)
    return _saturated(x, dtype)


def widen(x: Number) -> Number:
    """A half float as a float32; anything else as it is."""
    if x.dtype not in HALVES:
        return x
    if x.dtype is DType.FLOAT16 and _converts_float16(x.writer.target):
        half = x.writer.convert("bitcast", x.value, "half")
        return x.holding(x.writer.convert("fpext", half, "float"), DType.FLOAT32)
    bits = x.bits.resize(DType.UINT32)
    if x.dtype is DType.BFLOAT16:
        return (bits << 16).view(DType.FLOAT32)
    magnitude = (bits & 0x7FFF).view(DType.INT32)
    normal = (magnitude << _EXTRA_BITS) + _REBIAS
    subnormal = magnitude.convert("sitofp", DType.FLOAT32) * 2**-24
    wide = normal.unless(magnitude >= _FLOAT16_INFINITY, normal + _REBIAS)
    wide = wide.unless(magnitude < _FLOAT16_LEAST_NORMAL, subnormal.bits)
    return (wide | (bits & 0x8000) << 16).view(DType.FLOAT32)


def narrow(x: Number, dtype: DType) -> Number:
    """A float32 rounded to the nearest half float, and ties to even."""
    if dtype is DType.BFLOAT16:
        return _shifted_to_even(x.bits, 16).unless(x.is_nan, 0x7FC0).convert("trunc", dtype)
    if _converts_float16(x.writer.target):
        half = x.writer.convert("fptrunc", x.value, "half")
        return x.holding(x.writer.convert("bitcast", half, "i16"), dtype)
    magnitude = abs(x)
    normal = _shifted_to_even(magnitude.bits - _REBIAS, _EXTRA_BITS)
    # Next to 0.5, float32 values lie 2**-24 apart, just as subnormal float16 values do.
    subnormal = (magnitude + 0.5).bits & 0xFFFF
    rounded = normal.unless(magnitude < 2**-14, subnormal).unless(magnitude >= 2**16, _FLOAT16_INFINITY)
    return (rounded.unless(x.is_nan, _FLOAT16_NAN) | x.bits >> 16 & 0x8000).convert("trunc", dtype)


def _converts_float16(target: Target) -> bool:
    return target.architecture == "aarch64" or target.has("f16c")


def _shifted_to_even(bits: Number, count: int) -> Number:
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _rounded_to_odd(bits: Number, count: int) -> Number:
    """Round to odd: fold the low bits into a sticky bit, which avoids double rounding later."""
    dropped = (1 << count) - 1
    return ((bits & dropped) + dropped | bits) & ~dropped


def _single_for_half(x: Number) -> Number:
    """A float32 that rounds to the same half float as `x` itself would."""
    if x.dtype is DType.FLOAT32 or x.dtype.bits <= 16:
        return cast(x, DType.FLOAT32)
    if x.dtype.is_integer and x.dtype.bits == 64:
        x = x.unless(abs(x).bits >= 2**53, _rounded_to_odd(x, 11))
    # That leaves 13 bits: two more than float16 has, and few enough for a subnormal float32 to hold.
    return cast(_rounded_to_odd(cast(x, DType.FLOAT64).bits, 40).view(DType.FLOAT64), DType.FLOAT32)


def _saturated(x: Number, dtype: DType) -> Number:
    """`llvm.fptosi.sat` means the same, but x86 runs it one lane at a time."""
    low, high = map(int, dtype.limits)
    # The greatest float that is no more than `high`.
    spare_bits = max(high.bit_length() - np.finfo(x.dtype.numpy).nmant - 1, 0)
    ceiling = high >> spare_bits << spare_bits
    inside = x.unless(x.is_nan, 0).at_least(low).at_most(ceiling)
    if dtype.bits < 32:
        return inside.convert("fptosi", DType.INT32).resize(dtype)
    whole = inside.convert("fptosi" if dtype.is_signed else "fptoui", dtype)
    return whole.unless(x > ceiling, high) if spare_bits else whole
