"""Pools that are not a plain maximum or mean, and the operators that undo a sliding window."""

import math
from collections.abc import Sequence
from typing import Unpack

from .....compiler import nn
from .....compiler.language import reductions
from .....compiler.language.expression import Expression, Operand
from .....compiler.language.functions import cast, if_then_else, isnan, logical_and, max_value
from .....compiler.language.promotion import as_expression
from .....compiler.language.tensor import Tensor
from .....compiler.nn import windows
from .....compiler.nn.precision import widened
from .....compiler.nn.stages import Indices, numbered, stage
from .....compiler.nn.summation import summed
from .....runtime.dtypes import DType
from ...registry import NodeContext, lowering, refuse
from ..windows import WindowAttributes, WindowGeometry, window_of


def _slides(x: Tensor, given: WindowGeometry, ceil_mode: bool) -> list[windows.Slide]:
    slides = windows.slides(x, given.kernel, given.strides, given.sides, given.dilations, ceil_mode)
    windows.check_fit(slides)
    return slides


def _offset(index: Sequence[Operand], shape: Sequence[int]) -> Expression:
    """Of an element in a row-major tensor."""
    return as_expression(sum(each * math.prod(shape[axis + 1 :]) for axis, each in enumerate(index)))


@lowering("MaxPool")
def max_pool(
    node: NodeContext,
    x: Tensor,
    *,
    ceil_mode: bool = False,
    storage_order: bool = False,
    **window: Unpack[WindowAttributes],
) -> tuple[Tensor, ...]:
    """The second output is the offset in x of each window's first greatest element."""
    given, extents = window_of(x, None, **window), x.shape[2:]
    best = nn.max_pool(
        x, given.kernel, stride=given.strides, pad=given.sides, dilation=given.dilations, ceil_mode=ceil_mode
    )
    if not any(node.wanted[1:]):
        return (best,)
    slides = _slides(x, given, ceil_mode)
    taps = tuple(map(reductions.reduce_axis, given.kernel))

    def first(index: Indices) -> Expression:
        at = [
            slide.at(step, tap) - slide.before
            for slide, step, tap in zip(slides, index[2:], taps, strict=True)
        ]
        inside = logical_and(*((each >= 0) & (each < n) for each, n in zip(at, extents, strict=True)))
        value = x[*index[:2], *at]
        is_best = if_then_else(inside, (value == best[index]) | isnan(value), False)
        offset = cast(_offset(at, extents), DType.INT64)
        return reductions.min(if_then_else(is_best, offset, max_value(DType.INT64)), taps)

    in_image = stage(best.shape, first, "first_best")

    def in_tensor(index: Indices) -> Expression:
        offset = in_image[index]
        if storage_order:
            at = [offset // math.prod(extents[axis + 1 :]) % n for axis, n in enumerate(extents)]
            offset = _offset(at[::-1], extents[::-1])
        return _offset(index[:2], x.shape) + offset

    return best, stage(best.shape, in_tensor, "indices")


@lowering("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, ceil_mode: bool = False, **window: Unpack[WindowAttributes]) -> Tensor:
    if p < 1:
        refuse(f"p must be at least 1, but is {p}.")
    slides = _slides(x, window_of(x, None, **window), ceil_mode)
    powers = windows.padded(nn.elementwise(lambda x: abs(widened(x)) ** p, x, name="powers"), slides, 0)
    total = summed(
        (*x.shape[:2], *(slide.steps for slide in slides)),
        windows.tap_axes(slides),
        lambda index, taps: powers[*index[:2], *windows.positions(slides, index[2:], taps)],
        "total",
    )
    return nn.elementwise(lambda total: cast(total ** (1 / p), x.dtype), total, name="lp_pool")


@lowering("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Each pixel sums the taps that fall on it."""
    rank = len(image_shape)
    pads, ones = pads or [0] * 2 * rank, [1] * rank
    columns = image_shape, block_shape, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    slides = [windows.Slide(*each) for each in zip(*columns, strict=True)]
    steps = [slide.steps for slide in slides]
    if len(x.shape) != 3 or x.shape[2] != math.prod(steps):
        refuse(f"the shape {x.shape} has not one column for each of the image's {steps} blocks.")
    blocks = nn.reshape(x, (x.shape[0], -1, *block_shape, *steps))

    def term(index: Indices, taps: Indices) -> Expression:
        at, hits = [], []
        for slide, position, tap in zip(slides, index[2:], taps, strict=True):
            start = position + slide.before - tap * slide.dilation
            at.append(start // slide.stride)
            hits += [start % slide.stride == 0, at[-1] >= 0, at[-1] < slide.steps]
        return if_then_else(logical_and(*hits), widened(blocks[*index[:2], *taps, *at]), 0)

    over = dict(zip(numbered("r", rank), block_shape, strict=True))
    return nn.cast(summed((*blocks.shape[:2], *image_shape), over, term, "image"), x.dtype)
