"""Running kernels on this machine's processor."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable, Container, Mapping, Sequence
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int, c_int64, c_void_p, py_object
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias, cast

import numpy as np

from ..backend import FastCall
from ..cores import usable_cores
from ..counters import Counters
from ..llvm import compile_object, exclusive, load_object
from ..module.arguments import Array, address, aligned_bytes, check_threads
from ..module.file import Contents
from ..module.manifest import Kernel
from ..module.module import Module
from ..module.sizes import shapes_argument
from ..module.timing import Timing, measure
from ..module.updating import new_outputs
from ..targets.host import host_target
from . import counting, support
from .descriptions import CallDescription, has_plain_sizes

_Function = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_Time = CFUNCTYPE(c_int64, c_void_p, c_void_p, c_void_p, c_void_p, c_int64)
_TimeFlushed = CFUNCTYPE(c_int64, c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int64)
_MakeCall = PYFUNCTYPE(py_object, py_object)

# A call that native/call.ll checks. Given inputs and outputs, it runs the kernel or returns False.
_TryCall: TypeAlias = Callable[[tuple[object, ...], tuple[object, ...]], bool]


class _Context(ctypes.Structure):
    _fields_ = (("parallel_for", c_void_p), ("workspace", c_void_p), ("threads", c_int64), ("pool", c_void_p))


class _Region(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("bytes", c_int64))


@dataclass(frozen=True)
class _Support:
    library: Mapping[str, int]
    time: Callable[..., int]
    time_flushed: Callable[..., int]


class BorrowedThreads(int):
    """A call's `threads`, where they are another library's and not the pool's."""

    #: The address of a function with the signature of the pool's `kf_parallel_for`.
    parallel_for: int


def preload() -> None:
    """Compile the pool and the timing loop now. It starts no thread, so it suits a process that will fork."""
    _support()


def _support() -> _Support:
    with exclusive:  # Two threads that both got here first would make two pools.
        return _load_support()


@cache
def _load_support() -> _Support:
    target = host_target()
    code = compile_object(support.pool_and_timer_ir(target), target, imports=support.IMPORTS)
    library = load_object(code, ["kf_parallel_for", "kf_time", "kf_time_flushed"], permanent=True)
    return _Support(library, _Time(library["kf_time"]), _TimeFlushed(library["kf_time_flushed"]))


@cache
def _call_maker() -> Callable[[int], _TryCall]:
    code = compile_object(support.python_call_ir(), host_target(), imports=support.PYTHON_IMPORTS)
    return _MakeCall(load_object(code, ["kf_make_call"], permanent=True)["kf_make_call"])


@cache
def _sweep_buffer() -> Array:
    buffer = aligned_bytes(support.sweep_bytes(host_target()))
    buffer.fill(1)  # Untouched pages all map to one page of zeros, which would evict nothing.
    return buffer


class CallFrame:
    """A call's workspace, packed constants and argument list. It serves one call at a time, and is reused."""

    def __init__(
        self, library: Mapping[str, int], kernel: Kernel, threads: int, prepared: Array | None
    ) -> None:
        """`prepared` is a block of constants to share with other frames; None makes a new one."""
        self.threads = threads
        self.prepared = aligned_bytes(kernel.prepared_bytes) if prepared is None else prepared
        self._library, self._kernel, self._owns_prepared = library, kernel, prepared is None
        self.function = _Function(library[kernel.symbol])
        self._prepare = _Function(library[kernel.prepare_symbol]) if kernel.prepare_symbol else None
        self._workspace = aligned_bytes(kernel.workspace_bytes(threads))
        self._support = _support()
        self.context = _Context(self._support.library["kf_parallel_for"], address(self._workspace), threads)
        self._context_address = ctypes.addressof(self.context)
        self._arguments = (c_void_p * (len(kernel.inputs) + len(kernel.outputs) + 1))()
        self._arguments[-1] = address(self.prepared)
        self._shapes: ctypes.Array[c_int64] | None = None

    def set_shapes(self, shapes: Sequence[int]) -> None:
        self._shapes = _words(shapes)

    def point_at(self, tensors: Sequence[Array | None]) -> None:
        """Set the inputs and outputs, which the caller keeps alive. Preparing reads only the constants."""
        if self._kernel.updates:
            tensors = [tensors[position] for position in self._kernel.storage]
        self._arguments[:-1] = [None if tensor is None else address(tensor) for tensor in tensors]

    def point_at_prepared(self, block: Array) -> None:
        """Read the packed constants from a copy of them, which the caller keeps alive."""
        self._arguments[-1] = address(block)

    def poison(self) -> None:
        """Fill with 0xFF (NaN): memory left over from another kernel could hide a fault in this one."""
        self._workspace.fill(0xFF)
        if self._owns_prepared:
            self.prepared.fill(0xFF)

    def prepare(self) -> None:
        if self._prepare and (fault := self._prepare(self._arguments, None, self._context_address)):
            raise self._kernel.error_for(fault)

    def run(self) -> None:
        if fault := self.function(self._arguments, self._shapes, self._context_address):
            raise self._kernel.error_for(fault)

    def time(self, calls: int, tensors: Sequence[Array], flush: bool) -> float:
        """The mean seconds of one call. `flush` evicts `tensors` and the frame's memory before each."""
        if flush:
            nanoseconds = self._time_flushed(calls, tensors)
        else:
            nanoseconds = self._support.time(
                self.function, self._arguments, self._shapes, self._context_address, calls
            )
        if nanoseconds < 0:
            raise self._kernel.error_for(-nanoseconds)
        return nanoseconds / calls / 1e9

    def _time_flushed(self, calls: int, tensors: Sequence[Array]) -> int:
        # An empty tensor may have no memory at all.
        blocks = [*(each for each in tensors if each.size), self.prepared, self._workspace]
        if support.sweep_bytes(host_target()):
            blocks = [_sweep_buffer()]
        # An empty block still has an address of its own, and the loop needs at least one byte of each.
        regions = (_Region * len(blocks))(*(_Region(address(each), _span(each)) for each in blocks))
        return self._support.time_flushed(
            self.function, self._arguments, self._shapes, self._context_address, calls, regions, len(regions)
        )


