"""Matmul-like reductions: block, warp and thread tiles, with both operands staged in shared memory."""

import math
from dataclasses import dataclass

from ....compiler.intrinsics import half_factors_of
from ....compiler.language.expression import Load
from ....compiler.language.linear import Variable
from ....compiler.language.tensor import Tensor
from ....compiler.stages.stage import Loop
from ....runtime.dtypes import DType
from ..extents import length
from .plan import GpuPlan, is_multiple, power_of_two_from, up_to

_FEWEST = 4
_LARGEST_WINDOW = 49
_MOST_UNROLLED_TERMS = 1024


@dataclass(frozen=True)
class Product:
    """`left` is indexed by the row and not the column, and `right` the other way round."""

    left: Load
    right: Load
    row: Variable
    column: Variable
    #: A further axis that indexes only `right`, such as an image's height.
    band: Variable | None


@dataclass(frozen=True)
class _Tile:
    """Along one axis: a block has warps, a warp has lanes, and a lane has elements, in contiguous runs."""

    warps: int
    lanes: int
    elements: int
    run: int


def _is_indexed_by(load: Load, axis: Variable) -> bool:
    return any(form and axis in form.terms for form in load.forms)


def find_product(plan: GpuPlan, tensor: Tensor) -> Product | None:
    op = plan.definition(tensor)
    axes = [axis for axis in op.axes[: len(op.axes) - (tensor in plan.partials)] if length(axis) >= _FEWEST]
    loads = [load for load in op.loads if any(_is_indexed_by(load, axis) for axis in op.reduce_axes)]
    if len(loads) != 2 or not axes or any(None in load.forms for load in loads):
        return None
    column = axes[-1]
    left, right = sorted(loads, key=lambda load: _is_indexed_by(load, column))
    rows = [axis for axis in axes if _is_indexed_by(left, axis) and not _is_indexed_by(right, axis)]
    if not rows or _is_indexed_by(left, column) or not _is_indexed_by(right, column):
        return None
    bands = [axis for axis in axes[:-1] if _is_indexed_by(right, axis) and not _is_indexed_by(left, axis)]
    return Product(left, right, max(rows, key=length), column, bands[-1] if bands else None)


