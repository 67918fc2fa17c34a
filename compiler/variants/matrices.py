"""A dense layer or a convolution as one product of padded matrices, which is what matrix tiles multiply.

Each output pixel's window becomes a row (im2col), in runs of terms that are neighbours in the source. Tiles
multiply 8-bit integers or bfloat16. A float32 is split into two bfloat16 parts that hold its first 16 bits,
and three of the four products of parts are summed in float32:

    (a + a') * (w + w')    ~    a * w' + a * w + a' * w
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...runtime.dtypes import DType
from ..graph.structure import flat_offset
from ..intrinsics import OTHER_SIGN, TILE_BYTES, TILE_ROWS
from ..language.expression import Expression, Index, Load, load_at, substitute
from ..language.functions import cast, if_then_else
from ..language.linear import Extent, Linear, Variable, row_major
from ..language.reductions import Reduction
from ..language.tensor import Tensor, define
from ..language.workload import Workload
from .products import Product

_FLOATS = (DType.FLOAT32, DType.BFLOAT16)


@dataclass(frozen=True)
class Matrices:
    product: Product
    #: The axes of the sum that number the runs, and those within a run.
    outer: tuple[Variable, ...]
    inner: tuple[Variable, ...]

    @staticmethod
    def of(product: Product) -> "Matrices | None":
        dtypes, total = {product.data.dtype, product.weight.dtype}, product.stage.dtype
        fits = dtypes <= (OTHER_SIGN.keys() if total is DType.INT32 else set(_FLOATS))
        if (
            not fits
            or total not in (DType.INT32, DType.FLOAT32)
            or (offset := flat_offset(product.data)) is None
        ):
            return None
        axes = sorted(product.stage.reduce_axes, key=lambda axis: -offset.terms.get(axis, 0))
        inner: tuple[Variable, ...] = ()
        while axes and offset.terms.get(axes[-1]) == _extent(inner):
            inner = (axes.pop(), *inner)
        return Matrices(product, tuple(axes), inner) if inner else None

    @property
    def dtype(self) -> DType:
        return DType.BFLOAT16 if self.product.stage.dtype.is_float else self.product.data.dtype

    @property
    def rows(self) -> Extent:
        return _extent(self.product.stage.axes[:-1])

    @property
    def columns(self) -> int:
        return _rounded_up(self.product.stage.shape[-1], 2 * TILE_ROWS)

    @property
    def run(self) -> int:
        return _rounded_up(_extent(self.inner), TILE_BYTES // self.dtype.bytes)

    @property
    def depth(self) -> int:
        return _extent(self.outer) * self.run

    @property
    def splits_floats(self) -> bool:
        return self.products > 1

    @property
    def products(self) -> int:
        """How many products of parts there are for each term."""
        return _parts(self.product.data) + _parts(self.product.weight) - 1


def with_matrices(matrices: Matrices) -> Workload:
    product, (*pixel, feature) = matrices.product, matrices.product.stage.axes
    rows = _matrix("rows", matrices, product.data, pixel, matrices.rows)
    weights = _matrix("weights", matrices, product.weight, [feature], matrices.columns)
    row, column = Variable("row", matrices.rows), Variable("f", matrices.columns)
    run, term, pair = (
        Variable("run", rows.shape[1]),
        Variable("k", matrices.run),
        Variable("pair", matrices.products),
    )
    # In this order, each product shares an operand with the one before it.
    parts = {3: (pair.form // 2, -((pair.form + 1) // 2) + 1)}.get(matrices.products, (pair.form, pair.form))
    first, second = (
        cast(
            load_at(matrix, [side.form, run.form, term.form, part * (matrix.shape[-1] > 1)]),
            product.stage.dtype,
        )
        for matrix, side, part in zip((rows, weights), (row, column), parts, strict=True)
    )
    sums = define("products", (row, column), first * second, Reduction("sum", (run, term, pair)))
    *pixel, feature = product.workload.outputs[0].axes
    position = row_major([axis.form for axis in pixel], [axis.capacity for axis in pixel])
    return product.replaced_by(load_at(sums, [position, feature.form]), "matrix")


def _matrix(name: str, matrices: Matrices, load: Load, side: Sequence[Variable], length: Extent) -> Tensor:
    """An operand over (its side, run, term, part), filled up with zeros."""
    own, run = Variable("i", length), Variable("run", _extent(matrices.outer))
    term, part = Variable("k", matrices.run), Variable("part", _parts(load))
    values = _unravelled(own, side) | _unravelled(run, matrices.outer) | _unravelled(term, matrices.inner)
    is_inside = (Index(values[side[0]]) < side[0].extent) & (
        Index(values[first := matrices.inner[0]]) < first.extent
    )
    value: Expression = if_then_else(is_inside, substitute(load, values), cast(0, load.dtype))
    if part.extent > 1:
        high = cast(value, DType.BFLOAT16)
        value = if_then_else(
            Index(part.form) < 1, high, cast(value - cast(high, DType.FLOAT32), DType.BFLOAT16)
        )
    return define(name, (own, run, term, part), value)


def _unravelled(position: Variable, axes: Sequence[Variable]) -> dict[Variable, Linear]:
    """Past the end, it is the first axis that runs on."""
    values = {axis: position.form // _extent(axes[number + 1 :]) for number, axis in enumerate(axes)}
    return {axis: value if axis is axes[0] else value % axis.extent for axis, value in values.items()}


def _parts(load: Load) -> int:
    return 2 if load.dtype is DType.FLOAT32 else 1


def _extent(axes: Sequence[Variable]) -> Extent:
    return math.prod(axis.extent for axis in axes)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
