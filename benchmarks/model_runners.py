"""The contenders of models.py, each in a process of its own.

Its memory is then its own, and so is the processor time that shows when its threads have stopped spinning.
Every contender knows the sizes of the inputs when it loads the model, and takes and returns NumPy arrays.
"""

import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from interleaving import wait_for_idle_threads

Inputs = dict[str, np.ndarray]
Loader = Callable[[], Callable[[], object]]


def kernelfarm(path: str, inputs: Inputs, threads: int) -> Loader:
    import kernelfarm as kf
    from kernelfarm.runtime.cpu import running  # noqa: F401 (no contender's imports are timed)

    def load() -> Callable[[], object]:
        module = kf.load(path)
        return lambda: module(*inputs.values())

    return load


def onnxruntime(
    path: str,
    inputs: Inputs,
    threads: int,
    *,
    sizes: dict[str, int],
    optimised: bool = True,
    exact: bool = False,
) -> Loader:
    import onnxruntime as ort

    options, levels = ort.SessionOptions(), ort.GraphOptimizationLevel
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))

    def load() -> Callable[[], object]:
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)

    return load


def openvino(path: str, inputs: Inputs, threads: int, *, group: int = 0) -> Loader:
    """With a `group`, it may round each so many activations to 8 bits."""
    import openvino as ov

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    # Left alone it may compute in bfloat16, and quantise activations and a decoder's cache on the fly.
    options |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    options |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": group}

    def load() -> Callable[[], object]:
        core = ov.Core()
        model = core.read_model(path)
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
        request = core.compile_model(model, "CPU", options).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return load


class Runner:
    """`load_seconds` ends with the first call's result, less a usual call. `megabytes` is resident memory."""

    def __init__(self, contender: Callable[..., Loader], path: Path, inputs: Inputs, threads: int) -> None:
        # multiprocessing would import the benchmark's script there, and charge each peer for our compiler.
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, __file__, str(theirs.fileno())]
        self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        theirs.close()
        self._pipe.send((contender, str(path), inputs, threads))
        self.outputs, self.load_seconds, self.megabytes = self._pipe.recv()

    def turn(self, seconds: float) -> float:
        """The median time of its calls over about this long."""
        self._pipe.send(seconds)
        return self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _serve(
    pipe: Connection, contender: Callable[..., Loader], path: str, inputs: Inputs, threads: int
) -> None:
    load, started = contender(path, inputs, threads), time.perf_counter()
    call = load()
    outputs = call()
    loaded = time.perf_counter() - started
    outputs = [np.array(each) for each in (outputs if isinstance(outputs, list | tuple) else [outputs])]
    usual = _timed(call)
    resident = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
    if threads == 1:
        # A virtual machine's cores differ in speed, with what their neighbours do, so all take the same one.
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {max(os.sched_getaffinity(os.getppid()))})
    wait_for_idle_threads()
    pipe.send((outputs, loaded - usual, resident))
    while seconds := pipe.recv():
        call()  # This refills the caches and wakes the threads.
        times: list[float] = []
        while not times or sum(times) < seconds:
            times.append(_timed(call))
        wait_for_idle_threads()
        pipe.send(statistics.median(times))


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    _serve(parent, *parent.recv())