def schedule_product(plan: GpuPlan, root: Tensor, source: Tensor, product: Product) -> None:
    """`source` is the reduction. If the root is its epilogue, that reads the accumulators in registers."""
    schedule, op = plan.schedule, plan.definition(source)
    tensor_cores = _can_use_tensor_cores(plan, op, product) and plan.choose(
        source, "mma", (True, False), major=True
    )
    rows, columns = _choose_tiles(plan, source, product, tensor_cores)
    tiles = {product.row: rows, product.column: columns}
    if product.band:
        bands = up_to((1, 2, 4, 8), min(length(product.band), 16 // (rows.warps * columns.warps)))
        tiles[product.band] = _Tile(plan.choose(source, "band", bands), 1, 1, 1)
    by_position = {op.axes.index(axis): tile for axis, tile in tiles.items()}

    blocks, elements = _tile(plan, root, by_position)
    block = plan.bind(blocks, "blockIdx.x")
    if source is not root:
        _unroll_and_vectorize(plan, elements)
        plan.attach(source, block)
        _, elements = _tile(plan, source, by_position)
    outer = _order_terms(plan, source, elements, rows.elements * columns.elements, tensor_cores)
    _unroll_and_vectorize(plan, elements)

    asynchronous = plan.target.capability >= 80
    buffers = plan.choose(source, "buffers", (3, 2, 4, 1) if asynchronous else (1, 2))
    operands = {
        product.right.tensor: (product.right, product.column),
        product.left.tensor: (product.left, product.row),
    }
    for number, (load, axis) in enumerate(operands.values()):
        copy = schedule.cache_read(load.tensor, source, scope="shared")
        plan.attach(copy, outer)
        rank, run = len(copy.shape), 16 // copy.dtype.bytes
        along = next(position for position, form in enumerate(load.forms) if form and axis in form.terms)
        # Transpose the shared tile, so that a thread's elements are contiguous. ldmatrix does that itself.
        if along < rank - 1 and not tensor_cores and plan.choose(source, f"turned{number}", (True, False)):
            schedule.set_layout(copy, (*range(along), *range(along + 1, rank), along))
            schedule.cooperate(copy, vector=1 if copy.dtype.bytes >= 4 else run)
        else:
            schedule.cooperate(copy, vector=run if is_multiple(copy.shape[-1], run) else 1)
        # Rows that lie an odd number of 16-byte units apart start in different banks.
        padded = tensor_cores or along < rank - 1
        schedule.pad_storage(copy, -1, multiple=2 * run if padded else run, extra=run * padded)
        if buffers > 1:
            schedule.double_buffer(copy, buffers=buffers)


def _can_use_tensor_cores(plan: GpuPlan, op: Tensor, product: Product) -> bool:
    factors = op.reduction and op.reduction.kind == "sum" and half_factors_of(op.expressions[0])
    return bool(
        factors
        and all(isinstance(factor, Load) for factor in factors)
        and (factors[0].dtype is DType.FLOAT16 or plan.target.capability >= 80)
        and length(product.row) >= 16
        and length(product.column) >= 8
        # Neighbouring rows must read the very same elements of the other operand, which groups do not.
        and not any(form and product.row in form.variables for form in product.right.forms)
        and not any(form and product.column in form.variables for form in product.left.forms)
    )


def _choose_tiles(plan: GpuPlan, source: Tensor, product: Product, tensor_cores: bool) -> tuple[_Tile, _Tile]:
    def choose(
        what: str, axis: Variable, lanes: int, counts: tuple[int, ...], warps: tuple[int, ...]
    ) -> _Tile:
        # Every lane of the tensor cores must have its elements, so there a tile never outgrows its axis.
        room = (length(axis) if tensor_cores else power_of_two_from(length(axis))) // lanes
        elements = plan.choose(source, f"{what}_elements", up_to(counts, room))
        run = (1 if what == "row" else 2) if tensor_cores else min(elements, 16 // source.dtype.bytes)
        return _Tile(
            plan.choose(source, f"{what}_warps", up_to(warps, room // elements)), lanes, elements, run
        )

    if tensor_cores:
        rows = choose("row", product.row, 8, (8, 4, 2), (2, 1, 4))
        return rows, choose("column", product.column, 4, (8, 16, 4, 2), (4, 2, 1))
    counts = (8, 4, 2, 1) if source.dtype.bytes <= 4 else (4, 8, 2, 1)
    rows = choose("row", product.row, 4, counts, (4, 2, 1))
    # 128 accumulators are the most that leave a thread registers for its operands.
    wide = (16,) * (source.dtype.bytes <= 4)
    return rows, choose("column", product.column, 8, counts + wide, (2, 1, 4))


def _tile(plan: GpuPlan, tensor: Tensor, tiles: dict[int, _Tile]) -> tuple[list[Loop], list[Loop]]:
    """Bind a stage's warps and lanes. Returns the loops outside those, and those over a thread's elements."""
    schedule, loops = plan.schedule, plan.schedule.loops(tensor)
    spatial, reductions = plan.loops(tensor)
    parts = []
    for position, tile in tiles.items():
        block, rest = schedule.split(loops[position], tile.warps * tile.lanes * tile.elements)
        warp, rest = schedule.split(rest, tile.lanes * tile.elements)
        step, rest = schedule.split(rest, tile.lanes * tile.run)
        spatial[spatial.index(loops[position])] = block
        parts.append((warp, step, *schedule.split(rest, tile.run)))
    (row_warp, row_step, row_lane, row_run), (column_warp, column_step, column_lane, column_run), *band = (
        parts
    )
    slowest = [*(loop for each in band for loop in each[1:]), *(each[0] for each in band), row_warp]
    elements = [row_step, row_run, column_step, column_run]
    schedule.reorder(*spatial, *slowest, column_warp, row_lane, column_lane, *reductions, *elements)
    plan.bind(slowest, "threadIdx.z")
    plan.bind([column_warp], "threadIdx.y")
    plan.bind([row_lane, column_lane], "threadIdx.x")
    return spatial, elements


def _unroll_and_vectorize(plan: GpuPlan, elements: list[Loop]) -> None:
    for loop in elements[:-1]:
        plan.schedule.unroll(loop)
    plan.schedule.vectorize(elements[-1])


def _order_terms(plan: GpuPlan, source: Tensor, elements: list[Loop], cells: int, tensor_cores: bool) -> Loop:
    """Split the reduction into the slices that are staged in shared memory. Returns the loop over them."""
    schedule, loops = plan.schedule, plan.loops(source)[1]
    # A short window stays whole in each slice, as neighbouring positions of it read the same elements.
    main = loops[0] if math.prod(each.extent for each in loops[1:]) <= _LARGEST_WINDOW else loops[-1]
    position = loops.index(main)
    window = math.prod(each.extent for each in loops[position + 1 :])
    depths = (32, 64, 16) if tensor_cores else (8, 16, 32, 4) if window == 1 else (4, 8, 2, 1)
    outer, inner = schedule.split(
        main, plan.choose(source, "depth", up_to(depths, power_of_two_from(plan.length(main))))
    )
    if tensor_cores:
        steps, terms = schedule.split(inner, 16)
        schedule.reorder(outer, *loops[position + 1 :], steps, terms, *elements)
        schedule.unroll(steps)
        schedule.tensorize(terms)
    else:
        # Straight-line code lets the next term's operands load while this one's are multiplied.
        most = _MOST_UNROLLED_TERMS // cells
        if window == 1 and inner.extent > most:
            inner = schedule.split(inner, most)[1]
        plan.unroll_inner([inner, *loops[position + 1 :]], most)
    return outer
