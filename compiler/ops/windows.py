"""Operators that slide a window over images in NCHW layout."""

import math
from dataclasses import dataclass
from typing import Any

from ..language import reductions
from ..language.expression import Expression
from ..language.functions import cast, if_then_else, maximum, minimum
from ..language.reductions import reduce_axis
from ..language.tensor import Tensor, compute, placeholder
from ..language.workload import Workload
from . import arguments
from .arguments import Pair
from .precision import accumulate, widened, working_dtype


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one dimension of an image."""

    size: int
    kernel: int
    stride: int
    pad: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.size + 2 * self.pad

    @property
    def steps(self) -> int:
        return (self.padded_size - self.span) // self.stride + 1

    def at(self, step: Expression, tap: Expression) -> Expression:
        """A position in the padded image."""
        return step * self.stride + tap * self.dilation

    def inside(self, position: Expression) -> Expression:
        return (position >= self.pad) & (position < self.size + self.pad)

    def taps_inside(self, step: Expression) -> Expression | int:
        if not self.pad:
            return self.kernel
        start = step * self.stride - self.pad
        return minimum(start + self.kernel, self.size) - maximum(start, 0)


def _slides(h: int, w: int, kernel: Pair, stride: Pair, pad: Pair, dilation: Pair = 1) -> list[_Slide]:
    slides = list(
        map(
            _Slide,
            arguments.sizes(h=h, w=w),
            arguments.pair("kernel", kernel),
            arguments.pair("stride", stride),
            arguments.pair("pad", pad, least=0),
            arguments.pair("dilation", dilation),
        )
    )
    for name, slide in zip("hw", slides, strict=True):
        if slide.span > slide.padded_size:
            cause = f"the kernel spans {slide.span}, but {name} is only {slide.padded_size} with its padding."
            arguments.refuse(cause, "Use a smaller kernel, or more pad.")
    return slides


def _pooling_slides(h: int, w: int, kernel: Pair, stride: Pair | None, pad: Pair) -> list[_Slide]:
    slides = _slides(h, w, kernel, kernel if stride is None else stride, pad)
    if any(slide.pad >= slide.kernel for slide in slides):
        arguments.refuse(f"pad {pad} must be less than kernel {kernel}, or a window would hold no element.")
    return slides


def _padded(data: Tensor, down: _Slide, across: _Slide, fill: float) -> Tensor:
    if not down.pad and not across.pad:
        return data
    return compute(
        (*data.shape[:2], down.padded_size, across.padded_size),
        lambda n, c, y, x: if_then_else(
            down.inside(y) & across.inside(x), data[n, c, y - down.pad, x - across.pad], fill
        ),
        "padded",
    )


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
    n, c, filters, groups = arguments.sizes(n=n, c=c, filters=filters, groups=groups)
    down, across = _slides(h, w, kernel, stride, pad, dilation)
    dtype = arguments.number_dtype(dtype)
    if c % groups or filters % groups:
        arguments.refuse(f"groups ({groups}) must divide both c ({c}) and filters ({filters}).")
    data = placeholder((n, c, h, w), dtype, "data")
    weight = placeholder((filters, c // groups, down.kernel, across.kernel), dtype, "weight", constant=True)
    padded = _padded(data, down, across, 0)
    rc, ry, rx = map(reduce_axis, weight.shape[1:], ("rc", "ry", "rx"))

    def correlate(n: Expression, f: Expression, y: Expression, x: Expression) -> Expression:
        channel = f // (filters // groups) * (c // groups) + rc
        pixel = padded[n, channel, down.at(y, ry), across.at(x, rx)]
        return reductions.sum(widened(pixel) * widened(weight[f, rc, ry, rx]), [rc, ry, rx])

    output = accumulate((n, filters, down.steps, across.steps), correlate, dtype, "output")
    return Workload([data, weight], [output], "conv2d")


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
    n, c = arguments.sizes(n=n, c=c)
    down, across = _slides(h, w, kernel, stride, pad, dilation)
    dtype = arguments.number_dtype(dtype)
    data = placeholder((n, c, h, w), dtype, "data")
    weight = placeholder((c, 1, down.kernel, across.kernel), dtype, "weight", constant=True)
    padded = _padded(data, down, across, 0)
    ry, rx = reduce_axis(down.kernel, "ry"), reduce_axis(across.kernel, "rx")

    def correlate(n: Expression, c: Expression, y: Expression, x: Expression) -> Expression:
        pixel = padded[n, c, down.at(y, ry), across.at(x, rx)]
        return reductions.sum(widened(pixel) * widened(weight[c, 0, ry, rx]), [ry, rx])

    output = accumulate((n, c, down.steps, across.steps), correlate, dtype, "output")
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
    n, c = arguments.sizes(n=n, c=c)
    down, across = _pooling_slides(h, w, kernel, stride, pad)
    dtype = arguments.number_dtype(dtype)
    data = placeholder((n, c, h, w), dtype, "data")
    padded = _padded(data, down, across, -math.inf if dtype.is_float else dtype.limits[0])
    ry, rx = reduce_axis(down.kernel, "ry"), reduce_axis(across.kernel, "rx")
    output = compute(
        (n, c, down.steps, across.steps),
        lambda n, c, y, x: reductions.max(padded[n, c, down.at(y, ry), across.at(x, rx)], [ry, rx]),
        "output",
    )
    return Workload([data], [output], "max_pool2d")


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
    n, c = arguments.sizes(n=n, c=c)
    down, across = _pooling_slides(h, w, kernel, stride, pad)
    count_padding, dtype = arguments.flag("count_padding", count_padding), arguments.float_dtype(dtype)
    data = placeholder((n, c, h, w), dtype, "data")
    padded = _padded(data, down, across, 0)
    ry, rx = reduce_axis(down.kernel, "ry"), reduce_axis(across.kernel, "rx")
    total = compute(
        (n, c, down.steps, across.steps),
        lambda n, c, y, x: reductions.sum(widened(padded[n, c, down.at(y, ry), across.at(x, rx)]), [ry, rx]),
        "total",
    )

    def mean(n: Expression, c: Expression, y: Expression, x: Expression) -> Expression:
        count = down.kernel * across.kernel if count_padding else down.taps_inside(y) * across.taps_inside(x)
        return cast(total[n, c, y, x] / cast(count, working_dtype(dtype)), dtype)

    return Workload([data], [compute(total.shape, mean, "output")], "avg_pool2d")
