"""Matrix products, and the layers made of them."""

import math
from collections.abc import Callable, Mapping, Sequence

from ...runtime.dtypes import DType
from ..language.expression import Expression
from ..language.functions import cast, maximum, minimum, q_multiply_shift
from ..language.linear import Extent
from ..language.tensor import Tensor
from . import arguments
from .activations import ACTIVATIONS, INTEGER_ACTIVATIONS
from .arguments import operator
from .precision import sum_dtype, widened
from .stages import Indices, broadcast_load, broadcast_shape, numbered, stage
from .summation import LONGEST_CONTRACTION, Term, rounded_once, summed


def contraction(
    shape: Sequence[Extent],
    over: Mapping[str, Extent],
    term: Term,
    dtype: DType,
    name: str,
    axis_names: Sequence[str] = (),
    epilogue: Callable[[Expression, Indices], Expression] | None = None,
) -> Tensor:
    """A sum of widened products, then the epilogue of each element, and only then the rounding to `dtype`."""

    def define(name: str) -> Tensor:
        return summed(shape, over, term, name, axis_names, LONGEST_CONTRACTION)

    if epilogue is None:
        return rounded_once(define, dtype, name)
    product = define("product")
    return stage(shape, lambda index: cast(epilogue(product[index], index), dtype), name, axis_names)


def _axis_names(rank: int) -> list[str]:
    return [*numbered("b", max(rank - 2, 0)), "i", "j"][:rank]


@operator
def matmul(a: Tensor, b: Tensor, *, name: str = "matmul") -> Tensor:
    """a @ b as in NumPy: leading axes broadcast, and a vector is a row if it is a, or else a column."""
    arguments.least_rank(1, a=a, b=b)
    return matmul_as(a, b, sum_dtype(a, b), name)


def matmul_as(a: Tensor, b: Tensor, dtype: DType, name: str) -> Tensor:
    """The product, rounded to `dtype`. A wider one than the operands' leaves them narrow for tensor cores."""
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    if (depth := a.shape[-1]) != (other := b.shape[-1 - len(columns)]):
        arguments.refuse(f"a has {depth} columns, but b has {other} rows.")
    batch = broadcast_shape("the leading axes of a and b", a.shape[:-2], b.shape[:-2])
    shape = (*batch, *rows, *columns)

    def term(index: Indices, k: Indices) -> Expression:
        left = broadcast_load(a, (*index[: len(batch) + len(rows)], *k))
        right = broadcast_load(b, (*index[: len(batch)], *k, *index[len(batch) + len(rows) :]))
        return widened(left) * widened(right)

    return contraction(shape, {"k": depth}, term, dtype, name, _axis_names(len(shape)))


@operator
def dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    name: str = "dense",
) -> Tensor:
    """activation(x @ weight.T + bias), with x (..., k), weight (n, k) and bias (n,).

    The activation is relu, relu6, gelu, gelu_tanh, silu, sigmoid or tanh.
    """
    arguments.least_rank(1, x=x)
    if weight.shape[1:] != x.shape[-1:]:
        arguments.refuse(f"weight must have shape (n, {x.shape[-1]}), but has {weight.shape}.")
    arguments.vectors(weight.shape[0], bias=bias)
    kind, dtype = arguments.choice("activation", activation, ACTIVATIONS), sum_dtype(x, weight)
    if dtype.is_integer and kind not in INTEGER_ACTIVATIONS:
        arguments.refuse(f"activation {kind} needs a float dtype, not {x.dtype}.")
    check_bias(bias, dtype)
    shape = (*x.shape[:-1], weight.shape[0])

    def term(index: Indices, k: Indices) -> Expression:
        return widened(x[*index[:-1], *k]) * widened(weight[index[-1], *k])

    def finish(value: Expression, index: Indices) -> Expression:
        return ACTIVATIONS[kind](value if bias is None else value + widened(bias[index[-1]]))

    epilogue = None if bias is None and kind == "none" else finish
    return contraction(shape, {"k": x.shape[-1]}, term, dtype, name, _axis_names(len(shape)), epilogue)


def check_bias(bias: Tensor | None, dtype: DType) -> None:
    if bias is not None and bias.dtype.is_float and not dtype.is_float:
        arguments.refuse(
            f"bias is {bias.dtype}, but the product is {dtype}.", "Use kf.nn.bias_add afterwards."
        )


@operator
def quantized_matmul(
    a: Tensor, b: Tensor, *, scale: float, zero_point: int = 0, name: str = "quantized_matmul"
) -> Tensor:
    """The int8 saturate(round(a @ b * scale) + zero_point), from 8-bit integers a and b.

    The sum is in int32. The scale is applied in fixed point, with 31 significant bits; halves round up.
    """
    if not {a.dtype, b.dtype} <= {DType.INT8, DType.UINT8}:
        arguments.refuse(f"a and b must be int8 or uint8, but are {a.dtype} and {b.dtype}.")
    lowest, highest = map(int, DType.INT8.limits)
    zero_point = arguments.integer("zero_point", zero_point, lowest, highest)
    if not 2**-32 <= arguments.real("scale", scale) <= 1:
        arguments.refuse(f"scale must be from 2**-32 to 1, but is {scale}.")
    fraction, exponent = math.frexp(scale)
    multiplier = min(round(fraction * 2**31), 2**31 - 1)
    product = matmul(a, b, name="product")

    def requantize(index: Indices) -> Expression:
        scaled = q_multiply_shift(product[index], multiplier, 31, -exponent)
        # Saturating before the zero point is added keeps that addition from overflowing.
        saturated = minimum(maximum(scaled, lowest - zero_point), highest - zero_point)
        return cast(saturated + zero_point, DType.INT8)

    return stage(product.shape, requantize, name, _axis_names(len(product.shape)))
