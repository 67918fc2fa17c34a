"""Linear forms as LLVM values: scalars, addresses, vectors of indices and masks."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...runtime.llvm import reduces_strength
from ..language.linear import Division, Linear, SizeProduct, Variable
from ..loops.pitches import by_pitch
from .writer import FunctionWriter, Value, literal, literals

Terms = tuple[tuple[Value, int], ...]


class _Values(dict[Variable, int | Value]):
    """The variables' values. That of a product of sizes is worked out where it is used."""

    def __init__(self, indices: "Indices") -> None:
        self._indices = indices

    def __missing__(self, variable: Variable) -> Value:
        if not isinstance(variable, SizeProduct):
            raise KeyError(variable)
        multiply = functools.partial(self._indices.writer.binary, "mul")
        return functools.reduce(multiply, map(self._indices.value, variable.factors))


class Indices:
    """Maps each loop variable to its value: a number if its loop is unrolled, else an SSA counter.

    In a vector, `lane_variable` has its value in lane 0 and counts up through `lanes` lanes.
    """

    def __init__(self, writer: FunctionWriter) -> None:
        self.writer = writer
        self.values: dict[Variable, int | Value] = _Values(self)
        self.lane_variable: Variable | None = None
        self.lanes = 1
        self._moves_pointers = not reduces_strength(writer.target)
        # These are memoised, because unrolled iterations ask for the same ones hundreds of times.
        self._addresses: dict[object, Value] = {}
        self._divisions: dict[object, int | Value] = {}

    @contextmanager
    def vector(self, variable: Variable, first: int | Value, lanes: int) -> Iterator[None]:
        self.values[variable] = first
        self.lane_variable, self.lanes = (variable if lanes > 1 else None), lanes
        yield
        self.lane_variable, self.lanes = None, 1

    @contextmanager
    def one_lane(self, lane: int) -> Iterator[None]:
        """Scalar code for one lane of the present vector."""
        if (variable := self.lane_variable) is None:
            yield
            return
        first, lanes = self.values[variable], self.lanes
        with self.vector(variable, self.scalar(variable.form, lane), 1):
            yield
        self.values[variable], self.lane_variable, self.lanes = first, variable, lanes

    def lane_stride(self, form: Linear) -> int | None:
        return form.stride(self.lane_variable) if self.lane_variable else 0

    def terms(self, form: Linear, lane: int = 0) -> tuple[Terms, int]:
        """The form in one lane, as run-time values with their coefficients, and a constant."""
        constant, terms, values = form.constant, [], self.values
        for atom, coefficient in form.terms.items():
            value = values[atom] if isinstance(atom, Variable) else self._divided(atom, lane)
            if lane and atom is self.lane_variable:
                constant += coefficient * lane
            if isinstance(value, int):
                constant += coefficient * value
            else:
                terms.append((value, coefficient))
        return tuple(terms), constant

    def scalar(self, form: Linear, lane: int = 0) -> int | Value:
        return self._sum(*self.terms(form, lane))

    def _sum(self, terms: Terms, constant: int) -> int | Value:
        if not terms:
            return constant
        total, *others = self._products(terms)
        for value in others:
            total = self.writer.binary("add", total, value)
        return self._with("add", total, constant) if constant else total

    def value(self, form: Linear, lane: int = 0) -> Value:
        scalar = self.scalar(form, lane)
        return literal(scalar, "i64") if isinstance(scalar, int) else scalar

    def address(
        self, base: Value, element: str, form: Linear, lane: int = 0, pitches: Sequence[Variable] = ()
    ) -> Value:
        """One getelementptr for each term, so that those of outer loops are hoisted out of inner ones."""
        terms = self._pitched_terms(form, lane, pitches) if pitches else self.terms(form, lane)
        return self._address(base, element, *terms)

    def pitched(self, form: Linear, pitches: Sequence[Variable]) -> Value:
        """The value of an offset or a stride in a buffer with these pitches."""
        total = self._sum(*self._pitched_terms(form, 0, pitches))
        return literal(total, "i64") if isinstance(total, int) else total

    def _pitched_terms(self, form: Linear, lane: int, pitches: Sequence[Variable]) -> tuple[Terms, int]:
        near, *far = by_pitch(form)
        terms, constant = self.terms(near, lane)
        stride = None
        for part, pitch in zip(far, reversed(pitches), strict=False):
            stride = (
                self.writer.binary("mul", stride, self.value(pitch.form))
                if stride
                else self.value(pitch.form)
            )
            moving, fixed = self.terms(part, lane)
            terms += tuple((self.writer.binary("mul", value, stride), factor) for value, factor in moving)
            terms += ((stride, fixed),) if fixed else ()
        return terms, constant

    def step(self, base: Value, element: str, count: Value) -> Value:
        return self.writer.pure("ptr", 1, f"getelementptr {element}, {base}, {count}", base, count)

    def per_lane(self, form: Linear, element: str) -> Value:
        """The form as an integer of the given type: one scalar if the lanes agree, else a vector."""
        writer, stride = self.writer, self.lane_stride(form)
        if stride is None:
            return writer.assemble(
                [self._narrow(self.value(form, lane), element) for lane in range(self.lanes)]
            )
        first = self._narrow(self.value(form), element)
        if stride == 0:
            return first
        steps = literals([stride * lane for lane in range(self.lanes)], element)
        return writer.binary("add", writer.broadcast(first, self.lanes), steps)

    def test(self, form: Linear) -> bool | Value:
        """`form >= 0`: a bool if that is known and the same in every lane."""
        if all(isinstance(self.values[variable], int) for variable in form.variables):
            outcomes = [self.terms(form, lane)[1] >= 0 for lane in range(self.lanes)]
            return (
                outcomes[0] if len(set(outcomes)) == 1 else literals([int(each) for each in outcomes], "i1")
            )
        narrow = self.lane_stride(form) != 0 and max(-form.low, form.high) < 2**30
        value = self.per_lane(form, "i32" if narrow else "i64")
        return self.writer.compare("icmp sge", value, literal(0, value.element, value.lanes))

    def test_all(self, forms: Sequence[Linear], mask: Value | None = None) -> bool | Value:
        """Whether every form is at least 0, and the mask is set."""
        for outcome in map(self.test, forms):
            if outcome is False:
                return False
            if isinstance(outcome, Value):
                mask = outcome if mask is None else self.writer.binary("and", *self.matched([mask, outcome]))
        return mask or True

    def matched(self, values: Sequence[Value]) -> list[Value]:
        """The values, with scalars broadcast if any of them is a vector."""
        lanes = max(value.lanes for value in values)
        return [self.writer.broadcast(value, lanes) for value in values]

    def _address(self, base: Value, element: str, terms: Terms, constant: int) -> Value:
        key = base, element, terms, constant
        if (address := self._addresses.get(key)) is not None:
            return address
        if constant:
            address = self.step(self._address(base, element, terms, 0), element, literal(constant, "i64"))
        else:
            address = base
            for value, factor in sorted(terms, key=lambda term: term[0].level):
                moving = self._moves_pointers and self.writer.moving_pointer(address, element, value, factor)
                address = moving or self.step(address, element, *self._products(((value, factor),)))
        self._addresses[key] = address
        return address

    def _products(self, terms: Terms) -> list[Value]:
        """Each value times its coefficient, those of outer loops first."""
        ordered = sorted(terms, key=lambda term: term[0].level)
        return [value if factor == 1 else self._with("mul", value, factor) for value, factor in ordered]

    def _divided(self, atom: Division, lane: int) -> int | Value:
        key = atom, self.terms(atom.dividend, lane)
        if key not in self._divisions:
            self._divisions[key] = self._divide(atom, lane)
        return self._divisions[key]

    def _divide(self, atom: Division, lane: int) -> int | Value:
        # Unsigned division is the cheapest. Adding a multiple of the divisor makes the dividend non-negative,
        # so that it also rounds down.
        lift = max(0, -(atom.dividend.low // atom.divisor))
        dividend = self.scalar(atom.dividend + lift * atom.divisor, lane)
        if isinstance(dividend, int):
            return dividend % atom.divisor if atom.remainder else dividend // atom.divisor - lift
        narrow = self._narrow(
            dividend, "i32" if atom.dividend.high + lift * atom.divisor < 2**31 > atom.divisor else "i64"
        )
        result = self._with("urem" if atom.remainder else "udiv", narrow, atom.divisor)
        if result.element != "i64":
            result = self.writer.convert("zext", result, "i64")
        return self._with("sub", result, lift) if lift and not atom.remainder else result

    def _with(self, opcode: str, value: Value, number: int) -> Value:
        return self.writer.binary(opcode, value, literal(number, value.element))

    def _narrow(self, value: Value, element: str) -> Value:
        return value if element == "i64" else self.writer.convert("trunc", value, element)
