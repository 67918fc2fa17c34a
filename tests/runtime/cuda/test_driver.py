"""The calls of NVIDIA's driver. support/gpus.py says what stands for the GPU."""

import ctypes
import gc
import importlib
import importlib.resources
import os
import re
import subprocess
import sys
from dataclasses import replace

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.cuda import library
from kernelfarm.runtime.cuda.assembling import unpack
from kernelfarm.runtime.cuda.driver import Turns, open_gpu
from support.gpus import double

SCALARS = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned char": ctypes.c_ubyte,
    "unsigned long long": ctypes.c_ulonglong,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
}


@pytest.fixture(scope="module")
def header():
    text = (importlib.resources.files("nvidia.cuda_runtime") / "include" / "cuda.h").read_text()
    # What follows is the declarations of former versions, for the driver's own build.
    return re.sub(r"/\*.*?\*/", "", text.partition("CUDA API versioning support")[0], flags=re.S)


def spellings(header, name):
    """The ctypes that may stand for a type of the header."""
    name = name.replace("const ", "").strip()
    if name in ("void *", "char *"):
        return {ctypes.c_void_p if name == "void *" else ctypes.c_char_p}
    if name.endswith("*"):
        return {ctypes.c_void_p, *map(ctypes.POINTER, spellings(header, name[:-1]))}
    if name in SCALARS:
        return {SCALARS[name]}
    if re.search(rf"typedef enum \w+\s*\{{[^}}]*\}}\s*{name};", header):
        return {ctypes.c_int}
    meaning = re.search(rf"typedef ([\w *]+?) ?\b{name};", header)[1]
    return {ctypes.c_void_p} if meaning.startswith("struct") else spellings(header, meaning)


@pytest.mark.parametrize("symbol", library.SIGNATURES)
def test_a_signature_is_that_of_nvidia_s_header(symbol, header):
    name = symbol.removesuffix("_v2")
    renamed = re.search(rf"#define {name}\s+(?:__CUDA_API_PT\w+\()?(\w+)", header)
    # CUDA 12.8 added a second version of this one with the same parameters, which older drivers lack.
    assert symbol == (renamed[1] if renamed else name) or symbol == "cuEventElapsedTime"
    # This one is declared under a shorter name, which a macro turns into its symbol.
    name = "cuGraphInstantiate" if re.search(rf"#define cuGraphInstantiate +{name}\b", header) else name
    listed = re.search(rf"CUresult CUDAAPI {name}\s*\(([^)]*)\)", header)[1]
    declared = [] if listed == "void" else [re.sub(r"\w+$", "", each.strip()) for each in listed.split(",")]
    for ours, theirs in zip(library.SIGNATURES[symbol], declared, strict=True):
        assert ours in spellings(header, theirs)


def test_the_constants_are_those_of_nvidia_s_header(header, stand_in):
    groups = [
        ("CUDA_ERROR_", library.Result.__members__),
        ("CUDA_ERROR_", importlib.import_module("libcuda.driver").RESULTS),
        ("CU_DEVICE_ATTRIBUTE_", library.Attribute.__members__),
        ("CU_", library.Constant.__members__),
    ]
    for prefix, constants in groups:
        for name, value in constants.items():
            assert int(re.search(rf"\b{prefix}{name}\s+(?:= |\(\(CUstream\))(\w+)", header)[1], 0) == value


def test_the_driver_has_every_function(gpu):
    assert [name for name in library.SIGNATURES if not hasattr(ctypes.CDLL(library.FILE_NAME), name)] == []


