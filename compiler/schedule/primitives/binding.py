"""Primitives that map a stage to a GPU's blocks, threads and memories.

What depends on the whole launch, such as its size and whether it could race, is checked by lowering.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....runtime.errors import suggest
from ...stages.refusal import checked_count, refuse
from ...stages.stage import BLOCKS, THREADS, Loop, StageLike
from ..instruction import instruction
from .marking import set_mark
from .placing import intermediate

if TYPE_CHECKING:
    from ..schedule import Schedule

_AXES = {mark.value: mark for mark in BLOCKS + THREADS}
_SCOPES = ("local", "shared")
_MOST_BUFFERS = 8


@instruction
def bind(schedule: Schedule, loop: Loop, axis: str) -> None:
    """Bind a loop to a GPU's block or thread index: "blockIdx.x" to "threadIdx.z".

    Binding a reduction loop to threads makes a cross-thread reduction.
    """
    stage = schedule._owner(loop)
    if not isinstance(axis, str) or axis not in _AXES:
        refuse(f"cannot bind {loop} to {axis!r:.80}.", suggest(str(axis), _AXES))
    if loop.is_reduction and _AXES[axis] in BLOCKS:
        refuse(
            f"cannot bind {loop} to {axis}: it is a reduction, so blocks would race on its result.",
            f"Bind it to a threadIdx, or use s.rfactor({loop.name}) first.",
        )
    for other in stage.loops:
        if other is not loop and stage.mark(other) is _AXES[axis]:
            refuse(f"cannot bind {loop} to {axis}, which {other.name} already has.", "Fuse the two first.")
    set_mark(schedule, loop, _AXES[axis])


@instruction
def set_scope(schedule: Schedule, stage: StageLike, scope: str) -> None:
    """Keep an attached stage in each thread's registers ("local"), or in its block's memory ("shared").

    A shared stage covers what all the block's threads read. Lowering places the barriers around it.
    """
    stored = intermediate(schedule, stage, "set the scope of")
    if scope not in _SCOPES:
        refuse(f"{scope!r:.80} is not a scope.", suggest(str(scope), _SCOPES))
    if scope == "local" and (stored.cooperative or stored.buffers > 1):
        refuse(f"stage {stored.name} cannot be local: the threads cooperate on it, or it is double-buffered.")
    schedule._update(stored, scope=scope)


@instruction
def cooperate(schedule: Schedule, stage: StageLike, *, vector: int | None = None) -> None:
    """Fetch a stage cooperatively: keep it in shared memory, with all the block's threads computing it.

    Neighbouring threads take neighbouring runs of `vector` elements along the innermost loop; by default,
    of 16 bytes. A run moves in one instruction where it is aligned.
    """
    stored = intermediate(schedule, stage, "cooperate on")
    if stored.op.reduction:
        refuse(f"cannot cooperate on stage {stored.name}: it is a reduction.", "Bind its loops to threads.")
    if stored.ordered_loops:
        refuse(f"cannot cooperate on stage {stored.name}: it is ordered.", "Bind its other loops to threads.")
    widest = 16 // stored.tensor.dtype.bytes
    width = checked_count(widest if vector is None else vector, "the vector of a cooperative stage", most=16)
    schedule._update(stored, scope="shared", cooperative=width)


@instruction
def double_buffer(schedule: Schedule, stage: StageLike, *, buffers: int = 2) -> None:
    """Keep a stage in shared memory, and fetch it `buffers - 1` iterations ahead (software pipelining).

    From sm_80 on, a plain copy then runs asynchronously, as cp.async.
    """
    stored = intermediate(schedule, stage, "double-buffer")
    if stored.op.is_ordered:
        refuse(f"cannot double-buffer stage {stored.name}: it is ordered, so it cannot run ahead.")
    checked_count(buffers, f"the number of buffers of stage {stored.name}", least=2, most=_MOST_BUFFERS)
    schedule._update(stored, scope="shared", buffers=buffers)
