"""Scans, scatters, sorts and recurrences: an ordered loop between independent ones.

    for b in leading:                       # shared among threads, and where producers attach
        for t in ordered:
            for j in vectorized(trailing):

The axes after the ordered one fill the vectors. If there are none, the ordered loop itself is vectorised. If
there are too few before it, threads share blocks of the first one after it.
"""

import math

from .....compiler.language.expression import NonNegative, nodes, variables
from .....compiler.language.ordered.nodes import LAST, Recur, Scan, Scatter, Sort
from .....compiler.language.tensor import Tensor
from .....compiler.stages.order import independent_loops
from .....compiler.stages.stage import Loop
from ...extents import iterations
from .elementwise import LoopOrder, finish_vectors, order, schedule_elementwise, split_for_vectors
from .plan import CpuPlan
from .tiling import schedule_reduction

# Counting ranks takes n * n comparisons, which beats a merge sort up to about the first length.
_BEST_COUNTED, _LONGEST_COUNTED = 16, 512
# Threads scatter into copies of their own only if each copy takes this many updates for each element.
_UPDATES_AN_ELEMENT = 4
_MOST_STATES = 4


def schedule_ordered(plan: CpuPlan, tensor: Tensor) -> None:
    match node := plan.definition(tensor).body:
        case Scan():
            _schedule_around(plan, tensor, node.dimension(plan.definition(tensor).axes))
        case Scatter():
            _schedule_scatter(plan, tensor, node)
        case Sort():
            _schedule_sort(plan, tensor)
        case Recur():
            _schedule_recurrence(plan, tensor)
        case _:
            schedule_elementwise(plan, tensor)


def _wide(plan: CpuPlan, tensor: Tensor, loops: list[Loop]) -> LoopOrder:
    """Those of some root loops that have more than one iteration, each with its axis."""
    stage = plan.schedule.stage(tensor)
    pairs = zip(stage.roots, stage.op.axes, strict=False)
    return [(loop, axis) for loop, axis in pairs if loop in loops and plan.is_wide(axis)]


