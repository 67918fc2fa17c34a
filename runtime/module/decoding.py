"""A manifest's kernels, from JSON. A field of the wrong kind raises ValueError, TypeError or KeyError."""

from typing import Any

from ..cores import MAX_THREADS
from ..dtypes import DType
from .formulas import Formula, Requirement, SizeRange
from .manifest import GridFactor, HostCode, Kernel, Launch, Parameter, StepAddress, StepCall
from .plan import MemoryPool, ModulePlan, PlannedBuffer, PlanStep, Site

#: The fields of a Kernel that the manifest knows by another name.
STORED_NAMES = {"common_bytes": "shared_bytes"}


def read_kernel(fields: dict[str, Any]) -> Kernel:
    if (threads := fields["threads"]) is not None and not 1 <= read_count(threads) <= MAX_THREADS:
        raise ValueError(f"{threads} is not a number of threads")
    sizes = tuple(map(_size, fields.get("sizes", ())))
    inputs, outputs = (
        tuple(_parameter(each, len(sizes)) for each in fields[side]) for side in ("inputs", "outputs")
    )
    plan = _plan(fields["plan"]) if "plan" in fields else None
    shapes = len(sizes) + sum(len(each.pitched) for each in (*inputs, *outputs))
    bases = len(inputs) + len(outputs) + 1 + len(plan.pools if plan else ())
    calls = tuple(_call(each, bases, shapes) for each in fields.get("calls", ()))
    if calls and len(calls) != len(plan.steps if plan else ()):
        raise ValueError("its calls do not match its plan")
    # In a model, a launch's grid follows the sizes of its step.
    launch_sizes = max((len(call.shapes) for call in calls), default=len(sizes))
    host_code = fields.get("host_code")
    return Kernel(
        name=str(fields["name"]),
        symbol=str(fields["symbol"]),
        inputs=inputs,
        outputs=outputs,
        common_bytes=read_count(fields[STORED_NAMES["common_bytes"]]),
        per_thread_bytes=read_count(fields["per_thread_bytes"]),
        prepare_symbol=fields["prepare_symbol"] and str(fields["prepare_symbol"]),
        prepared_bytes=read_count(fields["prepared_bytes"]),
        threads=threads,
        operations=read_count(fields["operations"]),
        trace=str(fields["trace"]),
        launches=tuple(_launch(each, launch_sizes) for each in fields.get("launches", ())),
        plan=plan,
        calls=calls,
        host_code=HostCode(str(host_code["target"]), read_count(host_code["bytes"])) if host_code else None,
        assertions=tuple(map(str, fields.get("assertions", ()))),
        sizes=sizes,
        work=_formula(fields["work"], len(sizes)) if "work" in fields else None,
        requirements=tuple(
            Requirement(_formula(each["formula"], len(sizes)), str(each["text"]))
            for each in fields.get("requirements", ())
        ),
        updates=tuple(
            (_position(new, len(outputs)), _position(old, len(inputs)))
            for new, old in fields.get("updates", ())
        ),
    )


def _plan(fields: dict[str, Any]) -> ModulePlan:
    pools = (
        MemoryPool(str(each["name"]), read_count(each["bytes"]), each["limit"] and read_count(each["limit"]))
        for each in fields["pools"]
    )
    return ModulePlan(
        steps=tuple(map(_step, fields["steps"])),
        pools=tuple(pools),
        buffers=tuple(map(_buffer, fields["buffers"])),
        weight_bytes=read_count(fields["weight_bytes"]),
        threads=read_count(fields["threads"]),
        gpu_weight_bytes=read_count(fields.get("gpu_weight_bytes", 0)),
    )


def _call(fields: dict[str, Any], bases: int, shapes: int) -> StepCall:
    workspace, *arguments = (
        StepAddress(_position(each["base"], bases), read_count(each["offset"]))
        for each in (fields["workspace"], *fields["arguments"])
    )
    formulas = tuple(_formula(each, shapes) for each in fields["shapes"])
    return StepCall(str(fields["symbol"]), tuple(arguments), workspace, read_count(fields["fault"]), formulas)


def _step(fields: dict[str, Any]) -> PlanStep:
    counts = ("operations", "bytes_read", "bytes_written", "live_bytes")
    return PlanStep(
        kernel=str(fields["kernel"]),
        workload_hash=str(fields["workload_hash"]),
        nodes=tuple(map(str, fields["nodes"])),
        layout=tuple((str(axis), read_count(extent)) for axis, extent in fields["layout"]),
        dtype=DType(fields["dtype"]),
        site=Site(fields.get("site", Site.CPU)),
        **{name: read_count(fields[name]) for name in counts},
    )


def _buffer(fields: dict[str, Any]) -> PlannedBuffer:
    offset, size, first, last = (read_count(fields[name]) for name in ("offset", "bytes", "first", "last"))
    return PlannedBuffer(str(fields["pool"]), offset, size, first, last, bool(fields["is_workspace"]))


def _launch(fields: dict[str, Any], sizes: int) -> Launch:
    (x, y, z), (columns, rows, layers) = (map(read_count, fields[name]) for name in ("grid", "block"))
    return Launch(
        symbol=str(fields["symbol"]),
        grid=(x, y, z),
        block=(columns, rows, layers),
        shared_bytes=read_count(fields["shared_bytes"]),
        arguments=tuple((read_count(slot), read_count(offset)) for slot, offset in fields["arguments"]),
        prepares=bool(fields["prepares"]),
        registers=fields["registers"] and read_count(fields["registers"]),
        spilled_bytes=fields["spilled_bytes"] and read_count(fields["spilled_bytes"]),
        grid_factors=tuple(
            GridFactor(_position(each["axis"], 3), _formula(each["count"], sizes), read_count(each["most"]))
            for each in fields.get("grid_factors", ())
        ),
    )


def _parameter(fields: dict[str, Any], sizes: int) -> Parameter:
    shape = tuple(map(read_count, fields["shape"]))
    extents = tuple(_formula(each, sizes) for each in fields.get("extents", ()))
    if len(extents) not in (0, len(shape)):
        raise ValueError(f"a shape of {len(shape)} dimensions has {len(extents)} formulas")
    pitched = tuple(_position(each, len(shape)) for each in fields.get("pitched", ()))
    return Parameter(
        str(fields["name"]), shape, DType(fields["dtype"]), bool(fields["constant"]), extents, pitched
    )


def _size(fields: dict[str, Any]) -> SizeRange:
    return SizeRange(str(fields["name"]), *(read_count(fields[name]) for name in ("least", "most", "usual")))


def _formula(fields: dict[str, Any], sizes: int) -> Formula:
    operands = tuple(_formula(each, sizes) for each in fields["operands"])
    match fields["operator"], fields["number"], operands:
        case "size", position, ():
            return Formula("size", _position(position, sizes))
        case ("number", int(), ()) | ("+" | "*", 0, (_, *_)):
            return Formula(fields["operator"], fields["number"], operands)
        case "//" | "%", int(divisor), (_,) if divisor > 0:
            return Formula(fields["operator"], divisor, operands)
    raise ValueError(f"{fields!r:.80} is not a formula")


def _position(value: object, count: int) -> int:
    if (position := read_count(value)) >= count:
        raise ValueError(f"it refers to entry {position} of {count}")
    return position


def read_count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a size")
    return value
