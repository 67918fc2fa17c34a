"""Running kernels on PyTorch's threads.

After each of its operators, PyTorch's OpenMP threads spin for milliseconds. A second pool would share the
cores with them, so a kernel that PyTorch calls borrows those threads instead.
"""

import ctypes
from functools import cache
from importlib import resources

import torch

from ..cores import MAX_THREADS
from ..cpu import support
from ..cpu.running import BorrowedThreads
from ..llvm import compile_object, load_object
from ..targets.host import host_target

_SYMBOL = "kf_openmp_parallel_for"


def pytorch_threads() -> int:
    """What `torch.set_num_threads` has set, as the `threads` of a call."""
    return _borrowed(torch.get_num_threads())


@cache
def _borrowed(count: int) -> int:
    count = min(count, MAX_THREADS)
    if count == 1 or (parallel_for := _parallel_for()) is None:
        return count
    threads = BorrowedThreads(count)
    threads.parallel_for = parallel_for
    return threads


@cache
def _parallel_for() -> int | None:
    """None for a build of PyTorch without OpenMP, whose threads sleep when they are idle."""
    # A library's handle also finds the symbols of those that it depends on.
    library, target = ctypes.CDLL(torch._C.__file__), host_target()
    parts = [support.pool_ir(target), resources.files(__package__).joinpath("openmp.ll").read_text()]
    for name in ("GOMP_parallel", "omp_get_thread_num"):
        if not (torch.backends.openmp.is_available() and hasattr(library, name)):
            return None
        address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
        parts.append(f"@{name}.at = internal constant i64 {address}")
    code = compile_object("\n".join(parts), target, imports=support.IMPORTS)
    return load_object(code, [_SYMBOL], permanent=True)[_SYMBOL]
