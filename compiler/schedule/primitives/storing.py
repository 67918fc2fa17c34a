"""Primitives that say how an intermediate stage is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ... import limits
from ...stages.layout import Layout, LayoutAxis, Padding
from ...stages.refusal import checked_count, refuse
from ...stages.stage import Stage, StageLike
from ..instruction import instruction
from .placing import intermediate, refuse_if_gathered

if TYPE_CHECKING:
    from ..schedule import Schedule


@instruction
def set_layout(schedule: Schedule, stage: StageLike, order: Sequence[LayoutAxis]) -> None:
    """Give a stage a permuted or blocked layout, such as NCHWc. `order` is outermost first.

    An entry is a dimension, or `(dimension, size)` for a block of it. `[1, 0, (1, 16)]` stores `B[k, j]` at
    `[j // 16, k, j % 16]`. In an attached stage, coordinates count from the start of its region.
    """
    stored = _stored(schedule, stage, "lay out")
    refuse_if_gathered(schedule, stored, "lay out")
    rank = len(stored.tensor.shape)
    remedy = f"List each of its {rank} dimensions once, each before its blocks, as in [1, 0, (1, 16)]."
    if not isinstance(order, tuple) or len(order) > 2 * limits.RANK:
        refuse(f"{order!r:.80} is not a layout for stage {stored.name}.", remedy)
    seen: list[int] = []
    for axis in order:
        if isinstance(axis, tuple) and len(axis) == 2 and type(axis[0]) is int and axis[0] in seen:
            checked_count(axis[1], f"the size of a block of stage {stored.name}")
        elif type(axis) is int:
            seen.append(axis)
        else:
            refuse(f"{axis!r:.80} cannot stand there in a layout for stage {stored.name}.", remedy)
    if sorted(seen) != list(range(rank)):
        refuse(f"the layout for stage {stored.name} has dimensions {seen}.", remedy)
    if stored.layout.padding:
        refuse(f"cannot lay out stage {stored.name}: it is already padded.", "Set the layout first.")
    schedule._update(stored, layout=Layout(order))


@instruction
def pad_storage(
    schedule: Schedule, stage: StageLike, dimension: int, *, multiple: int = 1, extra: int = 0
) -> None:
    """Round a stored dimension up to a `multiple`, then add `extra` elements. Nothing reads the padding.

    This aligns rows, or keeps rows whose length is a power of two from sharing cache sets.
    """
    stored = _stored(schedule, stage, "pad")
    rank = len(stored.layout.axes or stored.tensor.shape)
    padding = Padding(
        checked_count(dimension, f"the dimension of stage {stored.name} to pad", least=-rank, most=rank - 1),
        checked_count(multiple, "the multiple to pad to"),
        checked_count(extra, "the extra padding", least=0),
    )
    schedule._update(stored, layout=replace(stored.layout, padding=(*stored.layout.padding, padding)))


def _stored(schedule: Schedule, stage: StageLike, verb: str) -> Stage:
    found = intermediate(schedule, stage, verb)
    if found.location == "inlined":
        refuse(f"cannot {verb} stage {found.name}: it is inlined, so nothing of it is stored.")
    return found
