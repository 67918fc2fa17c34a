"""Computing whole vectors in scratch memory, where a tail at a run-time size would mask the last one.

A masked tile is several times slower than a full one. The lanes past the size belong to elements that nothing
uses, so only the loads from a caller's arrays need the mask.
"""

from collections.abc import Mapping
from dataclasses import replace

from ...language.expression import Expression, rewrite
from ...language.linear import Linear, Variable
from ...language.sizes import size_variables
from ...loops.effects import Effect
from ...loops.program import Body, Buffer, For, Read, Statement, Store, stores, transform, walk
from ...stages.stage import LoopKind


def mark_spare_lanes(body: Body) -> Body:
    """Give a store its `spare` guard, if every store to its buffer ends at that same size along its lanes.

    Partial sums are not spare: all their lanes are set to zero, with no guard, and are added up.
    """
    lanes = {
        each.variable for each in walk(body) if isinstance(each, For) and each.mark is LoopKind.VECTORIZED
    }
    ends: dict[Buffer, set[Linear | None]] = {}
    found: dict[Store, tuple[Linear, Variable]] = {}
    for store in (each for each in stores(body) if each.buffer.role == "scratch"):
        end = None
        for guard in filter(size_variables, store.guards):
            lane = next(iter(guard.variables & lanes), None)
            if lane and guard.stride(lane) == -1 and _is_whole_row(store, lane):
                found[store] = guard, lane
                end = guard.substitute(dict.fromkeys(store.offset.variables, Linear.of(0)))
        ends.setdefault(store.buffer, set()).add(end)

    def change(statement: Statement) -> Body:
        if not isinstance(statement, Store) or statement not in found or len(ends[statement.buffer]) > 1:
            return (statement,)
        guard, lane = found[statement]
        is_plain = not isinstance(statement.value, Effect) and not any(
            isinstance(node, Read) and (node.operands or (node.conditional and lane in node.offset.variables))
            for node in statement.nodes
        )
        return (replace(statement, spare=(guard, lane)) if is_plain else statement,)

    return transform(body, change) if found else body


def fill_spare_lanes(body: Body, counts: Mapping[Linear, int]) -> Body:
    """`counts` has the lanes to compute in the place of each guard, which holds for the first of them."""

    def change(statement: Statement) -> Body:
        if not isinstance(statement, Store) or not statement.spare:
            return (statement,)
        guard, lane = statement.spare
        if guard not in counts or guard not in statement.guards:
            return (statement,)

        def masked(node: Expression) -> Expression:
            if isinstance(node, Read) and lane in node.offset.variables and not _is_whole_row(node, lane):
                return replace(node, guards=(*node.guards, guard))
            return node

        guards = (-lane.form + (counts[guard] - 1) if each == guard else each for each in statement.guards)
        kept = tuple(each for each in guards if each.low < 0)
        return (replace(statement, value=rewrite(statement.value, masked), guards=kept, spare=None),)

    return transform(body, change) if counts else body


def _is_whole_row(access: Store | Read, lane: Variable) -> bool:
    """Whether the lanes are a row of scratch memory that has just their number of elements."""
    return (
        access.buffer.role == "scratch"
        and access.offset.stride(lane) == 1
        and not ((access.offset - lane.form) % lane.extent).high
        and access.buffer.size % lane.extent == 0
    )
