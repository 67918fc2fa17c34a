"""onnxruntime's attention operators, and its rotary embedding."""

import math

from .....compiler import nn
from .....compiler.language.expression import Expression
from .....compiler.language.functions import cast, if_then_else
from .....compiler.language.tensor import Tensor
from .....compiler.nn.precision import widened, working_dtype
from .....compiler.nn.stages import Indices, replaced, resized, stage
from ...builder import size_of
from ...registry import NodeContext, lowering, refuse
from ..indexing import concat, gather
from ..products import heads_first, heads_joined
from ..quantized import matmul_integer_to_float


def _padding_bias(node: NodeContext, mask: Tensor, queries: Tensor, keys: int, masked: float) -> Tensor:
    """What a mask adds to the scores. It is a flag for each key, or each row's end and perhaps start."""
    batch, value = queries.shape[0], node.constant(masked, working_dtype(queries.dtype))
    if mask.shape in ((batch,), (2 * batch,)):

        def is_seen(at: Indices) -> Expression:
            start = mask[batch + at[0]] if mask.shape[0] > batch else 0
            return (at[3] >= start) & (at[3] < mask[at[0]])

        seen = stage((batch, 1, 1, keys), is_seen, "seen")
    elif len(mask.shape) in (2, 3):
        seen = nn.elementwise(lambda x: x > 0, nn.unsqueeze(mask, range(1, 5 - len(mask.shape))), name="seen")
    else:
        refuse(f"a mask of shape {mask.shape} is not supported.")
    return nn.where(seen, 0, value, name="padding_bias")


