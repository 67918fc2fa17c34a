"""LLVM values with Python's operators, so that an algorithm reads as its formula."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....runtime.dtypes import DType
from ....runtime.targets.target import Target
from ..writer import FunctionWriter, Value, literal

#: These are kept as their 16 bits, and widened to float32 for each operation.
HALVES = (DType.FLOAT16, DType.BFLOAT16)
_ELEMENTS = {DType.BOOL: "i1", DType.FLOAT32: "float", DType.FLOAT64: "double"}


def element_type(dtype: DType) -> str:
    """The LLVM type of an element in a register."""
    return _ELEMENTS.get(dtype) or f"i{dtype.bits}"


def constant_value(number: float, dtype: DType, lanes: int = 1) -> Value:
    text: object
    if dtype in HALVES:
        text = np.array(number, dtype.numpy).view(np.int16).item()
    elif dtype.is_float:
        # LLVM spells a float as the double of the same value.
        text = "0x" + struct.pack(">d", math.nan if math.isnan(number) else dtype.numpy.type(number)).hex()
    else:
        text = int(number)
    return literal(text, element_type(dtype), lanes)


def has_fused_multiply_add(target: Target) -> bool:
    return target.architecture in ("aarch64", "riscv64") or target.has("fma") or target.has("vfp4d16")


def _arithmetic(unsigned: str, signed: str, real: str = "") -> Callable[[Number, Number | float], Number]:
    def method(self: Number, other: Number | float) -> Number:
        opcode = real if self.dtype.is_float else signed if self.dtype.is_signed else unsigned
        return self.holding(self.writer.binary(opcode, self.value, self.like(other).value))

    return method


def _comparison(unsigned: str, signed: str, real: str) -> Callable[[Number, Number | float], Number]:
    def method(self: Number, other: Number | float) -> Number:
        integer = signed if self.dtype.is_signed else unsigned
        predicate = f"fcmp {real}" if self.dtype.is_float else f"icmp {integer}"
        return self.holding(self.writer.compare(predicate, self.value, self.like(other).value), DType.BOOL)

    return method


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar or a vector. Each operator is one instruction, with LLVM's meaning rather than Python's."""

    writer: FunctionWriter
    value: Value
    dtype: DType

    __add__ = _arithmetic("add", "add", "fadd")
    __sub__ = _arithmetic("sub", "sub", "fsub")
    __mul__ = _arithmetic("mul", "mul", "fmul")
    __truediv__ = _arithmetic("udiv", "sdiv", "fdiv")
    __mod__ = _arithmetic("urem", "srem", "frem")
    __lshift__ = _arithmetic("shl", "shl")
    __rshift__ = _arithmetic("lshr", "ashr")
    __and__ = _arithmetic("and", "and")
    __or__ = _arithmetic("or", "or")
    __xor__ = _arithmetic("xor", "xor")
    __lt__ = _comparison("ult", "slt", "olt")
    __le__ = _comparison("ule", "sle", "ole")
    __gt__ = _comparison("ugt", "sgt", "ogt")
    __ge__ = _comparison("uge", "sge", "oge")
    equals = _comparison("eq", "eq", "oeq")
    differs = _comparison("ne", "ne", "une")

    def __neg__(self) -> Number:
        if not self.dtype.is_float:
            return self.like(0) - self
        return self.holding(
            self.writer.pure(self.value.element, self.lanes, f"fneg {self.value}", self.value)
        )

    def __invert__(self) -> Number:
        return self ^ -1

    def __abs__(self) -> Number:
        if self.dtype.is_float:
            return self.intrinsic("fabs")
        return self.intrinsic("abs", literal(0, "i1")) if self.dtype.is_signed else self

    @property
    def lanes(self) -> int:
        return self.value.lanes

    @property
    def bits(self) -> Number:
        return self.view(DType(f"uint{self.dtype.bits}"))

    @property
    def is_nan(self) -> Number:
        return self.holding(self.writer.compare("fcmp uno", self.value, self.value), DType.BOOL)

    def holding(self, value: Value, dtype: DType | None = None) -> Number:
        return Number(self.writer, value, dtype or self.dtype)

    def like(self, other: Number | float) -> Number:
        """`other`, given this number's dtype and lanes if it is a Python number."""
        if isinstance(other, Number):
            return other
        return self.holding(constant_value(other, self.dtype, self.lanes))

    def convert(self, opcode: str, dtype: DType) -> Number:
        if (element := element_type(dtype)) == self.value.element:
            return self.holding(self.value, dtype)
        return self.holding(self.writer.convert(opcode, self.value, element), dtype)

    def view(self, dtype: DType) -> Number:
        return self.convert("bitcast", dtype)

    def resize(self, dtype: DType) -> Number:
        """From one integer dtype, or bool, to another, wrapping."""
        if self.dtype is not DType.BOOL and dtype.bits < self.dtype.bits:
            return self.convert("trunc", dtype)
        return self.convert("sext" if self.dtype.is_signed else "zext", dtype)

    def intrinsic(self, name: str, *others: Number | Value) -> Number:
        values = (other.value if isinstance(other, Number) else other for other in others)
        return self.holding(self.writer.intrinsic(name, self.value, *values))

    def unless(self, test: Number, other: Number | float) -> Number:
        """This number, but `other` where `test` holds."""
        return self.holding(self.writer.select(test.value, self.like(other).value, self.value))

    def at_least(self, bound: Number | float) -> Number:
        """Clamp from below, keeping a NaN. This form is exactly x86's max instruction."""
        return self.unless(self.like(bound) > self, bound)

    def at_most(self, bound: Number | float) -> Number:
        return self.unless(self.like(bound) < self, bound)

    def multiply_add(self, factor: Number | float, addend: Number | float) -> Number:
        """Fused if the target can. `llvm.fmuladd` would let LLVM decide differently from place to place."""
        if has_fused_multiply_add(self.writer.target):
            return self.intrinsic("fma", self.like(factor), self.like(addend))
        return self * factor + addend

    def polynomial(self, coefficients: Sequence[float]) -> Number:
        """The coefficients run from the constant term up."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.multiply_add(self, coefficient)
        return total


def call_by_lane(symbol: str, first: Number, *others: Number) -> Number:
    """Apply a scalar function, which returns its first argument's type, to each lane."""
    writer, element = first.writer, first.value.element
    results = [
        writer.call(symbol, element, 1, *(writer.extract(each.value, lane) for each in (first, *others)))
        for lane in range(first.lanes)
    ]
    return first.holding(writer.assemble(results))


def define_once(
    symbol: str, attribute: str, function: Callable[..., Number], operands: Sequence[Number], lanes: int
) -> None:
    """Add `function`, on the operands' dtypes, to the module, unless it is there already."""
    module_writer = operands[0].writer.module_writer
    if symbol not in module_writer.symbols:
        writer = FunctionWriter(module_writer)
        parameters = [
            Number(writer, Value(f"%x{position}", operand.value.element, lanes), operand.dtype)
            for position, operand in enumerate(operands)
        ]
        result = function(*parameters).value
        signature = ", ".join(str(parameter.value) for parameter in parameters)
        writer.define(symbol, f"internal {result.type} @{symbol}({signature}) {attribute} nounwind", result)
