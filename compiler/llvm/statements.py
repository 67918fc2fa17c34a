"""Control flow that is the same on every kind of target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from ..language.linear import Linear
from ..loops.program import Allocate, Body, For, If, Statement, Store
from ..stages.stage import LoopKind
from .values import Values
from .writer import Value, literal

_RARE = 1 / 32


class Statements(ABC):
    def __init__(self, values: Values) -> None:
        self.writer, self.values = values.writer, values
        self.indices, self.memory = values.indices, values.memory
        #: Whether this is cold code, which runs in only a few iterations of some enclosing loop.
        self.in_rare_code = False

    def emit(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Store():
                    self._store(statement)
                case For(mark=LoopKind.VECTORIZED):
                    self._vector_loop(statement)
                case For(mark=LoopKind.SERIAL):
                    self._serial_loop(statement)
                case For(mark=LoopKind.UNROLLED | LoopKind.TENSORIZED):
                    self._unrolled_loop(statement)
                case If():
                    self._if(statement)
                case Allocate():
                    self._allocate(statement)
                case _:
                    self._special(statement)

    @abstractmethod
    def _store(self, store: Store) -> None: ...

    @abstractmethod
    def _vector_loop(self, loop: For) -> None: ...

    @abstractmethod
    def _unrolled_loop(self, loop: For) -> None: ...

    @abstractmethod
    def _allocate(self, allocate: Allocate) -> None: ...

    @abstractmethod
    def _special(self, statement: Statement) -> None:
        """Emit a statement that only this kind of target has."""

    def _if(self, choice: If) -> None:
        def side(statements: Body, condition: Linear) -> None:
            with self._running(_share_where(condition)):
                self.emit(statements)
            self.memory.forget()

        if isinstance(test := self.indices.test(choice.condition), bool):
            self.emit(choice.body if test else choice.otherwise)
        else:
            self.writer.branch(
                test,
                lambda: side(choice.body, choice.condition),
                lambda: side(choice.otherwise, -choice.condition - 1),
            )

    @contextmanager
    def _running(self, share: float) -> Iterator[None]:
        before = self.in_rare_code
        self.in_rare_code |= share < _RARE
        yield
        self.in_rare_code = before

    @contextmanager
    def _counting(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        self.memory.forget()
        with self.writer.loop(start, stop, step) as counter:
            yield counter
        self.memory.forget()

    def _iteration(self, loop: For, value: int | Value) -> None:
        self.indices.values[loop.variable] = value
        self.emit(loop.body)
        del self.indices.values[loop.variable]

    def _serial_loop(self, loop: For) -> None:
        with self._running((loop.stop - loop.start) / loop.variable.extent):
            if loop.stop - loop.start == 1 and not loop.limits:
                self._iteration(loop, loop.start)
                return
            stop = literal(loop.stop, "i64")
            for limit in loop.limits:
                stop = self.writer.intrinsic("smin", stop, self.indices.value(limit))
            with self._counting(literal(loop.start, "i64"), stop) as counter:
                self._iteration(loop, counter)


def _share_where(condition: Linear) -> float:
    """Roughly the share of the iterations in which a form is at least 0."""
    iterations = math.prod(variable.extent for variable in condition.variables)
    return 1 / iterations + (condition.high + 1) / (condition.high - condition.low + 1)
