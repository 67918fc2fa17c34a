"""Winograd's convolution: a 3x3 convolution of stride 1 with fewer multiplications.

The image is cut into tiles of m x m outputs, which read (m + 2) x (m + 2) inputs. Each tile is transformed
along its columns and then its rows. Each of the (m + 2)² points is then a matrix product over the channels,
with weights that were transformed once. Two more transforms give the tile's outputs.
"""

import math
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..graph.rewriting import redefined
from ..graph.structure import divisions, is_product
from ..language import reductions
from ..language.expression import Expression, Index, Load, load_at, rewrite, substitute
from ..language.functions import if_then_else
from ..language.linear import Linear, Variable, row_major
from ..language.tensor import Tensor, compute, define
from ..language.workload import Workload
from .transforms import TAPS, Transforms, transformed


@dataclass(frozen=True)
class Convolution:
    """A stage `sum(image[..., y + ry, x + rx, c] * weight[f, c, ry, rx])` over the axes (..., y, x, f)."""

    stage: Tensor
    image: Load
    weight: Load
    taps: tuple[Variable, Variable]
    channel: Variable

    @property
    def filters(self) -> int:
        return self.stage.shape[-1]

    def tiles(self, size: int) -> tuple[int, ...]:
        """How many tiles there are along each batch axis, down the image and across it."""
        *batch, height, width, _ = self.stage.shape
        return (*batch, -(-height // size), -(-width // size))


def find_convolution(workload: Workload) -> Convolution | None:
    """The convolution of a kernel that has nothing else but padding before it and an epilogue after it."""
    output, *more = workload.outputs
    sums = [each for each in workload.tensors if each.reduction]
    if more or len(sums) != 1 or not (is_product(stage := sums[0]) and stage.dtype is DType.FLOAT32):
        return None
    own = tuple(axis.form for axis in output.axes)
    reads = [(each, load) for each in workload.tensors for load in each.loads if load.tensor is stage]
    if output.shape != stage.shape or any(each is not output or load.forms != own for each, load in reads):
        return None
    factors = [each for each in stage.expressions[0].operands if isinstance(each, Load)]
    if len(factors) != 2 or len(stage.expressions) != 1 or len(stage.axes) < 3 or len(stage.reduce_axes) != 3:
        return None
    image, weight = sorted(factors, key=lambda load: load.tensor.constant)
    if any(load.conditional or None in load.forms or divisions(load.forms) for load in factors):
        return None
    *pixel, feature = stage.axes
    if not weight.tensor.constant or feature in image.variables or not weight.variables.isdisjoint(pixel):
        return None
    down, across = (_tap_along(axis, stage, image) for axis in pixel[-2:])
    if down is None or across is None or down is across:
        return None
    (channel,) = set(stage.reduce_axes) - {down, across}
    return Convolution(stage, image, weight, (down, across), channel)


def _tap_along(axis: Variable, stage: Tensor, image: Load) -> Variable | None:
    """The reduction axis of three taps that moves through the image exactly as this axis does."""

    def strides(variable: Variable) -> list[int | None]:
        return [form.stride(variable) for form in image.forms if form]

    taps = (tap for tap in stage.reduce_axes if tap.extent == TAPS and strides(tap) == strides(axis))
    return next(taps, None)


def with_winograd(workload: Workload, convolution: Convolution, size: int) -> Workload:
    """The same kernel, by tiles of `size` x `size` outputs."""
    matrices, points = Transforms.for_tile(size), size + TAPS - 1
    grid, stage = convolution.tiles(size), convolution.stage
    tiles, channels, filters = math.prod(grid), convolution.channel.extent, convolution.filters
    patches, weights = _patches(convolution, size), _transformed_weights(convolution, matrices)
    half_input = compute(
        (tiles, points, points, channels),
        lambda tile, a, x, c: transformed(matrices.of_input, a, lambda y: patches[tile, y, x, c]),
        "input_columns",
    )
    inputs = compute(
        (tiles, points, points, channels),
        lambda tile, a, b, c: transformed(matrices.of_input, b, lambda x: half_input[tile, a, x, c]),
        "input_transform",
    )
    c = reductions.reduce_axis(channels, "c")
    products = compute(
        (tiles, points, points, filters),
        lambda tile, a, b, f: reductions.sum(inputs[tile, a, b, c] * weights[a, b, c, f], axis=c),
        "products",
    )
    half_output = compute(
        (tiles, size, points, filters),
        lambda tile, y, b, f: transformed(matrices.of_products, y, lambda a: products[tile, a, b, f]),
        "output_columns",
    )
    (output,) = workload.outputs
    *batch, y, x, f = (axis.form for axis in output.axes)
    tile = row_major([*batch, y // size, x // size], grid)
    total = transformed(
        matrices.of_products,
        Index(x % size),
        lambda b: load_at(half_output, [tile, y % size, Linear.of(b), f]),
    )

    def replaced(node: Expression) -> Expression:
        return total if isinstance(node, Load) and node.tensor is stage else node

    if output is stage:
        result = define(output.name, output.axes, total)
    else:
        result = redefined(output, lambda body: rewrite(body, replaced))
    return Workload(workload.inputs, [result], f"{workload.name}_winograd{size}")


def _patches(convolution: Convolution, size: int) -> Tensor:
    """What each tile reads. Where the last tiles pass the end of the image, that is zeros."""
    grid, points = convolution.tiles(size), size + TAPS - 1
    *batch, y, x, _ = convolution.stage.axes
    tile, c = Variable("tile", math.prod(grid)), Variable("c", convolution.channel.extent)
    down, across = Variable("y", points), Variable("x", points)
    *images, tile_y, tile_x = (
        tile.form // math.prod(grid[number + 1 :]) % extent for number, extent in enumerate(grid)
    )
    row, column = tile_y * size + down.form, tile_x * size + across.form
    values = {**dict(zip(batch, images, strict=True)), y: row, x: column, convolution.channel: c.form}
    pixel = substitute(convolution.image, values | dict.fromkeys(convolution.taps, Linear.of(0)))
    is_inside = (Index(row) < y.extent + TAPS - 1) & (Index(column) < x.extent + TAPS - 1)
    return define("patches", (tile, down, across, c), if_then_else(is_inside, pixel, 0))


def _transformed_weights(convolution: Convolution, matrices: Transforms) -> Tensor:
    a, b = (Variable(name, len(matrices.of_filter)) for name in "ab")

    def along_row(y: int) -> Expression:
        def tap(x: int) -> Expression:
            return substitute(
                convolution.weight, dict(zip(convolution.taps, map(Linear.of, (y, x)), strict=True))
            )

        return transformed(matrices.of_filter, Index(b.form), tap)

    axes = (a, b, convolution.channel, convolution.stage.axes[-1])
    return define("weight_transform", axes, transformed(matrices.of_filter, Index(a.form), along_row))
