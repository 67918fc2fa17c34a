"""Matrix products and attention."""

import numpy as np

from ....compiler import nn
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import check_broadcasts
from ....runtime.dtypes import DType
from ....runtime.module.arguments import Array
from ..builder import size_of
from ..registry import NodeContext, UseFunctionBody, lowering, refuse
from .common import filled
from .indexing import concat


@lowering("MatMul", takes_empty=True)
def matmul(node: NodeContext, a: Tensor, b: Tensor) -> Tensor | Array:
    if size_of(a) and size_of(b):
        return nn.cast(nn.matmul(a, b), a.dtype)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return filled(node.constant(0, a.dtype), (*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))


def matrices(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> tuple[Tensor, Tensor]:
    if len(b.shape) != 2:
        refuse(f"B must be a matrix, but has the shape {b.shape}.")
    axes = list(range(len(a.shape)))
    a = nn.transpose(a, [*axes[:-2], *axes[-2:][::-1]]) if transpose_a else a
    return a, nn.transpose(b) if transpose_b else b


@lowering("Gemm", takes_empty=True)
def gemm(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        dtype = x.dtype if x.dtype.is_float else DType.FLOAT64
        return x if factor == 1 else nn.multiply(x, node.constant(factor, dtype))

    if size_of(b):
        result = scaled(nn.matmul(*matrices(a, b, transA, transB)), alpha)
    else:
        # The sums have no terms.
        rows = (*a.shape[:-2], a.shape[-1]) if transA and len(a.shape) > 1 else a.shape[:-1]
        result = nn.broadcast_to(node.constant(0, a.dtype), (*rows, b.shape[0 if transB else 1]))
    if c is not None and beta:
        check_broadcasts("C", c, result.shape)
        result = nn.add(result, scaled(c, beta))
    return nn.cast(result, a.dtype)


@lowering("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return nn.cast(nn.einsum(equation, *operands), operands[0].dtype)


def heads_first(x: Tensor, heads: int) -> Tensor:
    return x if len(x.shape) == 4 else nn.transpose(nn.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


def heads_joined(x: Tensor) -> Tensor:
    return nn.flatten(nn.transpose(x, (0, 2, 1, 3)), start=2)


@lowering("Attention", takes_empty=True)
def attention(
    node: NodeContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """`qk_matmul_output_mode` chooses the fourth output, which is among the rare cases."""
    is_rare = softcap or nonpad_kv_seqlen or (left_window_size, right_window_size) != (-1, -1)
    if is_rare or any(node.wanted[3:]) or softmax_precision is DType.FLOAT64:
        raise UseFunctionBody
    keys, values = heads_first(key, kv_num_heads), heads_first(value, kv_num_heads)
    if past_key and past_value:
        keys, values = concat(past_key, keys, axis=2), concat(past_value, values, axis=2)
    elif past_key or past_value:
        refuse("it must have both past_key and past_value, or neither.")
    if mask and (mask.dtype.is_integer or mask.shape[-1:] != keys.shape[2:3]):
        raise UseFunctionBody
    past = past_key.shape[2] if past_key and is_causal else 0
    queries = heads_first(query, q_num_heads)
    result = nn.attention(queries, keys, values, mask, causal=is_causal, offset=past, scale=scale)
    if len(query.shape) == 3:
        result = heads_joined(result)
    return nn.cast(result, query.dtype), keys, values