@pytest.mark.parametrize(
    ("machine", "number", "message"),
    [
        ("no-driver", 0, "no driver.*libcuda.*Install NVIDIA's driver"),
        ("no-gpu", 0, "no CUDA-capable device.*nvidia-smi"),
        ("90", 3, "there is no GPU 3: this machine has 1"),
        ("61", 0, "sm_75 or later"),
    ],
)
def test_what_is_missing_is_named(machine, number, message, stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN", machine)
    with pytest.raises(kf.TargetError, match=message):
        open_gpu(number)


def test_a_driver_that_lacks_a_function_is_called_too_old(stand_in):
    del importlib.import_module("libcuda.driver")._FUNCTIONS["cuGraphLaunch"]
    with pytest.raises(kf.TargetError, match="too old to have cuGraphLaunch"):
        open_gpu(0).replay(1)


def doubling(target):
    x = kf.placeholder((8,), name="x")
    return kf.build(kf.Workload([x], [kf.compute((8,), lambda i: x[i] * 2, name="y")]), target)


X = np.arange(8, dtype=np.float32)


@pytest.mark.filterwarnings("error")
def test_a_cubin_for_this_gpu_is_what_gets_loaded(gpu, monkeypatch):
    module, images, load = doubling(open_gpu(0).target), [], open_gpu(0)._load
    monkeypatch.setattr(open_gpu(0), "_load", lambda image: images.append(image) or load(image))
    np.testing.assert_array_equal(module(X), 2 * X)
    assert images == [unpack(module.code)[1]] and images[0].startswith(b"\x7fELF")


def test_a_cubin_that_the_driver_refuses_is_reported(gpu):
    module = doubling(open_gpu(0).target)
    ptx, cubin = unpack(module.code)
    # Bytes 18 and 19 of an ELF file name its machine. 62 is x86-64.
    module.code = ptx + b"\0" + cubin[:18] + (62).to_bytes(2, "little") + cubin[20:]
    with pytest.warns(RuntimeWarning, match=r"refused the module's cubin.*CUDA_ERROR_.*PTX instead"):
        np.testing.assert_array_equal(module(X), 2 * X)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("built", "machine", "form"), [(80, 86, "cubin"), (80, 90, "ptx"), (100, 103, "cubin"), (100, 120, "ptx")]
)
def test_a_cubin_is_offered_only_to_its_own_family(built, machine, form, stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN", str(machine))
    np.testing.assert_array_equal(doubling(f"cuda -arch=sm_{built}")(X), 2 * X)
    assert double().log.count("cuModuleLoadDataEx") == double().log.count(form) == 1


def test_ptx_that_the_driver_refuses_comes_with_its_compiler_s_log(gpu):
    with open_gpu(0).current(), pytest.raises(kf.BuildError, match=r"(?s)refused the module's PTX.*ptxas"):
        open_gpu(0).load(b".version 6.3\n.target sm_999\n.address_size 64\n")


def test_a_missing_function_and_too_much_memory_are_named(gpu):
    module = doubling(open_gpu(0).target)
    (kernel,) = module.kernels
    module.kernels = (replace(kernel, launches=(replace(kernel.launches[0], symbol="absent"),)),)
    with pytest.raises(kf.ArgumentError, match="cannot find the function absent"):
        module(X)
    with open_gpu(0).current(), pytest.raises(MemoryError, match="GPU is out of memory"):
        open_gpu(0).allocate(1 << 50)


FORKING = """
import os, sys
import kernelfarm as kf, numpy as np
from kernelfarm.runtime.cuda import driver

called, unused = (kf.build(kf.ops.matmul(2, 2, 2), "cuda -arch=sm_75") for _ in range(2))
ones = np.ones((2, 2), np.float32)

def report(module):
    try:
        print(module(ones, ones).sum(), flush=True)
    except kf.Error as error:
        print(error, flush=True)

if not os.fork():
    sys.exit(report(called))
assert os.wait()[1] == 0
report(called)
if not os.fork():
    report(called)
    report(unused)
    driver._open_gpu.cache_clear()  # As if only another library had used the GPU.
    report(unused)
    del called
    sys.exit()
assert os.wait()[1] == 0
report(called)
"""


def test_a_fork_after_using_the_gpu_gets_the_true_cause_and_exits_cleanly(gpu):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | gpu)
    assert (done.returncode, done.stderr) == (0, "")
    before, parent, *after, parent_again = done.stdout.splitlines()
    assert before == parent == parent_again == "8.0"
    assert len(after) == 3 and all(re.search("forked from one that.*'spawn'", each) for each in after)


def read(card, memory, size=4):
    card.download(memoryview(space := bytearray(size)), int(memory))
    return list(space)


def test_a_graph_runs_its_work_at_each_replay_and_not_before(gpu):
    card = open_gpu(0)
    with card.current():
        source, copy, garbage = card.allocate(4), card.allocate(4), [card.allocate(4)]
        card.fill(int(copy), 0, 4)

        def work():
            assert card.is_capturing()
            garbage.clear()  # Freeing waits for the GPU, which would spoil the capture.
            card.copy(int(copy), int(source), 4)

        graph = card.capture(work)
        assert read(card, copy) == [0] * 4 and not card.is_capturing()
        for byte in (1, 2):
            card.fill(int(source), byte, 4)
            card.replay(graph)
            assert read(card, copy) == [byte] * 4
        with pytest.raises(ZeroDivisionError):
            card.capture(lambda: 1 / 0)
        assert read(card, copy) == [2] * 4


def test_turns_on_different_streams_keep_their_order(gpu):
    card, size = open_gpu(0), 1 << 20
    with card.current():
        memory, streams, turns = card.allocate(size), [card.new_stream(), card.new_stream(), 0], Turns(card)
    for byte, stream in enumerate(streams * 2, 1):
        with turns.take(int(stream)):
            assert byte == 1 or read(card, int(memory) + size - 4) == [byte - 1] * 4
            card.fill(int(memory), byte, size)


def test_memory_and_code_outlive_the_work_that_is_queued_on_them(stand_in):
    module = doubling("cuda -arch=sm_90")
    module(X)
    with open_gpu(0).current():
        module._loaded._residence.invocation.run()
        del module
        gc.collect()
        open_gpu(0).wait()
    assert not double().memory.valid.any()
    assert {kind for kind, _ in double().objects.values()} == {"function"}


@pytest.mark.slow
def test_where_there_is_a_gpu_a_skip_is_a_failure(stand_in):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", f"{__file__}::test_the_driver_has_every_function"]
    environment = os.environ | stand_in | {"CUDA_STAND_IN": "no-gpu", "KERNELFARM_REQUIRE_GPU": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and "its tests must run. Skipped: no GPU: cannot open GPU 0" in done.stdout
