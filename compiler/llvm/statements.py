"""Control flow that is the same on every kind of target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..language.linear import Linear
from ..language.sizes import size_variables
from ..loops.program import Allocate, Body, Digit, For, If, Statement, Store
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
            if loop.digits:
                self._digit_loops(loop, loop.digits, None)
            elif loop.stop - loop.start == 1 and not loop.limits and not loop.starts:
                self._iteration(loop, loop.start)
            else:
                start, stop = (
                    self._bound("smax", loop.start, loop.starts),
                    self._bound("smin", loop.stop, loop.limits),
                )
                with self._counting(start, stop) as counter:
                    self._iteration(loop, counter)

    def _bound(self, choice: str, fixed: int, forms: Sequence[Linear]) -> Value:
        bound = literal(fixed, "i64")
        for form in forms:
            bound = self.writer.intrinsic(choice, bound, self.indices.value(form))
        return bound

    def _digit_loops(self, loop: For, digits: Sequence[Digit], above: Value | None) -> None:
        """A loop for each digit, the highest outermost."""
        *lower, digit = digits
        with self._counting(literal(0, "i64"), self._count(loop, digit)) as counter:
            value = self._plus_digit(above, counter, digit)
            if lower:
                self._digit_loops(loop, lower, value)
            else:
                self._iteration(loop, value)

    def _count(self, loop: For, digit: Digit) -> Value:
        """How many values of a digit the loop visits."""
        if not digit.limit.terms:
            return literal(min(max(digit.limit.constant, int(loop.runs_once)), digit.radix), "i64")
        count = self._bound("smin", digit.radix, [digit.limit])
        return self.writer.intrinsic("smax", count, literal(int(loop.runs_once), "i64"))

    def _trip_count(self, loop: For) -> Value:
        """How many iterations a loop that is shared among threads or blocks has."""
        total, *others = [self._count(loop, digit) for digit in loop.digits] or [literal(loop.stop, "i64")]
        for count in others:
            total = self.writer.binary("mul", total, count)
        return total

    def _nth_value(self, loop: For, number: Value) -> Value:
        """The variable's value in one of those iterations."""
        if len(loop.digits) < 2:
            return number
        # A division of 32 bits is the faster, and the only one that some processors have.
        writer, is_narrow = self.writer, loop.stop < 2**32
        left, total = writer.convert("trunc", number, "i32") if is_narrow else number, None
        for digit in loop.digits:
            own = left
            if digit is not loop.digits[-1]:
                count = self._count(loop, digit)
                count = writer.convert("trunc", count, "i32") if is_narrow else count
                own, left = writer.binary("urem", left, count), writer.binary("udiv", left, count)
            total = self._plus_digit(total, writer.convert("zext", own, "i64") if is_narrow else own, digit)
        assert total
        return total

    def _plus_digit(self, total: Value | None, value: Value, digit: Digit) -> Value:
        value = value if digit.stride == 1 else self.writer.binary("mul", value, literal(digit.stride, "i64"))
        return self.writer.binary("add", total, value) if total else value


def _share_where(condition: Linear) -> float:
    """Roughly the share of the iterations in which a form is at least 0."""
    if size_variables(condition):
        return 1
    iterations = math.prod(variable.extent for variable in condition.variables)
    return 1 / iterations + (condition.high + 1) / (condition.high - condition.low + 1)