def _attended(
    node: NodeContext,
    projected: tuple[Tensor, Tensor, Tensor],
    past: tuple[Tensor, Tensor] | None,
    mask: Tensor | None,
    bias: Tensor | None,
    masked: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and all keys and values. The operands have their heads first."""
    queries, keys, values = projected
    if past:
        keys, values = concat(past[0], keys, axis=2), concat(past[1], values, axis=2)
    if mask:
        padding = _padding_bias(node, mask, queries, keys.shape[2], masked)
        bias = nn.add(bias, padding) if bias else padding
    offset = past[0].shape[2] if past and causal else 0
    result = nn.attention(queries, keys, values, bias, causal=causal, offset=offset, scale=scale or None)
    return heads_joined(result), keys, values


def _self_attention(
    node: NodeContext,
    projected: list[Tensor],
    heads: int,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    masked: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The past, and the second result, are the keys stacked on the values."""
    queries, keys, values = (heads_first(each, heads) for each in projected)
    halves = [nn.squeeze(each, 0) for each in nn.split(past, 2)] if past and size_of(past) else None
    earlier = (halves[0], halves[1]) if halves else None
    result, *present = _attended(node, (queries, keys, values), earlier, mask, bias, masked, causal, scale)
    return result, nn.concat([nn.unsqueeze(each, 0) for each in present]) if any(node.wanted[1:]) else result


def _only_defaults(**attributes: float) -> None:
    for name, value in attributes.items():
        if value:
            refuse(f"{name}={value} is not supported.")


@lowering("com.microsoft.Attention", takes_empty=True)
def attention(
    node: NodeContext,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor]:
    """The three projections are separate products, as they were before the optimiser merged their weights."""
    _only_defaults(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = [nn.matmul(x, each) for each in nn.split(weight, qkv_hidden_sizes or 3, axis=1)]
    if bias:
        projected = list(map(nn.add, projected, nn.split(bias, qkv_hidden_sizes or 3)))
    return _self_attention(
        node, projected, num_heads, past, mask_index, attention_bias, mask_filter_value, unidirectional, scale
    )


@lowering("com.microsoft.QAttention", takes_empty=True)
def quantized_attention(
    node: NodeContext,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor]:
    product = matmul_integer_to_float(node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    projected = list(nn.split(product, 3, axis=-1))
    return _self_attention(
        node, projected, num_heads, past, mask_index, None, mask_filter_value, unidirectional, scale
    )


@lowering("com.microsoft.MultiHeadAttention", takes_empty=True)
def multi_head_attention(
    node: NodeContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values that come with their heads first have their bias already."""
    operands = [query, key, value]
    if bias:
        width = query.shape[-1]
        parts = nn.split(bias, [width, width, bias.shape[0] - 2 * width])
        operands = [
            x if len(x.shape) == 4 else nn.add(x, part) for x, part in zip(operands, parts, strict=True)
        ]
    queries, keys, values = (heads_first(each, num_heads) for each in operands)
    past = (past_key, past_value) if past_key and past_value else None
    return _attended(
        node,
        (queries, keys, values),
        past,
        key_padding_mask,
        attention_bias,
        mask_filter_value,
        unidirectional,
        scale,
    )


def _rotated(
    node: NodeContext, x: Tensor, places: Tensor, tables: tuple[Tensor, Tensor], interleaved: bool
) -> Tensor:
    """x has its heads first. `places` gives each token's row of the cosines and the sines."""
    (cosines, sines), pairs = (gather(node, each, places) for each in tables), tables[0].shape[1]

    def element(index: Indices) -> Expression:
        d = index[3]
        pair, side = (d // 2, d % 2) if interleaved else (d % pairs, d // pairs)
        partner = pair * 2 + 1 - side if interleaved else (d + pairs) % (2 * pairs)
        at = (index[0] if places.shape[0] > 1 else 0, index[2], pair)
        turned = widened(x[replaced(index, 3, partner)]) * sines[at]
        value = widened(x[index]) * cosines[at] + if_then_else(side == 0, -turned, turned)
        return if_then_else(d < 2 * pairs, cast(value, x.dtype), x[index])

    return stage(x.shape, element, "rotated")


@lowering("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    node: NodeContext,
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    _only_defaults(is_packed_batching=is_packed_batching, scale=scale * (scale != 1))
    if rotary_embedding_dim not in (0, 2 * cos_cache.shape[1]):
        cos_cache, sin_cache = (
            nn.slice(each, 0, rotary_embedding_dim // 2, axis=1) for each in (cos_cache, sin_cache)
        )
    split = heads_first(x, num_heads or x.shape[-1] // (2 * cos_cache.shape[1]))
    places = position_ids
    if len(position_ids.shape) < 2:
        first = nn.reshape(position_ids, ())
        places = stage((1, split.shape[2]), lambda at: first[()] + at[1], "positions")
    result = _rotated(node, split, places, (cos_cache, sin_cache), interleaved)
    return result if len(x.shape) == 4 else heads_joined(result)


@lowering("com.microsoft.GroupQueryAttention", takes_empty=True)
def group_query_attention(
    node: NodeContext,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: int,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: bool = False,
    local_window_size: int = -1,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`seqlens_k` is the place of each row's last token. New tokens end there, except in a prompt."""
    _only_defaults(softcap=softcap, smooth_softmax=smooth_softmax == 1)
    if key is None or value is None:
        packed = heads_first(query, num_heads + 2 * kv_num_heads)
        queries, keys, values = nn.split(packed, [num_heads, kv_num_heads, kv_num_heads], axis=1)
    else:
        queries = heads_first(query, num_heads)
        keys, values = heads_first(key, kv_num_heads), heads_first(value, kv_num_heads)
    batch, _, length, _ = queries.shape
    last, is_prompt = nn.reshape(seqlens_k, (batch,)), length == total_sequence_length
    room = max(total_sequence_length, past_key.shape[2] if past_key else 0)
    inside = nn.elementwise(lambda last: (last >= (0 if is_prompt else length - 1)) & (last < room), last)
    node.assertions[nn.all(inside, name="all_in_range")] = "a length in seqlens_k does not fit the cache."
    first = nn.elementwise(lambda last: last * 0 if is_prompt else last + 1 - length, last, name="first")
    if do_rotary:
        if not (cos_cache and sin_cache):
            refuse("do_rotary needs cos_cache and sin_cache.")
        places = position_ids or stage((batch, length), lambda at: first[at[0]] + at[1], "positions")
        queries, keys = (
            _rotated(node, each, places, (cos_cache, sin_cache), rotary_interleaved)
            for each in (queries, keys)
        )
    keys, values = _appended(past_key, keys, first, room), _appended(past_value, values, first, room)

    def is_seen(at: Indices) -> Expression:
        behind = first[at[0]] + at[2] - at[3]
        seen = (behind >= 0) & (at[3] <= last[at[0]])
        return seen & (behind < local_window_size) if local_window_size >= 0 else seen

    mask = stage((batch, 1, length, room), is_seen, "seen")
    if attention_bias:
        mask = nn.where(mask, attention_bias, -math.inf)
    return heads_joined(nn.attention(queries, keys, values, mask, scale=scale or None)), keys, values


def _appended(past: Tensor | None, new: Tensor, first: Tensor, room: int) -> Tensor:
    """The cache, with each row's new tokens from its place `first` on, and zeros after them."""

    def element(index: Indices) -> Expression:
        token, zero = index[2] - first[index[0]], cast(0, new.dtype)
        old = if_then_else(index[2] < past.shape[2], past[index], zero) if past and size_of(past) else zero
        return if_then_else(
            token < 0, old, if_then_else(token < new.shape[2], new[replaced(index, 2, token)], zero)
        )

    return stage(resized(new.shape, 2, room), element, "present")
