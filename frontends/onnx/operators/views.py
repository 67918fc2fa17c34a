"""Operators that only rearrange elements, by a map of indices that is known at import."""

import itertools
import math

from ....compiler import nn
from ....compiler.language.sizes import capacity
from ....compiler.language.tensor import Tensor
from ....compiler.nn.stages import broadcast_shape, resized, stage
from ....compiler.nn.views import selection
from ....runtime.module.arguments import Array
from .. import limits
from ..registry import NodeContext, lowering, refuse
from .common import axis_of, chosen, filled


@lowering("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: bool = False) -> Tensor:
    return nn.reshape(x, [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


@lowering("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > len(x.shape):
        refuse(f"axis {axis} is outside the shape {x.shape}.")
    return nn.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowering("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes and any(not isinstance(extent, int) and extent.least <= 1 for extent in x.shape):
        refuse(f"with no axes, it would remove an axis of {list(x.shape)} only in the calls where that is 1.")
    return nn.squeeze(x, axes or None)


@lowering("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    return nn.unsqueeze(x, axes)


@lowering("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return nn.transpose(x, perm)


@lowering("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor | Array:
    return filled(x, broadcast_shape("its input and the shape", x.shape, tuple(shape)))


@lowering("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor | Array:
    shape = tuple(extent * times for extent, times in zip(x.shape, repeats, strict=True))
    if 0 in shape or shape == x.shape:
        return filled(x, shape)
    axes = list(zip(x.shape, shape, strict=True))
    return stage(
        shape, lambda at: x[tuple(i if n == m else i % n for i, (n, m) in zip(at, axes, strict=True))], "tile"
    )


@lowering("Slice")
def slice_(
    node: NodeContext,
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor | Array:
    axes = [axis_of(x, axis) for axis in (range(len(starts)) if axes is None else axes)]
    steps = steps or [1] * len(axes)
    # Going backwards from before the first element, ONNX starts at that element, and Python selects nothing.
    comparer, shape = node.builder.comparer, list(x.shape)
    starts = [
        comparer.larger(start, -x.shape[axis]) if step < 0 and start != -1 else start
        for start, axis, step in zip(starts, axes, steps, strict=True)
    ]
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        shape[axis] = selection(x.shape[axis], bounds[0], bounds[1], bounds[2], comparer)[2]
    return filled(x, shape) if 0 in shape else nn.slice(x, starts, ends, step=steps, axis=axes)


def pieces(x: Tensor, extents: int | list[int], axis: int) -> list[Tensor | Array]:
    """Cut x into pieces of the listed extents, or else all of one extent but for a shorter last one."""
    whole = x.shape[axis]
    if isinstance(extents, int):
        if extents < 1 or whole > extents * limits.LIST_LENGTH:
            refuse(f"cannot cut {whole} into pieces of {extents}; the limit is {limits.LIST_LENGTH} pieces.")
        extents = [min(extents, whole - start) for start in range(0, whole, extents)]
    if sum(extents) != whole or min(map(capacity, extents)) < 0:
        refuse(f"pieces of {extents!r:.80} do not make up axis {axis} of the shape {x.shape}.")
    return [
        nn.slice(x, start, stop, axis=axis, name="split")
        if stop != start
        else filled(x, resized(x.shape, axis, 0))
        for start, stop in itertools.pairwise(itertools.accumulate(extents, initial=0))
    ]


@lowering("Split", takes_empty=True)
def split(
    node: NodeContext, x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor | Array, ...]:
    axis, count = axis_of(x, axis), len(node.wanted)
    if (len(split) if split else num_outputs or count) != count:
        refuse(f"it has {count} outputs, which is not the number of its pieces.")
    whole, each, comparer = x.shape[axis], (x.shape[axis] + count - 1) // count, node.builder.comparer
    equal = (comparer.larger(comparer.smaller(each, whole - n * each), 0) for n in range(count))
    return tuple(pieces(x, split or list(equal), axis))


@lowering("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, _, height, width), b = x.shape, blocksize
    layouts = {"DCR": ((b, b, -1), (0, 3, 4, 1, 5, 2)), "CRD": ((-1, b, b), (0, 1, 4, 2, 5, 3))}
    depth, order = chosen("mode", mode, layouts)
    blocks = nn.transpose(nn.reshape(x, (batch, *depth, height, width)), order)
    return nn.reshape(blocks, (batch, -1, height * b, width * b))


@lowering("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), b = x.shape, blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = nn.transpose(nn.reshape(x, (batch, channels, height // b, b, width // b, b)), order)
    return nn.reshape(blocks, (batch, -1, height // b, width // b))
