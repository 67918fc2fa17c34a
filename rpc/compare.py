"""Comparing an output with its reference, and the poison that exposes an element that was never written."""

from dataclasses import dataclass

import numpy as np

from ..runtime.dtypes import DType
from ..runtime.module.arguments import Array
from .measurement import Cause, DeviceFailure, Mismatch

# Small enough that a block's temporaries stay in the cache, and are not mapped afresh each time.
_BLOCK = 1 << 13


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """An element is right if |actual - expected| <= absolute + relative * |expected|.

    NaN matches NaN, and an infinity matches itself. `absolute` may be an array of the output's shape; where
    it is infinite, anything is right.
    """

    relative: float = 0.0
    absolute: float | Array = 0.0


def poison_for(expected: Array) -> Array:
    """What to fill an output with before a run: values that are far outside any tolerance.

    NaN serves for floats. Integers have no such value, so each is the expected one with its top bit flipped.
    """
    dtype = DType(expected.dtype.name)
    if dtype.is_float:
        return np.where(np.isnan(expected), np.zeros((), expected.dtype), np.full((), np.nan, expected.dtype))
    if dtype is DType.BOOL:
        return np.asarray(~expected)
    return np.asarray(_bits(expected) ^ (1 << dtype.bits - 1)).view(expected.dtype)


def compare(name: str, actual: Array, expected: Array, tolerance: Tolerance) -> DeviceFailure | None:
    """Describe the first wrong element of the output `name`, if there is one.

    The arrays have the same shape and dtype.
    """
    got, wanted = actual.reshape(-1), expected.reshape(-1)
    if np.array_equal(_bits(got), _bits(wanted)):
        return None
    bounds = np.broadcast_to(tolerance.absolute, expected.shape).reshape(-1)
    count, position = 0, 0
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            wrong = _wrong(got[block], wanted[block], bounds[block], tolerance.relative)
            if len(wrong) and not count:
                position = start + int(wrong[0])
            count += len(wrong)
    if not count:
        return None
    index = tuple(map(int, np.unravel_index(position, expected.shape)))
    one = slice(position, position + 1)
    unwritten = np.array_equal(_bits(got[one]), _bits(poison_for(wanted[one])))
    message = (
        f"{name}{list(index)} is {got[position]}{' (never written)' if unwritten else ''}, "
        f"but should be {wanted[position]}; {count} of {got.size} elements are wrong"
    )
    mismatch = Mismatch(name, index, float(wanted[position]), float(got[position]))
    return DeviceFailure(Cause.WRONG_OUTPUT, message, mismatch=mismatch)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _wrong(got: Array, wanted: Array, absolute: Array, relative: float) -> Array:
    """The positions of the wrong elements."""
    if got.dtype.kind in "biu":
        # Subtracting as unsigned integers is exact, which float64 is not for 64 bits. A bool must be 0 or 1.
        first, second = (got, wanted) if got.dtype.kind != "b" else (_bits(got), _bits(wanted))
        error = _bits(np.maximum(first, second)) - _bits(np.minimum(first, second))
    else:
        if got.itemsize < 4:
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        error = np.abs(got - wanted)
    bound = absolute + relative * np.abs(wanted.astype(np.float64)) if relative else absolute
    # An infinite expected value makes a relative bound infinite too, which must not excuse an infinite error.
    close = (error <= bound) & (error < np.inf)
    if close.all():
        return np.empty(0, int)
    same = (_bits(got) == _bits(wanted)) | (np.isnan(got) & np.isnan(wanted))
    return np.flatnonzero(~(close | same | np.isinf(absolute)))
