"""The loop program as text."""

from collections.abc import Iterator

from ..language.printing import condition_text
from ..stages.stage import prefetch_text
from .pitches import offset_text
from .program import Action, Allocate, Body, Buffer, For, If, PacedPrefetch, Prefetch, Program, Store

_ASSIGNMENTS = {None: "=", "add": "+=", "multiply": "*=", "and": "&=", "or": "|="}
_INDENT = "    "


def program_text(program: Program) -> str:
    lines = [f"def {program.name}({', '.join(map(_declaration, program.parameters))}):"]
    if program.prepare:
        lines.append(f"{_INDENT}with once():  # while the constant inputs stay the same")
        lines += [2 * _INDENT + _declaration(buffer) for buffer in program.prepared]
        lines += _lines(program.prepare, 2 * _INDENT)
    return "\n".join([*lines, *_lines(program.body, _INDENT)])


def _declaration(buffer: Buffer) -> str:
    shape = list(buffer.extents or buffer.shape)
    return f"{buffer.name}: {'shared ' * (buffer.scope == 'shared')}{buffer.dtype}{shape}"


def _element(access: Store | Prefetch) -> str:
    return f"{access.buffer.name}[{offset_text(access.offset, access.buffer.pitches)}]"


def _lines(body: Body, indent: str) -> Iterator[str]:
    inner = indent + _INDENT
    for statement in body:
        match statement:
            case Allocate(heading=str(heading)):
                yield f"{indent}with {heading}:"
                yield from _lines((Allocate(statement.buffers, statement.body),), inner)
            case Action():
                yield f"{indent}{statement}"
            case Allocate():
                yield from (indent + _declaration(buffer) for buffer in statement.buffers)
                yield from _lines(statement.body, indent)
            case For():
                yield indent + _loop_header(statement)
                yield from _lines(statement.body, inner)
            case If():
                yield f"{indent}if {condition_text(statement.condition)}:"
                yield from list(_lines(statement.body, inner)) or [f"{inner}pass"]
                if statement.otherwise:
                    yield f"{indent}else:"
                    yield from _lines(statement.otherwise, inner)
            case PacedPrefetch():
                sharing = ", ".join(variable.name for variable, _ in statement.loops)
                yield f"{indent}prefetch({_element(statement)}, length={statement.length}, over=[{sharing}])"
            case Prefetch():
                yield f"{indent}prefetch({_element(statement)})"
            case Store(guards=()):
                yield indent + _assignment(statement)
            case Store():
                yield f"{indent}if {' and '.join(map(condition_text, statement.guards))}:"
                yield inner + _assignment(statement)


def _loop_header(loop: For) -> str:
    stop = f"min({loop.stop}, {', '.join(map(repr, loop.limits))})" if loop.limits else str(loop.stop)
    start = f"max({loop.start}, {', '.join(map(repr, loop.starts))})" if loop.starts else str(loop.start)
    bounds = stop if start == "0" else f"{start}, {stop}"
    if loop.digits:
        counts = [
            f"{each.limit} of {each.radix}" if each.limit.terms else str(each.radix) for each in loop.digits
        ]
        bounds = " by ".join(reversed(counts))
    notes = [f"{key}={value!r}" for key, value in loop.attributes.items()]
    notes += [prefetch_text(buffer.name, distance) for buffer, distance in loop.prefetches]
    notes += ["at least once"] * bool(loop.digits and loop.runs_once)
    comment = f"  # {', '.join(notes)}" if notes else ""
    return f"for {loop.variable.name} in {loop.mark.word}({bounds}):{comment}"


def _assignment(store: Store) -> str:
    element = _element(store)
    if store.combiner in _ASSIGNMENTS:
        return f"{element} {_ASSIGNMENTS[store.combiner]} {store.value}"
    return f"{element} = {store.combiner}({element}, {store.value})"
