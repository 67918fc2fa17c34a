"""Where scratch buffers live: on the stack if they might fit in registers, else in the workspace."""

from ...loops.program import Allocate, Body, Buffer, For, If
from ...loops.storage import aligned, overlay
from ...stages.stage import LoopKind

# The size of the largest register file. What is larger would stay in memory in any case.
LARGEST_ON_STACK = 2048
_STACK_BYTES_EACH_ALLOCATE = 8192


def plan_allocation(allocate: Allocate) -> tuple[dict[Buffer, int], int]:
    """Workspace offsets for the buffers that are not on the stack, and their joint size."""
    large, stack = set(), 0
    for buffer in allocate.buffers:
        if buffer.bytes <= LARGEST_ON_STACK and stack + aligned(buffer.bytes) <= _STACK_BYTES_EACH_ALLOCATE:
            stack += aligned(buffer.bytes)
        else:
            large.add(buffer)
    return overlay(allocate, large)


def workspace_sizes(body: Body) -> tuple[int, int]:
    """The bytes that a body needs outside its parallel loops, and in each thread inside them."""
    serial = per_thread = 0
    for statement in body:
        if isinstance(statement, For | If | Allocate):
            own, private = workspace_sizes(
                statement.body + (statement.otherwise if isinstance(statement, If) else ())
            )
            if isinstance(statement, Allocate):
                own += plan_allocation(statement)[1]
            elif isinstance(statement, For) and statement.mark is LoopKind.PARALLEL:
                own, private = 0, own
            serial, per_thread = max(serial, own), max(per_thread, private)
    return serial, per_thread
