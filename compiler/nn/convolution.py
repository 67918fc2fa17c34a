"""Convolutions in one to three dimensions, with channels first. As in all networks, they are correlations."""

from collections.abc import Callable, Sequence

from ..language.expression import Expression
from ..language.functions import cast, if_then_else, logical_and
from ..language.sizes import capacity
from ..language.tensor import Tensor
from . import arguments, windows
from .arguments import Integers, Padding, operator
from .indexing import constant_padded
from .precision import sum_dtype, widened, working_dtype
from .products import check_bias, contraction
from .stages import Indices, stage
from .windows import Slide, of_rank, spatial_names


def _window(x: Tensor, weight: Tensor, stride: Integers, pad: Padding, dilation: Integers) -> list[Slide]:
    if len(weight.shape) != windows.spatial_rank(x) + 2:
        arguments.refuse(
            f"weight must have {len(x.shape)} dimensions, as x has, but has shape {weight.shape}."
        )
    return windows.slides(x, weight.shape[2:], stride, pad, dilation)


def _adding(bias: Tensor | None) -> Callable[[Expression, Indices], Expression] | None:
    return None if bias is None else lambda value, index: value + widened(bias[index[1]])


@operator
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Integers = 1,
    pad: Padding = 0,
    dilation: Integers = 1,
    groups: int = 1,
    name: str = "conv",
) -> Tensor:
    """Correlate x (n, c, ...) with weight (filters, c / groups, ...), and add bias (filters,)."""
    window, groups = _window(x, weight, stride, pad, dilation), arguments.integer("groups", groups)
    (filters, depth), dtype = weight.shape[:2], sum_dtype(x, weight)
    if filters % groups:
        arguments.refuse(f"groups ({groups}) must divide the {filters} filters of weight.")
    if depth * groups != x.shape[1]:
        arguments.refuse(f"weight reads {depth} channels in each of {groups} groups, but x has {x.shape[1]}.")
    arguments.vectors(filters, bias=bias)
    check_bias(bias, dtype)
    windows.check_fit(window)
    padded = windows.padded(x, window, 0)

    def term(index: Indices, taps: Indices) -> Expression:
        channel = index[1] // (filters // groups) * depth + taps[0]
        pixel = padded[index[0], channel, *windows.positions(window, index[2:], taps[1:])]
        return widened(pixel) * widened(weight[index[1], *taps])

    shape = (x.shape[0], filters, *(slide.steps for slide in window))
    over, names = {"rc": depth} | windows.tap_axes(window), ["n", "f", *spatial_names(len(window))]
    return contraction(shape, over, term, dtype, name, names, _adding(bias))


@operator
def depthwise_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Integers = 1,
    pad: Padding = 0,
    dilation: Integers = 1,
    name: str = "depthwise_conv",
) -> Tensor:
    """Correlate each channel of x (n, c, ...) with its filter in weight (c, 1, ...), and add bias (c,)."""
    window, dtype = _window(x, weight, stride, pad, dilation), sum_dtype(x, weight)
    if weight.shape[:2] != (x.shape[1], 1):
        cause = f"weight must have shape ({x.shape[1]}, 1, ...), but has {weight.shape}."
        arguments.refuse(cause, "For several filters a channel, use kf.nn.conv with groups.")
    arguments.vectors(x.shape[1], bias=bias)
    check_bias(bias, dtype)
    windows.check_fit(window)
    padded = windows.padded(x, window, 0)

    def term(index: Indices, taps: Indices) -> Expression:
        pixel = padded[*index[:2], *windows.positions(window, index[2:], taps)]
        return widened(pixel) * widened(weight[index[1], 0, *taps])

    shape, names = (*x.shape[:2], *(slide.steps for slide in window)), ["n", "c", *spatial_names(len(window))]
    return contraction(shape, windows.tap_axes(window), term, dtype, name, names, _adding(bias))


