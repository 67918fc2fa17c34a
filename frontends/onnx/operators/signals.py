"""Fourier transforms, as products with a matrix of sines and cosines, and the mel filter bank."""

import math

import numpy as np

from ....compiler import nn
from ....compiler.language.expression import Expression
from ....compiler.language.functions import cast, exp, floor, if_then_else, log1p
from ....compiler.language.tensor import Tensor
from ....compiler.nn.products import contraction
from ....compiler.nn.stages import Indices, replaced, resized, stage
from ....runtime.dtypes import DType
from .. import limits
from ..registry import NodeContext, lowering, refuse
from .common import axis_of
from .control.branches import along_given_axis


def _transformed(
    node: NodeContext, x: Tensor, axis: int, length: int | None, inverse: bool, onesided: bool
) -> Tensor:
    """The last axis of x is a real part, and perhaps an imaginary one.

    The sum is in float64, since a spectrum's small values are differences of terms as large as its peak.
    """
    if (axis := axis_of(x, axis)) == len(x.shape) - 1 or x.shape[-1] > 2:
        refuse(f"the last axis of the shape {x.shape} must hold only the parts of a complex number.")
    is_real = inverse and onesided
    length = (2 * (x.shape[axis] - 1) if is_real else x.shape[axis]) if length is None else length
    if not 1 <= length <= limits.FOURIER_LENGTH:
        refuse(f"its length must be from 1 to {limits.FOURIER_LENGTH:,}, but is {length:,}.")
    half = length // 2 + 1
    terms, results = (
        min(half if is_real else length, x.shape[axis]),
        half if onesided and not inverse else length,
    )
    roots = np.exp(np.arange(length) * (2j if inverse else -2j) * math.pi / length) / (
        length if inverse else 1
    )
    factors = roots[np.outer(np.arange(results), np.arange(terms)) % length]
    if is_real:
        # Each frequency stands for its mirror image too, unless it is its own.
        factors *= 1 + (2 * np.arange(terms) % length > 0)
    by_part = np.array([[factors.real, -factors.imag], [factors.imag, factors.real]])
    matrix = node.constant(by_part[: 1 if is_real else 2, : x.shape[-1]], DType.FLOAT64)

    def term(index: Indices, over: Indices) -> Expression:
        value = x[*replaced(index[:-1], axis, over[0]), over[1]]
        return cast(value, DType.FLOAT64) * matrix[index[-1], over[1], index[axis], over[0]]

    shape = (*resized(x.shape, axis, results)[:-1], matrix.shape[0])
    return nn.cast(contraction(shape, {"k": terms, "part": x.shape[-1]}, term, DType.FLOAT64, "dft"), x.dtype)


@lowering("DFT")
def dft(
    node: NodeContext,
    x: Tensor,
    dft_length: int | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    def along(axis: int) -> Tensor:
        return _transformed(node, x, axis, dft_length, inverse, onesided)

    if not isinstance(axis, Tensor):
        return along((1 if node.opset < 20 else -2) if axis is None else axis)
    if dft_length is not None or onesided:
        return along(node.needed(axis, "its input axis").item())
    return along_given_axis(node, axis, len(x.shape), len(x.shape) - 1, along)


@lowering("STFT")
def stft(
    node: NodeContext,
    signal: Tensor,
    frame_step: int,
    window: Tensor | None = None,
    frame_length: int | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    batch, samples, parts = signal.shape
    length = frame_length or (window.shape[0] if window else samples)

    def element(index: Indices) -> Expression:
        value = signal[index[0], index[1] * frame_step + index[2], index[3]]
        return value * window[index[2]] if window else value

    frames = stage((batch, 1 + (samples - length) // frame_step, length, parts), element, "frames")
    return _transformed(node, frames, 2, length, inverse=False, onesided=onesided)


@lowering("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: DType = DType.FLOAT32,
) -> Tensor:
    """A triangle for each mel bin. Its corners are evenly spaced in log(1 + hertz / 700)."""

    def corner(index: Indices) -> Expression:
        low, high = (
            log1p(cast(each[()], DType.FLOAT64) / 700) for each in (lower_edge_hertz, upper_edge_hertz)
        )
        hertz = 700 * (exp(low + (high - low) * index[0] / (num_mel_bins + 2)) - 1)
        return floor((dft_length + 1) * hertz / sample_rate[()])

    corners = stage((num_mel_bins + 2,), corner, "corners")

    def weight(index: Indices) -> Expression:
        at, (left, peak, right) = index[0], (corners[index[1] + shift] for shift in range(3))
        slope = if_then_else(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return cast(
            if_then_else(at == peak, 1, if_then_else((at > left) & (at < right), slope, 0)), output_datatype
        )

    return stage((dft_length // 2 + 1, num_mel_bins), weight, "mel_weights")
