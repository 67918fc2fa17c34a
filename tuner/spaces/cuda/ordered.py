"""Scans, scatters, sorts and recurrences. An ordered loop runs in one thread, so others need other work."""

import math

from ....compiler.language.ordered.nodes import LAST, Recur, Scan, Scatter, Sort
from ....compiler.language.tensor import Tensor
from ....compiler.loops.effects import sort_bytes
from ....compiler.stages.order import independent_loops
from ....compiler.stages.stage import Loop
from ....runtime.cuda.target import LOCAL_BYTES_PER_THREAD, WARP
from .plan import GpuPlan, power_of_two_from, up_to

# About this many threads on each multiprocessor hide the latency of memory.
_BUSY_THREADS = 256
_SCAN_BLOCKS, _SHORTEST_BLOCKED = (32, 64, 16, 128), 256
# Up to this length, counting ranks is offered first however many rows there are.
_BEST_COUNTED = 1024
# A state with no more elements than this for each independent one stays in one thread's registers.
_SMALL_STATE = 8


def remove_order(plan: GpuPlan, tensor: Tensor) -> bool:
    """Where a stage has too few rows to fill the GPU, make it an ordinary one that reads new stages."""
    schedule, op = plan.schedule, plan.definition(tensor)
    loops, added = schedule.loops(tensor), {}
    rows = math.prod(map(plan.length, independent_loops(schedule.stage(tensor))))
    wanted = plan.target.cores * _BUSY_THREADS // rows
    length = max((loop.extent for loop in schedule.stage(tensor).ordered_loops), default=1)
    match op.body:
        case Scan() if length >= _SHORTEST_BLOCKED:
            if size := plan.choose(tensor, "block", [*[0] * (wanted < 2), *_SCAN_BLOCKS, 0], major=True):
                added = dict(
                    zip(("totals", "before", "within"), schedule.scan_in_blocks(tensor, size), strict=True)
                )
        case Sort():
            methods = ["count", "merge"] if wanted > 1 or length <= _BEST_COUNTED else ["merge", "count"]
            methods = methods if sort_bytes(op) <= LOCAL_BYTES_PER_THREAD else ["count"]
            if plan.choose(tensor, "method", methods, major=True) == "count":
                added = dict(zip(("keys", "ranks"), schedule.count_ranks(tensor), strict=True))
        case Scatter() if op.reduction and op.reduction.kind != LAST and tensor not in plan.partials:
            # The copies together are no larger than the updates.
            most = min(
                wanted, length * rows // math.prod(loop.extent for loop in loops if not loop.is_reduction)
            )
            copies = plan.choose(
                tensor, "copies", up_to([8**power for power in range(5, -1, -1)], most), major=True
            )
            if copies > 1:
                # Neighbouring threads take neighbouring updates.
                longest = max((loop for loop in loops if loop.is_reduction), key=lambda loop: loop.extent)
                plan.add_partial(schedule.rfactor(schedule.split(longest, copies)[1]), tensor)
    for role, stage in added.items():
        plan.add_stage(stage, tensor, role)
    return not plan.definition(tensor).is_ordered


def schedule_ordered(plan: GpuPlan, tensor: Tensor, step: list[Tensor]) -> None:
    """A thread for each row. `step` has the stages of a recurrence's step."""
    schedule, op = plan.schedule, plan.definition(tensor)
    loops = schedule.loops(tensor)
    rows = independent_loops(schedule.stage(tensor))
    count = math.prod(loop.extent for loop in rows)
    plan.done.update(step)
    if isinstance(op.body, Recur):
        width = math.prod(loop.extent for loop in loops[1:]) // count
        if width > _SMALL_STATE and plan.choose(tensor, "state", ["shared", "local"], major=True) == "shared":
            _share_steps(plan, tensor, step, rows, width)
            return
    if isinstance(op.body, Scatter) and (dimensions := op.body.dimensions(op.axes)):
        # Each thread looks at every update, and applies those in its own range of the result.
        whole = schedule.stage(tensor).roots[dimensions[0]]
        most = 1 if tensor in plan.partials else min(whole.extent, plan.target.cores * _BUSY_THREADS // count)
        if (ranges := plan.choose(tensor, "ranges", up_to((1024, 256, 32, 1), most))) > 1:
            rows.insert(0, schedule.split(whole, -(-whole.extent // ranges))[0])
    if rows:
        _put_first(plan, tensor, rows)
        blocks, threads = schedule.split(
            schedule.fuse(*rows), plan.choose(tensor, "threads", (64, 128, 32, 256))
        )
        schedule.bind(blocks, "blockIdx.x")
        schedule.bind(threads, "threadIdx.x")
    if isinstance(op.body, Scan | Scatter):
        # Unrolling keeps several of a thread's loads in flight at once.
        last = schedule.stage(tensor).ordered_loops[-1]
        schedule.unroll(schedule.split(last, plan.choose(tensor, "unroll", (4, 8, 1)))[1])


def _share_steps(plan: GpuPlan, tensor: Tensor, step: list[Tensor], rows: list[Loop], width: int) -> None:
    """A block for each row. Its threads divide each stage's last axis, and keep the step in shared memory."""
    schedule = plan.schedule
    threads = plan.choose(tensor, "threads", up_to((256, 512, 128, 64, WARP), power_of_two_from(width)))
    if rows:
        _put_first(plan, tensor, rows)
        plan.bind(rows, "blockIdx.x")
    for each in (tensor, *step):
        stage = schedule.stage(each)
        if stage.location == "inlined":
            continue
        if each is not tensor:
            schedule.set_scope(each, "shared")
        free = [loop for loop in schedule.loops(each) if loop in stage.roots[1 : len(each.shape)]]
        for loop in [loop for loop in free if loop.extent > 1 and loop not in stage.ordered_loops][-1:]:
            schedule.bind(schedule.split(loop, threads)[1], "threadIdx.x")


def _put_first(plan: GpuPlan, tensor: Tensor, loops: list[Loop]) -> None:
    plan.schedule.reorder(*loops, *(loop for loop in plan.schedule.stage(tensor).loops if loop not in loops))
