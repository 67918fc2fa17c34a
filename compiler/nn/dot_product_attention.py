"""Scaled dot-product attention."""

import math

from ...runtime.dtypes import DType
from .. import limits
from ..language import reductions
from ..language.expression import Expression, Operand
from ..language.functions import cast, exp, if_then_else, maximum, min_value
from ..language.linear import Extent
from ..language.reductions import reduce_axis
from ..language.sizes import extent_form, is_sized
from ..language.tensor import Tensor
from . import arguments
from .arguments import operator
from .precision import common_dtype, widened
from .stages import Indices, Shape, broadcast_load, broadcast_shape, check_broadcasts, numbered, stage
from .summation import LONGEST_CONTRACTION, summed


@operator
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    offset: Extent | Tensor = 0,
    scale: float | None = None,
    name: str = "attention",
) -> Tensor:
    """softmax(query @ key.T * scale + mask) @ value, each of them (..., heads, its length, its depth).

    The scale is 1 / sqrt(depth) by default. A bool mask is true where a query may attend, and a float mask is
    added. With `causal`, query i attends to keys 0 to i + offset; a tensor of offsets broadcasts to the
    axes before the heads. A query that may attend to no key gives zeros. The key and the value may have fewer
    heads than the query: each then serves a group of neighbouring query heads.
    """
    leading = _leading_shape(query, key, value)
    (length, depth), keys = query.shape[-2:], key.shape[-2]
    rows, causal = (*leading, length), arguments.flag("causal", causal)
    factor = (
        arguments.integer("the depth, with no scale=,", depth) ** -0.5
        if scale is None
        else arguments.finite("scale", scale)
    )
    if mask is not None:
        check_broadcasts("mask", mask, (*rows, keys))
        if mask.dtype.is_integer:
            arguments.refuse(f"mask must be bool or a float dtype, but is {mask.dtype}.")
    if isinstance(offset, Tensor):
        check_broadcasts("offset", offset, leading[:-1])
        if not offset.dtype.is_integer:
            arguments.refuse(f"offset must have an integer dtype, but is {offset.dtype}.")
    else:
        offset = arguments.extent("offset", offset, -limits.EXTENT)
    if not causal and (isinstance(offset, Tensor) or offset != 0):
        arguments.refuse("offset moves the causal mask, so it needs causal=True.")
    may_be_empty = (
        mask is not None
        or isinstance(offset, Tensor)
        or extent_form(offset).low < 0
        or extent_form(keys).low < 1
    )
    row_names = [*numbered("b", max(len(leading) - 1, 0)), "h", "i"][-len(rows) :]
    names = [*row_names, "j"]

    def load(tensor: Tensor, index: Indices, *last: Expression) -> Expression:
        at: list[Operand] = list(index[:-2])
        if len(tensor.shape) > 2 and tensor.shape[-3] not in (1, leading[-1]):
            at[-1] //= leading[-1] // tensor.shape[-3]
        return widened(broadcast_load(tensor, (*at, *last)))

    def score(index: Indices, d: Indices) -> Expression:
        return load(query, index, index[-2], *d) * load(key, index, index[-1], *d)

    def logit(index: Indices) -> Expression:
        result = scores[index] * factor
        if mask is not None and mask.dtype is DType.BOOL:
            result = if_then_else(broadcast_load(mask, index), result, -math.inf)
        elif mask is not None:
            result = result + broadcast_load(mask, index)
        shift = broadcast_load(offset, index[:-3]) if isinstance(offset, Tensor) else offset
        return if_then_else(index[-1] <= index[-2] + shift, result, -math.inf) if causal else result

    scores = summed((*rows, keys), {"d": depth}, score, "scores", names, LONGEST_CONTRACTION)
    logits, k = stage(scores.shape, logit, "logits", names), reduce_axis(keys, "k")
    # In a row that is all masked, a finite peak makes each weight 0, where -inf less -inf would be NaN.
    floor = min_value(logits.dtype) if may_be_empty else None
    peak = stage(rows, lambda row: reductions.max(logits[*row, k], k, init=floor), "peak", row_names)
    weights = stage(scores.shape, lambda index: exp(logits[index] - peak[index[:-1]]), "weights", names)
    total = summed(
        rows, {"k": keys}, lambda row, k: weights[*row, *k], "total", row_names, LONGEST_CONTRACTION
    )

    def mix(index: Indices, k: Indices) -> Expression:
        return weights[*index[:-1], *k] * load(value, index, *k, index[-1])

    mixed = summed((*rows, value.shape[-1]), {"k": keys}, mix, "mixed", names, LONGEST_CONTRACTION)

    def normalized(index: Indices) -> Expression:
        # The peak's own weight is 1, so only a row that is all masked has a total below that.
        divisor = maximum(total[index[:-1]], 1) if may_be_empty else total[index[:-1]]
        return cast(mixed[index] / divisor, common_dtype(query, key, value))

    return stage(mixed.shape, normalized, name, names)


def _is_grouped(heads: Extent, tensor: Tensor) -> bool:
    return not is_sized(heads, tensor.shape[-3]) and heads % tensor.shape[-3] == 0


def _leading_shape(query: Tensor, key: Tensor, value: Tensor) -> Shape:
    """The result's batch axes and heads, after checking that the three tensors fit together."""
    given = {"query": query, "key": key, "value": value}
    arguments.floats(**given)
    arguments.least_rank(2, **given)
    if key.shape[-1] != query.shape[-1]:
        arguments.refuse(f"key has depth {key.shape[-1]}, but query has {query.shape[-1]}.")
    if value.shape[-2] != key.shape[-2]:
        arguments.refuse(f"value has length {value.shape[-2]}, but key has {key.shape[-2]}.")
    heads = query.shape[-3] if len(query.shape) > 2 else 1
    shapes = [
        (*each.shape[:-3], heads) if len(each.shape) > 2 and _is_grouped(heads, each) else each.shape[:-2]
        for each in given.values()
    ]
    return broadcast_shape("the batch axes and (grouped) heads of query, key and value", *shapes)
