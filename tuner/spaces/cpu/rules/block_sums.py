"""A sum of scaled block sums, as weights with a scale for each block of terms give.

Two register tiles are live. The inner one sums a block, in integers where it can, and starts again for each:

    for panel of columns:                       # in parallel
        for tile of rows:
            for block:
                for group of terms:             # unrolled
                    partial[rows, columns] += x[rows, terms] * w[terms, columns]
                total[rows, columns] += partial[rows, columns] * scale[columns]
            the epilogue
"""

import math
from dataclasses import replace

from .....compiler.language.linear import Variable
from .....compiler.language.sizes import usual
from .....compiler.language.tensor import Tensor
from .....compiler.stages.stage import Loop
from .elementwise import finish_vectors, order
from .packing import pack_operands
from .plan import CpuPlan
from .tiles import Tile, dot_product, size_options

_MOST_UNROLLED = 160  # multiply-adds
# Fewer weights than this are not worth waking a thread for.
_FEWEST_SHARED = 1 << 16


def find_block_sums(plan: CpuPlan, total: Tensor) -> Tensor | None:
    """The reduction that has one result for each term of this one, and that steps through weights."""
    axes = [axis.form for axis in total.axes + total.reduce_axes]
    for load in total.loads if len(total.reduce_axes) == 1 else ():
        partial = load.tensor
        is_paired = partial.reduction and list(load.forms) == axes and partial not in plan.fusion.constants
        if is_paired and len(plan.fusion.uses.of(partial)) == 1 and _features(plan, partial):
            return partial
    return None


def _features(plan: CpuPlan, partial: Tensor) -> list[int]:
    """The positions of the axes along which the weights vary."""
    weights = [load for load in partial.loads if load.tensor in plan.constants]
    stepped = [load.variables for load in weights if not load.variables.isdisjoint(partial.reduce_axes)]
    return [number for number, axis in enumerate(partial.axes[:-1]) if any(axis in each for each in stepped)]


def schedule_block_sums(plan: CpuPlan, partial: Tensor, total: Tensor, epilogue: Tensor | None) -> None:
    schedule, features, lanes = plan.schedule, _features(plan, partial), plan.lanes(total.dtype)
    others = [number for number in range(len(total.axes)) if number not in features]
    sides = [*others[-1:], features[-1]]
    height, width = math.prod(usual(total.shape[each]) for each in sides[:-1]), total.shape[features[-1]]
    # The totals are touched once for each block, so it costs little if some of them spill.
    options = size_options(height, width, lanes, plan.target.vector_registers * 2 // 3)
    if height == 1:
        # Four vectors hide the latency of the sums, and make a panel long enough to prefetch well.
        options = sorted(options, key=lambda size: size[1] != 4)
    rows, vectors = plan.choose(total, "tile", options, estimated=False)

    root = epilogue or total
    loops, inner = list(schedule.loops(root)), []
    for position, size in zip(sides, [rows, vectors * lanes][-len(sides) :], strict=True):
        loops[position], within = schedule.split(loops[position], size)
        inner.append(within)
    outer = [loops[each] for each in features + others]
    order(plan, root, outer + loops[len(root.axes) :] + inner)
    finish_vectors(plan, inner)
    if plan.needs_parallel_loop(root):
        is_large = (
            math.prod(usual(axis.extent) for axis in partial.axes + partial.reduce_axes) >= _FEWEST_SHARED
        )
        if plan.choose(total, "parallel", [is_large, not is_large], estimated=False):
            shared = outer[: len(features)]
            outer[: len(features)] = [schedule.fuse(*shared) if len(shared) > 1 else shared[0]]
            schedule.parallel(outer[0])
    blocks = loops[-1]
    if epilogue:
        schedule.compute_at(total, outer[-1])
        *spatial, blocks = schedule.loops(total)
        order(plan, total, [blocks, *(inner := [spatial[each] for each in sides])])
        finish_vectors(plan, inner)
    schedule.compute_at(partial, blocks)
    tile = _schedule_partial(plan, partial, sides, rows, vectors * lanes)
    for stage in filter(None, (partial, total, epilogue)):
        plan.attach_points[stage] = []
    pack_operands(plan, partial, tile)
    pack_operands(
        plan, total, _tile([total.axes[each] for each in sides], rows, tile.columns, total.reduce_axes[0])
    )
    if plan.choose(total, "ahead", [True, False], estimated=False):
        for stage, loop in (total, blocks), (partial, schedule.stage(partial).loops[0]):
            for weights in filter(
                (plan.copies & plan.constants).__contains__, plan.definition(stage).sources
            ):
                schedule.stream(weights, loop)


def _tile(sides: list[Variable], rows: int, columns: int, depth: Variable) -> Tile:
    return Tile(tuple(sides[:-1]), (sides[-1],), rows, columns, depth, None, columns)


def _schedule_partial(plan: CpuPlan, partial: Tensor, sides: list[int], rows: int, columns: int) -> Tile:
    schedule, loops = plan.schedule, list(plan.schedule.loops(partial))
    depth = max(partial.reduce_axes, key=lambda axis: axis.extent)
    dot, position = (
        dot_product(partial, plan.target, depth),
        (partial.axes + partial.reduce_axes).index(depth),
    )
    group: list[Loop] = []
    if dot:
        loops[position], *group = schedule.split(loops[position], dot.group)
    steps, (*unrolled, vector) = loops[len(partial.axes) :], [loops[each] for each in sides]
    order(plan, partial, [*steps, *unrolled, *group, vector])
    updates = rows * columns // plan.lanes(partial.dtype)
    while steps and (updates := updates * steps[-1].extent) <= _MOST_UNROLLED:
        unrolled.append(steps.pop())
    finish_vectors(plan, [*unrolled, vector])
    for loop in group:
        schedule.tensorize(loop)
    return replace(_tile([partial.axes[each] for each in sides], rows, columns, depth), dot=dot)