def call_step(
    function: int,
    arguments: Sequence[int],
    shapes: Sequence[int],
    workspace: int,
    threads: int | None,
    most_threads: int,
) -> None:
    """Run one step of a GPU's model on this processor. Its caller has placed everything."""
    count = most_threads if threads is None else min(check_threads(threads), most_threads)
    context = _Context(_parallel_for(threads), workspace, count)
    _Function(function)((c_void_p * len(arguments))(*arguments), _words(shapes), ctypes.addressof(context))


def _parallel_for(threads: object) -> int:
    if isinstance(threads, BorrowedThreads):
        return threads.parallel_for
    return _support().library["kf_parallel_for"]


def _words(numbers: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(numbers))(*numbers)


def _span(array: Array) -> int:
    """The bytes from an array's first element to its last, which for a prefix view are more than it holds."""
    reach = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
    return reach + array.itemsize if array.size else 1


class FastCallFrame(CallFrame):
    """A frame for calls from Python. `try_call` runs those whose arrays need no converting."""

    def __init__(
        self,
        library: Mapping[str, int],
        kernel: Kernel,
        threads: int,
        prepared: Array | None,
        bound: Container[str],
        declared: Kernel,
    ) -> None:
        """`try_call` leaves the `bound` inputs where `point_at` last put them. `declared` may have sizes."""
        super().__init__(library, kernel, threads, prepared)
        self._bound = bound
        self.input_names = [each.name for each in kernel.inputs if each.name not in bound]
        self._description = CallDescription(
            np.ndarray,
            None,
            len(self.input_names),
            len(kernel.outputs),
            library[kernel.prepare_symbol] if kernel.prepare_symbol and prepared is None else None,
            library[kernel.symbol],
            ctypes.addressof(self._arguments),
            self._context_address,
        )
        # The kernel of the latest call that `try_call` did not take.
        self._latest, self.outputs = kernel, kernel.outputs
        self._takes_any_sizes = has_plain_sizes(declared, bound)
        self._description.accept(declared if self._takes_any_sizes else kernel, bound)
        self.try_call = _call_maker()(ctypes.addressof(self._description))
        # The last call's `threads`, as it was given and after it passed its check.
        self.requested_threads: object = None

    def follow(self, kernel: Kernel, tensors: Sequence[Array]) -> None:
        """Get ready for one call with sizes. If the last had the same, let `try_call` take the next."""
        self.set_shapes(shapes_argument(kernel, tensors))
        if kernel is self._latest and kernel is not self._kernel and not kernel.updates:
            self._kernel, self.outputs = kernel, kernel.outputs
            if not self._takes_any_sizes:
                self._description.accept(kernel, self._bound)
        self._latest = kernel

    def serve(self, threads: int | None) -> None:
        """Take the calls that give this very object as their `threads`."""
        self.requested_threads = threads
        self.context.parallel_for = _parallel_for(threads)


