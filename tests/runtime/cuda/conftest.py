"""Tests that take `gpu` run twice: on the stand-in for the driver and, marked `gpu`, on a real card."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
from kernelfarm.runtime.cuda import driver

STAND_IN = Path(__file__).parent / "stand_in"


@functools.cache
def why_there_is_no_gpu():
    """Asked in another process, so that this one loads no driver."""
    program = "from kernelfarm.runtime.cuda.driver import Gpu; Gpu(0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    return done.returncode and done.stderr.splitlines()[-1].partition(": ")[2]


@pytest.fixture
def stand_in(monkeypatch):
    """Makes this process use the test double. Its value is the environment that makes an agent do so."""

    def take_modules():
        driver._open_gpu.cache_clear()
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "pycuda"}

    real = take_modules()
    monkeypatch.syspath_prepend(STAND_IN)
    yield {"PYTHONPATH": str(STAND_IN)}
    take_modules()
    sys.modules.update(real)


@pytest.fixture
def real_gpu():
    if reason := why_there_is_no_gpu():
        pytest.skip(f"no GPU: {reason}")
    return {}


@pytest.fixture(params=["stand_in", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)
