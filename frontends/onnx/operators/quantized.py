"""Quantising, dequantising, and the products that sum 8-bit operands in int32."""

from dataclasses import replace
from typing import Unpack

import ml_dtypes

from ....compiler import nn
from ....compiler.language.expression import Expression
from ....compiler.language.functions import cast, if_then_else, maximum, minimum, nearbyint
from ....compiler.language.tensor import Tensor
from ....compiler.nn.precision import widened
from ....compiler.nn.stages import check_broadcasts, replaced, resized, stage
from ....runtime.dtypes import DType
from ..reading import element_type_of
from ..registry import NodeContext, lowering, refuse
from ..values import NarrowTensor
from .common import along, axis_of
from .formats.narrow import AnyTensor, is_integer, narrowed, numbers
from .products import matrices
from .windows import WindowAttributes, convolved, window_of


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, for all of x, for each position on an axis or for each block, to broadcast."""
    if not block_size:
        spread = along(parameter, axis, len(x.shape))
        check_broadcasts("a scale or a zero point", spread, x.shape)
        return spread
    axis = axis_of(x, axis)
    if parameter.shape != resized(x.shape, axis, -(-x.shape[axis] // block_size)):
        refuse(f"the shape {parameter.shape} has not one value for each block of {block_size} in {x.shape}.")
    return stage(x.shape, lambda at: parameter[replaced(at, axis, at[axis] // block_size)], "blocks")


def _rounded(scaled: Expression, zero: Expression) -> Expression:
    """The cast saturates."""
    return cast(nearbyint(widened(scaled)) + zero, zero.dtype)


def _unless_zero(node: NodeContext, zero: Tensor | None, of: Tensor) -> Tensor | None:
    """Weights are mostly symmetric, which saves work. An activation's zero point is 0 only in some layers."""
    known = node.known(zero) if zero and node.builder.is_constant(of) else None
    return None if known is not None and not known.any() else zero


def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """x in the zero point's dtype. The scale and the zero point broadcast."""
    if not zero.dtype.is_integer:
        refuse(f"quantising to {zero.dtype} is not supported.")
    return nn.elementwise(
        lambda x, scale, zero: _rounded(cast(x, scale.dtype) / scale, zero), x, scale, zero, name="quantize"
    )


@lowering("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(
    node: NodeContext,
    x: Tensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: DType | None = None,
    saturate: bool = True,
) -> Tensor | NarrowTensor:
    dtype = element_type_of(output_dtype) if output_dtype else DType.UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        refuse(f"it quantises to {dtype}, but its zero point is {zero.dtype}.")
    steps = nn.cast(real := numbers(node, scale), precision or real.dtype)
    zeros = node.constant(0, dtype if isinstance(dtype, DType) else DType.INT8)
    zeros = zeros if zero is None else _spread(numbers(node, zero), x, axis, block_size)
    steps = _spread(steps, x, axis, block_size)
    if isinstance(dtype, DType):
        return quantize(x, steps, zeros)
    scaled = nn.elementwise(lambda x, step: widened(cast(x, step.dtype) / step), x, steps, name="scaled")
    if not is_integer(dtype):
        return narrowed(nn.add(scaled, zeros), dtype, saturate)
    info, whole = ml_dtypes.iinfo(dtype), nn.add(nn.elementwise(nearbyint, scaled, name="rounded"), zeros)
    return narrowed(nn.clip(whole, info.min, info.max), dtype, saturate)


