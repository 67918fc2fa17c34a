"""Proof that a device can run a kernel, before it is offered to anyone."""

from dataclasses import replace

import numpy as np

from ...runtime.dtypes import DType
from ...runtime.errors import DeviceLostError
from ...runtime.llvm import compile_assembly, compile_object
from ...runtime.module.manifest import Kernel, Launch, Parameter
from ...runtime.module.module import Module
from ..backends.backend import Backend
from .trials import LimitedLaunch

_SQUARE = """
define i32 @self_test(ptr %arguments, ptr %shapes, ptr %context) {
  %input = load ptr, ptr %arguments
  %slot = getelementptr ptr, ptr %arguments, i32 1
  %output = load ptr, ptr %slot
  %values = load <16 x float>, ptr %input, align 4
  %squares = fmul <16 x float> %values, %values
  store <16 x float> %squares, ptr %output, align 4
  ret i32 0
}
"""
_SQUARE_ON_GPU = """
define ptx_kernel void @self_test(ptr %input, ptr %output) {
  %values = load <16 x float>, ptr %input, align 16
  %squares = fmul <16 x float> %values, %values
  store <16 x float> %squares, ptr %output, align 16
  ret void
}
"""


def self_test(backend: Backend, time_limit: float) -> None:
    """Raise an error unless a vector kernel, built for the target that the device reports, works there."""
    target = backend.target
    values = np.arange(16, dtype=np.float32)
    parameter = Parameter("values", values.shape, DType.FLOAT32)
    kernel = Kernel("self_test", "self_test", (parameter,), (parameter,))
    if target.kind == "cuda":
        kernel = replace(kernel, launches=(Launch("self_test", (1, 1, 1), (1, 1, 1), 0, ((0, 0), (1, 0))),))
        code = compile_assembly(_SQUARE_ON_GPU, target).encode()
    else:
        code = compile_object(_SQUARE, target)
    module = Module(target, (kernel,), code, "")
    source, result = backend.allocate(values.nbytes), backend.allocate(values.nbytes)
    source.write(0, values.data.cast("B"))
    LimitedLaunch(backend, module, [source], [result], 1, time_limit).time(1)
    if bytes(result.read()) != (values * values).tobytes():
        raise DeviceLostError("a kernel that squares numbers gave the wrong ones")
