"""A product of padded matrices on matrix tiles, as compiler/variants/matrices.py defines one.

    for band:                                   # band = rows in one
        the band's rows, in tiles
        for panel of 32 columns:
            for tile of 32 rows:
                the product, with the loops of compiler/backends/cpu/matrix_tiles.py
                the epilogue

Threads share the bands. With few bands, they share the copy of the rows and then the panels.
"""

from .....compiler.intrinsics import TILE_BYTES, TILE_ROWS
from .....compiler.stages.stage import Loop
from ...extents import bytes_of, length
from ...variants import MatrixProduct
from .elementwise import finish_vectors
from .plan import CpuPlan
from .tiles import block_sizes

_SIDE = 2 * TILE_ROWS


def schedule_matrix_product(plan: CpuPlan, found: MatrixProduct) -> None:
    schedule, products = plan.schedule, found.products
    height, columns = length(found.rows.axes[0]), products.shape[1]
    row_bytes = bytes_of(found.rows) // height
    # Each band reads all the weights again. If those stay in the cache, a band is best kept small.
    is_resident = columns * row_bytes <= plan.target.l2_bytes // 2
    near = max(_SIDE, (plan.target.l1_bytes if is_resident else plan.target.l2_bytes // 2) // row_bytes)
    band = plan.choose(products, "band", block_sizes(height, _SIDE, near=near), estimated=False)
    bands = -(-height // band)
    by_bands = bands % plan.threads == 0 or bands >= 4 * plan.threads
    ways = ["bands", "panels"][:: 1 if by_bands else -1] if plan.threads > 1 else [""]
    shared = plan.choose(products, "shared", ways, estimated=False)

    *pixel, f = schedule.loops(found.output)
    band_loop, rows = schedule.split(schedule.fuse(*pixel) if len(pixel) > 1 else pixel[0], band)
    tiles, panels, _, column = schedule.tile(rows, f, _SIDE, _SIDE)
    schedule.reorder(panels, tiles)
    schedule.vectorize(column)
    if shared:
        schedule.parallel(band_loop if shared == "bands" else panels)
    _schedule_products(plan, found, tiles, streams=not is_resident or bands == 1)
    _schedule_rows(plan, found, band_loop, is_parallel=shared == "panels")
    for stage in (found.rows, products, found.output):
        plan.attach_points[stage] = []


def _schedule_products(plan: CpuPlan, found: MatrixProduct, at: Loop, *, streams: bool) -> None:
    schedule, size = plan.schedule, found.rows.dtype.bytes
    schedule.compute_at(found.products, at)
    row, column, run, k, pair = schedule.loops(found.products)
    steps, k = schedule.split(k, TILE_BYTES // size)
    schedule.reorder(run, steps, pair, row, k, column)
    schedule.accumulate_at(schedule.split(run, run.extent)[0])
    finish_vectors(plan, [pair, column])
    schedule.tensorize(k)
    # Each tile is contiguous, and they lie in the order of their use.
    schedule.set_layout(found.weights, [0, 1, 2, 3, (0, 2), (2, TILE_ROWS), (0, TILE_ROWS), (2, 4 // size)])
    if plan.choose(found.products, "ahead", [streams, not streams], estimated=False):
        schedule.stream(found.weights, steps)


def _schedule_rows(plan: CpuPlan, found: MatrixProduct, at: Loop, *, is_parallel: bool) -> None:
    schedule, terms = plan.schedule, TILE_BYTES // found.rows.dtype.bytes
    schedule.compute_at(found.rows, at)
    schedule.set_layout(found.rows, [0, 1, 2, 3, (0, _SIDE), (2, terms)])
    row, _, k, part = schedule.loops(found.rows)
    _, k = schedule.split(k, terms)
    schedule.reorder(part, k)
    finish_vectors(plan, [part, k])
    if is_parallel:
        schedule.parallel(row)
