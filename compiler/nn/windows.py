"""The geometry that convolution and pooling share: a window that slides over x (n, c, ...)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..language.expression import Expression
from ..language.functions import maximum, minimum
from ..language.linear import Extent
from ..language.sizes import capacity, is_sized
from ..language.tensor import Tensor
from . import arguments
from .arguments import Integers, Padding, Parameters, operator
from .indexing import constant_padded
from .stages import Indices


@dataclass(frozen=True)
class Slide:
    """How a window moves along one spatial axis. Positions count from the start of the padding."""

    size: Extent
    kernel: int
    stride: int
    dilation: int
    before: Extent
    after: Extent
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded_size(self) -> Extent:
        return self.before + self.size + self.after

    @property
    def steps(self) -> Extent:
        if not self.ceil_mode:
            return (self.padded_size - self.span) // self.stride + 1
        # The last window may pass the end, but may not start in the padding there.
        if is_sized(self.padded_size):
            end = self.before + self.size + min(self.after - self.span + self.stride, 0)
            return (end + self.stride - 1) // self.stride
        last = -((self.span - self.padded_size) // self.stride)
        return last + (last * self.stride < self.before + self.size)

    @property
    def overhang(self) -> int:
        """How far the last window passes the end of the padding, as it may in ceil mode, at most."""
        if is_sized(self.padded_size):
            return self.stride - 1 if self.ceil_mode else 0
        return max((self.steps - 1) * self.stride + self.span - self.padded_size, 0)

    def at(self, step: Expression, tap: Expression) -> Expression:
        return step * self.stride + tap * self.dilation

    def taps_counted(self, step: Expression, count_padding: bool) -> Expression | int:
        """How many taps of a window fall on the data, or on the data and its padding."""
        first, size = (0, self.padded_size) if count_padding else (self.before, self.size)
        if size == self.padded_size + self.overhang:
            return self.kernel
        start = step * self.stride - first
        if self.dilation == 1:
            return minimum(start + self.kernel, size) - maximum(start, 0)
        return minimum(-((start - size) // self.dilation), self.kernel) - maximum(
            -(start // self.dilation), 0
        )


def spatial_rank(x: Tensor) -> int:
    if not 3 <= len(x.shape) <= 5:
        arguments.refuse(
            f"x must have a batch axis, a channel axis and 1 to 3 more, but has shape {x.shape}."
        )
    return len(x.shape) - 2


def spatial_names(rank: int, prefix: str = "") -> list[str]:
    return [prefix + letter for letter in "zyx"[-rank:]]


def slides(
    x: Tensor, kernel: Integers, stride: Integers, pad: Padding, dilation: Integers, ceil_mode: bool = False
) -> list[Slide]:
    rank, ceil_mode = spatial_rank(x), arguments.flag("ceil_mode", ceil_mode)
    columns = zip(
        x.shape[2:],
        arguments.integers("kernel", kernel, rank),
        arguments.integers("stride", stride, rank),
        arguments.integers("dilation", dilation, rank),
        arguments.padding("pad", pad, rank),
        strict=True,
    )
    return [Slide(*column[:4], *column[4], ceil_mode) for column in columns]


def check_fit(window: Sequence[Slide], labels: Sequence[str] = ("axis 2", "axis 3", "axis 4")) -> None:
    for label, slide in zip(labels, window, strict=False):
        if capacity(slide.steps) < 1:
            cause = (
                f"the kernel spans {slide.span}, but {label} is only {slide.padded_size} with its padding."
            )
            arguments.refuse(cause, "Use a smaller kernel, or more pad.")


def padded(x: Tensor, window: Sequence[Slide], fill: float) -> Tensor:
    sides = [(0, 0), (0, 0), *((slide.before, slide.after + slide.overhang) for slide in window)]
    return constant_padded(x, sides, fill, "padded", ["n", "c", *spatial_names(len(window))])


def positions(window: Sequence[Slide], steps: Indices, taps: Indices) -> Indices:
    return tuple(slide.at(step, tap) for slide, step, tap in zip(window, steps, taps, strict=True))


def tap_axes(window: Sequence[Slide]) -> dict[str, int]:
    return dict(zip(spatial_names(len(window), "r"), (slide.kernel for slide in window), strict=True))


def of_rank(rank: int, general: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
    """An operator such as conv2d: the general one, for exactly `rank` spatial axes."""

    @functools.wraps(general)
    def function(*positional: Parameters.args, **named: Parameters.kwargs) -> Tensor:
        x = positional[0] if positional else named.get("x")
        if isinstance(x, Tensor) and len(x.shape) != rank + 2:
            arguments.refuse(
                f"x must have a batch axis, a channel axis and {rank} more, but has shape {x.shape}."
            )
        return general(*positional, **named)

    function.__name__ = function.__qualname__ = f"{general.__name__}{rank}d"
    return operator(function)
