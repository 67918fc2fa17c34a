"""Emitting the stores of scans, scatters and sorts, which are the same on every kind of target."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ..loops.effects import Effect, Offered, Running, Scattered, Sorted
from ..loops.program import Store
from .elements import emit_constant
from .sorting import Entries
from .writer import Value, literal

if TYPE_CHECKING:
    from .values import Values


def emit_effect(values: Values, store: Store, effect: Effect, mask: Value | None) -> None:
    known = values.evaluate(store.nodes[:-1], mask)
    operands, bases = [known[id(operand)] for operand in effect.operands], values.memory.bases
    match effect:
        case Running():
            _scan(values, store, effect, mask, *operands)
        case Scattered():
            _scatter(values, store, effect, mask, *operands)
        case Offered():
            key, position = (values.writer.broadcast(each, values.indices.lanes) for each in operands[:2])
            entries = Entries(values.writer, bases[effect.read(2).buffer], effect.dtype, effect.capacity)
            entries.offer(
                key, position, mask, bases[effect.read(3).buffer], bases[store.buffer], effect.wanted
            )
            values.memory.forget()
        case Sorted():
            Entries(values.writer, bases[store.buffer], effect.dtype, effect.capacity).sort(operands[0])
            values.memory.forget()


def _scan(values: Values, store: Store, scan: Running, mask: Value | None, term: Value, old: Value) -> None:
    writer, indices, total = values.writer, values.indices, scan.read(1)
    combine = functools.partial(values.combine, scan.reduction.combiner, scan.dtype)
    if indices.lanes == 1 or indices.lane_stride(total.offset) != 0:
        new = combine(old, term)
        values.write(total.buffer, total.offset, new, mask)
        values.write(store.buffer, store.offset, old if scan.is_exclusive else new, mask)
        return

    # The lanes are successive terms. Doubling the distance gives each the total of those up to it.
    lanes = indices.lanes
    identity = writer.broadcast(emit_constant(scan.reduction.identity(scan.dtype)), lanes)

    def shifted(vector: Value, distance: int) -> Value:
        return writer.shuffle(identity, range(lanes - distance, 2 * lanes - distance), vector)

    prefix = writer.broadcast(term, lanes)
    prefix = writer.select(writer.broadcast(mask, lanes), prefix, identity) if mask else prefix
    for power in range((lanes - 1).bit_length()):
        prefix = combine(shifted(prefix, 1 << power), prefix)
    values.write(
        store.buffer, store.offset, combine(old, shifted(prefix, 1) if scan.is_exclusive else prefix), mask
    )
    with indices.one_lane(0):
        # Under a mask, `old` may not have been read.
        new = combine(values.read(total.buffer, total.offset), writer.extract(prefix, lanes - 1))
        values.write(total.buffer, total.offset, new)


def _scatter(
    values: Values, store: Store, scatter: Scattered, mask: Value | None, term: Value, *places: Value
) -> None:
    writer, indices = values.writer, values.indices

    def update(term: Value, places: list[Value], mask: Value | None, wanted: Value | None) -> None:
        def write() -> None:
            for variable, place in zip(scatter.places, places, strict=True):
                indices.values[variable] = (
                    place if place.element == "i64" else writer.convert("sext", place, "i64")
                )
            old = store.combiner and values.read(store.buffer, store.offset, mask)
            new = values.combine(store.combiner, scatter.dtype, old, term) if store.combiner and old else term
            values.write(store.buffer, store.offset, new, mask)
            for variable in scatter.places:
                del indices.values[variable]

        if places:
            inside = writer.compare("icmp sge", places[0], literal(0, places[0].element))
            wanted = writer.binary("and", wanted, inside) if wanted else inside
        writer.branch(wanted or literal(1, "i1"), write)
        values.memory.forget()

    if indices.lane_stride(store.offset) != 0 and all(place.lanes == 1 for place in places):
        update(term, list(places), mask, None)
        return
    # Two lanes may reach the same element, so they take turns.
    for lane in range(indices.lanes):
        with indices.one_lane(lane):
            own = [writer.extract(each, lane) for each in (term, *places)]
            update(own[0], own[1:], None, mask and writer.extract(mask, lane))
