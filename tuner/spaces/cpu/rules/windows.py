"""A depthwise convolution or a pool, with the layer before it, as compiler/graph/windows.py pairs them.

for band of rows, for block of channels:        # band = rows in one; in parallel
    for row of the band and its halo:
        for tile of pixels:
            the product's register tile         # tile
            its epilogue, into the padded band
    for row of the band:
        for run of pixels:                      # run
            the window's register tile, and its epilogue
"""

import math

from .....compiler.graph.windows import FedWindow
from .....compiler.language.tensor import Tensor
from .....compiler.stages.stage import Loop
from .elementwise import finish_vectors, order
from .packing import pack_operands
from .plan import CpuPlan
from .tiles import Tile, block_sizes, size_options

_MOST_UNROLLED = 400  # multiply-adds


def schedule_fed_window(plan: CpuPlan, found: FedWindow) -> None:
    schedule, product, window = plan.schedule, found.product, found.window
    (output,), (*inlined, padded) = schedule.workload.outputs, found.between
    lanes, (*_, height, width, channels) = plan.lanes(product.dtype), padded.shape
    sizes = size_options(width, channels, lanes, plan.target.vector_registers)
    sizes = sorted(sizes, key=lambda size: (size[0] < 3, channels % (size[1] * lanes) > 0))
    pixels, vectors = plan.choose(product, "tile", sizes, estimated=False)
    block = vectors * lanes
    # Each band computes its halo again, so it is as tall as the second-level cache allows.
    rows = plan.target.l2_bytes // (3 * width * block * product.dtype.bytes) * output.shape[-3] // height
    rows = min(rows, -(-output.shape[-3] * -(-channels // block) // (2 * plan.threads - 1)))
    band = plan.choose(window, "band", block_sizes(output.shape[-3], 1, near=max(rows, 4)), estimated=False)
    runs = [size for size in (8, 7, 4, 2, 1) if size * vectors <= plan.target.vector_registers // 2]
    run = plan.choose(
        window, "run", sorted(runs, key=lambda size: output.shape[-2] % size > 0), estimated=False
    )

    *batch, y, x, c = schedule.loops(output)[: len(output.axes)]
    (bands, y), (steps, x), (blocks, c) = (
        schedule.split(y, band),
        schedule.split(x, run),
        schedule.split(c, block),
    )
    order(plan, output, [*batch, bands, blocks, y, steps, *_terms(plan, output), x, c])
    outer = schedule.fuse(*batch, bands, blocks)
    if plan.needs_parallel_loop(output):
        schedule.parallel(outer)
    if window is not output:
        finish_vectors(plan, [x, c])
        schedule.compute_at(window, steps)
        x, c = schedule.loops(window)[len(window.axes) - 2 : len(window.axes)]
    _finish_tile(plan, window, x, c, run * vectors)

    for stage in inlined:
        schedule.compute_inline(stage)
    schedule.compute_at(padded, outer)
    *_, x, c = schedule.loops(padded)
    steps, x = schedule.split(x, pixels)
    finish_vectors(plan, [x, c])
    schedule.compute_at(product, steps)
    x, c = schedule.loops(product)[len(product.axes) - 2 : len(product.axes)]
    _finish_tile(plan, product, x, c, pixels * vectors)

    for stage in (product, padded, window, output):
        plan.attach_points[stage] = []
    for stage in (product, window):
        *_, row, column = stage.axes
        pack_operands(plan, stage, Tile((row,), (column,), pixels, block, stage.reduce_axes[-1], None, block))


def _terms(plan: CpuPlan, stage: Tensor) -> list[Loop]:
    return [loop for loop in plan.schedule.loops(stage) if loop.is_reduction]


def _finish_tile(plan: CpuPlan, stage: Tensor, pixels: Loop, channels: Loop, updates: int) -> None:
    """Put the register tile inside the reduction's loops, and unroll as many of those as is worthwhile."""
    terms = _terms(plan, stage)
    order(plan, stage, [*terms, pixels, channels])
    while updates * math.prod(loop.extent for loop in terms) > _MOST_UNROLLED and terms:
        terms.pop(0)
    finish_vectors(plan, [*terms, pixels, channels])