def _for_threads(plan: CpuPlan, loop: Loop, unit: int = 1) -> tuple[Loop, Loop]:
    """Split a loop into a block for each thread, of a multiple of `unit` iterations."""
    return plan.schedule.split(loop, -(-plan.length(loop) // (plan.threads * unit)) * unit)


def _schedule_around(plan: CpuPlan, tensor: Tensor, dimension: int, ranges: LoopOrder | None = None) -> None:
    """The nest of the module's docstring. `ranges` has a loop over parts of a scatter's result."""
    stage = plan.schedule.stage(tensor)
    free = _wide(plan, tensor, independent_loops(stage))
    leading = [step for step in free if stage.roots.index(step[0]) < dimension]
    trailing = [step for step in free if step not in leading]
    if tensor in plan.partials:
        leading, trailing = trailing[-1:] + leading, trailing[:-1]
    leading, unshared = (ranges or []) + leading, plan.needs_parallel_loop(tensor)
    if trailing and unshared and math.prod(plan.length(loop) for loop, _ in leading) < plan.threads:
        (loop, axis), unit = trailing[0], plan.lanes(tensor.dtype) if len(trailing) == 1 else 1
        blocks, within = _for_threads(plan, loop, unit)
        leading.append((blocks, axis))
        trailing[0] = within, axis

    def middle() -> list[Loop]:
        """The ordered loops, and then a scatter's own, which do not run."""
        present, taken = plan.schedule.stage(tensor), [loop for loop, _ in leading + trailing]
        taken += independent_loops(stage)
        others = [loop for loop in present.loops if loop not in (*taken, *present.ordered_loops)]
        return [*present.ordered_loops, *others]

    if trailing:
        between = middle()
        rest, inner = split_for_vectors(plan, tensor, trailing)
        between += [loop for loop, _ in rest]
    else:
        rest, inner = [], _split_ordered_loop(plan, tensor)
        between = [loop for loop in middle() if loop not in inner]
    order(plan, tensor, [loop for loop, _ in leading] + between + inner)
    finish_vectors(plan, inner)
    if rest and isinstance(stage.op.body, Scan) and (distance := plan.choose(tensor, "ahead", [16, 4, 0])):
        # The totals are in memory. An Intel core waits out each store that misses between two that hit.
        alike = [each for each in stage.op.sources if each.body is None and each.shape == tensor.shape]
        for each in (tensor, *alike):
            plan.schedule.prefetch(each, rest[-1][0], distance)
    _finish(plan, tensor, leading)


def _split_ordered_loop(plan: CpuPlan, tensor: Tensor) -> list[Loop]:
    """The part of the last ordered loop to vectorise, if any."""
    stage = plan.schedule.stage(tensor)
    narrowest = min(
        (load.dtype for load in stage.op.loads), key=lambda each: each.bytes, default=tensor.dtype
    )
    lanes = plan.lanes(tensor.dtype if isinstance(stage.op.body, Scan) else narrowest)
    width = plan.choose(tensor, "lanes", [lanes, 4 * lanes, 1])
    return [plan.schedule.split(stage.ordered_loops[-1], width)[1]] if width > 1 else []


def _finish(plan: CpuPlan, tensor: Tensor, outer: LoopOrder) -> None:
    depths = range(len(outer), 0, -1) if plan.needs_parallel_loop(tensor) else ()
    parallel = plan.choose(tensor, "parallel", [*depths, 0])
    plan.finish_outer_loops(tensor, [(f"loop{number}", *step) for number, step in enumerate(outer)], parallel)


def _schedule_scatter(plan: CpuPlan, tensor: Tensor, scatter: Scatter) -> None:
    """Threads share "rows" that no update crosses; or "ranges" of the result; or updates, in "copies"."""
    schedule, op = plan.schedule, plan.definition(tensor)
    assert op.reduction
    dimension, loops = min(scatter.dimensions(op.axes), default=0), schedule.loops(tensor)
    roots, ways = schedule.stage(tensor).roots, ["rows"]
    if plan.needs_parallel_loop(tensor) and scatter.dimensions(op.axes) and tensor not in plan.partials:
        updates = iterations(op.reduce_axes)
        places = iterations(op.axes[each] for each in scatter.dimensions(op.axes))
        is_dense = op.reduction.kind != LAST and updates >= _UPDATES_AN_ELEMENT * plan.threads * places
        ways += ["copies"] * is_dense + ["ranges"]
    way = plan.choose(tensor, "share", ways, major=True)
    if way == "copies":
        longest = max((loop for loop in loops if loop.is_reduction), key=plan.length)
        partial = schedule.rfactor(_for_threads(plan, longest)[0])
        plan.add_partial(partial, tensor)
        # Each thread's copy lies apart from the others'.
        schedule.set_layout(partial, (len(op.axes), *range(len(op.axes))))
        schedule_reduction(plan, tensor, None)
    elif way == "ranges":
        ranges, _ = _for_threads(plan, roots[dimension])
        _schedule_around(plan, tensor, dimension, [(ranges, op.axes[dimension])])
    else:
        _schedule_around(plan, tensor, dimension)


def _schedule_sort(plan: CpuPlan, tensor: Tensor) -> None:
    length = plan.schedule.loops(tensor)[-1].extent
    methods = (
        ["count", "merge"]
        if length <= _BEST_COUNTED
        else ["merge", *["count"] * (length <= _LONGEST_COUNTED)]
    )
    if plan.choose(tensor, "method", methods, major=True) == "merge":
        _schedule_around(plan, tensor, len(tensor.shape))
        return
    for role, added in zip(("keys", "ranks"), plan.schedule.count_ranks(tensor), strict=True):
        plan.add_stage(added, tensor, role)
    schedule_reduction(plan, tensor, None)


def _schedule_recurrence(plan: CpuPlan, tensor: Tensor) -> None:
    """Threads take blocks of a "batch" through all the steps; or share each "step"; or stay out ("none")."""
    schedule = plan.schedule
    step, *loops = schedule.loops(tensor)
    nest, outer = _wide(plan, tensor, loops), []
    batch = _wide(plan, tensor, independent_loops(schedule.stage(tensor)))[:1]
    ways = ["batch"] * bool(batch) + ["none", "step"] if plan.needs_parallel_loop(tensor) else ["none"]
    way = plan.choose(tensor, "share", ways, major=True)
    if way == "batch":
        ((loop, axis),) = batch
        unit = plan.lanes(tensor.dtype) if axis is nest[-1][1] else 1
        blocks, within = _for_threads(plan, loop, unit)
        nest[nest.index(batch[0])], outer = (within, axis), [("batch", blocks, axis)]
    # Several states are stacked along a short axis. With that unrolled, one pass computes them all.
    tests = [node for node in nodes(*tensor.expressions) if isinstance(node, NonNegative)]
    stacked = [step for step in nest[:-1] if step[1] in variables(*tests) and step[0].extent <= _MOST_STATES][
        :1
    ]
    rest, inner = split_for_vectors(plan, tensor, [step for step in nest if step not in stacked])
    inner = [loop for loop, _ in stacked] + inner
    order(plan, tensor, [loop for _, loop, _ in outer] + [step] + [loop for loop, _ in rest] + inner)
    finish_vectors(plan, inner)
    plan.finish_outer_loops(tensor, [*outer, ("step", step, tensor.axes[0])], len(outer))
    plan.steps.update(dict.fromkeys(plan.fusion.step_of(tensor), plan.attach_points[tensor][-1]))
    if way == "step":
        plan.shared_steps.add(step)
