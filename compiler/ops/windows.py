"""Operators that slide a window over images in NCHW layout."""

from collections.abc import Sequence
from typing import Any

from .. import nn
from ..language.tensor import Tensor, placeholder
from ..language.workload import Workload
from ..nn import arguments
from ..nn.summation import single_stage_sums
from ..nn.windows import check_fit, slides

#: One number for both the height and the width, or one for each.
Pair = int | Sequence[int]


def _images(
    n: int,
    c: int,
    h: int,
    w: int,
    dtype: Any,
    kernel: Pair,
    stride: Pair | None,
    pad: Pair,
    dilation: Pair = 1,
) -> Tensor:
    """The input, once the window is known to fit it. Checking here lets the message name h or w."""
    data = placeholder(arguments.sizes(n=n, c=c, h=h, w=w), arguments.number_dtype(dtype), "data")
    widths = arguments.integers("pad", pad, 2, least=0)
    check_fit(slides(data, kernel, kernel if stride is None else stride, widths, dilation), ("h", "w"))
    return data


def _weight(filters: int, depth: int, kernel: Pair, dtype: Any) -> Tensor:
    return placeholder(
        (filters, depth, *arguments.integers("kernel", kernel, 2)), dtype, "weight", constant=True
    )


@single_stage_sums()
def conv2d(
    n: int = 1,
    c: int = 64,
    h: int = 56,
    w: int = 56,
    filters: int = 64,
    kernel: Pair = 3,
    stride: Pair = 1,
    pad: Pair = 1,
    *,
    dilation: Pair = 1,
    groups: int = 1,
    dtype: Any = "float32",
) -> Workload:
    """Correlate data (n, c, h, w) with a constant weight (filters, c / groups, kernel, kernel)."""
    c, filters, groups = arguments.sizes(c=c, filters=filters, groups=groups)
    data = _images(n, c, h, w, dtype, kernel, stride, pad, dilation)
    if c % groups or filters % groups:
        arguments.refuse(f"groups ({groups}) must divide both c ({c}) and filters ({filters}).")
    weight = _weight(filters, c // groups, kernel, dtype)
    output = nn.conv2d(data, weight, stride=stride, pad=pad, dilation=dilation, groups=groups, name="output")
    return Workload([data, weight], [output], "conv2d")


@single_stage_sums()
def depthwise_conv2d(
    n: int = 1,
    c: int = 144,
    h: int = 56,
    w: int = 56,
    kernel: Pair = 3,
    stride: Pair = 1,
    pad: Pair = 1,
    *,
    dilation: Pair = 1,
    dtype: Any = "float32",
) -> Workload:
    """Correlate each channel of data (n, c, h, w) with its own constant weight (c, 1, kernel, kernel)."""
    data, weight = _images(n, c, h, w, dtype, kernel, stride, pad, dilation), _weight(c, 1, kernel, dtype)
    output = nn.depthwise_conv2d(data, weight, stride=stride, pad=pad, dilation=dilation, name="output")
    return Workload([data, weight], [output], "depthwise_conv2d")


def max_pool2d(
    n: int = 1,
    c: int = 64,
    h: int = 112,
    w: int = 112,
    kernel: Pair = 2,
    stride: Pair | None = None,
    pad: Pair = 0,
    *,
    dtype: Any = "float32",
) -> Workload:
    """The greatest element of each window of data (n, c, h, w). The stride defaults to the kernel."""
    data = _images(n, c, h, w, dtype, kernel, stride, pad)
    return Workload(
        [data], [nn.max_pool2d(data, kernel, stride=stride, pad=pad, name="output")], "max_pool2d"
    )


@single_stage_sums()
def avg_pool2d(
    n: int = 1,
    c: int = 64,
    h: int = 112,
    w: int = 112,
    kernel: Pair = 2,
    stride: Pair | None = None,
    pad: Pair = 0,
    *,
    count_padding: bool = True,
    dtype: Any = "float32",
) -> Workload:
    """The mean of each window of data (n, c, h, w). Padding counts as zeros, or else not at all."""
    data = _images(n, c, h, w, arguments.float_dtype(dtype), kernel, stride, pad)
    output = nn.avg_pool2d(data, kernel, stride=stride, pad=pad, count_padding=count_padding, name="output")
    return Workload([data], [output], "avg_pool2d")
