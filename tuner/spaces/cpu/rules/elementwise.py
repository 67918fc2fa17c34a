"""Stages with no reduction: loop in the order of the destination's layout, and vectorise the last loop.

Where the source is contiguous along another axis, small tiles are transposed in registers.
"""

from .....compiler.analysis.overlap import overlapping_axes
from .....compiler.language.linear import Variable
from .....compiler.language.sizes import is_sized
from .....compiler.language.tensor import Tensor
from .....compiler.stages.stage import Loop, Stage
from ...extents import bytes_of
from .plan import CpuPlan

# Loops, outermost first, each with the axis that it steps along.
LoopOrder = list[tuple[Loop, Variable]]

_LONGEST_UNSPLIT = 8  # vectors
_ELEMENTS_A_TASK = 4096
_FARTHEST_PREFETCH = 1024  # iterations


def schedule_elementwise(plan: CpuPlan, tensor: Tensor) -> None:
    schedule, stage = plan.schedule, plan.schedule.stage(tensor)
    nest = _storage_order(plan, stage)
    outer, inner = split_for_vectors(plan, tensor, nest)
    if (
        tensor in plan.copies
        and len(outer) > 1
        and plan.choose(tensor, "order", ["stored", "source"]) == "source"
    ):
        source = [axis for form in stage.op.loads[0].forms if form for axis in form.terms]
        outer.sort(key=lambda step: source.index(step[1]) if step[1] in source else -1)
    if plan.needs_parallel_loop(tensor) and len(outer) == 1 and outer[0][1] is nest[-1][1]:
        tasks, within = schedule.split(outer[0][0], max(1, _ELEMENTS_A_TASK // inner[-1].extent))
        outer = [(tasks, outer[0][1]), (within, outer[0][1])]
    outer, block = _block_rows(plan, stage, outer, nest)
    order(plan, tensor, [loop for loop, _ in outer] + block + inner)
    finish_vectors(plan, inner)
    if stage.location != "root" and len(outer) == 1 == len(inner) and outer[0][1] is nest[-1][1]:
        _prefetch_next_row(plan, tensor, outer[-1][0])
    elif tensor in plan.copies and outer:
        _prefetch_rows_ahead(plan, tensor, [loop for loop, _ in outer])
    depths = range(1, max(2, len(outer))) if outer and plan.needs_parallel_loop(tensor) else ()
    parallel = plan.choose(tensor, "parallel", [*depths, 0])
    plan.finish_outer_loops(tensor, [(f"loop{number}", *step) for number, step in enumerate(outer)], parallel)


def _block_rows(
    plan: CpuPlan, stage: Stage, outer: LoopOrder, nest: LoopOrder
) -> tuple[LoopOrder, list[Loop]]:
    """Attach producers to a block of rows. On a single one, latency or a halo would bound each of them."""
    tensor, rows = stage.tensor, [step for step in outer if step[1] is not nest[-1][1]]
    fed = any(source.body is not None for source in stage.op.sources)
    if not (rows and fed and stage.location == "root") or tensor in plan.copies or len(nest) < 2:
        return outer, []
    (loop, axis), row_bytes = rows[-1], plan.length(nest[-1][0]) * tensor.dtype.bytes
    heights, fitting = (16, 8, 32, 4), plan.target.l1_bytes // (8 * row_bytes)
    if _reads_halo(plan, tensor, axis):
        # Each block computes its halo again, so it is as tall as the second-level cache allows.
        heights, fitting = (32, 16, 8, 4), max(fitting, plan.target.l2_bytes // (4 * row_bytes))
    sizes = [size for size in heights if size <= min(fitting, plan.length(loop))]
    if (size := plan.choose(tensor, "block", [*sizes, 1])) == 1:
        return outer, []
    blocks, within = plan.schedule.split(loop, size)
    position = outer.index(rows[-1])
    return [*outer[:position], (blocks, axis)], [within, *(each for each, _ in outer[position + 1 :])]


def _reads_halo(plan: CpuPlan, tensor: Tensor, axis: Variable) -> bool:
    """Whether the stage reads overlapping parts of a computed one as it steps along the axis."""
    return any(
        axis in overlapping_axes(plan.fusion.uses.of(source), dimension)
        for source in tensor.sources
        if source.body is not None
        for dimension in range(len(source.shape))
    )


def _prefetch_next_row(plan: CpuPlan, tensor: Tensor, loop: Loop) -> None:
    """While an attached stage works on one row of an input, prefetch the next, which follows it."""
    op = plan.definition(tensor)
    whole = [source for source in op.sources if source.body is None or source in plan.roots]
    inputs = [source for source in whole if source.shape == tensor.shape]
    if (
        inputs
        and (row := plan.length(loop)) <= _FARTHEST_PREFETCH
        and plan.choose(tensor, "prefetch", [True, False])
    ):
        for source in inputs:
            plan.schedule.prefetch(source, loop, row)


def _prefetch_rows_ahead(plan: CpuPlan, tensor: Tensor, loops: list[Loop]) -> None:
    """Packing reads a short piece of each row, a pattern that the hardware prefetcher misses."""
    (source,) = plan.definition(tensor).sources
    large = bytes_of(source) > plan.target.l2_bytes
    # Any other source is inlined into the copy.
    stored = source.body is None or source.reduction
    if large and stored and not plan.needs_parallel_loop(tensor):
        options = [(0, 0), (1, 16), *[(2, 2), (2, 4)] * (len(loops) > 1)]
        depth, distance = plan.choose(tensor, "ahead", options)
        if depth:
            plan.schedule.prefetch(source, loops[-depth], distance)


def _storage_order(plan: CpuPlan, stage: Stage) -> LoopOrder:
    """The loops in the order of the stage's layout, split where that has blocks."""
    loops, nest = list(plan.schedule.loops(stage)), []
    for entry in reversed(stage.layout.axes or range(len(loops))):
        if isinstance(entry, int):
            nest.append((loops[entry], stage.op.axes[entry]))
        else:
            loops[entry[0]], block = plan.schedule.split(loops[entry[0]], entry[1])
            nest.append((block, stage.op.axes[entry[0]]))
    return [step for step in reversed(nest) if step[0].extent > 1 and plan.is_wide(step[1])]


def split_for_vectors(
    plan: CpuPlan, tensor: Tensor, nest: LoopOrder, along: Variable | None = None
) -> tuple[LoopOrder, list[Loop]]:
    """Split or fuse the innermost loops into vectors. Returns the outer ones, and `finish_vectors`'s.

    `along` is the axis on which the stage's source is contiguous, if the caller knows better than the loads.
    """
    if not nest:
        return [], []
    schedule, op = plan.schedule, plan.definition(tensor)
    lanes, (*outer, (vector, axis)) = plan.lanes(tensor.dtype), nest
    # The terms packed for one lane of a dot product are too few for a vector, so fuse them with the lanes.
    grouped = len(schedule.stage(tensor).layout.axes) > len(op.axes) + 1
    if outer and (grouped or (_are_fusible(op, outer[-1][1], axis) and along is None)):
        flat = grouped or vector.extent % lanes != 0
        if plan.choose(tensor, "flat", [flat, not flat]):
            order(plan, tensor, [loop for loop, _ in nest])
            previous, axis = outer.pop()
            vector = schedule.fuse(previous, vector)
    along = along or _contiguous_axis(op)
    source_loop = next((step for step in reversed(outer) if step[1] is along), None)
    if source_loop and along is not axis and not grouped and plan.length(source_loop[0]) >= 4:
        # Transpose in registers: unroll the source's contiguous axis around the destination's vectors.
        height = plan.choose(tensor, "corner", [8, 4, 16])
        steps, rows = schedule.split(source_loop[0], height)
        outer[outer.index(source_loop)] = steps, source_loop[1]
        if vector.extent > (1 if is_sized(axis.extent) else 3) * lanes:
            columns, vector = schedule.split(vector, lanes * plan.choose(tensor, "vectors", [2, 1]))
            outer.append((columns, axis))
            large = bytes_of(tensor) > plan.target.l2_bytes
            if (
                large
                and tensor not in plan.copies
                and (strip := plan.choose(tensor, "strip", [4, 2, 1, 8, 0]))
            ):
                # A strip reads few enough rows of the source for the hardware prefetcher to follow them all.
                strips, within = schedule.split(columns, strip)
                outer[-1] = within, axis
                outer.insert(outer.index((steps, source_loop[1])), (strips, axis))
        return outer, [rows, vector]
    # A loop of run-time extent is split at any length, as all its vectors would otherwise be masked.
    if vector.extent > (1 if is_sized(axis.extent) else _LONGEST_UNSPLIT) * lanes:
        columns, vector = schedule.split(vector, lanes * plan.choose(tensor, "vectors", [2, 1, 4, 8]))
        outer.append((columns, axis))
    return outer, [vector]


def order(plan: CpuPlan, tensor: Tensor, loops: list[Loop]) -> None:
    """Put these loops innermost, in this order."""
    present = plan.schedule.stage(tensor).loops
    wanted = (*(loop for loop in present if loop not in loops), *loops)
    if wanted != present:
        plan.schedule.reorder(*wanted)


def finish_vectors(plan: CpuPlan, inner: list[Loop]) -> None:
    """Vectorise the last of these loops, and unroll the others."""
    for loop in inner[:-1]:
        plan.schedule.unroll(loop)
    for loop in inner[-1:]:
        plan.schedule.vectorize(loop)


def _contiguous_axis(op: Tensor) -> Variable | None:
    """The axis along which the source of the highest rank is contiguous."""
    loads = [load for load in op.loads if load.forms and load.forms[-1]]
    if not loads:
        return None
    last = max(loads, key=lambda load: len(load.forms)).forms[-1]
    units = [axis for axis in op.axes if last and last.terms.get(axis) == 1]
    return units[-1] if units else None


def _are_fusible(op: Tensor, previous: Variable, last: Variable) -> bool:
    """Whether every source is contiguous across both axes, or depends on neither."""
    return not is_sized(last.extent) and all(
        (load.forms[-2:] == (previous.form, last.form) and load.tensor.shape[-1] == last.extent)
        or all(form and form.variables.isdisjoint((previous, last)) for form in load.forms)
        for load in op.loads
    )
