"""Element operations as LLVM instructions, on scalars and vectors alike."""

import struct

from ...runtime.dtypes import DType
from ..language.expression import Constant, Operation
from .builder import Builder, Value, literal

_FLOATS = {DType.FLOAT32: "float", DType.FLOAT64: "double"}


def storage_type(dtype: DType) -> str:
    """The LLVM type of an element in memory."""
    return _FLOATS.get(dtype, f"i{dtype.bits}")


def from_storage(builder: Builder, stored: Value, dtype: DType) -> Value:
    """Turn what was loaded into what operations work on."""
    if dtype is DType.BOOL:
        return builder.compare("icmp ne", stored, literal(0, "i8", stored.lanes))
    return stored


def to_storage(builder: Builder, value: Value, dtype: DType) -> Value:
    return builder.convert("zext", value, "i8") if dtype is DType.BOOL else value


def emit_constant(constant: Constant) -> Value:
    if constant.dtype.is_float:
        return literal("0x" + struct.pack(">d", constant.value).hex(), storage_type(constant.dtype))
    return literal(
        int(constant.value), "i1" if constant.dtype is DType.BOOL else storage_type(constant.dtype)
    )


def emit_multiply_add(builder: Builder, dtype: DType, a: Value, b: Value, total: Value) -> Value:
    """`total + a * b` in a float sum, the one place where two operations may round as one."""
    return builder.intrinsic("fmuladd", a, b, total)


def emit_operation(builder: Builder, operation: Operation, operands: list[Value]) -> Value:
    """The operands all have the same number of lanes."""
    if operation.name == "select":
        return builder.select(*operands)
    opcodes = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and", "or": "or"}
    return builder.binary("f" * operation.dtype.is_float + opcodes[operation.name], *operands)
