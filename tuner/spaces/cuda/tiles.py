"""Sharing a product's elements among blocks, warps and lanes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....compiler.language.tensor import Tensor
from ....compiler.stages.stage import Loop
from ..extents import iterations
from .plan import GpuPlan


@dataclass(frozen=True)
class Tile:
    """Along one axis: a block has warps, a warp has lanes, and a lane has elements, in contiguous runs."""

    warps: int
    lanes: int
    elements: int
    run: int

    @property
    def size(self) -> int:
        return self.warps * self.lanes * self.elements


def fills_gpu(plan: GpuPlan, product: Tensor, side: int) -> bool:
    """Whether square tiles of this side give at least half of the multiprocessors a block.

    The search starts from tiles that do. From larger ones, its first move would be to split the sum over two
    launches, and smaller tiles in one launch would never get their turn.
    """
    return 2 * iterations(product.axes) >= plan.target.cores * side**2


def bind_tiles(
    plan: GpuPlan,
    spatial: Sequence[Loop],
    tiles: Mapping[Loop, Tile],
    reductions: Sequence[Loop],
    *,
    in_pairs: bool = False,
) -> tuple[list[Loop], list[Loop]]:
    """Bind a stage's lanes to x and its warps to y, given the tiles of its rows, its columns and any band.

    Returns the loops outside those, and those over a thread's elements. With `in_pairs`, neighbouring lanes
    take two rows of one column, so that nearby lanes share their wide loads of both operands, and not only of
    one. CUTLASS lays out its float32 warps so too.
    """
    schedule, blocks, parts = plan.schedule, list(spatial), []
    for loop, tile in tiles.items():
        blocks[blocks.index(loop)], rest = schedule.split(loop, tile.size)
        warp, rest = schedule.split(rest, tile.lanes * tile.elements)
        step, rest = schedule.split(rest, tile.lanes * tile.run)
        parts.append((warp, step, *schedule.split(rest, tile.run)))
    (row_warp, row_step, row_lane, row_run), (column_warp, column_step, column_lane, column_run), *band = (
        parts
    )
    warps = [
        *(loop for each in band for loop in each[1:]),
        *(each[0] for each in band),
        row_warp,
        column_warp,
    ]
    elements = [row_step, row_run, column_step, column_run]
    lanes = [row_lane, column_lane]
    if in_pairs:
        pair, row_lane = schedule.split(row_lane, 2)
        lanes = [pair, column_lane, row_lane]
    schedule.reorder(*blocks, *warps, *lanes, *reductions, *elements)
    plan.bind(warps, "threadIdx.y")
    plan.bind(lanes, "threadIdx.x")
    return blocks, elements


def unroll_and_vectorize(plan: GpuPlan, elements: Sequence[Loop]) -> None:
    for loop in elements[:-1]:
        plan.schedule.unroll(loop)
    plan.schedule.vectorize(elements[-1])
