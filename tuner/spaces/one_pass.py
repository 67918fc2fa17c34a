"""Offering to compute a reduction in one pass with the one that it follows, on any target.

That costs more arithmetic for each term, so it can pay only where a row is too long to stay close at hand.
"""

from collections.abc import Container

from ...compiler.analysis.followers import Follower, find_follower
from ...compiler.language.expression import variables
from ...compiler.language.ordered.recurrences import steps_among
from ...compiler.language.tensor import Tensor
from ...compiler.language.workload import Workload
from .extents import iterations
from .fusion import Fusion
from .plan import Plan


def find_long_followers(
    workload: Workload, fusion: Fusion, kept_bytes: int, taken: Container[Tensor] = ()
) -> list[Follower]:
    """The followers whose rows have over `kept_bytes`. None is among `taken`, and no two share a stage."""
    found: list[Follower] = []
    used = {*fusion.constants, *steps_among(workload.tensors)}
    for tensor in workload.tensors:
        if tensor not in used and tensor not in taken and (follower := find_follower(tensor)):
            # A row is all that shares one maximum or mean, of which the stage may sum only a block.
            along = variables(follower.term) - variables(follower.base)
            terms = iterations(axis for axis in tensor.axes + tensor.reduce_axes if axis in along)
            if terms * follower.term.dtype.bytes > kept_bytes and follower.leader not in used:
                found.append(follower)
                used |= {tensor, follower.leader}
    return found


def join_followers(plan: Plan, followers: list[Follower]) -> list[Tensor]:
    """Returns the stages that now only pick a value from a joint reduction, and can be inlined."""
    schedule, views = plan.schedule, []
    for follower in followers:
        if plan.choose(follower.stage, "passes", [2, 1], major=True) == 1:
            plan.add_stage(schedule.reduce_together(follower.stage), follower.stage, "joint")
            views += [follower.stage, *[follower.leader] * (not follower.is_blocked)]
    loads = (load for stage in schedule.stages for load in stage.op.loads) if views else ()
    stored = {*schedule.workload.outputs, *(load.tensor for load in loads if None in load.forms)}
    return [view for view in views if view not in stored]
