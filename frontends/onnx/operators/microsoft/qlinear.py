"""The light operators that onnxruntime's quantiser writes. Each dequantises, computes and quantises."""

from collections.abc import Callable, Sequence
from typing import Unpack

from .....compiler import nn
from .....compiler.language.tensor import Tensor
from ...registry import NodeContext, lowering, refuse
from ..normalization import row_axes
from ..quantized import dequantize, quantize
from ..windows import WindowAttributes, average_pool


def _through_floats(
    node: NodeContext,
    function: Callable[..., Tensor],
    operands: Sequence[tuple[Tensor, Tensor, Tensor | None]],
    scale: Tensor,
    zero: Tensor | None,
) -> Tensor:
    result = function(*(dequantize(node, *each) for each in operands))
    zero = zero or node.constant(0, operands[0][0].dtype)
    return quantize(result, nn.reshape(scale, ()), nn.reshape(zero, ()))


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @lowering(f"com.microsoft.{name}")
    def binary(
        node: NodeContext,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None,
    ) -> Tensor:
        return _through_floats(node, function, [(a, a_scale, a_zero), (b, b_scale, b_zero)], y_scale, y_zero)


_binary("QLinearAdd", nn.add)
_binary("QLinearMul", nn.multiply)


@lowering("com.microsoft.QLinearSigmoid")
def sigmoid(
    node: NodeContext, x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None
) -> Tensor:
    return _through_floats(node, nn.sigmoid, [(x, scale, zero)], y_scale, y_zero)


@lowering("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _through_floats(node, lambda x: nn.leaky_relu(x, slope=alpha), [(x, scale, zero)], y_scale, y_zero)


@lowering("com.microsoft.QLinearSoftmax")
def softmax(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    axes = row_axes(opset, x, axis)
    return _through_floats(node, lambda x: nn.softmax(x, axis=axes), [(x, scale, zero)], y_scale, y_zero)


def _pooling(pool: Callable[[Tensor], Tensor], channels_last: bool) -> Callable[[Tensor], Tensor]:
    def transposed(x: Tensor) -> Tensor:
        last = len(x.shape) - 1
        return nn.transpose(pool(nn.transpose(x, [0, last, *range(1, last)])), [0, *range(2, last + 1), 1])

    return transposed if channels_last else pool


@lowering("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: bool = False,
) -> Tensor:
    pool = _pooling(nn.global_avg_pool, channels_last)
    return _through_floats(node, pool, [(x, scale, zero)], y_scale, y_zero)


@lowering("com.microsoft.QLinearAveragePool")
def windowed_average_pool(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    *,
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    def pool(x: Tensor) -> Tensor:
        return average_pool(x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)

    return _through_floats(node, _pooling(pool, channels_last), [(x, scale, zero)], y_scale, y_zero)


@lowering("com.microsoft.QLinearConcat")
def concat(node: NodeContext, *inputs: Tensor, axis: int) -> Tensor:
    y_scale, y_zero, *rest = inputs
    if not rest or len(rest) % 3:
        refuse("each of its tensors must come with a scale and a zero point.")
    operands = list(zip(rest[::3], rest[1::3], rest[2::3], strict=True))
    return _through_floats(node, lambda *pieces: nn.concat(pieces, axis=axis), operands, y_scale, y_zero)


@lowering("com.microsoft.QLinearWhere")
def where(
    node: NodeContext,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    operands = [(a, a_scale, a_zero), (b, b_scale, b_zero)]
    return _through_floats(node, lambda a, b: nn.where(condition, a, b), operands, y_scale, y_zero)
