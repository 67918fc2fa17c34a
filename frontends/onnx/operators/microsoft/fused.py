"""Products, activations and norms that onnxruntime's optimiser has merged with their neighbours."""

from collections.abc import Callable, Sequence
from typing import Unpack

from .....compiler import nn
from .....compiler.language import functions
from .....compiler.language.tensor import Tensor
from .....compiler.nn.precision import working_dtype
from .....compiler.nn.stages import stage
from .....runtime.dtypes import DType
from ...registry import NodeContext, lowering, refuse
from .. import elementwise
from ..common import chosen
from ..indexing import gather
from ..normalization import rms_normalization
from ..products import gemm
from ..quantized import dequantize
from ..windows import WindowAttributes, conv


def _with_parameters(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor]:
    return lambda x, *given: function(x, **dict(zip(names, given, strict=False)))


#: Each takes its operand, and then its parameters in onnxruntime's order.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Clip": nn.clip,
    "Elu": _with_parameters(elementwise.elu, "alpha"),
    "HardSigmoid": _with_parameters(elementwise.hard_sigmoid, "alpha", "beta"),
    "HardSwish": nn.hard_swish,
    "LeakyRelu": _with_parameters(elementwise.leaky_relu, "alpha"),
    "Relu": nn.relu,
    "Sigmoid": nn.sigmoid,
    "Softplus": nn.softplus,
    "Softsign": elementwise.softsign,
    "Tanh": nn.tanh,
}


def _activated(x: Tensor, activation: str, parameters: Sequence[float | None]) -> Tensor:
    return chosen("activation", activation, _ACTIVATIONS)(
        x, *(each for each in parameters if each is not None)
    )


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        x = x if other is None else nn.add(x, other)
    return x


@lowering("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    total = _plus(conv(x, weight, bias, group=group, **window), residual)
    return _activated(total, activation, activation_params or [])


@lowering("com.microsoft.FusedGemm")
def fused_gemm(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    product = gemm(node, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(product, activation, [activation_alpha, activation_beta])


@lowering("com.microsoft.FusedMatMul")
def fused_matmul(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    def operand(x: Tensor, swaps: bool, rows_first: bool) -> Tensor:
        axes = list(range(len(x.shape)))
        axes = [*axes[1:-1], 0, axes[-1]] if rows_first else axes
        return nn.transpose(x, [*axes[:-2], *axes[-2:][::-1]] if swaps else axes)

    product = nn.matmul(operand(a, transA, transBatchA), operand(b, transB, transBatchB))
    return product if alpha == 1 else nn.multiply(product, node.constant(alpha, product.dtype))


@lowering("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return nn.gelu(nn.add(x, bias))


@lowering("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu_tanh(_plus(x, bias))


@lowering("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return nn.elementwise(lambda x: x * functions.sigmoid(x * alpha), x, name="quick_gelu")


# onnxruntime puts this one in the standard's domain.
lowering("SimplifiedLayerNormalization", any_opset=True)(rms_normalization)


@lowering("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    node: NodeContext,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    total, small = _plus(x, bias, skip), node.constant(epsilon, working_dtype(x.dtype))
    return nn.layer_norm(total, gamma, beta, epsilon=small), None, None, total


@lowering("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    node: NodeContext,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    total = _plus(x, bias, skip)
    return rms_normalization(node, total, gamma, epsilon=epsilon), None, None, total


@lowering("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    node: NodeContext,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second output is the number of tokens in each row of the mask, whatever `mask_index_type` is."""
    batch, length = input_ids.shape
    if position_ids is None and length > positions.shape[0]:
        refuse(f"it has {length} tokens, but embeddings for only {positions.shape[0]} positions.")
    placed = gather(node, positions, position_ids) if position_ids else nn.slice(positions, 0, length)
    typed = gather(node, segments, segment_ids) if segments and segment_ids else None
    total = _plus(gather(node, words, input_ids), placed, typed)
    lengths = nn.sum(mask, axis=1) if mask else stage((batch,), lambda _: 0, "no_mask")
    small = node.constant(epsilon, working_dtype(total.dtype))
    return nn.layer_norm(total, gamma, beta, epsilon=small), nn.cast(lengths, DType.INT32), total


@lowering("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    node: NodeContext, *inputs: Tensor | None, epsilon: float = 1e-12, mask_index_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Its five tables are followed by the mask, their five scales and their five zero points."""
    ids, tables, mask, scales, zeros = inputs[:2], inputs[2:7], inputs[7], inputs[8:13], inputs[13:]
    words, positions, segments, gamma, beta = (
        dequantize(node, table, scale, zero) if table and scale else None
        for table, scale, zero in zip(tables, scales, zeros, strict=True)
    )
    if not (ids[0] and words and positions and gamma and beta):
        refuse("it lacks an input that is not optional.")
    return embed_layer_normalization(
        node, ids[0], ids[1], words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )
