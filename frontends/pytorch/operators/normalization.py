"""Softmax and the norms. Their further results are statistics that only gradients need."""

import math
from collections.abc import Sequence

from ....compiler import nn
from ....compiler.language.functions import cast, if_then_else
from ....compiler.language.tensor import Tensor
from ..registry import Call, lowering
from .common import with_an_axis


@lowering("_softmax")
def softmax(call: Call, x: Tensor, dim: int, half_to_float: object = None) -> Tensor:
    return nn.reshape(nn.softmax(with_an_axis(nn.cast(x, call.dtype)), axis=dim), call.shape)


@lowering("_log_softmax")
def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return nn.reshape(nn.log_softmax(with_an_axis(nn.cast(x, call.dtype)), axis=dim), call.shape)


@lowering("_safe_softmax")
def safe_softmax(call: Call, x: Tensor, dim: int, dtype: object) -> Tensor:
    """A row that is all masked gives zeros."""
    peak = nn.max(with_an_axis(nn.cast(x, call.dtype)), axis=dim, keepdims=True)
    return nn.elementwise(
        lambda peak, weight: if_then_else(peak == -math.inf, cast(0, call.dtype), weight),
        peak if x.shape else nn.reshape(peak, ()),
        softmax(call, x, dim),
        name="safe_softmax",
    )


@lowering("native_layer_norm", first_result_only=True)
def layer_norm(
    call: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    return nn.layer_norm(x, weight, bias, axis=range(-len(shape), 0), epsilon=epsilon)


@lowering("native_group_norm", first_result_only=True)
def group_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> Tensor:
    return nn.group_norm(x, weight, bias, groups=groups, epsilon=epsilon)


@lowering("_native_batch_norm_legit_no_training", first_result_only=True)
def batch_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Tensor:
    return nn.batch_norm(x, mean, variance, weight, bias, epsilon=epsilon)
