"""A model's code for a processor: a function for each distinct kernel, and tables of the calls."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

from ....runtime.cpu import support
from ....runtime.cpu.formula_ir import FormulaWriter
from ....runtime.llvm import compile_object
from ....runtime.module.formulas import Formula
from ....runtime.module.manifest import Kernel, StepCall
from ....runtime.module.module import Module
from ....runtime.module.plan import Site, pool_offsets
from ....runtime.targets.target import Target
from ...llvm.writer import ModuleWriter
from ...loops.program import Allocate, Program, walk
from ...naming import Names, identifier
from ..backend import ModelEmitter, StepFunction
from .functions import EntryPoint, emit_entry
from .matrix_tiles import TILE_IMPORTS, needed_target
from .workspace import plan_allocation, workspace_sizes

_TRANSFER = """
define i32 @transfer(ptr %arguments, ptr %shapes, ptr %context) nounwind {
  %source = load ptr, ptr %arguments
  %destination.at = getelementptr ptr, ptr %arguments, i32 1
  %destination = load ptr, ptr %destination.at
  %bytes = load i64, ptr %shapes
  call void @llvm.memcpy.p0.p0.i64(ptr %destination, ptr %source, i64 %bytes, i1 0)
  ret i32 0
}
"""


class CpuModelEmitter(ModelEmitter):
    def __init__(self, target: Target) -> None:
        super().__init__(ModuleWriter(target))
        self.imports.update(support.STEPS_IMPORTS, TILE_IMPORTS)
        self._symbols = Names()

    def add_function(self, program: Program, site: Site) -> StepFunction:
        if site.is_transfer:  # The other side is a simulated GPU, whose memory is this processor's too.
            self.module_writer.symbols["transfer"] = _TRANSFER
            return StepFunction("transfer", 0, 0, frozenset())
        symbol = self._symbols.claim(f"step_{identifier(program.name)}")
        common_bytes, per_thread_bytes = workspace_sizes(program.body)
        emit_entry(
            EntryPoint(self.module_writer, symbol, common_bytes, per_thread_bytes), program, program.body
        )
        allocations = (each for each in walk(program.body) if isinstance(each, Allocate))
        scratch = frozenset(buffer for each in allocations for buffer in plan_allocation(each)[0])
        return StepFunction(symbol, common_bytes, per_thread_bytes, scratch)

    def finish(self, model: Kernel, calls: Sequence[StepCall]) -> Module:
        target = self.module_writer.target
        distinct = list(dict.fromkeys(call.shapes for call in calls))
        starts = dict(zip(distinct, accumulate(map(len, distinct), initial=0), strict=False))
        parts = (
            support.steps_ir(target),
            _tables(model, calls, starts),
            _with_shapes(list(chain(*distinct))),
            _entry_points(model, target),
        )
        text = "\n".join([self.module_writer.text(), *parts])
        code = compile_object(text, target, imports=self.imports)
        return Module(needed_target(self.module_writer), (model,), code, text)


def _tables(model: Kernel, calls: Sequence[StepCall], shapes: Mapping[tuple[Formula, ...], int]) -> str:
    """runtime/cpu/native/steps.ll defines their types."""
    assert model.plan

    def array(name: str, element: str, rows: Sequence[str]) -> str:
        items = ",".join(f"\n  {element} {{ {row} }}" for row in rows)
        return f"@model.{name} = internal constant [{len(rows)} x {element}] [{items}]\n"

    steps = [
        f"ptr @{call.symbol}, i32 {len(call.arguments)}, i32 {call.fault}, i32 {shapes[call.shapes]}"
        for call in calls
    ]
    addresses = [
        f"i64 {each.base}, i64 {each.offset}" for call in calls for each in (call.workspace, *call.arguments)
    ]
    most_arguments = max((len(call.arguments) for call in calls), default=1)
    return (
        array("steps", "%steps.step", steps)
        + array("addresses", "%steps.address", addresses)
        + "@model.plan = internal constant %steps.model { ptr @model.steps, ptr @model.addresses, "
        + f"i64 {len(calls)}, i64 {model.plan.threads}, i32 {most_arguments} }}\n"
    )


def _with_shapes(formulas: Sequence[Formula]) -> str:
    """A function that works out every step's sizes and pitches from the model's, and then runs the steps."""
    writer = FormulaWriter("%shapes")
    for number, formula in enumerate(formulas):
        value = writer.value(formula)
        writer.lines += [
            f"%own{number} = getelementptr i64, ptr %own, i32 {number}",
            f"store i64 {value}, ptr %own{number}",
        ]
    lines = "".join(f"\n  {line}" for line in writer.lines)
    return f"""
define internal i32 @run_model(ptr %bases, ptr %shapes, ptr %context, ptr %timestamps) noinline nounwind {{
  %own = alloca i64, i32 {max(len(formulas), 1)}{lines}
  %fault = call i32 @run_steps(ptr @model.plan, ptr %bases, ptr %own, ptr %context, ptr %timestamps)
  ret i32 %fault
}}
"""


def _entry_points(model: Kernel, target: Target) -> str:
    """runtime/module/manifest.py describes the three."""
    assert model.plan
    tensors = len(model.inputs) + len(model.outputs)
    pools = "".join(
        f"""
  %pool{number} = getelementptr i8, ptr %workspace, i64 {offset}
  %pool{number}.at = getelementptr ptr, ptr %bases, i32 {tensors + 1 + number}
  store ptr %pool{number}, ptr %pool{number}.at"""
        for number, offset in enumerate(pool_offsets(model.plan.pools))
    )
    return f"""
define internal i32 @run_in_workspace(
    ptr %arguments, ptr %weights, ptr %shapes, ptr %context, ptr %timestamps) nounwind {{
  %bases = alloca [{tensors + 1 + len(model.plan.pools)} x ptr]
  call void @llvm.memcpy.p0.p0.i32(ptr %bases, ptr %arguments, i32 {tensors * target.pointer_bytes}, i1 0)
  %weights.at = getelementptr ptr, ptr %bases, i32 {tensors}
  store ptr %weights, ptr %weights.at
  %workspace.at = getelementptr ptr, ptr %context, i32 1
  %workspace = load ptr, ptr %workspace.at{pools}
  %fault = call i32 @run_model(ptr %bases, ptr %shapes, ptr %context, ptr %timestamps)
  ret i32 %fault
}}

define i32 @{model.symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind {{
  %weights.at = getelementptr ptr, ptr %arguments, i32 {tensors}
  %weights = load ptr, ptr %weights.at
  %fault = call i32 @run_in_workspace(ptr %arguments, ptr %weights, ptr %shapes, ptr %context, ptr null)
  ret i32 %fault
}}

define i32 @{model.profile_symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind {{
  %timestamps.at = getelementptr ptr, ptr %arguments, i32 {tensors}
  %timestamps = load ptr, ptr %timestamps.at
  %weights.at = getelementptr ptr, ptr %arguments, i32 {tensors + 1}
  %weights = load ptr, ptr %weights.at
  %fault = call i32 @run_in_workspace(ptr %arguments, ptr %weights, ptr %shapes, ptr %context, ptr
  %timestamps)
  ret i32 %fault
}}

define i32 @{model.pools_symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind {{
  %fault = call i32 @run_model(ptr %arguments, ptr %shapes, ptr %context, ptr null)
  ret i32 %fault
}}
"""
