"""Where scratch buffers live: on the stack if they might fit in registers, else in the workspace."""

from collections.abc import Iterable

from ...runtime.module.manifest import ALIGNMENT
from ..stages.stage import LoopKind
from .program import Allocate, Body, Buffer, For, If, buffers_used

# The size of the largest register file. What is larger would stay in memory in any case.
_LARGEST_ON_STACK = 2048
_STACK_BYTES_EACH_ALLOCATE = 8192


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def side_by_side(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the size of them all."""
    offsets, size = {}, 0
    for buffer in buffers:
        offsets[buffer], size = size, size + aligned(buffer.bytes)
    return offsets, size


def plan(allocate: Allocate) -> tuple[dict[Buffer, int], int]:
    """Workspace offsets for the buffers that are not on the stack, and their joint size."""
    large, stack = set(), 0
    for buffer in allocate.buffers:
        if buffer.bytes <= _LARGEST_ON_STACK and stack + aligned(buffer.bytes) <= _STACK_BYTES_EACH_ALLOCATE:
            stack += aligned(buffer.bytes)
        else:
            large.add(buffer)
    return overlay(allocate, large)


def overlay(allocate: Allocate, large: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Offsets for some of an allocation's buffers. Each takes the first gap left by those now unused."""
    if len(large) < 2:
        return side_by_side(large)
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for position, statement in enumerate(allocate.body):
        for buffer in buffers_used((statement,)) & large:
            first_use.setdefault(buffer, position)
            last_use[buffer] = position
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer in sorted(
        (each for each in allocate.buffers if each in large), key=lambda each: first_use.get(each, 0)
    ):
        live = [other for other in live if last_use.get(other, 0) >= first_use.get(buffer, 0)]
        offset = 0
        for other in sorted(live, key=offsets.__getitem__):
            if offset + buffer.bytes > offsets[other]:
                offset = max(offset, offsets[other] + aligned(other.bytes))
        offsets[buffer] = offset
        live.append(buffer)
    return offsets, max(offset + aligned(buffer.bytes) for buffer, offset in offsets.items())


def workspace_sizes(body: Body) -> tuple[int, int]:
    """The bytes that a body needs outside its parallel loops, and in each thread inside them."""
    shared = per_thread = 0
    for statement in body:
        if isinstance(statement, For | If | Allocate):
            own, private = workspace_sizes(
                statement.body + (statement.otherwise if isinstance(statement, If) else ())
            )
            if isinstance(statement, Allocate):
                own += plan(statement)[1]
            elif isinstance(statement, For) and statement.mark is LoopKind.PARALLEL:
                own, private = 0, own
            shared, per_thread = max(shared, own), max(per_thread, private)
    return shared, per_thread
