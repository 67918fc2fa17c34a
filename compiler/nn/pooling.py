"""Pooling in one to three dimensions, with channels first."""

import math
from collections.abc import Callable, Sequence

from ..language import reductions
from ..language.expression import Expression
from ..language.functions import cast, if_then_else, logical_and
from ..language.reductions import reduce_axis
from ..language.sizes import capacity, is_sized
from ..language.tensor import Tensor
from . import arguments, windows
from .arguments import Integers, Padding, operator
from .precision import widened
from .reductions import max as reduce_max
from .reductions import mean as reduce_mean
from .stages import Indices, stage
from .summation import Term, summed
from .windows import Slide, of_rank, spatial_names


def _window(
    x: Tensor, kernel: Integers, stride: Integers | None, pad: Padding, dilation: Integers, ceil_mode: bool
) -> list[Slide]:
    window = windows.slides(x, kernel, kernel if stride is None else stride, pad, dilation, ceil_mode)
    windows.check_fit(window)
    if any(max(capacity(slide.before), capacity(slide.after)) >= slide.span for slide in window):
        arguments.refuse(f"pad {pad} must be less than kernel {kernel}, or a window would hold no element.")
    return window


def _reading(x: Tensor, window: Sequence[Slide], fill: float) -> Term:
    padded = windows.padded(x, window, fill)
    return lambda index, taps: padded[*index[:2], *windows.positions(window, index[2:], taps)]


def _lowest(x: Tensor) -> float:
    return -math.inf if x.dtype.is_float else x.dtype.limits[0]


def _maxima(x: Tensor, sizes: Sequence[int], over: dict[str, int], element: Term, name: str) -> Tensor:
    taps, names = tuple(map(reduce_axis, over.values(), over)), ["n", "c", *spatial_names(len(sizes))]
    return stage(
        (*x.shape[:2], *sizes), lambda index: reductions.max(element(index, taps), taps), name, names
    )


def _means(
    x: Tensor,
    sizes: Sequence[int],
    over: dict[str, int],
    element: Term,
    count: Callable[[int, Expression], Expression | int],
    name: str,
) -> Tensor:
    """`count(spatial axis, step)` is the number of elements that a window has along that axis."""
    arguments.floats(x=x)
    shape, names = (*x.shape[:2], *sizes), ["n", "c", *spatial_names(len(sizes))]
    total = summed(shape, over, lambda index, taps: widened(element(index, taps)), "total", names)

    def mean(index: Indices) -> Expression:
        divisor = count(0, index[2])
        for axis in range(1, len(sizes)):
            divisor = divisor * count(axis, index[2 + axis])
        return cast(total[index] / cast(divisor, total.dtype), x.dtype)

    return stage(shape, mean, name, names)


@operator
def max_pool(
    x: Tensor,
    kernel: Integers,
    *,
    stride: Integers | None = None,
    pad: Padding = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    name: str = "max_pool",
) -> Tensor:
    """The greatest element of each window of x (n, c, ...). The stride defaults to the kernel."""
    window = _window(x, kernel, stride, pad, dilation, ceil_mode)
    sizes = [slide.steps for slide in window]
    return _maxima(x, sizes, windows.tap_axes(window), _reading(x, window, _lowest(x)), name)


@operator
def avg_pool(
    x: Tensor,
    kernel: Integers,
    *,
    stride: Integers | None = None,
    pad: Padding = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    name: str = "avg_pool",
) -> Tensor:
    """The mean of each window of x (n, c, ...). The stride defaults to the kernel.

    Padding counts as zeros, or else not at all. What a window covers beyond the padding never counts.
    """
    window = _window(x, kernel, stride, pad, dilation, ceil_mode)
    count_padding, sizes = arguments.flag("count_padding", count_padding), [slide.steps for slide in window]

    def count(axis: int, step: Expression) -> Expression | int:
        return window[axis].taps_counted(step, count_padding)

    return _means(x, sizes, windows.tap_axes(window), _reading(x, window, 0), count, name)


class _Bins:
    """Adaptive pooling's windows: each is one of n equal parts of its axis, rounded outwards."""

    def __init__(self, x: Tensor, size: Integers) -> None:
        self.x, self.sizes = x, arguments.integers("size", size, windows.spatial_rank(x))
        pairs = list(zip(x.shape[2:], self.sizes, strict=True))
        # A bin starts at most n - gcd(extent, n) n-ths past an element, which gives the longest one.
        units = [1 if is_sized(extent) else math.gcd(extent, n) for extent, n in pairs]
        longest = [(extent + 2 * n - unit - 1) // n for (extent, n), unit in zip(pairs, units, strict=True)]
        self.over = dict(zip(spatial_names(len(pairs), "r"), longest, strict=True))

    def start(self, axis: int, step: Expression) -> Expression:
        return step * self.x.shape[2 + axis] // self.sizes[axis]

    def length(self, axis: int, step: Expression) -> Expression:
        extent, n = self.x.shape[2 + axis], self.sizes[axis]
        return ((step + 1) * extent + n - 1) // n - self.start(axis, step)

    def reading(self, fill: float) -> Term:
        def element(index: Indices, taps: Indices) -> Expression:
            source, inside = list(index[:2]), []
            for axis, (step, tap) in enumerate(zip(index[2:], taps, strict=True)):
                source.append(self.start(axis, step) + tap)
                # The second condition follows from the first, but lets the bounds check prove the load safe.
                inside += [tap < self.length(axis, step), source[-1] < self.x.shape[2 + axis]]
            return if_then_else(logical_and(*inside), self.x[tuple(source)], cast(fill, self.x.dtype))

        return element


@operator
def adaptive_max_pool(x: Tensor, size: Integers, *, name: str = "adaptive_max_pool") -> Tensor:
    """Max pooling of x (n, c, ...) to the given spatial size, with PyTorch's windows."""
    bins = _Bins(x, size)
    return _maxima(x, bins.sizes, bins.over, bins.reading(_lowest(x)), name)


@operator
def adaptive_avg_pool(x: Tensor, size: Integers, *, name: str = "adaptive_avg_pool") -> Tensor:
    """Average pooling of x (n, c, ...) to the given spatial size, with PyTorch's windows."""
    bins = _Bins(x, size)
    return _means(x, bins.sizes, bins.over, bins.reading(0), bins.length, name)


@operator
def global_max_pool(x: Tensor, *, name: str = "global_max_pool") -> Tensor:
    """The greatest element of each channel of x (n, c, ...), as (n, c, 1, ...)."""
    arguments.least_rank(3, x=x)
    return reduce_max(x, axis=range(2, len(x.shape)), keepdims=True, name=name)


@operator
def global_avg_pool(x: Tensor, *, name: str = "global_avg_pool") -> Tensor:
    """The mean of each channel of x (n, c, ...), as (n, c, 1, ...)."""
    arguments.least_rank(3, x=x)
    return reduce_mean(x, axis=range(2, len(x.shape)), keepdims=True, name=name)


max_pool1d, max_pool2d, max_pool3d = (of_rank(rank, max_pool) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (of_rank(rank, avg_pool) for rank in (1, 2, 3))