# It does not fold, so that the graph's passes see the integers of small weights as they do of large ones.
@lowering("DequantizeLinear", "com.microsoft.DequantizeLinear", folds=False)
def dequantize(
    node: NodeContext,
    x: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    x, scale = numbers(node, x), numbers(node, scale)
    dtype = output_dtype or scale.dtype
    zero = None if zero is None else _unless_zero(node, numbers(node, zero), x)

    def element(x: Expression, scale: Expression, zero: Expression | None = None) -> Expression:
        return cast(widened(scale) * (widened(x) if zero is None else widened(x) - widened(zero)), dtype)

    parameters = (_spread(each, x, axis, block_size) for each in (scale, zero) if each)
    return nn.elementwise(element, x, *parameters, name="dequantize")


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(node: NodeContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def step(low: Expression, high: Expression) -> Expression:
        span = maximum(high, 0) - minimum(low, 0)
        return if_then_else(span == 0, 1, span / 255)

    low = nn.min(x)
    scale = nn.elementwise(step, low, nn.max(x), name="scale")
    zero = stage((), lambda _: cast(nearbyint(-minimum(low[()], 0) / scale[()]), DType.UINT8), "zero_point")
    return quantize(x, scale, zero), scale, zero


def _less_product(total: Tensor, zero: Tensor, sums: Tensor) -> Tensor:
    check_broadcasts("a zero point", zero, total.shape)
    return nn.elementwise(
        lambda total, zero, sums: total - widened(zero) * sums, total, zero, sums, name="centred"
    )


def _for_rows(parameter: Tensor) -> Tensor:
    return along(parameter, 0, 2) if len(parameter.shape) < 2 else parameter


def _for_columns(parameter: Tensor) -> Tensor:
    return along(parameter, 1, 2) if len(parameter.shape) < 2 else parameter


@lowering("MatMulInteger")
def matmul_integer(
    node: NodeContext, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """sum((a - p) * (b - q)) is sum(a * b) - p * sum(b) - q * sum(a - p).

    So the main sum multiplies plain 8-bit integers, as dot-product instructions do.
    """
    if len(a.shape) == 1:
        return nn.squeeze(matmul_integer(node, nn.unsqueeze(a, 0), b, a_zero, b_zero), max(-len(b.shape), -2))
    if len(b.shape) == 1:
        return nn.squeeze(matmul_integer(node, a, nn.unsqueeze(b, 1), a_zero, b_zero), -1)
    total, rows = nn.matmul(a, b), nn.sum(a, axis=-1, keepdims=True, name="row_sums")
    if a_zero := _unless_zero(node, a_zero, a):
        a_zero = _for_rows(a_zero)
        total = _less_product(total, a_zero, nn.sum(b, axis=-2, keepdims=True, name="column_sums"))
        rows = nn.elementwise(
            lambda rows, zero: rows - widened(zero) * a.shape[-1], rows, a_zero, name="centred"
        )
    if b_zero := _unless_zero(node, b_zero, b):
        total = _less_product(total, _for_columns(b_zero), rows)
    return total


@lowering("ConvInteger")
def conv_integer(
    node: NodeContext,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    """The zero points are expanded as in `matmul_integer`. Padding is x's zero point, which means 0."""
    given, rank, filters = window_of(x, weight, **window), len(x.shape), weight.shape[0]
    x_zero = x_zero and nn.reshape(x_zero, ())
    padded = nn.pad(x, [0, 0, *given.sides], value=x_zero or 0, name="padded")
    unpadded = replace(given, sides=[(0, 0)] * (rank - 2))
    total = convolved(padded, weight, None, unpadded, group)
    if x_zero:
        total = _less_product(
            total, x_zero, along(nn.sum(weight, axis=range(1, rank), name="filter_sums"), 1, rank)
        )
    if weight_zero := _unless_zero(node, weight_zero, weight):
        centred = nn.subtract(nn.cast(padded, DType.INT32), x_zero) if x_zero else padded
        pixels = nn.sum(
            nn.reshape(centred, (x.shape[0], group, -1, *padded.shape[2:])), axis=2, name="pixel_sums"
        )
        ones = stage((group, 1, *given.kernel), lambda _: 1, "ones")
        sums = convolved(pixels, ones, None, unpadded, group)
        spread = stage(
            total.shape, lambda at: sums[replaced(at, 1, at[1] // (filters // group))], "window_sums"
        )
        total = _less_product(total, along(weight_zero, 1, rank), spread)
    return total


def _requantized(total: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = nn.elementwise(lambda a, b, y: widened(a) * b / y, a_scale, b_scale, y_scale, name="factor")
    return nn.elementwise(
        lambda total, factor, zero: _rounded(total * factor, zero), total, factor, y_zero, name="requantize"
    )


@lowering("QLinearMatMul")
def qlinear_matmul(
    node: NodeContext,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    total = matmul_integer(node, a, b, a_zero, b_zero)
    return _requantized(
        total, _for_rows(a_scale), _for_columns(b_scale), _for_rows(y_scale), _for_rows(y_zero)
    )


@lowering("QLinearConv")
def qlinear_conv(
    node: NodeContext,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    total = conv_integer(node, x, weight, x_zero, weight_zero, group=group, **window)
    parameters = (along(each, 1, len(x.shape)) for each in (x_scale, weight_scale, y_scale, y_zero))
    return _requantized(nn.bias_add(total, bias) if bias else total, *parameters)


@lowering("com.microsoft.QGemm")
def qgemm(
    node: NodeContext,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    total = matmul_integer(node, *matrices(a, b, transA, transB), a_zero, b_zero)
    total = nn.add(total, c) if c else total
    a_scale = nn.multiply(a_scale, node.constant(alpha, a_scale.dtype))
    if y_scale is None:
        return nn.multiply(total, nn.multiply(a_scale, b_scale))
    return _requantized(total, a_scale, b_scale, y_scale, y_zero or node.constant(0, a.dtype))


@lowering("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scale = nn.multiply(_for_columns(a_scale), _for_columns(b_scale))
    product = nn.multiply(matmul_integer(node, a, b, a_zero, b_zero), scale)
    return nn.add(product, bias) if bias else product


@lowering("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = dynamic_quantize(node, a)
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)
