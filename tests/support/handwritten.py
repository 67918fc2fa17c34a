"""Kernels written directly in LLVM IR, for testing the runtime apart from the compiler."""

from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.llvm import compile_object
from kernelfarm.runtime.module.manifest import Kernel, Parameter
from kernelfarm.runtime.module.module import Module
from kernelfarm.runtime.targets.target import Target


def _unpack(names):
    return "".join(
        f"  %{name}.at = getelementptr ptr, ptr %arguments, i32 {index}\n"
        f"  %{name} = load ptr, ptr %{name}.at\n"
        for index, name in enumerate(names)
    )


def parallel_function(symbol, count, names, body):
    """A function that runs `body` for each %i below `count`, on the pool. `names` are its arguments."""
    return f"""
define internal void @{symbol}.task(ptr %arguments, i64 %begin, i64 %end, i64 %thread) nounwind {{
entry:
{_unpack(names)}
  br label %loop
loop:
  %i = phi i64 [ %begin, %entry ], [ %following, %latch ]
{body}
  br label %latch
latch:
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}
define i32 @{symbol}(ptr %arguments, ptr %shapes, ptr %context) nounwind {{
  %parallel_for = load ptr, ptr %context
  call void %parallel_for(ptr %context, ptr @{symbol}.task, ptr %arguments, i64 {count})
  ret i32 0
}}
"""


def assemble(kernels, ir, target="native"):
    target = Target.parse(target)
    return Module(target, tuple(kernels), compile_object(ir, target), ir)


def mirror_parts(shape=(3, 4), name="mirror"):
    """C[i] = A[n - 1 - i] + 2 * W[i] over the flattened tensors, where 2 * W is prepared."""
    a, w, c = (Parameter(each, shape, DType.FLOAT32, constant=each == "W") for each in "AWC")
    count = a.bytes // 4
    names = ["a", "w", "c", "prepared"]
    prepare = """
  %from = getelementptr float, ptr %w, i64 %i
  %to = getelementptr float, ptr %prepared, i64 %i
  %value = load float, ptr %from
  %twice = fadd float %value, %value
  store float %twice, ptr %to"""
    body = f"""
  %opposite = sub i64 {count - 1}, %i
  %x.at = getelementptr float, ptr %a, i64 %opposite
  %y.at = getelementptr float, ptr %prepared, i64 %i
  %to = getelementptr float, ptr %c, i64 %i
  %x = load float, ptr %x.at
  %y = load float, ptr %y.at
  %sum = fadd float %x, %y
  store float %sum, ptr %to"""
    ir = parallel_function(f"{name}_prepare", count, names, prepare) + parallel_function(
        name, count, names, body
    )
    return Kernel(name, name, (a, w), (c,), prepare_symbol=f"{name}_prepare", prepared_bytes=w.bytes), ir


def mirror(shape=(3, 4), target="native"):
    kernel, ir = mirror_parts(shape)
    return assemble([kernel], ir, target)


def mirrored(a, w):
    return a.ravel()[::-1].reshape(a.shape) + 2 * w


def census(count, target="native"):
    """Iteration i idles for effort[i] steps, adds one to visits[i], and notes its thread in threads[i]."""
    effort, visits, threads = (
        Parameter(name, (count,), DType.INT64) for name in ("effort", "visits", "threads")
    )
    body = """
  %steps.at = getelementptr i64, ptr %effort, i64 %i
  br label %idle
idle:
  %step = phi i64 [ 0, %loop ], [ %step.next, %idle ]
  %steps = load volatile i64, ptr %steps.at
  %step.next = add i64 %step, 1
  %idling = icmp slt i64 %step, %steps
  br i1 %idling, label %idle, label %note
note:
  %visit = getelementptr i64, ptr %visits, i64 %i
  %who = getelementptr i64, ptr %threads, i64 %i
  atomicrmw add ptr %visit, i64 1 monotonic
  store i64 %thread, ptr %who"""
    ir = parallel_function("census", count, ["effort", "visits", "threads"], body)
    return assemble([Kernel("census", "census", (effort,), (visits, threads))], ir, target)
