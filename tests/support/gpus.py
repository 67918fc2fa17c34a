"""Tests that take `gpu` run twice: on the stand-in for the driver and, marked `gpu`, on a real card."""

import ctypes
import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

STAND_IN = Path(__file__).parents[1] / "runtime" / "cuda" / "stand_in"


@functools.cache
def why_there_is_no_gpu():
    """Asked in another process, so that this one loads no driver."""
    program = "from kernelfarm.runtime.cuda.driver import Gpu; Gpu(0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    return done.returncode and done.stderr.splitlines()[-1].partition(": ")[2]


def is_gpu_expected():
    """A card that the driver cannot open counts too: that is a fault to report, and no reason to skip."""
    has_card = any(Path("/dev").glob("nvidia[0-9]*"))
    return bool(os.environ.get("KERNELFARM_REQUIRE_GPU")) or has_card or not why_there_is_no_gpu()


def double():
    """The state of the test double that this test uses: its `log`, its `memory` and so on."""
    return importlib.import_module("libcuda.driver").state


@pytest.fixture
def stand_in(monkeypatch):
    """Makes this process, and those that it starts, use a new test double. Its value is their environment."""
    from kernelfarm.runtime.cuda import driver, library

    def forget():
        driver._open_gpu.cache_clear()
        library.load_library.cache_clear()
        sys.modules.pop("libcuda.driver", None)

    forget()
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=":")
    monkeypatch.setattr(ctypes, "CDLL", importlib.import_module("libcuda").loader())
    yield {"PYTHONPATH": str(STAND_IN)}
    forget()


@pytest.fixture
def real_gpu():
    if reason := why_there_is_no_gpu():
        pytest.skip(f"no GPU: {reason}")
    return {}


@pytest.fixture(params=["stand_in", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def stand_in_cuda(stand_in, monkeypatch):
    return importlib.import_module("support.gpu_tensors").on_stand_in(monkeypatch)


@pytest.fixture
def real_cuda(real_gpu):
    return importlib.import_module("support.gpu_tensors").on_real_gpu()


@pytest.fixture(params=["stand_in_cuda", pytest.param("real_cuda", marks=pytest.mark.gpu)])
def cuda(request):
    """PyTorch on the GPU. It has `put(tensor)`, and `new_stream()` for a `with` block."""
    return request.getfixturevalue(request.param)
