"""Counting what a kernel or a model's steps do on this machine's processor.

Counting is a pass of its own, after the timing, so that it disturbs no time.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from typing import TYPE_CHECKING, Any, TypeVar

from ..counters import Counters, Meter, none_counted
from ..llvm import load_object
from ..module.arguments import Array

if TYPE_CHECKING:
    from .running import CallFrame

_Function = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_Task = CFUNCTYPE(None, c_void_p, c_int64, c_int64, c_int64)
_ParallelFor = CFUNCTYPE(None, c_void_p, _Task, c_void_p, c_int64)
_Clock = CFUNCTYPE(c_int, c_int, c_void_p)

_ROLL_CALL_SECONDS = 10.0
_POOL_IS_BUSY = "the thread pool was busy with another call"

Result = TypeVar("Result")
Timer = Callable[[int, Sequence[Array], bool], float]
Window = tuple[list[bytes], list[bytes]]


def count_calls(frame: CallFrame, make_calls: Callable[[Timer], object]) -> Counters:
    """`make_calls` gets a stand-in for `frame.time`, and only the calls made through that are counted."""
    if (threads := _threads_of(frame)) is None:
        return none_counted(_POOL_IS_BUSY)
    windows: list[Window] = []
    idle: list[Window] = []
    kernel, made = frame.function, 0

    def counted(run: Callable[[], Result]) -> Result:
        first, before = meter.read(), meter.read()
        result = run()
        windows.append((before, meter.read()))
        idle.append((first, before))
        return result

    def time(calls: int, tensors: Sequence[Array], flush: bool) -> float:
        nonlocal made
        made += calls
        if not flush:
            return counted(lambda: frame.time(calls, tensors, False))
        # The timing loop flushes and then calls this, so the flushing is not counted.
        with _calling(frame, _Function(lambda *arguments: counted(lambda: kernel(*arguments)))):
            return frame.time(calls, tensors, True)

    with Meter(threads) as meter:
        make_calls(time)
        return _less(meter.between(windows, made), meter.between(idle, made))


def count_steps(frame: CallFrame, code: bytes, symbol: str, calls: int) -> list[Counters]:
    """For a model's profiling entry point, which reads the clock before its first step and after each.

    A copy of its code is linked to a clock that reads the counters. If the pool is busy, it gives none.
    """
    if (threads := _threads_of(frame)) is None:
        return []
    marks: list[list[Window]] = []

    @_Clock  # type: ignore[untyped-decorator]
    def clock(*_: object) -> int:
        marks[-1].append((meter.read(), meter.read()))
        return 0

    library = load_object(code, [symbol], imports={"clock_gettime": ctypes.cast(clock, c_void_p).value or 0})
    with Meter(threads) as meter, _calling(frame, _Function(library[symbol])):
        for _ in range(calls):
            marks.append([])
            frame.run()
        steps = []
        for starts, ends in itertools.pairwise(zip(*marks, strict=True)):
            windows = [(start[1], end[0]) for start, end in zip(starts, ends, strict=True)]
            steps.append(_less(meter.between(windows, calls), meter.between(starts, calls)))
        return steps


@contextmanager
def _calling(frame: CallFrame, function: Any) -> Iterator[None]:
    kernel, frame.function = frame.function, function
    try:
        yield
    finally:
        frame.function = kernel


def _less(counters: Counters, overhead: Counters) -> Counters:
    """Take away what reading the counters costs, as two readings with nothing between them show it."""
    counts = {name: max(0.0, count - overhead.get(name, 0.0)) for name, count in counters.items()}
    return Counters(counts, counters.missing)


def _threads_of(frame: CallFrame) -> list[int] | None:
    """The system's numbers for the threads that serve a frame. The process's other threads are not counted.

    Each takes one iteration of a parallel loop, and waits there for the others, so none can take two.
    """
    threads: list[int] = []
    everyone = threading.Barrier(frame.threads)

    def answer(_: object, begin: int, end: int, thread: int) -> None:
        if end - begin == 1:
            with suppress(threading.BrokenBarrierError):
                everyone.wait(_ROLL_CALL_SECONDS)
                threads.append(threading.get_native_id())

    context = frame.context
    _ParallelFor(context.parallel_for)(ctypes.addressof(context), _Task(answer), None, frame.threads)
    return threads if len(threads) == frame.threads else None