class _Phases:
    """One axis of a transposed convolution, as `stride` ordinary convolutions whose results interleave.

    Before the padding is cut off, output `step * stride + phase` receives only the kernel's positions
    `phase`, `phase + stride` and so on. Putting zeros into the input would be `stride` times the work.
    """

    def __init__(self, slide: Slide, output_pad: int) -> None:
        self.slide, stride = slide, slide.stride
        self.size = (slide.size - 1) * stride + slide.span + output_pad - slide.before - slide.after
        # With one phase, dilation spaces out the reads of x. With several, it puts zeros into the kernel.
        self.spacing = slide.dilation if stride == 1 else 1
        self.taps = -(-slide.span // (stride * self.spacing))
        first, last = slide.before // stride, (slide.before + self.size - 1) // stride
        self.steps = last - first + 1
        #: The padding of x under which step 0 and tap 0 read its first element. Negative widths cut.
        self.sides = ((self.taps - 1) * self.spacing - first, last + 1 - slide.size)

    def position(self, phase: Expression, tap: Expression) -> Expression:
        """The position in the dilated kernel. Taps run backwards, so that the reads of x run forwards."""
        return phase + (self.taps - 1 - tap) * (self.slide.stride * self.spacing)


def _phase_weights(weight: Tensor, axes: Sequence[_Phases], groups: int) -> Tensor:
    """The weight as (filters, phases..., c / groups, taps...), with zeros where a phase has no tap."""
    rank, depth, width = len(axes), weight.shape[0] // groups, weight.shape[1]

    def element(index: Indices) -> Expression:
        source, exists = [index[0] // width * depth + index[rank + 1], index[0] % width], []
        for axis, phase, tap in zip(axes, index[1 : rank + 1], index[rank + 2 :], strict=True):
            position, dilation = axis.position(phase, tap), axis.slide.dilation
            source.append(position // dilation)
            exists += [position % dilation < 1, source[-1] < axis.slide.kernel]
        return if_then_else(logical_and(*exists), weight[tuple(source)], cast(0, weight.dtype))

    shape = (width * groups, *(axis.slide.stride for axis in axes), depth, *(axis.taps for axis in axes))
    return stage(shape, element, "phase_weights")


@operator
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Integers = 1,
    pad: Padding = 0,
    output_pad: Integers = 0,
    dilation: Integers = 1,
    groups: int = 1,
    name: str = "conv_transpose",
) -> Tensor:
    """The transpose of `conv`, with x (n, c, ...), weight (c, filters / groups, ...) and bias (filters,).

    `pad` is cut off the sides of the result, and `output_pad` extends its end.
    """
    window, groups = _window(x, weight, stride, pad, dilation), arguments.integer("groups", groups)
    rank, channels, dtype = len(window), x.shape[1], sum_dtype(x, weight)
    if weight.shape[0] != channels:
        arguments.refuse(f"weight is for {weight.shape[0]} channels, but x has {channels}.")
    if channels % groups:
        arguments.refuse(f"groups ({groups}) must divide the {channels} channels of x.")
    depth, width = channels // groups, weight.shape[1]
    arguments.vectors(width * groups, bias=bias)
    check_bias(bias, dtype)
    axes = list(map(_Phases, window, arguments.integers("output_pad", output_pad, rank, least=0)))
    if min(capacity(axis.size) for axis in axes) < 1:
        arguments.refuse(f"pad {pad} cuts off the whole result.")
    names = spatial_names(rank)
    padded = constant_padded(
        x, [(0, 0), (0, 0), *(axis.sides for axis in axes)], 0, "padded", ["n", "c", *names]
    )
    filters = _phase_weights(weight, axes, groups)

    def term(index: Indices, taps: Indices) -> Expression:
        reads = (
            step + tap * axis.spacing for axis, step, tap in zip(axes, index[-rank:], taps[1:], strict=True)
        )
        pixel = padded[index[0], index[1] // width * depth + taps[0], *reads]
        return widened(pixel) * widened(filters[*index[1:-rank], *taps])

    shape = (x.shape[0], *filters.shape[: rank + 1], *(axis.steps for axis in axes))
    over = dict(zip(["rc", *spatial_names(rank, "r")], filters.shape[rank + 1 :], strict=True))
    phase_names = ["n", "f", *spatial_names(rank, "p"), *names]
    phases = contraction(shape, over, term, working_dtype(dtype), "phases", phase_names)

    def interleaved(index: Indices) -> Expression:
        at = [
            (i + slide.before % slide.stride, slide.stride)
            for i, slide in zip(index[2:], window, strict=True)
        ]
        value = phases[*index[:2], *(i % stride for i, stride in at), *(i // stride for i, stride in at)]
        return cast(value if bias is None else value + widened(bias[index[1]]), dtype)

    return stage((*shape[:2], *(axis.size for axis in axes)), interleaved, name, ["n", "f", *names])


conv1d, conv2d, conv3d = (of_rank(rank, conv) for rank in (1, 2, 3))
depthwise_conv1d, depthwise_conv2d, depthwise_conv3d = (of_rank(rank, depthwise_conv) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (of_rank(rank, conv_transpose) for rank in (1, 2, 3))
