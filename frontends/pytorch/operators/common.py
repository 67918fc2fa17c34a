"""What several operators' functions share."""

from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import abs, cast, exp, if_then_else, tanh
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import widened, working_dtype
from ....compiler.nn.stages import Indices, broadcast_load, stage
from ....runtime.dtypes import DType
from ..registry import Call

#: A tensor, or what ATen calls a Scalar. That is an expression where it depends on a size.
Value = Tensor | Operand
Formula = Callable[..., Operand]


def axis_of(x: Tensor, dim: int) -> int:
    """PyTorch lets a tensor of shape () have the axis 0 or -1."""
    return dim % max(len(x.shape), 1)


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.shape else nn.reshape(x, (1,))


def for_each(given: Sequence[int], count: int) -> list[int]:
    """A list such as a stride may have one entry for all axes."""
    return list(given) * (count if len(given) == 1 else 1)


def element(value: Value, index: Indices) -> Operand:
    return broadcast_load(value, index) if isinstance(value, Tensor) else value


def mapped(call: Call, formula: Formula, *operands: Value, name: str) -> Tensor:
    """The formula of the operands' elements as they are, broadcast to the result."""
    return stage(
        call.shape, lambda at: cast(formula(*(element(each, at) for each in operands)), call.dtype), name
    )


def promoted(value: Operand, dtype: DType) -> Expression:
    """An operand of arithmetic whose result has this dtype. Half floats are computed in float32."""
    return cast(value, working_dtype(dtype)) if dtype.is_float else widened(cast(value, dtype))


def pointwise(call: Call, formula: Formula, *operands: Value, name: str) -> Tensor:
    """The formula, computed in the result's dtype."""
    return mapped(
        call, lambda *values: formula(*(promoted(each, call.dtype) for each in values)), *operands, name=name
    )


def expm1(x: Expression) -> Expression:
    """exp(x) - 1, without the cancellation near 0."""
    half = tanh(x / 2)
    return if_then_else(abs(x) < 0.5, 2 * half / (1 - half), exp(x) - 1)


def require(call: Call, condition: Tensor, fault: str) -> None:
    """Have each call of the model check that all of a condition holds, unless it is known to."""
    if not (call.builder.is_constant(condition) and call.builder.value(condition).all()):
        call.assertions[nn.all(condition, name="holds")] = fault
