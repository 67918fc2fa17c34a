"""The dtypes in which operators compute, and return their results."""

from collections.abc import Callable, Sequence

from ...runtime.dtypes import DType
from ..language.expression import Expression
from ..language.functions import cast
from ..language.tensor import Tensor, compute


def working_dtype(dtype: DType) -> DType:
    """A long sum would overflow a narrow integer and stall in a narrow float."""
    if dtype.bits >= 32:
        return dtype
    return DType.FLOAT32 if dtype.is_float else DType.INT32


def widened(value: Expression) -> Expression:
    return cast(value, working_dtype(value.dtype))


def accumulate(shape: Sequence[int], reduction: Callable[..., Expression], dtype: DType, name: str) -> Tensor:
    """The stage `name`, from a reduction of widened terms. Floats are rounded back to `dtype`, once."""
    if not dtype.is_float or working_dtype(dtype) is dtype:
        return compute(shape, reduction, name)
    wide = compute(shape, reduction, f"{name}_wide")
    return compute(shape, lambda *index: cast(wide[index], dtype), name)
