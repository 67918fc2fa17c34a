"""Emitting a tensorized loop with a dot-product intrinsic."""

from ....runtime.dtypes import DType
from ...intrinsics import DotProduct, available, factors_of
from ...language.expression import Constant, Expression, NonNegative, Operation, nodes
from ...llvm.elements import emit_constant, emit_operation, storage_type
from ...llvm.values import Values
from ...llvm.writer import FunctionWriter, Value, literal
from ...loops.program import For, Read, Store
from ...stages.stage import LoopKind


def emit_dot_products(values: Values, loop: For) -> bool:
    """Return False, having written nothing, if no intrinsic fits: in a tail, or on a target without one."""
    match loop.body:
        case (
            For(
                mark=LoopKind.VECTORIZED, limits=(), body=(Store(guards=(), combiner="add") as store,)
            ) as vector,
        ):
            factors = factors_of(store.value)
        case _:
            return False
    if factors is None:
        return False
    dtypes = factors[0].dtype, factors[1].dtype
    for intrinsic in available(values.writer.target, *dtypes, small=loop.has_small_products):
        fits = intrinsic.group == loop.stop and vector.stop >= intrinsic.lanes
        if fits and loop.intrinsic in (None, intrinsic.name):
            break
    else:
        return False
    ordered = factors if intrinsic.takes(factors[0].dtype, factors[1].dtype) else factors[::-1]
    is_shared = isinstance(ordered[0], Read) and vector.variable not in ordered[0].offset.variables
    if is_shared and intrinsic.architecture == "aarch64" and len(set(intrinsic.operands)) == 1:
        ordered = ordered[::-1]  # Only the second operand can come from one lane of a register.
    writer, whole = values.writer, vector.stop - vector.stop % intrinsic.lanes
    for first in range(0, whole, intrinsic.lanes):
        with values.indices.vector(vector.variable, first, intrinsic.lanes):
            operands = [
                _operand(values, loop, factor, intrinsic, DType(dtype))
                for factor, dtype in zip(ordered, intrinsic.operands, strict=True)
            ]
            total = values.read(store.buffer, store.offset)
            values.write(store.buffer, store.offset, _added(writer, intrinsic, total, operands))
    for step in range(loop.stop if whole < vector.stop else 0):
        values.indices.values[loop.variable] = step
        with values.indices.vector(vector.variable, whole, vector.stop - whole):
            values.store(store, None)
    return True


def _added(writer: FunctionWriter, intrinsic: DotProduct, total: Value, operands: list[Value]) -> Value:
    symbol, lanes = intrinsic.symbol, intrinsic.lanes
    if intrinsic.accumulates:
        return writer.call(symbol, "i32", lanes, total, *operands)
    if intrinsic.widening:
        pairs = writer.call(symbol, "i16", 2 * lanes, *operands)
        symbol, operands = intrinsic.widening, [pairs, literal(1, "i16", 2 * lanes)]
    return writer.binary("add", total, writer.call(symbol, "i32", lanes, *operands))


def _operand(values: Values, loop: For, factor: Expression, intrinsic: DotProduct, dtype: DType) -> Value:
    """A factor as the intrinsic's operand: the elements that each lane sums are adjacent."""
    writer, indices, lanes = values.writer, values.indices, intrinsic.lanes
    indices.values[loop.variable] = 0
    if (packed := _in_groups(values, loop, factor)) is None:
        steps = []
        for step in range(intrinsic.group):
            indices.values[loop.variable] = step
            steps.append(values.evaluate(nodes(factor), None)[id(factor)])
        packed = writer.assemble([writer.extract(step, lane) for lane in range(lanes) for step in steps])
    packed = writer.broadcast(packed, lanes * intrinsic.group)
    if dtype.bits == factor.dtype.bits:
        return packed
    return writer.convert("sext" if factor.dtype.is_signed else "zext", packed, storage_type(dtype))


def _in_groups(values: Values, loop: For, node: Expression) -> Value | None:
    """All terms of all lanes at once, if memory has them in that order. A scalar stands for them all."""
    writer, indices, memory = values.writer, values.indices, values.memory
    lanes, group = indices.lanes, loop.stop
    match node:
        case Constant():
            return emit_constant(node)
        case NonNegative() if node.form.variables.isdisjoint((loop.variable, indices.lane_variable)):
            return values.evaluate([node], None)[id(node)]
        case Operation():
            operands = [value for each in node.operands if (value := _in_groups(values, loop, each))]
            is_whole = len(operands) == len(node.operands)
            return emit_operation(writer, node, indices.matched(operands)) if is_whole else None
        case Read(guards=(), gathers=()) if node.offset.stride(loop.variable) == 1 and node.dtype.is_integer:
            stride, address = indices.lane_stride(node.offset), memory.address(node.buffer, node.offset)
            if stride == group:
                return memory.load_at(node.buffer, address, lanes * group)
            if stride == 0:
                word = _from_lane(values, node, group) or writer.broadcast(
                    memory.load_at(node.buffer, address, 1, f"i{group * node.dtype.bits}"), lanes
                )
                element = storage_type(node.dtype)
                return writer.pure(
                    element, lanes * group, f"bitcast {word} to <{lanes * group} x {element}>", word
                )
    return None


def _from_lane(values: Values, read: Read, group: int) -> Value | None:
    """Arm's dot products can take one group from a lane of a register, so one load serves four steps."""
    buffer, memory = read.buffer, values.memory
    if (
        values.writer.target.architecture != "aarch64"
        or group * read.dtype.bytes != 4
        or buffer.extents
        or buffer.has_gaps
    ):
        return None
    quad, (terms, constant) = 4 * group, values.indices.terms(read.offset)
    is_aligned = constant % group == 0 and all(
        each % quad == 0 for each in (buffer.size, *(step for _, step in terms))
    )
    if not is_aligned:
        return None
    loaded = memory.load_at(buffer, memory.address(buffer, read.offset - constant % quad), 4, "i32")
    return values.writer.shuffle(loaded, [constant % quad // group] * values.indices.lanes)
