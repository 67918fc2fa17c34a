"""Summing a very long reduction in blocks, on any target.

A floating-point total that has grown large drops the low bits of each new term: in float32, 2**24 + 1 is
2**24. So the rules keep every run of additions into one accumulator short.
"""

import math

from ...compiler.language.tensor import Tensor
from .plan import Plan

#: The most terms that an accumulator takes in a row.
LONGEST_RUN = 4096
#: The most terms that one stage sums, in runs whose totals are then added up.
LONGEST_STAGE = LONGEST_RUN * 1024


def is_longer_sum(definition: Tensor, most: int) -> bool:
    """Whether the stage is a floating-point sum of more than `most` terms. No other reduction drifts so."""
    rounds = definition.reduction and definition.reduction.kind == "sum" and definition.dtype.is_float
    return bool(rounds) and math.prod(axis.capacity for axis in definition.reduce_axes) > most


def find_cut(extents: list[int], most: int) -> tuple[int, int] | None:
    """Which of these nested loops to split, and by what factor, to leave at most `most` iterations inside.

    None if they have no more than that in all. A factor that leaves no tail is preferred.
    """
    inside = 1
    for position, extent in reversed(list(enumerate(extents))):
        if inside * extent > most:
            room = most // inside
            exact = (factor for factor in range(room, room // 2, -1) if extent % factor == 0)
            # Vectors and unrolled steps need no tail either where the factor is a multiple of a power of two.
            return position, max(exact, key=lambda factor: math.gcd(factor, 64), default=room)
        inside *= extent
    return None


def factor_into_blocks(plan: Plan, tensor: Tensor, most: int) -> None:
    """With rfactor, give a sum a stage of partial sums, each of at most `most` terms."""
    schedule = plan.schedule
    loops = [loop for loop in schedule.loops(tensor) if loop.is_reduction]
    if cut := find_cut([loop.extent for loop in loops], most):
        position, factor = cut
        blocks, _ = schedule.split(loops[position], factor)
        blocks = schedule.fuse(*loops[:position], blocks) if position else blocks
        partial = schedule.rfactor(blocks)
        # A sum may be cut more than once, and each cut has fewer blocks than the last.
        earlier = sum(plan.labels[each].startswith(f"{plan.labels[tensor]}.") for each in plan.partials)
        plan.add_stage(partial, tensor, f"blocks{earlier}")
        plan.partials.add(partial)
