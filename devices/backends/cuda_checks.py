"""Poisoning an output and comparing it on the GPU. A copy to the host takes far longer than most kernels."""

import math
from functools import cache

import numpy as np

from ...rpc.compare import Tolerance
from ...runtime.cuda.driver import Function, Gpu, Resource
from ...runtime.cuda.running import bytes_of
from ...runtime.dtypes import DType
from ...runtime.llvm import compile_assembly
from ...runtime.module.arguments import Array

_THREADS, _BLOCKS_EACH_MULTIPROCESSOR = 256, 16

# It decides as `rpc.compare` does. Threads that find a wrong element all write the same value to the flag.
_COMPARISON = """
define ptx_kernel void @compare(ptr %actual, ptr %expected, ptr %bounds, i64 %bound_step, i64 %relative_bits,
                                i64 %count, i64 %stride, ptr %flag) {{
entry:
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block_start = mul i32 %block, {threads}
  %first_narrow = add i32 %block_start, %thread
  %first = zext i32 %first_narrow to i64
  %relative = bitcast i64 %relative_bits to double
  br label %test
test:
  %i = phi i64 [%first, %entry], [%next, %element]
  %inside = icmp ult i64 %i, %count
  br i1 %inside, label %element, label %done
element:
  %got_at = getelementptr {bits}, ptr %actual, i64 %i
  %wanted_at = getelementptr {bits}, ptr %expected, i64 %i
  %bound_index = mul i64 %i, %bound_step
  %absolute_at = getelementptr double, ptr %bounds, i64 %bound_index
  %got = load {bits}, ptr %got_at
  %wanted = load {bits}, ptr %wanted_at
  %absolute = load double, ptr %absolute_at
  {measure}
  %magnitude = call double @llvm.fabs.f64(double %value)
  %allowance = fmul double %relative, %magnitude
  %bound = fadd double %absolute, %allowance
  %within = fcmp ole double %error, %bound
  %finite = fcmp olt double %error, 0x7FF0000000000000
  %close = and i1 %within, %finite
  %equal = icmp eq {bits} %got, %wanted
  %unbounded = fcmp oeq double %absolute, 0x7FF0000000000000
  %same = or i1 %equal, %both_nan
  %excused = or i1 %same, %unbounded
  %right = or i1 %close, %excused
  %next = add i64 %i, %stride
  br i1 %right, label %test, label %wrong
wrong:
  store i32 1, ptr %flag
  br label %done
done:
  ret void
}}
"""
# Each of these gives the `%error` and the expected `%value` as doubles, and `%both_nan`.
_FLOAT_MEASURE = """
  %got_stored = bitcast {bits} %got to {stored}
  %wanted_stored = bitcast {bits} %wanted to {stored}
  %got_float = {widen} {stored} %got_stored to {wide}
  %wanted_float = {widen} {stored} %wanted_stored to {wide}
  %difference = fsub {wide} %got_float, %wanted_float
  %signed_error = {to_double} {wide} %difference to double
  %error = call double @llvm.fabs.f64(double %signed_error)
  %value = {to_double} {wide} %wanted_float to double
  %got_nan = fcmp uno {wide} %got_float, 0.0
  %wanted_nan = fcmp uno {wide} %wanted_float, 0.0
  %both_nan = and i1 %got_nan, %wanted_nan
"""
_INTEGER_MEASURE = """
  %larger = call {bits} @llvm.{sign}max.{bits}({bits} %got, {bits} %wanted)
  %smaller = call {bits} @llvm.{sign}min.{bits}({bits} %got, {bits} %wanted)
  %difference = sub {bits} %larger, %smaller
  %error = uitofp {bits} %difference to double
  %value = {sign}itofp {bits} %wanted to double
  %both_nan = and i1 false, false
"""
_FLOAT_TYPES = {
    DType.FLOAT16: "half",
    DType.BFLOAT16: "bfloat",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}


class ResidentCase:
    """What one output starts as and what it must become, in the GPU's memory. Use it in `gpu.current()`."""

    def __init__(self, gpu: Gpu, start: Array, expected: Array, tolerance: Tolerance) -> None:
        self._gpu, self._count, self._bytes = gpu, expected.size, expected.nbytes
        self._comparison = _load_comparison(gpu, DType(expected.dtype.name))
        bounds = np.asarray(tolerance.absolute, np.float64)
        self._start, self._expected, self._bounds = (_upload(gpu, each) for each in (start, expected, bounds))
        self._bound_step = int(bounds.size > 1)
        self._relative_bits = int(np.float64(tolerance.relative).view(np.int64))
        self._flag = gpu.allocate(4)

    def poison(self, output: int) -> None:
        self._gpu.copy(output, int(self._start), self._bytes)

    def matches(self, output: int) -> bool:
        gpu, flag = self._gpu, bytearray(4)
        blocks = min(math.ceil(self._count / _THREADS), _BLOCKS_EACH_MULTIPROCESSOR * gpu.target.cores) or 1
        tensors = output, int(self._expected), int(self._bounds)
        numbers = self._bound_step, self._relative_bits, self._count, blocks * _THREADS
        gpu.fill(int(self._flag), 0, len(flag))
        gpu.launch(
            self._comparison, (blocks, 1, 1), (_THREADS, 1, 1), 0, [*tensors, *numbers, int(self._flag)]
        )
        gpu.download(memoryview(flag), int(self._flag))
        return not any(flag)


def comparison_ir(dtype: DType) -> str:
    bits = f"i{8 * dtype.bytes}"
    if stored := _FLOAT_TYPES.get(dtype):
        wide = "double" if stored == "double" else "float"
        # A cast to a value's own type does nothing.
        widen, to_double = ("bitcast" if a == b else "fpext" for a, b in ((stored, wide), (wide, "double")))
        measure = _FLOAT_MEASURE.format(bits=bits, stored=stored, wide=wide, widen=widen, to_double=to_double)
    else:
        measure = _INTEGER_MEASURE.format(bits=bits, sign="s" if dtype.numpy.kind == "i" else "u")
    return _COMPARISON.format(bits=bits, threads=_THREADS, measure=measure)


@cache
def _load_comparison(gpu: Gpu, dtype: DType) -> Function:
    ptx = compile_assembly(comparison_ir(dtype), gpu.target)
    return gpu.function(gpu.load(ptx.encode()), "compare", 8, 0)


def _upload(gpu: Gpu, array: Array) -> Resource:
    memory = gpu.allocate(array.nbytes)
    gpu.upload(int(memory), bytes_of(array))
    return memory