class LinkedKernel:
    """A kernel whose code is linked into this process. See `LoadedKernel`."""

    def __init__(self, contents: Contents, bound: Mapping[str, Array]) -> None:
        host_target().check_runs(contents.target)
        (kernel,) = contents.kernels
        self._kernel, self._bound, self._emulated = kernel, bound, contents.target.emulated
        self._weights = contents.require_weights().block if kernel.weight_bytes else None
        self._code = contents.code
        self._library = load_object(contents.code, filter(None, (kernel.symbol, kernel.prepare_symbol)))
        self.fast_calls: list[FastCall] = []
        self._general: LinkedKernel | None = None

    def at(self, kernel: Kernel) -> LinkedKernel:
        fixed = copy.copy(self)
        fixed._kernel, fixed._general = kernel, self
        return fixed

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], threads: int | None) -> None:
        count = self._thread_count(threads)
        try:
            frame = cast(FastCallFrame, self.fast_calls.pop())
        except IndexError:
            frame = None
        if frame is None or frame.threads != count:
            declared = (self._general or self)._kernel
            frame = FastCallFrame(self._library, self._kernel, count, self._prepared, self._bound, declared)
        frame.serve(threads)
        frame.point_at(tensors := [*inputs, *outputs])
        if self._kernel.shapes:
            frame.follow(self._kernel, tensors)
        if frame.prepared is not self._prepared:
            frame.prepare()
        frame.run()
        self.fast_calls.append(frame)

    def time(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, seconds: float) -> Timing:
        tensors, frame = self._trial_run(inputs, threads)
        timing = measure(lambda calls: frame.time(calls, tensors, flush), seconds=seconds, flush=flush)
        return Timing(timing.samples, self._emulated)

    def count(self, inputs: Sequence[Array], *, threads: int | None, flush: bool, calls: int) -> Counters:
        tensors, frame = self._trial_run(inputs, threads)
        frame.run()
        return counting.count_calls(frame, lambda time: time(calls, tensors, flush))

    def count_steps(self, inputs: Sequence[Array], *, threads: int | None, calls: int) -> list[Counters]:
        _kept_alive, frame = self._trial_run(inputs, threads)
        frame.run()
        return counting.count_steps(frame, self._code, self._kernel.symbol, calls)

    def frame_for(self, tensors: Sequence[Array], threads: int | None, *, poisoned: bool) -> CallFrame:
        """A new frame for these inputs and outputs, with its constants packed."""
        frame = CallFrame(self._library, self._kernel, self._thread_count(threads), self._weights)
        frame.point_at(tensors)
        frame.set_shapes(self._kernel.shapes)
        if poisoned:
            frame.poison()
        frame.prepare()
        return frame

    def _trial_run(self, inputs: Sequence[Array], threads: int | None) -> tuple[list[Array], CallFrame]:
        """The inputs followed by new outputs, and a frame for them."""
        tensors = [*inputs, *new_outputs(self._kernel, inputs)]
        # Poison would touch all of a workspace that is sized for the capacity.
        frame = self.frame_for(tensors, threads, poisoned=not self._kernel.size_values)
        frame.set_shapes(shapes_argument(self._kernel, tensors))
        return tensors, frame

    @cached_property
    def _prepared(self) -> Array | None:
        """The packed constants, if every one of them is bound. A model's are packed already."""
        kernel = self._kernel
        if self._general:
            return self._general._prepared
        if self._weights is not None:
            return self._weights
        if any(parameter.constant and parameter.name not in self._bound for parameter in kernel.inputs):
            return None
        frame = CallFrame(self._library, kernel, self._thread_count(None), None)
        frame.point_at(
            [*(self._bound.get(each.name) for each in kernel.inputs), *(None for _ in kernel.outputs)]
        )
        frame.prepare()
        return frame.prepared

    def _thread_count(self, requested: int | None) -> int:
        return (self._kernel.threads or usable_cores()) if requested is None else check_threads(requested)


class CpuInvocation:
    """A one-kernel module with its arrays, ready to run or time. It packs the constants once.

    The arrays must already be what the kernel expects: see `arguments`.
    """

    def __init__(
        self,
        module: Module,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        *,
        threads: int | None = None,
        poisoned: bool = True,
    ) -> None:
        host_target().check_runs(module.target)
        self._module, self._tensors = module, [*inputs, *outputs]
        self._frame = cast(LinkedKernel, module._loaded).frame_for(
            self._tensors, threads or None, poisoned=poisoned
        )

    def run(self) -> None:
        self._frame.run()

    def time(self, calls: int, flush: bool = False) -> float:
        """The mean seconds of one call. With `flush`, each call starts with cold caches."""
        return self._frame.time(calls, self._tensors, flush)

    def count(self, calls: int, flush: bool = False) -> Counters:
        return counting.count_calls(self._frame, lambda time: time(calls, self._tensors, flush))

    def count_steps(self, calls: int) -> list[Counters]:
        return counting.count_steps(self._frame, self._module.code, self._module.kernels[0].symbol, calls)
