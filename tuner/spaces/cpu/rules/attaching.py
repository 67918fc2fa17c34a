"""Where a producer is computed: inlined, at the root, or at a loop of its consumers (compute_at).

Take `share[i, j] = x[i, j] / total[i]`, where `total` (stage 1) sums the rows of `x`. Before:

    compute total: float32[64]
        for r in range(64):
            for k in range(4096):
                total[r] = sum(x[r, k], axis=[k])
    compute share: float32[64, 4096]
        for i in range(64):
            for j in range(4096):
                share[i, j] = x[i, j] / total[i]

The consumer, `share` (stage 2), is scheduled first. It leaves two attach points: `2.loop0`, which steps along
i and pins it, and `2.loop1`, which steps along j. Then `total` is placed:

1. Its one reader reads `total[i]`, so its axis r is indexed by i.
2. Each iteration of `2.loop0` needs another element of it. Each of `2.loop1` needs the same one, and would
   sum the row again, 256 times in all.
3. So the decision `1.at` offers `2.loop0` first, and then `root` and `2.loop1`. A reduction is never inlined.
4. Inside `2.loop0`, i has one value, so r is pinned too, and the tiling rule vectorises k instead.

After, on AVX2, with the inner loops of `total` left out:

    compute share: float32[64, 4096]
        for i in range(64):                         # 2.loop0
            compute total: float32[1]
                for r in range(1):
                    ...
            for j_outer in range(256):              # 2.loop1
                for j_inner in vectorized(16):
                    share[i, j_outer * 16 + j_inner] = x[i, j_outer * 16 + j_inner] / total[i]
"""

from collections.abc import Iterable, Sequence

from .....compiler.analysis.dataflow import Use, indices_allow_inlining
from .....compiler.analysis.overlap import overlapping_axes
from .....compiler.language.linear import Variable
from .....compiler.language.ordered.nodes import Previous, Recur, Scan
from .....compiler.language.tensor import Tensor
from .plan import AttachPoint, CpuPlan


def place(plan: CpuPlan, tensor: Tensor) -> bool:
    """Choose where a stage is computed. False if it is inlined, and so has no loops left to schedule."""
    schedule, uses = plan.schedule, plan.uses.of(tensor)
    plan.attach_points[tensor] = []
    if tensor in schedule.workload.outputs or not uses:
        return True
    if tensor.is_ordered and not isinstance(tensor.body, Scan | Previous):
        return True
    inlinable = _can_inline(plan, tensor, uses)
    only_copied = all(use.reader in plan.copies | plan.conversions for use in uses)
    if inlinable and only_copied and tensor not in plan.roots:
        # Its readers may as well compute it. A group's root is too costly for that, as a copy may repeat it.
        schedule.compute_inline(tensor)
        return False

    axes, points = plan.definition(tensor).axes, _around_all_readers(plan, uses)
    for dimension, axis in enumerate(axes):
        indices = (use.forms[dimension] for use in uses)
        plan.indexed_by[axis] = frozenset.intersection(
            *(_with_indexing_axes(plan, index.variables if index else ()) for index in indices)
        )
        inherited = (plan.overlaps.get(each, frozenset()) for each in plan.indexed_by[axis])
        plan.overlaps[axis] = _with_indexing_axes(plan, overlapping_axes(uses, dimension)).union(*inherited)
    labels = ["root", *(point.label for point in points)]
    depth = 0 if tensor in plan.constants else _depth_without_recomputing(plan, tensor, points)
    least = labels.index(plan.steps[tensor].label) if tensor in plan.steps else 0
    if tensor.reduction and not least and not plan.steps.keys().isdisjoint(use.reader for use in uses):
        depth = 0  # A product for all steps at once reuses its operands better than one for each.
    options = [labels[max(depth, least)], *labels[least:], *["inlined"] * inlinable]
    if inlinable and least and len(uses) == 1 and isinstance(uses[0].reader.body, Recur):
        options.insert(0, "inlined")  # A new state is computed where it is stored.
    label = plan.choose(tensor, "at", options)
    if label == "inlined":
        schedule.compute_inline(tensor)
    elif label != "root":
        _attach(plan, tensor, uses, points[: labels.index(label)])
    return label != "inlined"


def _can_inline(plan: CpuPlan, tensor: Tensor, uses: Sequence[Use]) -> bool:
    stage = plan.schedule.stage(tensor)
    needs_storage = stage.op.reduction or stage.layout.axes or stage.layout.padding or tensor in plan.copies
    return not (needs_storage or tensor.is_ordered) and indices_allow_inlining(stage.op, uses)


def _around_all_readers(plan: CpuPlan, uses: Sequence[Use]) -> list[AttachPoint]:
    """The attach points that enclose every reader, outermost first."""
    levels = zip(*(plan.attach_points[use.reader] for use in uses), strict=False)
    return [points[0] for points in levels if len(set(points)) == 1]


def _with_indexing_axes(plan: CpuPlan, axes: Iterable[Variable]) -> frozenset[Variable]:
    """These axes, and the axes of consumers by which they are indexed."""
    return frozenset().union(*(plan.indexed_by.get(axis, frozenset()) | {axis} for axis in axes))


def _depth_without_recomputing(plan: CpuPlan, tensor: Tensor, points: Sequence[AttachPoint]) -> int:
    """How many loops, from the outermost, need a different region of the stage in each iteration.

    Inside a loop along any other axis, each iteration would compute the same region again. Where the
    regions overlap, it would compute their halo again, and along a chain of stages the halos add up. Only a
    copy, such as padding, is cheap enough for that to be the default.
    """
    axes = plan.definition(tensor).axes
    if isinstance(tensor.body, Scan):
        axes = tuple(axis for axis in axes if axis not in tensor.body.direction.terms)
    moving = _with_indexing_axes(plan, axes)
    if tensor not in plan.copies and (tensor not in plan.fusion.copies or tensor in plan.roots):
        moving = moving.difference(*(plan.overlaps[axis] for axis in axes))
    return next((depth for depth, point in enumerate(points) if not point.axes <= moving), len(points))


def _attach(plan: CpuPlan, tensor: Tensor, uses: Sequence[Use], around: list[AttachPoint]) -> None:
    """Compute the stage at the last of these loops, and note which of its axes shrink to one element."""
    plan.attach_points[tensor] = around
    plan.schedule.compute_at(tensor, around[-1].loop)
    pins = frozenset().union(*(point.pins for point in around))
    for dimension, axis in enumerate(plan.definition(tensor).axes):
        # An index of several terms, such as a window's y + dy, covers a range even where y is pinned.
        single_term = all((index := use.forms[dimension]) and len(index.terms) == 1 for use in uses)
        is_scanned = isinstance(tensor.body, Scan) and axis in tensor.body.direction.terms
        if single_term and not is_scanned and not pins.isdisjoint(plan.indexed_by[axis]):
            plan.pinned.add(axis)
