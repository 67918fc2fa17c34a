"""Turning a loop's prefetch requests into a hint for each cache line."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...language.linear import Linear, Variable, row_major
from ...llvm.writer import Value, literal
from ...loops.limiting import limit_of, needs_of
from ...loops.program import (
    Allocate,
    Body,
    Buffer,
    For,
    PacedPrefetch,
    Prefetch,
    Program,
    Statement,
    map_bodies,
    stores,
    walk,
)
from ...stages.stage import LoopKind
from .memory import CpuMemory

_LINE_BYTES = 64
_LONGEST_UNROLLED = 8
# A streamed block must still be in some cache when its turn comes.
_LARGEST_BLOCK = 1 << 20
# A core reads memory faster along several streams than along one, if each is a page or longer.
_MOST_STREAMS, _SHORTEST_STREAM = 8, 4096


def insert_prefetches(program: Program) -> Program:
    return program.map(lambda body: _with_hints(body, ()))


def _with_hints(body: Body, around: tuple[For, ...]) -> Body:
    result: list[Statement] = []
    for statement in body:
        loops = (*around, statement) if isinstance(statement, For) else around
        if isinstance(statement, For) and statement.prefetches:
            hints = [hint for request in statement.prefetches for hint in _hints(statement, loops, *request)]
            statement = replace(statement, body=(*hints, *statement.body), prefetches=())
        result += map_bodies(statement, lambda inner: _with_hints(inner, loops))  # noqa: B023
    return tuple(result)


def _hints(loop: For, around: Sequence[For], buffer: Buffer, distance: int | None) -> list[Statement]:
    inside = list(walk(loop.body))
    if any(isinstance(statement, Allocate) and buffer in statement.buffers for statement in inside):
        return []
    inner = {statement.variable for statement in inside if isinstance(statement, For)}
    offsets = [
        access.offset for store in stores(loop.body) for access in store.accesses if access.buffer is buffer
    ]
    if distance is None:
        return [hint for offset in offsets[:1] for hint in _stream(buffer, offset, around, inner)]
    ahead = {loop.variable: loop.variable.form + distance}
    return [_cover(buffer, offset.substitute(ahead), inner) for offset in dict.fromkeys(offsets)]


def _stream(buffer: Buffer, offset: Linear, around: Sequence[For], inner: set[Variable]) -> Body:
    """This iteration's share of the next block. A block is what the innermost loop that reuses data reads."""
    loops = [each.variable for each in around if each.variable.extent > 1]
    reusing = [depth for depth, each in enumerate(loops) if each not in offset.variables]
    start = reusing[-1] if reusing else len(loops) - 1
    while start > 0 and start - 1 in reusing:
        start -= 1
    stepping, within = [each for each in loops[:start] if each in offset.variables], loops[start:]
    moving = offset.part(lambda atom: not atom.variables.isdisjoint((*within, *inner)))
    block, line = moving.high - moving.low + 1, _LINE_BYTES // buffer.dtype.bytes
    is_dense = block <= math.prod(variable.extent for variable in moving.variables)
    if not (is_dense and block * buffer.dtype.bytes <= _LARGEST_BLOCK):
        return ()
    following = _in_next_iteration(offset - moving, stepping) if stepping else offset - moving + block
    if any((limits := _limits(around, within)).values()):
        return (PacedPrefetch(buffer, following + moving.low, 2, length=block, loops=tuple(limits.items())),)
    iterations = math.prod(variable.extent for variable in within)
    hints = -(-block // (iterations * line))
    most = min(_MOST_STREAMS, block * buffer.dtype.bytes // _SHORTEST_STREAM)
    streams = Variable("stream", max(count for count in range(1, max(most, 1) + 1) if hints % count == 0))
    lines = Variable("line", hints // streams.extent)
    done = _count(within) * -(-block // (iterations * streams.extent)) + lines.form * line
    hint: Statement = Prefetch(
        buffer, following + moving.low + done + streams.form * (block // streams.extent), 2
    )
    for variable in (streams, lines):
        hint = For(variable, 0, variable.extent, (hint,), _mark(variable))
    return (hint,)


def _limits(around: Sequence[For], within: Sequence[Variable]) -> dict[Variable, tuple[Linear, ...]]:
    """Where run-time sizes end each of the loops `within`, in the first iteration of the others."""
    limits, first = {}, dict.fromkeys(within, Linear.of(0))
    for depth, loop in enumerate(around):
        if loop.variable in first:
            needs = needs_of(loop, frozenset(each.variable for each in around[:depth]))
            found = filter(None, (limit_of(need, loop.variable) for need in needs))
            limits[loop.variable] = tuple(limit.substitute(first) for limit in found)
    return limits


def _count(loops: Sequence[Variable]) -> Linear:
    """How many iterations of these nested loops have run."""
    return row_major((each.form for each in loops), [each.extent for each in loops])


def _in_next_iteration(form: Linear, loops: Sequence[Variable]) -> Linear:
    """After the last iteration, the outermost loop runs on: into the weights of a model's next step."""
    left, values = _count(loops) + 1, {}
    for each in reversed(loops[1:]):
        left, values[each] = left // each.extent, left % each.extent
    return form.substitute(values | {loops[0]: left})


def _mark(variable: Variable) -> LoopKind:
    return LoopKind.UNROLLED if variable.extent <= _LONGEST_UNROLLED else LoopKind.SERIAL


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
        hint = For(
            variable, 0, variable.extent, (hint,), _mark(variable) if position < 2 else LoopKind.SERIAL
        )
    return hint


def emit_paced_prefetch(hint: PacedPrefetch, memory: CpuMemory) -> None:
    """Cut the elements into the fewest streams of which none moves more than a line in an iteration."""
    writer, indices = memory.writer, memory.indices
    zero, one = literal(0, "i64"), literal(1, "i64")

    def quotient(total: Value, parts: Value) -> Value:
        """Rounded up."""
        return writer.binary("add", writer.binary("udiv", writer.binary("sub", total, one), parts), one)

    iterations, done = one, zero
    for variable, limits in hint.loops:
        count = literal(variable.extent, "i64")
        for limit in limits:
            # The division is hoisted out of the loops, to where it runs even if they do not.
            count = writer.intrinsic("smax", writer.intrinsic("smin", count, indices.value(limit)), one)
        iterations = writer.binary("mul", iterations, count)
        done = writer.binary("add", writer.binary("mul", done, count), indices.value(variable.form))
    length = hint.length * hint.buffer.dtype.bytes
    streams = quotient(literal(-(-length // _LINE_BYTES), "i64"), iterations)
    apart = quotient(literal(length, "i64"), streams)
    along = writer.binary("mul", done, quotient(apart, iterations))
    first = indices.step(memory.address(hint.buffer, hint.offset), "i8", along)
    with writer.loop(zero, streams) as stream:
        memory.prefetch(indices.step(first, "i8", writer.binary("mul", stream, apart)), hint.level)
