"""Winograd's convolution: a 3x3 convolution of stride 1 with fewer multiplications.

The image is cut into tiles of m x m outputs, which read (m + 2) x (m + 2) inputs. Each tile is transformed
along its columns and then its rows. Each of the (m + 2)² points is then a matrix product over the channels,
with weights that were transformed once. Two more transforms give the tile's outputs.

Bytes are transformed in 16 bits, by tiles of 2. The filter's transform is doubled along each side, which
makes it whole, so the sums are exactly four times the convolution's.
"""

import math
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..language import reductions
from ..language.expression import Expression, Index, Load, load_at, substitute
from ..language.functions import cast, if_then_else
from ..language.linear import Linear, Variable, row_major
from ..language.magnitudes import magnitude
from ..language.sizes import capacity, is_sized
from ..language.tensor import Tensor, compute, define
from ..language.workload import Workload
from .products import Product
from .transforms import TAPS, Transforms, transformed


@dataclass(frozen=True)
class Convolution(Product):
    """A stage `sum(data[..., y + ry, x + rx, c] * weight[f, c, ry, rx])` over the axes (..., y, x, f)."""

    taps: tuple[Variable, Variable]
    channel: Variable

    @property
    def filters(self) -> int:
        return self.stage.shape[-1]

    @property
    def transformed_dtype(self) -> DType:
        return self.stage.dtype if self.stage.dtype.is_float else DType.INT16

    def tiles(self, size: int) -> tuple[int, ...]:
        """How many tiles there are along each batch axis, down the image and across it."""
        *batch, height, width, _ = self.stage.shape
        return (*batch, -(-height // size), -(-width // size))


def find_convolution(product: Product) -> Convolution | None:
    stage, image = product.stage, product.data
    is_float = stage.dtype is image.dtype is product.weight.dtype is DType.FLOAT32
    if not (is_float or _is_exact_in_integers(product)):
        return None
    if len(stage.axes) < 3 or len(stage.reduce_axes) != 3 or is_sized(stage.shape[-3]):
        return None
    down, across = (_tap_along(axis, stage, image) for axis in stage.axes[-3:-1])
    if down is None or across is None or down is across:
        return None
    (channel,) = set(stage.reduce_axes) - {down, across}
    return Convolution(product.workload, stage, image, product.weight, (down, across), channel)


def _is_exact_in_integers(product: Product) -> bool:
    """Whether it sums bytes, and four times any sum still fits in 32 bits."""
    factors, terms = (product.data, product.weight), math.prod(k.extent for k in product.stage.reduce_axes)
    are_bytes = all(each.dtype.is_integer and each.dtype.bytes == 1 for each in factors)
    is_int32 = product.stage.dtype is DType.INT32
    return are_bytes and is_int32 and 4 * terms * math.prod(map(magnitude, factors)) < 2**31


def _tap_along(axis: Variable, stage: Tensor, image: Load) -> Variable | None:
    """The reduction axis of three taps that moves through the image exactly as this axis does."""

    def strides(variable: Variable) -> list[int | None]:
        return [form.stride(variable) for form in image.forms if form]

    taps = (tap for tap in stage.reduce_axes if tap.extent == TAPS and strides(tap) == strides(axis))
    return next(taps, None)


def with_winograd(convolution: Convolution, size: int) -> Workload:
    """The same kernel, by tiles of `size` x `size` outputs."""
    matrices, points, dtype = Transforms.for_tile(size), size + TAPS - 1, convolution.stage.dtype
    if dtype.is_integer:
        assert size == 2
        matrices = matrices.doubled()
    grid = convolution.tiles(size)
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
        lambda tile, a, b, f: reductions.sum(
            cast(inputs[tile, a, b, c], dtype) * cast(weights[a, b, c, f], dtype), axis=c
        ),
        "products",
    )
    half_output = compute(
        (tiles, size, points, filters),
        lambda tile, y, b, f: transformed(matrices.of_products, y, lambda a: products[tile, a, b, f]),
        "output_columns",
    )
    (output,) = convolution.workload.outputs
    *batch, y, x, f = (axis.form for axis in output.axes)
    tile = row_major([*batch, y // size, x // size], map(capacity, grid))
    total = transformed(
        matrices.of_products,
        Index(x % size),
        lambda b: load_at(half_output, [tile, y % size, Linear.of(b), f]),
    )
    return convolution.replaced_by(total >> 2 if dtype.is_integer else total, f"winograd{size}")


def _patches(convolution: Convolution, size: int) -> Tensor:
    """What each tile reads. Where the last tiles pass the end of the image, that is zeros."""
    grid, points = convolution.tiles(size), size + TAPS - 1
    *batch, y, x, _ = convolution.stage.axes
    tile, c = Variable("tile", math.prod(grid)), Variable("c", convolution.channel.extent)
    down, across = Variable("y", points), Variable("x", points)
    *images, tile_y, tile_x = (
        tile.form // math.prod(grid[number + 1 :]) % capacity(extent) for number, extent in enumerate(grid)
    )
    row, column = tile_y * size + down.form, tile_x * size + across.form
    values = {**dict(zip(batch, images, strict=True)), y: row, x: column, convolution.channel: c.form}
    pixel = substitute(convolution.data, values | dict.fromkeys(convolution.taps, Linear.of(0)))
    is_inside = (Index(row) < y.extent + TAPS - 1) & (Index(column) < x.extent + TAPS - 1)
    element = if_then_else(is_inside, cast(pixel, convolution.transformed_dtype), 0)
    return define("patches", (tile, down, across, c), element)


def _transformed_weights(convolution: Convolution, matrices: Transforms) -> Tensor:
    a, b = (Variable(name, len(matrices.of_filter)) for name in "ab")

    def along_row(y: int) -> Expression:
        def tap(x: int) -> Expression:
            taps = dict(zip(convolution.taps, map(Linear.of, (y, x)), strict=True))
            return cast(substitute(convolution.weight, taps), convolution.transformed_dtype)

        return transformed(matrices.of_filter, Index(b.form), tap)

    axes = (a, b, convolution.channel, convolution.stage.axes[-1])
    return define("weight_transform", axes, transformed(matrices.of_filter, Index(a.form), along_row))
