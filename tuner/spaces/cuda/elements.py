"""Stages in which each thread computes a few neighbouring elements by itself."""

from ....compiler.language.linear import Extent
from ....compiler.language.tensor import Tensor
from ....compiler.stages.stage import Loop
from ..extents import length
from .plan import GpuPlan, vector_widths

_TILE = 32
_LARGEST_WINDOW = 49


def schedule_elements(plan: GpuPlan, root: Tensor, source: Tensor | None) -> None:
    """`source` is the reduction: the root itself, or one that the root reads element for element."""
    schedule, (spatial, reductions) = plan.schedule, plan.loops(root)
    if not spatial:
        return
    widths = vector_widths(plan.definition(source or root), _extent(plan, spatial[-1]))
    rest, lanes = schedule.split(spatial[-1], plan.choose(root, "vector", widths))
    outer = [*spatial[:-1], rest]
    schedule.reorder(*outer, *reductions, lanes)
    blocks, threads = schedule.split(schedule.fuse(*outer), plan.choose(root, "threads", (256, 128, 64, 512)))
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")
    if source and source is not root:
        schedule.vectorize(lanes)
        plan.attach(source, threads)
        (*_, lanes), reductions = plan.loops(source)
        schedule.reorder(*reductions, lanes)
    _unroll_terms(plan, source or root, reductions)
    schedule.vectorize(lanes)


def _extent(plan: GpuPlan, root: Loop) -> Extent:
    stage = plan.schedule.stage(root.tensor)
    return stage.op.axes[stage.roots.index(root)].extent


def _unroll_terms(plan: GpuPlan, tensor: Tensor, loops: list[Loop]) -> None:
    """Unrolling keeps several of a thread's loads in flight at once."""
    if loops and loops[-1].extent > _LARGEST_WINDOW:
        plan.schedule.unroll(plan.schedule.split(loops[-1], plan.choose(tensor, "unroll", (8, 4, 16)))[1])
    else:
        plan.unroll_inner(loops, _LARGEST_WINDOW)


def schedule_transposition(plan: GpuPlan, root: Tensor) -> bool:
    """Transpose tiles in shared memory, if the stage's reads and writes cannot both be coalesced."""
    schedule, op = plan.schedule, plan.definition(root)
    found = [
        (load.tensor, position)
        for load in op.loads
        for position, axis in enumerate(op.axes[:-1])
        if load.forms[-1:] == (axis.form,)
        and op.axes[-1].form in load.forms
        and min(length(axis), length(op.axes[-1])) > 1
        and sum(other.tensor is load.tensor for other in op.loads) == 1
    ]
    if not found or not plan.choose(root, "staged", (True, False), major=True):
        return False
    (source, position), loops = found[0], list(schedule.loops(root))
    size = plan.choose(root, "tile", (_TILE, 2 * _TILE))
    (down, rows), (across, columns) = schedule.split(loops[position], size), schedule.split(loops[-1], size)
    steps, rows = schedule.split(rows, plan.choose(root, "rows", (8, 4, 16)))
    blocks = [*loops[:position], down, *loops[position + 1 : -1], across]
    schedule.reorder(*blocks, rows, columns, steps)
    block = plan.bind(blocks, "blockIdx.x")
    schedule.bind(rows, "threadIdx.y")
    schedule.bind(columns, "threadIdx.x")
    schedule.unroll(steps)
    tile = schedule.cache_read(source, root, scope="shared")
    plan.attach(tile, block)
    schedule.cooperate(tile, vector=1)
    # Rows lie an odd number of banks apart, so that reading a column has no bank conflicts.
    bank = max(1, 4 // tile.dtype.bytes)
    schedule.pad_storage(tile, -1, multiple=2 * bank, extra=bank)
    return True
