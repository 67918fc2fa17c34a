"""Reading a literal table: as a constant, by a shuffle, or from the module's read-only data."""

import hashlib
import math
from collections.abc import Sequence

from ...runtime.dtypes import DType
from ..analysis.vectors import vector_lanes, whole_lanes
from ..language.expression import Index
from ..language.lookups import Literals, Lookup
from .elements import from_storage, storage_type
from .maths.number import constant_value, element_type
from .memory import Memory
from .writer import FunctionWriter, Value, literals


def emit_lookup(memory: Memory, lookup: Lookup, operands: Sequence[Value]) -> Value:
    writer, table, dtype = memory.writer, lookup.literals, lookup.dtype
    if (known := _known_elements(memory, lookup)) is not None:
        return literals(known if len(set(known)) > 1 else known[:1], element_type(dtype))
    indices = [(value, operand.dtype) for value, operand in zip(operands, lookup.operands, strict=True)]
    dimensions = [(extent, math.prod(table.shape[at + 1 :])) for at, extent in enumerate(table.shape)]
    offset = memory.clamped_offset(indices, dimensions)
    fits_a_register = offset.lanes == vector_lanes(writer.target, dtype) >= len(table.values)
    if offset.lanes > 1 and fits_a_register and writer.target.architecture == "x86_64":
        return _shuffled(writer, table, offset)
    start, element = _read_only_copy(writer, table), storage_type(dtype)
    # The offset is clamped and the data never changes, so these loads may be hoisted and merged.
    places = [
        memory.indices.step(start, element, writer.extract(offset, lane)) for lane in range(offset.lanes)
    ]
    loaded = [writer.pure(element, 1, f"load {element}, {place}", place) for place in places]
    return from_storage(writer, writer.assemble(loaded), dtype)


def _known_elements(memory: Memory, lookup: Lookup) -> list[str] | None:
    """The element in each lane, if every index is in unrolled and vectorised loops alone."""
    forms = [operand.form for operand in lookup.operands if isinstance(operand, Index)]
    if len(forms) < len(lookup.operands):
        return None
    places = [[memory.indices.terms(form, lane) for lane in range(memory.indices.lanes)] for form in forms]
    if any(terms for lanes in places for terms, _ in lanes):
        return None
    elements = lookup.literals.at([[constant for _, constant in lanes] for lanes in places])
    return [constant_value(each.item(), lookup.dtype).name for each in elements]


def _shuffled(writer: FunctionWriter, table: Literals, offset: Value) -> Value:
    """Pick each lane from a vector that holds the whole table, which LLVM turns into one permutation."""
    padded = table.values + [0] * (whole_lanes(offset.lanes) - len(table.values))
    whole = literals([constant_value(each, table.dtype).name for each in padded], element_type(table.dtype))
    narrow = (
        offset if table.dtype.bits == 64 else writer.convert("trunc", offset, f"i{8 * table.dtype.bytes}")
    )
    picks = [writer.extract(narrow, lane) for lane in range(offset.lanes)]
    return writer.assemble(
        [writer.pure(whole.element, 1, f"extractelement {whole}, {pick}", pick) for pick in picks]
    )


def _read_only_copy(writer: FunctionWriter, table: Literals) -> Value:
    stored = DType.UINT8 if table.dtype is DType.BOOL else table.dtype
    symbol = f"kf.table.{stored}.{hashlib.sha256(table.content).hexdigest()[:16]}"
    if symbol not in writer.module_writer.symbols:
        elements = ", ".join(str(constant_value(each, stored)) for each in table.values)
        kind = f"[{len(table.values)} x {storage_type(stored)}]"
        writer.module_writer.symbols[symbol] = f"@{symbol} = private constant {kind} [{elements}]"
    return Value(f"@{symbol}", "ptr")
