"""Kernels written in LLVM IR, to misbehave in ways that the compiler's never should."""

from functools import cache

import numpy as np
from kernelfarm.rpc import Case
from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.llvm import compile_object
from kernelfarm.runtime.module.manifest import Kernel, Parameter
from kernelfarm.runtime.module.module import Module
from kernelfarm.runtime.targets.target import Target

SIZE = 64
X = np.arange(SIZE, dtype=np.float32)
DOUBLING = Case([X], [2 * X])

SEGFAULT = "store volatile i32 1, ptr inttoptr (i64 8 to ptr)"
ILLEGAL = "call void @llvm.trap()"
HANG = "br label %spin\nspin:\n br label %spin\nnever:"


def store(value, position, into="y"):
    return f"%at = getelementptr float, ptr %{into}, i64 {position}\nstore volatile float {value}, ptr %at"


def spin(steps):
    """Takes a time in proportion to `steps`: each waits for the one before."""
    return f"""br label %delay
delay:
  %step = phi i64 [0, %done], [%step.next, %delay]
  %value = phi double [3.0, %done], [%root, %delay]
  %root = call double @llvm.sqrt.f64(double %value)
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, {steps}
  br i1 %more, label %delay, label %delayed
delayed:
  %slot = alloca double
  store volatile double %root, ptr %slot"""


@cache
def doubler(then="", *, count=SIZE, target="native", declare="", imports=()):
    """y = 2 x on the first `count` elements, and `then` whatever else is given."""
    ir = f"""{declare}
define i32 @double(ptr %arguments, ptr %shapes, ptr %context) {{
entry:
  %x = load ptr, ptr %arguments
  %second = getelementptr ptr, ptr %arguments, i64 1
  %y = load ptr, ptr %second
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %body]
  %inside = icmp ult i64 %i, {count}
  br i1 %inside, label %body, label %done
body:
  %from = getelementptr float, ptr %x, i64 %i
  %to = getelementptr float, ptr %y, i64 %i
  %element = load float, ptr %from
  %twice = fadd float %element, %element
  store float %twice, ptr %to
  %next = add i64 %i, 1
  br label %test
done:
  {then}
  ret i32 0
}}"""
    x, y = (Parameter(name, (SIZE,), DType.FLOAT32) for name in "xy")
    target = Target.parse(target)
    return Module(
        target, (Kernel("double", "double", (x,), (y,)),), compile_object(ir, target, imports=imports), ir
    )
