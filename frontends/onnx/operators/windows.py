"""Convolution and pooling, and the attributes that all sliding windows share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

from ....compiler import nn
from ....compiler.language.linear import Extent
from ....compiler.language.tensor import Tensor
from ....compiler.nn.windows import spatial_rank
from ..registry import lowering, refuse
from .common import chosen
from .reductions import p_norm

#: For each kind of automatic padding, whether the odd element goes before the data. None pads as is told.
_ODD_FIRST = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}


def _halves(total: int, odd_first: bool) -> tuple[int, int]:
    before = (total + int(odd_first)) // 2
    return before, total - before


class WindowAttributes(TypedDict, total=False):
    """The attributes that all sliding windows have."""

    auto_pad: str
    dilations: list[int]
    kernel_shape: list[int]
    pads: list[int]
    strides: list[int]


@dataclass(frozen=True)
class WindowGeometry:
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    sides: Sequence[tuple[int, int]]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]


def window_of(
    x: Tensor,
    weight: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> WindowGeometry:
    rank, odd_first = spatial_rank(x), chosen("auto_pad", auto_pad, _ODD_FIRST)
    kernel = weight.shape[2:] if weight else tuple(kernel_shape or ())
    if kernel_shape and kernel_shape != list(kernel):
        refuse(f"its kernel_shape is {kernel_shape}, but its weight's is {list(kernel)}.")
    if pads and any(pads) and auto_pad not in ("NOTSET", ""):
        refuse(f"it has both pads and auto_pad={auto_pad!r}.")
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        refuse(
            f"its kernel, strides, dilations and pads must each cover the {rank} spatial axes of {x.shape}."
        )
    window = WindowGeometry(kernel, strides, dilations, list(zip(pads[:rank], pads[rank:], strict=True)))
    if odd_first is None:
        return window
    axes = zip(x.shape[2:], strides, window.spans, strict=True)
    totals = [_same_padding(*axis) for axis in axes]
    return WindowGeometry(kernel, strides, dilations, [_halves(total, odd_first) for total in totals])


def _same_padding(extent: Extent, stride: int, span: int) -> Extent:
    """What gives an axis one window for each stride. Only a shorter window may need less than none."""
    total = span - 1 - (extent - 1) % stride
    return total if span >= stride else 0 if span == 1 else max(total, 0)


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, window: WindowGeometry, group: int) -> Tensor:
    stride, pad, dilation = window.strides, window.sides, window.dilations
    if 1 < group == x.shape[1] == weight.shape[0]:
        return nn.depthwise_conv(x, weight, bias, stride=stride, pad=pad, dilation=dilation)
    return nn.conv(x, weight, bias, stride=stride, pad=pad, dilation=dilation, groups=group)


@lowering("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    return convolved(x, weight, bias, window_of(x, weight, **window), group)


@lowering("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    given, odd_first = window_of(x, weight, **window), _ODD_FIRST[window.get("auto_pad", "NOTSET")]
    sides, extra = list(given.sides), list(output_padding or [0] * len(given.sides))
    if output_shape or odd_first is not None:
        for axis, (extent, stride) in enumerate(zip(x.shape[2:], given.strides, strict=True)):
            wanted = output_shape[axis - len(sides)] if output_shape else extent * stride
            excess = (extent - 1) * stride + given.spans[axis] + extra[axis] - wanted
            sides[axis] = _halves(max(excess, 0), odd_first is not False)
            extra[axis] += max(-excess, 0)
    return nn.conv_transpose(
        x,
        weight,
        bias,
        stride=given.strides,
        pad=sides,
        output_pad=extra,
        dilation=given.dilations,
        groups=group,
    )


@lowering("AveragePool")
def average_pool(
    x: Tensor,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[WindowAttributes],
) -> Tensor:
    given = window_of(x, None, **window)
    if ceil_mode and count_include_pad and max(given.dilations) > 1:
        # The standard's own test and onnxruntime divide the last window by different counts.
        refuse("dilations together with ceil_mode and count_include_pad are not supported.")
    return nn.avg_pool(
        x,
        given.kernel,
        stride=given.strides,
        pad=given.sides,
        dilation=given.dilations,
        ceil_mode=ceil_mode,
        count_padding=count_include_pad,
    )


@lowering("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return nn.global_avg_pool(x)


@lowering("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return nn.global_max_pool(x)


@lowering("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return p_norm(x, p, range(2, len(x.shape)))
