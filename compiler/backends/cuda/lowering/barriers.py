"""Placing a barrier wherever a shared buffer passes from being written to being read, or back.

A stage's element is always stored by the same thread, so two writes need none between them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....loops.program import Allocate, Body, Buffer, For, If, Program, Statement, Store
from ....stages.stage import BOUND
from .statements import Barrier, Copy, GridLaunch

# Each is a buffer, and whether it is written.
_Accesses = frozenset[tuple[Buffer, bool]]


@dataclass(frozen=True)
class _Summary:
    """The accesses before the first barrier, and those after the last. With no barrier, each holds all."""

    head: _Accesses = frozenset()
    tail: _Accesses = frozenset()
    waits: bool = False

    def then(self, other: _Summary) -> _Summary:
        return _Summary(
            self.head if self.waits else self.head | other.head,
            other.tail if other.waits else self.tail | other.tail,
            self.waits or other.waits,
        )

    def conflicts_with(self, later: _Summary) -> bool:
        return any((buffer, not written) in later.head for buffer, written in self.tail)


_BARRIER = _Summary(waits=True)


def place_barriers(program: Program) -> Program:
    return program.map(lambda body: _sequence(body)[0])


def _sequence(body: Body) -> tuple[Body, _Summary]:
    placed: list[Statement] = []
    total = _Summary()
    for statement, summary in map(_statement, body):
        if total.conflicts_with(summary):
            placed.append(Barrier())
            total = total.then(_BARRIER)
        placed.append(statement)
        total = total.then(summary)
    return tuple(placed), total


def _statement(statement: Statement) -> tuple[Statement, _Summary]:
    match statement:
        case Barrier():
            return statement, _BARRIER
        case Copy(ahead=True):
            return statement, _Summary()
        case Store():
            accesses = frozenset(
                (each.buffer, each is statement)
                for each in statement.accesses
                if each.buffer.scope == "shared"
            )
            return statement, _Summary(accesses, accesses)
        case If():
            # Lowering branches only around single stores, which need no barrier inside.
            return statement, _sequence(statement.body + statement.otherwise)[1]
        case For() | Allocate():
            body, summary = _sequence(statement.body)
            repeats = isinstance(statement, For) and statement.mark not in BOUND and statement.variable.high
            if repeats and summary.conflicts_with(summary):
                body, summary = (*body, Barrier()), summary.then(_BARRIER)
            if (
                isinstance(statement, For)
                and (statement.needs or statement.limits)
                and statement.mark not in BOUND
            ):
                # At a small size it may not run at all, and then its barriers separate nothing.
                summary = replace(summary, waits=False)
            return replace(statement, body=body), _Summary() if isinstance(statement, GridLaunch) else summary
    return statement, _Summary()
