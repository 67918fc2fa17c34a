"""Writing LLVM functions and modules as text.

A pure instruction is written once, in the outermost scope where its operands exist. That is all the common
subexpression elimination and loop-invariant code motion that kernels need, so LLVM can skip its own.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ...runtime.targets.target import Target


class Value(NamedTuple):
    """An SSA value or a literal. `level` is the depth of the scope that defines it. One lane is a scalar."""

    name: str
    element: str
    lanes: int = 1
    level: int = 0

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        name, element, lanes, _ = self
        return f"{element} {name}" if lanes == 1 else f"<{lanes} x {element}> {name}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(text: object, element: str, lanes: int = 1) -> Value:
    """The same literal in every lane."""
    return Value(str(text) if lanes == 1 else f"splat ({element} {text})", element, lanes)


def literals(items: Sequence[object], element: str) -> Value:
    """A literal with a value for each lane."""
    if len(items) == 1:
        return literal(items[0], element)
    return Value(f"<{', '.join(f'{element} {item}' for item in items)}>", element, len(items))


@functools.lru_cache(maxsize=1024)
def _lane_order(order: tuple[int, ...]) -> str:
    return str(literals(order, "i32"))


@functools.cache
def type_suffix(element: str, lanes: int) -> str:
    """How an overloaded intrinsic's name spells a type, as in `v8f32`."""
    scalar = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


@dataclass
class ModuleWriter:
    """What the functions of one module share."""

    target: Target
    #: Declarations and definitions, by symbol.
    symbols: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        return "\n".join(self.symbols.values()) + "\n"


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


@dataclass
class _Loop:
    label: str
    start: Value
    step: int
    #: The lines that carry pointers from one iteration to the next.
    header: list[str] = field(default_factory=list)
    latch: list[str] = field(default_factory=list)
    pointers: dict[tuple[Value, str, int], Value] = field(default_factory=dict)


