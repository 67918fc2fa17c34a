"""Turning a loop's prefetch requests into a hint for each cache line."""

from dataclasses import replace

from ...language.linear import Linear, Variable
from ...loops.program import (
    Allocate,
    Body,
    Buffer,
    For,
    Prefetch,
    Program,
    Statement,
    stores,
    transform,
    walk,
)
from ...stages.stage import LoopKind

_LINE_BYTES = 64
_LONGEST_UNROLLED = 8


def insert_prefetches(program: Program) -> Program:
    def change(statement: Statement) -> Body:
        if not isinstance(statement, For) or not statement.prefetches:
            return (statement,)
        hints = tuple(hint for request in statement.prefetches for hint in _hints(statement, *request))
        return (replace(statement, body=hints + statement.body, prefetches=()),)

    return program.map(lambda body: transform(body, change))


def _hints(loop: For, buffer: Buffer, distance: int) -> list[Statement]:
    inside = list(walk(loop.body))
    if any(isinstance(statement, Allocate) and buffer in statement.buffers for statement in inside):
        return []
    inner = {statement.variable for statement in inside if isinstance(statement, For)}
    offsets = [
        access.offset for store in stores(loop.body) for access in store.accesses if access.buffer is buffer
    ]
    ahead = {loop.variable: loop.variable.form + distance}
    return [_cover(buffer, offset.substitute(ahead), inner) for offset in dict.fromkeys(offsets)]


def _cover(buffer: Buffer, offset: Linear, inner: set[Variable]) -> Statement:
    """Loops that prefetch each cache line which `offset` reaches as the inner variables run."""
    line = _LINE_BYTES // buffer.dtype.bytes
    moving = offset.part(lambda atom: not atom.variables.isdisjoint(inner))
    run = 1
    steps: list[tuple[Variable, int]] = []
    for atom, coefficient in sorted(moving.terms.items(), key=lambda term: abs(term[1])):
        if not steps and abs(coefficient) <= max(run, line):
            run += abs(coefficient) * (atom.high - atom.low)
        else:
            steps.append((Variable(f"row{len(steps)}", atom.high - atom.low + 1), abs(coefficient)))
    steps.insert(0, (Variable("line", -(-run // line)), line))
    start = offset - moving + moving.low
    hint: Statement = Prefetch(
        buffer, start + Linear.combine((variable.form, step) for variable, step in steps)
    )
    for position, (variable, _) in enumerate(steps):
        mark = LoopKind.UNROLLED if position < 2 and variable.extent <= _LONGEST_UNROLLED else LoopKind.SERIAL
        hint = For(variable, 0, variable.extent, (hint,), mark)
    return hint
