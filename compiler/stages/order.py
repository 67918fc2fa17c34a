"""Ordered loops: which of a stage's loops they are, and what a schedule may not do to them.

They are the axis of a scan, the steps of a recurrence, the updates of a scatter, and the ranks and terms of a
sort. They may be split, but they keep their order and are never shared among threads.
"""

from ..language.ordered.nodes import Previous, Recur, Scan, Scatter, Sort
from ..language.ordered.recurrences import independent_axes
from .refusal import refuse
from .stage import BLOCKS, BOUND, Loop, LoopKind, Split, Stage

_SHARED_OUT = BOUND | {LoopKind.PARALLEL}


def check_ordered_loops(stage: Stage) -> None:
    if not (order := stage.ordered_loops):
        return
    for loop in (loop for relation in stage.relations for loop in (relation.outer, relation.inner)):
        if loop in order and loop not in stage.loops:
            refuse(f"cannot fuse {loop}, which is ordered, with a loop that is not.")
    if [loop for loop in stage.loops if loop in order] != order:
        names = ", ".join(loop.name for loop in order)
        refuse(f"loops {names} of stage {stage.name} are ordered, so they must stay in that order.")
    for loop in order:
        if stage.mark(loop) in _SHARED_OUT:
            refuse(f"{loop} cannot be {stage.mark(loop)}: it is ordered.", _way_to_share(stage))
    if stage.accumulates_at:
        refuse(
            f"cannot accumulate at {stage.accumulates_at}: the stage is ordered, and has no register tile."
        )
    match stage.op.body:
        case Recur():
            _check_steps(stage, order[-1])
        case Sort() if list(stage.loops[-len(order) :]) != order:
            refuse(f"stage {stage.name} sorts one row at a time, so its ordered loops must be innermost.")
        case Scatter() if any(each.tensor is stage.tensor for each in stage.prefetches):
            refuse(f"cannot prefetch {stage.name}: where it is written depends on data.")


def _way_to_share(stage: Stage) -> str:
    primitives = {Scan: "scan_in_blocks", Scatter: "rfactor", Sort: "count_ranks"}
    named = [name for kind, name in primitives.items() if isinstance(stage.op.body, kind)]
    return "Share out another loop" + "".join(f", or use s.{name} first" for name in named) + "."


def _check_steps(stage: Stage, step: Loop) -> None:
    """A step needs all of the last one, except along independent axes."""
    if stage.mark(step) is LoopKind.VECTORIZED:
        refuse(f"{step} cannot be vectorized: each step of a recurrence needs the last.")
    outside = stage.loops[: stage.loops.index(step)]
    apart = [loop for loop in stage.loops if loop in outside or stage.mark(loop) in BLOCKS]
    if not (apart := [loop for loop in apart if loop.extent > 1 and loop not in stage.ordered_loops]):
        return
    axes = independent_axes(stage.tensor)
    free = {
        loop for loop, axis in zip(stage.roots, stage.op.axes, strict=True) if axis in axes or not axis.high
    }
    for relation in stage.relations:
        if isinstance(relation, Split) and relation.whole in free:
            free |= {relation.outer, relation.inner}
        elif not isinstance(relation, Split) and {relation.outer, relation.inner} <= free:
            free.add(relation.whole)
    for loop in apart:
        if loop not in free or loop not in outside:
            refuse(
                f"{loop} must run inside each step, in one block of a GPU: the next step reads across it.",
                f"Only independent axes may go outside the steps, and to blocks. Here they are {axes}.",
            )


def independent_loops(stage: Stage) -> list[Loop]:
    """The root loops whose iterations need nothing of each other, and so may be shared among threads."""
    axes, body = stage.op.axes, stage.op.body
    free = independent_axes(stage.tensor) if isinstance(body, Recur) else stage.op.term_axes
    scanned = axes[body.dimension(axes)] if isinstance(body, Scan) else None
    return [
        loop for loop, axis in zip(stage.roots, axes, strict=False) if axis in free and axis is not scanned
    ]


def check_location(stage: Stage) -> None:
    """Refuse a place at which an ordered stage cannot be computed."""
    match stage.op.body, stage.location:
        case Previous(), "root" | "inlined":
            refuse(
                f"stage {stage.name} carries the state of a recurrence, so it must be stored in each step."
            )
        case Scan(), "inlined":
            refuse(f"cannot inline stage {stage.name}: it is a scan.", "Use s.compute_at.")
        case Recur() | Scatter() | Sort(), location if location != "root":
            refuse(f"stage {stage.name} is a recurrence, a scatter or a sort, so it must stay at the root.")


def covered_ranges(stage: Stage) -> dict[int, tuple[Loop, list[Loop]]]:
    """For each scattered dimension of a scatter: a loop that need not run, and its parts.

    Inside the ordered loops, a term goes straight to its place, so no loop has to look for it. What the loop
    covers is then the range of places that are accepted. It is the dimension's own loop, or its inner part.
    """
    if not isinstance(stage.op.body, Scatter):
        return {}
    splits = {each.whole: each for each in stage.relations if isinstance(each, Split)}
    inside = {loop for loop in stage.loops[stage.tile_start :] if stage.mark(loop) not in _SHARED_OUT}

    def parts(loop: Loop) -> list[Loop]:
        return parts(splits[loop].outer) + parts(splits[loop].inner) if loop in splits else [loop]

    ranges = {}
    for dimension in stage.op.body.dimensions(stage.op.axes):
        root = stage.roots[dimension]
        candidates = [root, splits[root].inner] if root in splits else [root]
        if loop := next((each for each in candidates if inside.issuperset(parts(each))), None):
            ranges[dimension] = loop, parts(loop)
    return ranges


def skipped_loops(stage: Stage) -> set[Loop]:
    """The loops that do not run around the terms of a scatter or a sort."""
    if isinstance(stage.op.body, Sort):
        return {loop for loop in stage.ordered_loops if not loop.is_reduction}
    return {part for _, parts in covered_ranges(stage).values() for part in parts}
