"""Emitting a tensorized loop over 8-bit integers with dp4a, which adds four products to a thread's sum."""

import itertools

from ....intrinsics import matrix_factors_of
from ....language.expression import Expression, nodes
from ....llvm.values import Values
from ....llvm.writer import Value, vector_type
from ....loops.program import For, Store
from .machine import Machine
from .memory import WIDEST

GROUP = 4


def dot_product_nest(loop: For) -> tuple[list[For], Store] | None:
    """The loops inside a tensorized one and their update, if dp4a can do its work. In a tail it cannot."""
    inner, body = [], loop.body
    while True:
        match body:
            case (For(limits=()) as nested,) if nested.mark.is_written_out:
                inner.append(nested)
                body = nested.body
            case (Store(guards=()) as store,) if store.buffer.dtype.is_integer and loop.stop % GROUP == 0:
                return (inner, store) if matrix_factors_of(store.value) else None
            case _:
                return None


def emit_dot_products(values: Values, machine: Machine, loop: For, inner: list[For], store: Store) -> None:
    indices, factors = values.indices, matrix_factors_of(store.value)
    assert factors
    # A thread loads the terms of several instructions at once.
    lanes = min(loop.stop & -loop.stop, WIDEST)
    for first, *cell in itertools.product(range(0, loop.stop, lanes), *(range(each.stop) for each in inner)):
        indices.values.update(zip((each.variable for each in inner), cell, strict=True))
        with indices.vector(loop.variable, first, lanes):
            left, right = (_words(values, factor) for factor in factors)
        total = values.read(store.buffer, store.offset)
        for a, b in zip(left, right, strict=True):
            total = machine.dot_product((factors[0].dtype, factors[1].dtype), a, b, total)
        values.write(store.buffer, store.offset, total)
    for each in (loop, *inner):
        del indices.values[each.variable]


def _words(values: Values, factor: Expression) -> list[Value]:
    writer, lanes = values.writer, values.indices.lanes
    terms, count = writer.broadcast(values.evaluate(nodes(factor), None)[id(factor)], lanes), lanes // GROUP
    words = writer.pure("i32", count, f"bitcast {terms} to {vector_type('i32', count)}", terms)
    return [writer.extract(words, position) for position in range(count)]
