"""Emitting a tensorized loop with a dot-product intrinsic."""

from ....runtime.dtypes import DType
from ...intrinsics import DotProduct, available, factors_of
from ...language.expression import Expression, nodes
from ...llvm.elements import storage_type
from ...llvm.values import Values
from ...llvm.writer import Value
from ...loops.program import For, Read, Store
from ...stages.stage import LoopKind


def emit_dot_products(values: Values, loop: For) -> bool:
    """Return False, having written nothing, if no intrinsic fits: in a tail, or on a target without one."""
    match loop.body:
        case (For(mark=LoopKind.VECTORIZED, body=(Store(guards=(), combiner="add") as store,)) as vector,):
            factors = factors_of(store.value)
        case _:
            return False
    if factors is None:
        return False
    for intrinsic in available(values.writer.target, factors[0].dtype, factors[1].dtype):
        fits = intrinsic.group == loop.stop and vector.stop >= intrinsic.lanes
        if fits and loop.intrinsic in (None, intrinsic.name):
            break
    else:
        return False
    ordered = factors if intrinsic.takes(factors[0].dtype, factors[1].dtype) else factors[::-1]
    writer, whole = values.writer, vector.stop - vector.stop % intrinsic.lanes
    for first in range(0, whole, intrinsic.lanes):
        with values.indices.vector(vector.variable, first, intrinsic.lanes):
            operands = [
                _operand(values, loop, factor, intrinsic, DType(dtype))
                for factor, dtype in zip(ordered, intrinsic.operands, strict=True)
            ]
            total = values.read(store.buffer, store.offset)
            if intrinsic.accumulates:
                total = writer.call(intrinsic.symbol, "i32", intrinsic.lanes, total, *operands)
            else:
                total = writer.binary(
                    "add", total, writer.call(intrinsic.symbol, "i32", intrinsic.lanes, *operands)
                )
            values.write(store.buffer, store.offset, total)
    for step in range(loop.stop if whole < vector.stop else 0):
        values.indices.values[loop.variable] = step
        with values.indices.vector(vector.variable, whole, vector.stop - whole):
            values.store(store, None)
    return True


def _operand(values: Values, loop: For, factor: Expression, intrinsic: DotProduct, dtype: DType) -> Value:
    """A factor as the intrinsic's operand: the elements that each lane sums are adjacent."""
    writer, indices, memory = values.writer, values.indices, values.memory
    lanes, group, element = intrinsic.lanes, intrinsic.group, storage_type(factor.dtype)
    indices.values[loop.variable] = 0
    stride = None
    if (
        isinstance(factor, Read)
        and not (factor.guards or factor.gathers)
        and factor.offset.stride(loop.variable) == 1
    ):
        stride, address = indices.lane_stride(factor.offset), memory.address(factor.buffer, factor.offset)
    if isinstance(factor, Read) and stride == group:
        packed = memory.load_at(factor.buffer, address, lanes * group)
    elif isinstance(factor, Read) and stride == 0:
        word = writer.broadcast(
            memory.load_at(factor.buffer, address, 1, f"i{group * factor.dtype.bits}"), lanes
        )
        packed = writer.pure(element, lanes * group, f"bitcast {word} to <{lanes * group} x {element}>", word)
    else:
        steps = []
        for step in range(group):
            indices.values[loop.variable] = step
            steps.append(values.evaluate(nodes(factor), None)[id(factor)])
        packed = writer.assemble([writer.extract(step, lane) for lane in range(lanes) for step in steps])
    if dtype.bits == factor.dtype.bits:
        return packed
    return writer.convert("sext" if factor.dtype.is_signed else "zext", packed, storage_type(dtype))
