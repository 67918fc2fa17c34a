"""A batch of products between transforms of tiles, as compiler/variants/winograd.py defines one.

Tiles are taken a band at a time, so that their transforms are still in the cache when they are multiplied:

    for band:                                   # band = tiles in one
        for tile, for a vector of channels:     # the two input transforms, unrolled
        for block of filters:                   # columns
            for point, for panel of filters, for rows of tiles:
                the register tile               # tile
            for tile, for a vector of filters:  # the two output transforms, unrolled, and the epilogue

Threads share the bands. With few bands, they share the input transform and then the blocks of filters.
"""

from collections.abc import Iterable

from .....compiler.language.tensor import Tensor
from .....compiler.stages.layout import LayoutAxis
from .....compiler.stages.stage import Loop
from ...extents import length
from ...plan import Option
from ...variants import TransformedProduct
from .elementwise import finish_vectors
from .plan import CpuPlan
from .tiles import block_sizes, dot_product, size_options

_LINE_BYTES = 64


def schedule_transformed_product(plan: CpuPlan, chain: TransformedProduct) -> None:
    schedule, products, lanes = plan.schedule, chain.products, plan.lanes(chain.products.dtype)
    tiles, filters = length(products.axes[0]), products.shape[-1]
    bytes_a_tile = (chain.inputs.shape[-1] + filters) * products.shape[1] ** 2 * products.dtype.bytes
    # Each band reads all the weights again, so it is never made so small that they dominate.
    band = _choose(
        plan, products, "band", block_sizes(tiles, 1, near=max(28, plan.target.l2_bytes // 2 // bytes_a_tile))
    )
    sizes = size_options(band, filters, lanes, plan.target.vector_registers)
    # A wider tile loads more weights, which come from beyond the first-level cache, for each multiply-add.
    rows, vectors = _choose(plan, products, "tile", sorted(sizes, key=lambda size: size[1] > 4))
    columns, bands = vectors * lanes, -(-tiles // band)
    by_bands = bands % plan.threads == 0 or bands >= 4 * plan.threads
    shared = _choose(
        plan, products, "shared", ["bands", "filters"][:: 1 if by_bands else -1] if plan.threads > 1 else [""]
    )
    block = _choose(
        plan, products, "columns", block_sizes(filters, columns, near=min(64, filters // plan.threads + 1))
    )

    band_loop, block_loop = _schedule_output(plan, chain, band, block)
    if shared:
        schedule.parallel(band_loop if shared == "bands" else block_loop)
    schedule.compute_at(products, block_loop)
    _schedule_products(plan, chain, rows, columns, block)
    schedule.compute_at(chain.inputs, band_loop)
    _schedule_inputs(plan, chain, is_parallel=shared == "filters")
    for stage in (chain.inputs, products):
        # A tile's points are then no power of two apart, at which they would share a few cache sets.
        schedule.pad_storage(stage, -1, extra=_LINE_BYTES // stage.dtype.bytes)
    for stage in (chain.patches, chain.half_input, chain.inputs, products, chain.half_output, chain.output):
        plan.attach_points[stage] = []


def _schedule_output(plan: CpuPlan, chain: TransformedProduct, band: int, block: int) -> tuple[Loop, Loop]:
    """Returns the loops over bands and over blocks of filters."""
    schedule, size = plan.schedule, chain.half_output.shape[1]
    *batch, y, x, f = schedule.loops(chain.output)
    down, across, y, x = schedule.tile(y, x, size, size)
    bands, tile = schedule.split(schedule.fuse(*batch, down, across), band)
    blocks, f = schedule.split(f, block)
    vectors, lanes = schedule.split(f, plan.lanes(chain.products.dtype))
    schedule.reorder(bands, blocks, tile, vectors, y, x, lanes)
    finish_vectors(plan, [y, x, lanes])
    _transform_columns(plan, chain.half_output, vectors)
    return bands, blocks


def _transform_columns(plan: CpuPlan, stage: Tensor, at: Loop) -> None:
    """One vector of channels of one tile, a column at a time, so that few values are live."""
    plan.schedule.compute_at(stage, at)
    _, down, across, lanes = plan.schedule.loops(stage)
    plan.schedule.reorder(across, down)
    finish_vectors(plan, [across, down, lanes])


def _schedule_products(plan: CpuPlan, chain: TransformedProduct, rows: int, columns: int, block: int) -> None:
    schedule = plan.schedule
    tile, a, b, f, c = schedule.loops(chain.products)
    row_tiles, tile = schedule.split(tile, rows)
    panels, f = schedule.split(f, columns)
    terms: list[Loop] = []
    if dot := dot_product(chain.products, plan.target, chain.products.reduce_axes[0]):
        c, *terms = schedule.split(c, dot.group)
    steps, c = schedule.split(c, _choose(plan, chain.products, "unroll", [2, 4, 1]))
    schedule.reorder(a, b, panels, row_tiles, steps, c, tile, *terms, f)
    finish_vectors(plan, [c, tile, f])
    for loop in terms:
        schedule.tensorize(loop)
    # The weights lie in the order in which they are read: block, point, panel, channel, filter.
    layout: list[LayoutAxis] = [3, 0, 1, (3, block // columns), 2, (3, columns)]
    schedule.set_layout(chain.weights, layout + [(2, loop.extent) for loop in terms])
    if _choose(plan, chain.products, "ahead", [True, False]):
        schedule.stream(chain.weights, steps)


def _schedule_inputs(plan: CpuPlan, chain: TransformedProduct, *, is_parallel: bool) -> None:
    schedule, width = plan.schedule, plan.lanes(chain.inputs.dtype)
    tile, a, b, c = schedule.loops(chain.inputs)
    vectors, lanes = schedule.split(c, width)
    schedule.reorder(vectors, a, b, lanes)
    finish_vectors(plan, [a, b, lanes])
    if is_parallel:
        schedule.parallel(tile)
    _transform_columns(plan, chain.half_input, vectors)
    for source in chain.patches.sources:
        if source.body is not None:
            schedule.compute_inline(source)
    if _choose(plan, chain.patches, "at", ["tile", "inlined"]) == "inlined":
        schedule.compute_inline(chain.patches)
    else:
        schedule.compute_at(chain.patches, tile)
        schedule.vectorize(schedule.split(schedule.loops(chain.patches)[-1], 4 * width)[1])


def _choose(plan: CpuPlan, stage: Tensor, what: str, options: Iterable[Option]) -> Option:
    """The estimate counts every side of an unrolled choice, so it cannot judge these stages."""
    return plan.choose(stage, what, options, estimated=False)
