"""Matmul-like reductions in plain arithmetic: block, warp and thread tiles over operands in shared memory."""

import math
from dataclasses import dataclass

from ....compiler.language.expression import Load
from ....compiler.language.linear import Variable
from ....compiler.language.tensor import Tensor
from ....compiler.stages.stage import Loop
from ..extents import length
from .plan import GpuPlan, is_multiple, power_of_two_from, up_to
from .tiles import Tile, bind_tiles, fills_gpu, unroll_and_vectorize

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
    rows, columns = _choose_tiles(plan, source, product)
    tiles = {product.row: rows, product.column: columns}
    if product.band:
        bands = up_to((1, 2, 4, 8), min(length(product.band), 16 // (rows.warps * columns.warps)))
        tiles[product.band] = Tile(plan.choose(source, "band", bands), 1, 1, 1)
    by_position = {op.axes.index(axis): tile for axis, tile in tiles.items()}

    blocks, elements = _tile(plan, root, by_position)
    block = plan.bind(blocks, "blockIdx.x")
    if source is not root:
        unroll_and_vectorize(plan, elements)
        plan.attach(source, block)
        _, elements = _tile(plan, source, by_position)
    outer = _order_terms(plan, source, rows.elements * columns.elements)
    unroll_and_vectorize(plan, elements)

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
        # Transpose the shared tile, so that a thread's elements are contiguous.
        if along < rank - 1 and plan.choose(source, f"turned{number}", (True, False)):
            schedule.set_layout(copy, (*range(along), *range(along + 1, rank), along))
            schedule.cooperate(copy, vector=1 if copy.dtype.bytes >= 4 else run)
        else:
            schedule.cooperate(copy, vector=run if is_multiple(copy.shape[-1], run) else 1)
        # Rows that lie an odd number of 16-byte units apart start in different banks.
        padded = along < rank - 1
        schedule.pad_storage(copy, -1, multiple=2 * run if padded else run, extra=run * padded)
        if buffers > 1:
            schedule.double_buffer(copy, buffers=buffers)


def _choose_tiles(plan: GpuPlan, source: Tensor, product: Product) -> tuple[Tile, Tile]:
    def choose(
        what: str, axis: Variable, lanes: int, counts: tuple[int, ...], warps: tuple[int, ...]
    ) -> Tile:
        room = power_of_two_from(length(axis)) // lanes
        elements = plan.choose(source, f"{what}_elements", up_to(counts, room))
        run = min(elements, 16 // source.dtype.bytes)
        return Tile(
            plan.choose(source, f"{what}_warps", up_to(warps, room // elements)), lanes, elements, run
        )

    counts = (8, 4, 2, 1) if source.dtype.bytes <= 4 and fills_gpu(plan, source, 128) else (4, 8, 2, 1)
    rows = choose("row", product.row, 4, counts, (4, 2, 1) if fills_gpu(plan, source, 64) else (2, 4, 1))
    # 128 accumulators are the most that leave a thread registers for its operands.
    wide = (16,) * (source.dtype.bytes <= 4)
    return rows, choose("column", product.column, 8, counts + wide, (2, 1, 4))


def _tile(plan: GpuPlan, tensor: Tensor, tiles: dict[int, Tile]) -> tuple[list[Loop], list[Loop]]:
    loops, (spatial, reductions) = plan.schedule.loops(tensor), plan.loops(tensor)
    return bind_tiles(
        plan, spatial, {loops[position]: tile for position, tile in tiles.items()}, reductions, in_pairs=True
    )


def _order_terms(plan: GpuPlan, source: Tensor, cells: int) -> Loop:
    """Split the reduction into the slices that are staged in shared memory. Returns the loop over them."""
    schedule, loops = plan.schedule, plan.loops(source)[1]
    # A short window stays whole in each slice, as neighbouring positions of it read the same elements.
    main = loops[0] if math.prod(each.extent for each in loops[1:]) <= _LARGEST_WINDOW else loops[-1]
    position = loops.index(main)
    window = math.prod(each.extent for each in loops[position + 1 :])
    depths = (8, 16, 32, 4) if window == 1 else (4, 8, 2, 1)
    outer, inner = schedule.split(
        main, plan.choose(source, "depth", up_to(depths, power_of_two_from(plan.length(main))))
    )
    # Straight-line code lets the next term's operands load while this one's are multiplied.
    most = _MOST_UNROLLED_TERMS // cells
    if window == 1 and inner.extent > most:
        inner = schedule.split(inner, most)[1]
    plan.unroll_inner([inner, *loops[position + 1 :]], most)
    return outer
