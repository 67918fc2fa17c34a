"""Reductions along rows, fused with their consumers. A row's threads combine by warp shuffles."""

import math
from dataclasses import dataclass

from ....compiler.analysis.dataflow import Use, Uses
from ....compiler.analysis.fixed_elements import is_fixed_in_row
from ....compiler.language.linear import Extent
from ....compiler.language.tensor import Tensor
from ....compiler.stages.stage import Loop
from ....runtime.cuda.target import THREADS_PER_BLOCK
from ..long_sums import LONGEST_RUN, LONGEST_STAGE, is_longer_sum
from .plan import GpuPlan, power_of_two_from, terms_of, up_to, vector_widths

_SHORTEST = 16
_MOST_KEPT = 64


@dataclass(frozen=True)
class Rows:
    root: Tensor
    #: How many of each stage's leading axes index the rows.
    rank: int
    #: The producers that are computed row by row with the root, consumers first.
    members: tuple[Tensor, ...]
    #: The longest of the reductions.
    longest: Tensor
    uses: Uses


def find_rows(plan: GpuPlan, root: Tensor, uses: Uses | None) -> Rows | None:
    """Without `uses`, nothing is fused with the root."""
    for rank in range(len(root.shape) - (not root.reduction and len(root.shape) > 1), len(root.shape) + 1):
        group = [root]
        for tensor in reversed(plan.schedule.workload.tensors) if uses and rank else ():
            is_row = len(tensor.shape) == rank + 1 and not tensor.reduction
            fits = tensor.shape[:rank] == root.shape[:rank] and (len(tensor.shape) == rank or is_row)
            free = tensor not in plan.done and tensor not in plan.schedule.workload.outputs
            free = free and not tensor.is_ordered and not is_longer_sum(tensor, LONGEST_STAGE)
            if uses and fits and free and (reads := uses.of(tensor)):
                group += [tensor] * all(use.reader in group and _in_own_row(use, rank) for use in reads)
        reductions = [each for each in group if plan.definition(each).reduction]
        if reductions and all(map(plan.reduces_contiguous_axis, reductions)):
            longest = max(reductions, key=lambda each: terms_of(plan.definition(each)))
            if plan.definition(longest).reduce_axes[-1].capacity >= _SHORTEST:
                return Rows(root, rank, tuple(group[1:]), longest, uses or Uses())
    return None


def _in_own_row(use: Use, rank: int) -> bool:
    return use.is_linear and use.forms[:rank] == tuple(axis.form for axis in use.reader.axes[:rank])


def _in_own_column(use: Use, rank: int, length: Extent) -> bool:
    """Whether the thread that reads an element is the one that would have computed it."""
    along = use.reader.axes[rank:] + use.reader.reduce_axes
    return _in_own_row(use, rank) and [(each.form, each.extent) for each in along] == [
        (use.forms[-1], length)
    ]


def schedule_rows(plan: GpuPlan, rows: Rows) -> None:
    schedule, root, longest = plan.schedule, rows.root, plan.definition(rows.longest)
    length = terms_of(longest)
    width = plan.choose(root, "vector", vector_widths(longest, longest.reduce_axes[-1].extent))
    # Enough threads to keep a row in registers, or one warp if that can.
    ideal = min(max(power_of_two_from(length) // 32, 32), 256)
    counts = up_to((2**power for power in range(2, 11)), power_of_two_from(-(-length // width)))
    sums = [each for each in map(plan.definition, (root, *rows.members)) if is_longer_sum(each, LONGEST_RUN)]
    least = max(
        (-(-math.prod(axis.capacity for axis in each.reduce_axes) // LONGEST_RUN) for each in sums), default=1
    )
    counts = [count for count in counts if count >= least] or [power_of_two_from(least)]
    threads = plan.choose(root, "threads", sorted(counts, key=lambda each: abs(math.log(each / ideal))))

    def spread(loops: list[Loop]) -> None:
        if loops:
            rest, lanes = schedule.split(schedule.fuse(*loops), width)
            rounds, thread = schedule.split(rest, threads)
            schedule.bind(thread, "threadIdx.x")
            schedule.unroll(rounds if rounds.extent * width <= _MOST_KEPT else schedule.split(rounds, 4)[1])
            schedule.vectorize(lanes)

    spatial, reductions = plan.loops(root)
    schedule.reorder(*spatial, *reductions)
    spread(spatial[rows.rank :] + reductions)
    if not rows.rank:
        return
    heights = up_to((max(128 // threads, 1), 1, 2, 4, 8), THREADS_PER_BLOCK // threads)
    blocks, row = schedule.split(schedule.fuse(*spatial[: rows.rank]), plan.choose(root, "rows", heights))
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(row, "threadIdx.y")

    def can_keep(tensor: Tensor, reads: list[Use]) -> bool:
        fits = len(tensor.shape) == rows.rank + 1 and tensor.capacity[-1] <= _MOST_KEPT * threads
        return fits and all(_in_own_column(use, rows.rank, tensor.shape[-1]) for use in reads)

    inlined = False
    for tensor in rows.members:
        place = "local"
        if len(tensor.shape) > rows.rank:
            # Inlining one stage in another again and again would make a statement of any size.
            options = ["local"] * can_keep(tensor, rows.uses.of(tensor)) + ["inlined"] * (not inlined)
            place = plan.choose(tensor, "in", [*options, "shared"])
        if place == "inlined":
            schedule.compute_inline(tensor)
            plan.done.add(tensor)
            inlined = True
            continue
        plan.attach(tensor, row)
        schedule.set_scope(tensor, place)
        spatial, reductions = plan.loops(tensor)
        spread(spatial[rows.rank :] + reductions)

    # A row that several stages read can be loaded once.
    group = [root, *rows.members]
    for source in dict.fromkeys(each for tensor in group for each in tensor.sources if each not in group):
        readers = [tensor for tensor in group if source in tensor.sources]
        reads = [
            Use(each, load.forms)
            for each in readers
            for load in each.loads
            if load.tensor is source and not is_fixed_in_row(load, each.loads)
        ]
        if len(readers) > 1 and can_keep(source, reads) and plan.choose(source, "kept", (True, False)):
            copy = schedule.cache_read(source, readers)
            plan.attach(copy, row)
            spread(plan.loops(copy)[0][rows.rank :])
