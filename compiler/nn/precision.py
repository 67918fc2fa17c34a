"""The dtypes in which operators compute, and return their results."""

from ...runtime.dtypes import DType
from ..language.expression import Expression
from ..language.functions import cast
from ..language.promotion import constant, promote
from ..language.tensor import Tensor


def working_dtype(dtype: DType) -> DType:
    """A long sum would overflow a narrow integer and stall in a narrow float."""
    if dtype.bits >= 32:
        return dtype
    return DType.FLOAT32 if dtype.is_float else DType.INT32


def widened(value: Expression) -> Expression:
    return cast(value, working_dtype(value.dtype))


def common_dtype(*tensors: Tensor) -> DType:
    return promote([constant(0, dtype) for dtype in dict.fromkeys(each.dtype for each in tensors)])[0].dtype


def sum_dtype(*tensors: Tensor) -> DType:
    """The dtype of a sum of these tensors' products: floats are rounded back, and integers stay widened."""
    dtype = common_dtype(*tensors)
    return dtype if dtype.is_float else working_dtype(dtype)
