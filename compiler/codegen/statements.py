"""Control flow that is the same on every kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from ..lowering.program import Allocate, Body, For, If, Statement, Store
from ..schedule.stage import Mark
from .builder import Value, literal
from .values import Values


class Statements(ABC):
    def __init__(self, values: Values) -> None:
        self.builder, self.values = values.builder, values
        self.indices, self.memory = values.indices, values.memory

    def emit(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Store():
                    self._store(statement)
                case For(mark=Mark.VECTORIZED):
                    self._vector_loop(statement)
                case For(mark=Mark.SERIAL):
                    self._serial_loop(statement)
                case For(mark=Mark.UNROLLED | Mark.TENSORIZED):
                    self._unrolled_loop(statement)
                case If():
                    self._branch(self.indices.test(statement.condition), statement.body, statement.otherwise)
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

    def _branch(self, test: bool | Value, body: Body, otherwise: Body) -> None:
        def side(statements: Body) -> None:
            self.emit(statements)
            self.memory.forget()

        if isinstance(test, bool):
            self.emit(body if test else otherwise)
        else:
            self.builder.branch(test, lambda: side(body), lambda: side(otherwise))

    @contextmanager
    def _counting(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        self.memory.forget()
        with self.builder.loop(start, stop, step) as counter:
            yield counter
        self.memory.forget()

    def _iteration(self, loop: For, value: int | Value) -> None:
        self.indices.values[loop.variable] = value
        self.emit(loop.body)
        del self.indices.values[loop.variable]

    def _serial_loop(self, loop: For) -> None:
        if loop.stop - loop.start == 1 and not loop.limits:
            self._iteration(loop, loop.start)
            return
        stop = literal(loop.stop, "i64")
        for limit in loop.limits:
            stop = self.builder.intrinsic("smin", stop, self.indices.value(limit))
        with self._counting(literal(loop.start, "i64"), stop) as counter:
            self._iteration(loop, counter)
