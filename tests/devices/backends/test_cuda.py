"""Checking and tuning on a GPU of this machine. support/gpus.py says what stands for it."""

import json
import os

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.devices.backends.cuda import CudaBackend
from kernelfarm.devices.backends.cuda_checks import comparison_ir
from kernelfarm.devices.backends.pages import Pages
from kernelfarm.devices.worker.trials import Trials, WrongOutput
from kernelfarm.proto import session_pb2 as wire
from kernelfarm.rpc.compare import Tolerance, compare, poison_for
from kernelfarm.runtime.cuda.assembling import compile_code
from kernelfarm.runtime.cuda.running import bytes_of
from kernelfarm.runtime.dtypes import DType
from support.gpus import double
from support.lab import kernelfarm


def edge_values(dtype):
    if dtype is DType.BOOL:
        return np.array([0, 1, 0, 1], dtype.numpy)
    lowest, highest = dtype.limits
    special = [np.nan, np.inf, -np.inf, -0.0] if dtype.is_float else [lowest + 1, highest - 1]
    return np.array([0, 1, 2, 100, 101, 103, lowest, highest, *special], dtype.numpy)


QUICK = (DType.FLOAT32, DType.BFLOAT16, DType.INT64)


@pytest.mark.parametrize(
    "dtype", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in DType]
)
def test_the_gpu_s_verdict_on_an_element_is_the_host_s(dtype, gpu):
    backend, values = CudaBackend("0"), edge_values(dtype)
    assert compile_code(comparison_ir(dtype), backend.target)[1], "ptxas must accept it too"
    buffer = backend.allocate(values.nbytes)
    tolerances = [Tolerance(absolute=1.0), Tolerance(relative=0.025)]
    tolerances.append(Tolerance(absolute=np.resize([0, np.inf, 2], len(values))))
    generator, verdicts = np.random.default_rng(0), set()
    for tolerance in tolerances:
        check = backend.output_check(buffer, poison_for(values), values, tolerance)
        for place in range(len(values)):
            for other in (place - 1, generator.integers(len(values))):
                actual = values.copy()
                actual[place] = values[other]
                buffer.write(0, bytes_of(actual))
                verdicts.add(verdict := check.passes())
                assert verdict == (compare("y", actual, values, tolerance) is None), (actual, tolerance)
        check.poison()
        assert buffer.read() == bytes_of(poison_for(values))
    assert verdicts == {True, False}


def test_every_element_of_a_long_output_is_compared(gpu):
    backend = CudaBackend("0")
    expected = np.arange(backend.target.cores * 4096 + 77, dtype=np.float32)
    buffer = backend.allocate(expected.nbytes)
    check = backend.output_check(buffer, poison_for(expected), expected, Tolerance())
    for wrong in (None, 0, len(expected) - 1):
        buffer.write(0, bytes_of(expected + (np.arange(len(expected)) == wrong)))
        assert check.passes() == (wrong is None)


def scaling(factor, count):
    x = kf.placeholder((count,), name="x")
    return kf.build(kf.Workload([x], [kf.compute((count,), lambda i: x[i] * factor, name="y")]), "cuda")


def test_an_output_comes_to_the_host_only_if_it_is_wrong(stand_in, monkeypatch):
    monkeypatch.setattr("kernelfarm.devices.backends.cuda._MARGIN_BYTES", 256)
    monkeypatch.setattr("kernelfarm.devices.backends.cuda.GpuBuffer.margin_sizes", (256, 256))
    x = np.arange(1024, dtype=np.float32)
    blobs = [Pages(x.nbytes), Pages(x.nbytes)]
    for blob, content in zip(blobs, (x, 2 * x), strict=True):
        blob.write(0, bytes_of(content))
    problem = wire.Problem(cases=[wire.Case(inputs=[0], outputs=[wire.Expected(blob=1)])])
    right = scaling(2, len(x))
    trials = Trials(CudaBackend("0"), problem, blobs, right.kernels[0])
    double().uploaded = double().downloaded = 0
    trials.measure(right, None, 60, once=True)
    assert double().uploaded + double().downloaded < x.nbytes / 2
    with pytest.raises(WrongOutput) as raised:
        trials.measure(scaling(3, len(x)), None, 60, once=True)
    assert raised.value.failure.message == "y[1] is 3.0, but should be 2.0; 1023 of 1024 elements are wrong"


def test_cuda_alone_is_this_machine_s_gpu(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN", "86")
    target = kf.Target.parse("cuda -max-threads-per-block=512")
    assert (target.cpu, target.cores, target.threads_per_block) == ("sm_86", 2, 512)


def test_a_tune_starts_its_own_gpu_device(gpu, tmp_path):
    workload, db = kf.ops.softmax(4, 40), tmp_path / "gpu.db"
    result = kf.tune(workload, target="cuda", trials=2, db=db)
    assert (result.trials, dict(result.failures), result.module.target.kind) == (2, {}, "cuda")
    module = kf.compile(workload, "cuda", db=db)
    assert module.kernels[0].trace == result.module.kernels[0].trace
    np.testing.assert_allclose(module(np.ones((4, 40), np.float32)), 1 / 40, rtol=1e-6)


@pytest.mark.slow
def test_the_command_starts_its_own_gpu_device(gpu, tmp_path):
    command = "tune matmul m=4 n=4 k=4 --target cuda --trials 1 --json"
    done = kernelfarm(*command.split(), cwd=tmp_path, env=os.environ | gpu)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["results"][0]["target"].startswith("cuda -arch=sm_")


@pytest.mark.parametrize("target", ["cuda", "nvidia/h100"])
def test_a_tune_with_no_gpu_says_so(target, stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN", "no-gpu")
    with pytest.raises(kf.TargetError, match="no CUDA-capable device"):
        kf.tune(kf.ops.matmul(2, 2, 2), target=target)