class FunctionWriter:
    def __init__(self, module_writer: ModuleWriter) -> None:
        self.module_writer = module_writer
        self.target = module_writer.target
        self._scopes = [_Scope()]
        self._loops: dict[Value, _Loop] = {}
        self._broadcasts: dict[tuple[Value, int], Value] = {}
        self._stack_slots: list[str] = []
        self._count = 0

    @property
    def counters(self) -> list[Value]:
        """Those of the loops that are open, outermost first."""
        return list(self._loops)

    def pure(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """An instruction that cannot trap and touches no memory. List every operand that `text` names."""
        level = 0
        for operand in operands:
            level = operand.level if operand.level > level else level
        scope = self._scopes[level]
        if (value := scope.known.get(text)) is None:
            value = scope.known[text] = Value(self._fresh("%v"), element, lanes, level)
            scope.lines.append(f"  {value.name} = {text}")
        return value

    def effect(self, element: str, lanes: int, text: str) -> Value:
        """An instruction with a result, which is neither hoisted nor merged with an equal one."""
        name = self._fresh("%v")
        self._scopes[-1].lines.append(f"  {name} = {text}")
        return Value(name, element, lanes, len(self._scopes) - 1)

    def write(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        return self.pure(a.element, a.lanes, f"{opcode} {a}, {b.name}", a, b)

    def compare(self, predicate: str, a: Value, b: Value) -> Value:
        """`predicate` includes its opcode, as in `icmp slt`."""
        return self.pure("i1", a.lanes, f"{predicate} {a}, {b.name}", a, b)

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        return self.pure(
            element, value.lanes, f"{opcode} {value} to {vector_type(element, value.lanes)}", value
        )

    def select(self, test: Value, a: Value, b: Value) -> Value:
        return self.pure(a.element, a.lanes, f"select {test}, {a}, {b}", test, a, b)

    def shuffle(self, value: Value, order: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from `value`, followed by those of `other`."""
        second = other or Value("poison", value.element, value.lanes)
        text = f"shufflevector {value}, {second}, {_lane_order(tuple(order))}"
        return self.pure(value.element, len(order), text, value, second)

    def widen(self, value: Value, lanes: int, filler: Value) -> Value:
        """The value, padded to more lanes with a scalar."""
        if value.lanes == lanes:
            return value
        if value.lanes == 1:
            return self.assemble([value, *[filler] * (lanes - 1)])
        order = [min(lane, value.lanes) for lane in range(lanes)]
        return self.shuffle(value, order, self.broadcast(filler, value.lanes))

    def extract(self, value: Value, lane: int) -> Value:
        return (
            value
            if value.lanes == 1
            else self.pure(value.element, 1, f"extractelement {value}, i32 {lane}", value)
        )

    def assemble(self, scalars: Sequence[Value]) -> Value:
        """A vector of the given scalars."""
        if len(scalars) == 1:
            return scalars[0]
        vector = Value("poison", scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {vector}, {scalar}, i32 {lane}"
            vector = self.pure(vector.element, vector.lanes, text, vector, scalar)
        return vector

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return literal(value.name, value.element, lanes)
        if (value, lanes) not in self._broadcasts:
            kind = vector_type(value.element, lanes)
            first = self.pure(value.element, lanes, f"insertelement {kind} poison, {value}, i32 0", value)
            text = f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
            self._broadcasts[value, lanes] = self.pure(value.element, lanes, text, first)
        return self._broadcasts[value, lanes]

    def moving_pointer(self, base: Value, element: str, counter: Value, stride: int) -> Value | None:
        """`base + counter * stride`, strength-reduced to an induction pointer; None where that cannot pay."""
        loop = self._loops.get(counter)
        # In a vectorised loop the body is short, so one shared index costs less than a pointer for each.
        if loop is None or base.level >= counter.level or (stride == 1 and loop.step > 1):
            return None
        if (key := (base, element, stride)) not in loop.pointers:
            if loop.start.name != "0":
                skipped = self.binary("mul", loop.start, literal(stride, "i64"))
                base = self.pure("ptr", 1, f"getelementptr {element}, {base}, {skipped}", base, skipped)
            name, label = self._fresh("%p"), loop.label
            loop.header.append(
                f"  {name} = phi ptr [{base.name}, %{label}.enter], [{name}.next, %{label}.latch]"
            )
            loop.latch.append(
                f"  {name}.next = getelementptr {element}, ptr {name}, i64 {stride * loop.step}"
            )
            loop.pointers[key] = Value(name, "ptr", 1, counter.level)
        return loop.pointers[key]

    def call_text(self, symbol: str, result: str, *arguments: Value) -> str:
        """A call instruction. The function is declared unless the module already has it."""
        if symbol not in self.module_writer.symbols:
            parameters = ", ".join(argument.type for argument in arguments)
            self.module_writer.symbols[symbol] = f"declare {result} @{symbol}({parameters})"
        return f"call {result} @{symbol}({', '.join(map(str, arguments))})"

    def call(self, symbol: str, element: str, lanes: int, *arguments: Value) -> Value:
        """Call a pure function."""
        return self.pure(
            element, lanes, self.call_text(symbol, vector_type(element, lanes), *arguments), *arguments
        )

    def intrinsic(self, name: str, first: Value, *others: Value) -> Value:
        """Call `llvm.NAME`, overloaded on and returning the type of its first argument."""
        symbol = f"llvm.{name}.{type_suffix(first.element, first.lanes)}"
        return self.call(symbol, first.element, first.lanes, first, *others)

    def stack_slot(self, element: str, count: int) -> Value:
        slot = Value(self._fresh("%slot"), "ptr")
        self._stack_slots.append(f"  {slot.name} = alloca [{count} x {element}], align 64")
        return slot

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """Repeat what the block writes while the yielded counter is below `stop`."""
        label = self._fresh("loop")
        counter = Value(f"%{label}.counter", "i64", 1, len(self._scopes))
        self._scopes.append(_Scope())
        self._loops[counter] = _Loop(label, start, step)
        yield counter
        body, loop = self._scopes.pop().lines, self._loops.pop(counter)
        entry = [
            f"  %{label}.any = icmp slt {start}, {stop.name}",
            f"  br i1 %{label}.any, label %{label}, label %{label}.end",
        ]
        if start.name.isdigit() and stop.name.isdigit() and int(start.name) < int(stop.name):
            entry = [f"  br label %{label}"]
        self._scopes[-1].lines += [
            f"  br label %{label}.enter",
            f"{label}.enter:",
            *entry,
            f"{label}:",
            f"  {counter.name} = phi i64 [{start.name}, %{label}.enter], [%{label}.next, %{label}.latch]",
            *loop.header,
            *body,
            f"  br label %{label}.latch",
            f"{label}.latch:",
            *loop.latch,
            f"  %{label}.next = add nsw {counter}, {step}",
            f"  %{label}.more = icmp slt i64 %{label}.next, {stop.name}",
            f"  br i1 %{label}.more, label %{label}, label %{label}.end",
            f"{label}.end:",
        ]

    def branch(
        self, test: Value, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        label = self._fresh("if")
        lines = [f"  br {test}, label %{label}.then, label %{label}.else"]
        for side, write in (("then", then), ("else", otherwise)):
            self._scopes.append(_Scope())
            write()
            lines += [f"{label}.{side}:", *self._scopes.pop().lines, f"  br label %{label}.end"]
        self._scopes[-1].lines += [*lines, f"{label}.end:"]

    def define(self, symbol: str, header: str, result: Value | None = None) -> None:
        """Add the function to the module. `header` is what stands between `define` and the opening brace."""
        lines = [
            f"define {header} {{",
            *self._stack_slots,
            *self._scopes[0].lines,
            f"  ret {result or 'void'}",
            "}",
        ]
        self.module_writer.symbols[symbol] = "\n".join(lines)

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"
