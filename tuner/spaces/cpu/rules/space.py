"""The order in which the rules are applied: consumers first, so that a producer can be attached to them."""

import math

from .....compiler.language.tensor import Tensor
from .....compiler.language.workload import Workload
from .....compiler.schedule.schedule import Schedule
from .....runtime.targets.target import Target
from ...dataflow import analyse
from .elementwise import schedule_elementwise
from .plan import Plan
from .tiling import schedule_reduction

# A reduction is shared out along its own axis only if each thread gets at least this many terms.
_SHORTEST_PART = 1024


class CpuSpace:
    """A search space like any that a user writes: call it on a fresh schedule."""

    def __init__(self, workload: Workload, target: Target, threads: int) -> None:
        self._dataflow, self._target, self._threads = analyse(workload), target, threads

    def __call__(self, schedule: Schedule) -> None:
        plan = Plan(schedule, self._dataflow, self._target, self._threads)
        for tensor in self._dataflow.inlined:
            schedule.compute_inline(tensor)
        # Rules add stages as they go, always ahead of the one being visited.
        visited = 0
        while visited < len(schedule._stages):
            visited += 1
            stage = schedule.stages[-visited]
            tensor = stage.tensor
            if stage.kind == "placeholder":
                continue
            if stage.location != "inlined" and tensor not in plan.spots and plan.place(tensor):
                self._schedule(plan, tensor)
            stage = schedule.stage(tensor)
            (plan.uses.add_inlined if stage.location == "inlined" else plan.uses.add_stored)(tensor, stage.op)

    def _schedule(self, plan: Plan, tensor: Tensor) -> None:
        if tensor.reduction:
            _split_long_reduction(plan, tensor)
            schedule_reduction(plan, tensor, None)
        elif (source := self._dataflow.epilogues.get(tensor)) and _can_finish(plan, tensor, source):
            schedule_reduction(plan, source, tensor)
        else:
            schedule_elementwise(plan, tensor)


def _can_finish(plan: Plan, epilogue: Tensor, reduction: Tensor) -> bool:
    return any(map(plan.is_wide, epilogue.axes)) and not (
        plan.is_shared_out(epilogue) and _is_long_and_narrow(plan, reduction)
    )


def _is_long_and_narrow(plan: Plan, tensor: Tensor) -> bool:
    """Whether a reduction has too few results to keep the threads busy, and enough terms to share out."""
    terms = max(axis.extent for axis in tensor.reduce_axes)
    few = math.prod(tensor.shape) <= 4 * plan.threads * plan.lanes(tensor.dtype)
    return plan.threads > 1 and few and terms >= plan.threads * _SHORTEST_PART


def _split_long_reduction(plan: Plan, tensor: Tensor) -> None:
    schedule = plan.schedule
    if not (plan.is_shared_out(tensor) and _is_long_and_narrow(plan, tensor)) or tensor in plan.partials:
        return
    if (parts := plan.choose(tensor, "parts", [plan.threads, 1, 4 * plan.threads])) > 1:
        loop = max(
            (loop for loop in schedule.loops(tensor) if loop.is_reduction), key=lambda loop: loop.extent
        )
        outer, _ = schedule.split(loop, -(-loop.extent // (parts * 64)) * 64)
        partial = schedule.rfactor(outer)
        plan.adopt(partial, tensor, "partial")
        plan.partials.add(partial)
