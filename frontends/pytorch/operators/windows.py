"""Convolutions, pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence

from ....compiler import nn
from ....compiler.language import reductions
from ....compiler.language.expression import Expression, Operand
from ....compiler.language.functions import if_then_else, isnan, logical_and
from ....compiler.language.reductions import reduce_axis
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import Indices, stage
from ..registry import Call, lowering, refuse
from .common import for_each

Sizes = Sequence[int]
#: Given a spatial axis, a result's index on it and an offset: an index in x, and whether the window has it.
_Place = Callable[[int, Expression, Expression], tuple[Expression, Operand]]


@lowering("convolution")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_pad: Sizes,
    groups: int,
) -> Tensor:
    rank = len(x.shape) - 2
    stride, pad, dilation = (for_each(each, rank) for each in (stride, pad, dilation))
    if transposed:
        extra = for_each(output_pad, rank)
        return nn.conv_transpose(
            x, weight, bias, stride=stride, pad=pad, output_pad=extra, dilation=dilation, groups=groups
        )
    if 1 < groups == x.shape[1] == weight.shape[0]:
        return nn.depthwise_conv(x, weight, bias, stride=stride, pad=pad, dilation=dilation)
    return nn.conv(x, weight, bias, stride=stride, pad=pad, dilation=dilation, groups=groups)


def _batched(call: Call, rank: int, pool: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """PyTorch's pools also take an image with no batch axis."""
    return nn.reshape(pool(x if len(x.shape) == rank + 2 else nn.unsqueeze(x, 0)), call.shape)


def _with_positions(x: Tensor, peaks: Tensor, lengths: Sizes, place: _Place) -> tuple[Tensor, Tensor]:
    """Also where in its image each maximum is: the first of equals, but the last of several NaNs."""
    rank = len(lengths)
    extents, count = x.shape[-rank:], math.prod(x.shape[-rank:])

    def ranked(at: Indices) -> Expression:
        offsets = [reduce_axis(length) for length in lengths]
        places = [place(axis, at[axis - rank], offset) for axis, offset in enumerate(offsets)]
        inside = logical_and(
            *((i >= 0) & (i < n) & is_in for (i, is_in), n in zip(places, extents, strict=True))
        )
        flat = sum(i * math.prod(extents[axis + 1 :]) for axis, (i, _) in enumerate(places))
        value = x[*at[:-rank], *(i for i, _ in places)]
        key = if_then_else(isnan(value), -1 - flat, if_then_else(value == peaks[at], flat, count))
        return reductions.min(if_then_else(inside, key, count), offsets)

    keys = stage(peaks.shape, ranked, "ranked")
    return peaks, nn.elementwise(lambda key: if_then_else(key < 0, -1 - key, key), keys, name="positions")


def _max_pool(
    rank: int,
    call: Call,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    kernel, stride, pad, dilation = (
        for_each(each, rank) for each in (kernel, stride or kernel, pad, dilation)
    )

    def pool(x: Tensor) -> Tensor:
        return nn.max_pool(x, kernel, stride=stride, pad=pad, dilation=dilation, ceil_mode=ceil_mode)

    def place(axis: int, i: Expression, offset: Expression) -> tuple[Expression, Operand]:
        return i * stride[axis] + offset * dilation[axis] - pad[axis], True

    return _with_positions(x, _batched(call, rank, pool, x), kernel, place)


def _average_pool(
    rank: int,
    call: Call,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    kernel, stride, pad = (for_each(each, rank) for each in (kernel, stride or kernel, pad))

    def pool(x: Tensor) -> Tensor:
        if divisor is None:
            return nn.avg_pool(
                x, kernel, stride=stride, pad=pad, ceil_mode=ceil_mode, count_padding=count_padding
            )
        # With the padding written out, every window is whole, and so its mean gives its sum.
        axes = zip(call.shape[-rank:], x.shape[2:], kernel, stride, pad, strict=True)
        sides = [
            (before, (n - 1) * step + length - before - extent) for n, extent, length, step, before in axes
        ]
        means = nn.avg_pool(nn.pad(x, [(0, 0), (0, 0), *sides]), kernel, stride=stride)
        return nn.multiply(means, math.prod(kernel) / divisor)

    return _batched(call, rank, pool, x)


def _adaptive_average_pool(rank: int, call: Call, x: Tensor, size: Sizes) -> Tensor:
    return _batched(call, rank, lambda x: nn.adaptive_avg_pool(x, call.shape[-rank:]), x)


def _adaptive_max_pool(rank: int, call: Call, x: Tensor, size: Sizes) -> tuple[Tensor, Tensor]:
    axes = list(zip(x.shape[-rank:], call.shape[-rank:], strict=True))

    def place(axis: int, i: Expression, offset: Expression) -> tuple[Expression, Operand]:
        extent, count = axes[axis]
        position = i * extent // count + offset
        return position, position * count < (i + 1) * extent

    peaks = _batched(call, rank, lambda x: nn.adaptive_max_pool(x, call.shape[-rank:]), x)
    return _with_positions(x, peaks, [extent // count + 2 for extent, count in axes], place)


for _rank in (2, 3):
    lowering(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    lowering(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    lowering(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_average_pool, _rank))
    lowering(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))


def _antialiased(
    mode: str, call: Call, x: Tensor, size: Sizes, align_corners: bool, *scales: float | None
) -> Tensor:
    if align_corners:
        refuse("antialias with align_corners is not supported.")
    return nn.resize(
        x,
        size,
        scale=None if None in scales else [each for each in scales if each],
        mode=mode,
        antialias=True,
        exclude_outside=True,
        cubic_coefficient=-0.5,
    )


lowering("_upsample_bilinear2d_aa")(functools.partial(_antialiased, "linear"))
lowering("_upsample_bicubic2d_aa")(functools.partial(_antialiased, "cubic"))
