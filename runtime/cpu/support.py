"""The native code that kernels run on: the thread pool, the timing loop and the call from Python."""

from importlib import resources

from ..targets.target import Target

# What that code needs of the C library.
IMPORTS = (
    "clock_gettime",
    "getpid",
    "pthread_cond_init",
    "pthread_cond_signal",
    "pthread_cond_wait",
    "pthread_create",
    "pthread_mutex_init",
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "sched_yield",
)
# What a model's loop over its steps needs of it.
STEPS_IMPORTS = ("clock_gettime",)
# What the call from Python needs of the interpreter.
PYTHON_IMPORTS = (
    "PyBool_FromLong",
    "PyCFunction_NewEx",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyObject_RichCompareBool",
    "PyTuple_GetItem",
    "PyTuple_Size",
)

# CLOCK_MONOTONIC on Linux. On macOS that one counts whole microseconds, so CLOCK_UPTIME_RAW.
_STEADY_CLOCK = {"linux": 1, "macos": 8}


def native_source(name: str) -> str:
    """The text of a file in native/."""
    return resources.files(__package__).joinpath("native", name).read_text()


def pool_ir(target: Target) -> str:
    """Defines kf_parallel_for."""
    return _with_clock(target, f"{target.architecture}.ll", "pool.ll")


def steps_ir(target: Target) -> str:
    """Defines run_steps, for the module that it is pasted into."""
    return _with_clock(target, "steps.ll")


def pool_and_timer_ir(target: Target) -> str:
    """Defines kf_parallel_for, kf_time and kf_time_flushed."""
    files = ("sweep.ll", "timer.ll") if sweep_bytes(target) else ("timer.ll",)
    return pool_ir(target) + "\n".join(map(native_source, files))


def python_call_ir() -> str:
    """Defines kf_make_call, for this interpreter."""
    return f"@object_bytes = internal constant i64 {object.__basicsize__}\n" + native_source("call.ll")


def sweep_bytes(target: Target) -> int:
    """The size of a buffer whose reading evicts all caches; 0 on x86, which flushes line by line instead."""
    if target.architecture == "x86_64":
        return 0
    return 2 * (target.l3_bytes + target.cores * min(target.l2_bytes, 2 << 20))


def _with_clock(target: Target, *files: str) -> str:
    clock = f"@steady_clock = internal constant i32 {_STEADY_CLOCK[target.system]}\n"
    return clock + "\n".join(map(native_source, ("clock.ll", *files)))
