"""Giving Python numbers a dtype, and bringing operands to a common one."""

import functools
import math
from typing import Any

import numpy as np

from ...runtime.dtypes import DType
from ...runtime.errors import DefinitionError, suggest
from ..diagnostics import explain
from .expression import Constant, Expression, Index, Operation


def as_dtype(given: Any) -> DType:
    """Accept a dtype's name in any letter case, a type that NumPy takes for one, or a PyTorch dtype."""
    name = given.strip().lower() if isinstance(given, str) else repr(given).removeprefix("torch.")
    if isinstance(given, np.dtype) or (
        isinstance(given, type) and issubclass(given, np.generic | int | float)
    ):
        name = np.dtype(given).name
    try:
        return DType(name)
    except ValueError:
        raise DefinitionError(explain(f"{name} is not a dtype.", suggest(name, DType))) from None


def as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, np.generic) and value.dtype.name in list(DType):
        # Sizes and scale factors often come out of NumPy arithmetic, and must not widen a whole kernel.
        if not isinstance(value, np.int64 | np.float64):
            return Constant(value.item(), DType(value.dtype.name))
        value = value.item()
    if isinstance(value, bool):
        return Constant(value, DType.BOOL)
    if isinstance(value, float):
        return Constant(value, DType.FLOAT32, weak=True)
    if isinstance(value, int):
        for dtype in (DType.INT32, DType.INT64, DType.UINT64):
            if _fits(value, dtype):
                return Constant(value, dtype, weak=True)
        raise DefinitionError(explain("an integer constant does not fit in 64 bits."))
    remedy = "Use a number, an index, or an element of a tensor such as A[i, j]."
    raise DefinitionError(explain(f"expected a scalar expression, but got {value!r:.80}.", remedy))


def constant(value: float, dtype: DType) -> Constant:
    """`value` converted just as a cast in a kernel would convert it."""
    if dtype is DType.BOOL:
        return Constant(bool(value), dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Constant(float(np.array(value).astype(dtype.numpy)), dtype)
    low, high = dtype.limits
    if isinstance(value, float):
        return Constant(0 if math.isnan(value) else int(min(max(value, low), high)), dtype)
    return Constant((value - low) % 2**dtype.bits + low, dtype)


def cast(value: Expression, dtype: DType) -> Expression:
    if isinstance(value, Constant):
        return constant(value.value, dtype) if value.weak or value.dtype is not dtype else value
    return value if value.dtype is dtype else Operation("cast", (value,), dtype)


def promote(operands: list[Expression]) -> list[Expression]:
    """Convert operands to one dtype. As in NumPy, a Python number takes the other operands' dtype."""
    weak = [operand for operand in operands if isinstance(operand, Constant) and operand.weak]
    strong = [operand.dtype for operand in operands if not (isinstance(operand, Constant) and operand.weak)]
    if not strong:
        if any(operand.dtype.is_float for operand in weak):
            return [as_expression(float(operand)) for operand in weak]
        widest = max((operand.dtype for operand in weak), key=lambda dtype: dtype.limits[1])
        return [Constant(constant(operand.value, widest).value, widest, weak=True) for operand in weak]
    dtype = functools.reduce(_common, strong)
    for operand in weak:
        if dtype is DType.BOOL or (operand.dtype.is_float and not dtype.is_float):
            dtype = operand.dtype
        elif dtype.is_integer and not _fits(operand.value, dtype):
            if not any(isinstance(other, Index) for other in operands):
                remedy = "Cast the other operand to a wider dtype."
                raise DefinitionError(
                    explain(f"the constant {operand.value} does not fit in {dtype}.", remedy)
                )
            dtype = operand.dtype
    return [cast(operand, dtype) for operand in operands]


def _common(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float:
        return DType.FLOAT32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    common = DType(np.promote_types(a.numpy, b.numpy).name)
    if common.is_float:
        raise DefinitionError(
            explain(f"no integer dtype holds both {a} and {b}.", "Use kf.cast on one of them.")
        )
    return common


def _fits(value: int, dtype: DType) -> bool:
    return dtype.limits[0] <= value <= dtype.limits[1]
