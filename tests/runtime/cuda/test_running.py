"""Real PTX, through the driver, the agent and the tuner. support/gpus.py says what stands for the GPU."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.rpc import Case, Tolerance
from kernelfarm.runtime.cuda.driver import open_gpu
from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.module.manifest import Kernel, Launch, Parameter
from kernelfarm.runtime.module.module import Module
from kernelfarm.tuner.run.task import Leader, Task
from support.element_cases import ElementCase
from support.gpu_schedules import (
    assert_exact,
    exact_inputs,
    first_ranked,
    row_reduction,
    sampled,
    tensor_core_product,
    tiled_matmul,
)
from support.gpus import double
from support.lab import Lab, kernelfarm
from support.operator_cases import CASES
from support.random_gpu_schedules import FAMILIES, is_accepted

OLDEST = "cuda -arch=sm_75"
SCHEDULES = {
    "tails": lambda: tiled_matmul(19, 35, 21, buffers=3),
    "shuffles": lambda: row_reduction(5, 100, 70, rows=2),
    "part of a warp": lambda: row_reduction(3, 20, 7, dtype="float64"),
    "float16": lambda: tensor_core_product(kf.ops.matmul(16, 32, 40, dtype="float16")),
    "bfloat16": lambda: tensor_core_product(kf.ops.dense(19, 18, 32, dtype="bfloat16")),
    "padding": lambda: sampled(kf.ops.conv2d(1, 9, 3, 6, 4), 0, OLDEST),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_ptx_itself_is_right(name, gpu):
    schedule = SCHEDULES[name]()
    assert_exact(kf.build(schedule, open_gpu(0).target), schedule.workload)


def check_element_operations(dtype):
    def run(schedule, inputs):
        for output in schedule.workload.outputs:
            blocks, threads = schedule.split(schedule.loops(output)[0], 1024)
            schedule.bind(blocks, "blockIdx.x")
            schedule.bind(threads, "threadIdx.x")
        return kf.build(schedule, open_gpu(0).target)(*inputs)

    ElementCase(dtype, 2).check(run)


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.INT64])
def test_the_ptx_of_every_element_operation_is_right(dtype, stand_in):
    check_element_operations(dtype)


def test_ptx_for_the_oldest_architecture_runs_on_later_ones(gpu):
    schedule = SCHEDULES["float16"]()
    assert_exact(kf.build(schedule, OLDEST), schedule.workload)


def test_more_than_48_kib_of_shared_memory_is_asked_for(gpu):
    s = kf.Schedule(kf.ops.reduce((2, 13_000)))
    i, k = s.loops("output")
    s.bind(s.split(k, 1024)[1], "threadIdx.x")
    s.compute_at(tile := s.cache_read("data", "output"), i)
    s.cooperate(tile)
    module = kf.build(s, OLDEST)
    assert module.kernels[0].launches[0].shared_bytes > 48 << 10
    assert_exact(module, s.workload)


def prepared_product():
    s = kf.Schedule(kf.ops.dense(2, 3, 4, bias=False))
    s.set_layout(s.cache_read("weight", "output"), [1, 0])
    return s, exact_inputs(s.workload)


def test_constants_are_prepared_on_each_call_unless_bound(gpu):
    schedule, (data, weight) = prepared_product()
    module = kf.build(schedule, OLDEST)
    for each in (weight, -weight):
        np.testing.assert_array_equal(module(data, each), data @ each.T)
    np.testing.assert_array_equal(module.bind(weight=weight)(np.asfortranarray(data)), data @ weight.T)
    assert 0 < module.time(data, weight, seconds=0).median < 0.01


def test_a_module_that_another_thread_called_frees_its_memory(stand_in):
    schedule, inputs = prepared_product()
    module = kf.build(schedule, OLDEST)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(module, *inputs).result()
    memory = double().memory
    assert memory.valid.any()
    del module
    gc.collect()
    assert not memory.valid.any()


def test_timed_calls_are_queued_behind_a_pause_and_leave_out_flushing_and_preparing(stand_in):
    schedule, inputs = prepared_product()
    module = kf.build(schedule, OLDEST)
    warm, cold = module.time(*inputs, seconds=0), module.time(*inputs, seconds=0, flush=True)
    assert warm.median == pytest.approx(cold.median)
    assert double().log[-8:-1] == [
        *("cuMemsetD8Async", "pause", "cuEventRecord", "kernel_dense$1"),
        *("cuEventRecord", "cuEventQuery", "cuEventSynchronize"),
    ]


def test_a_batch_that_was_queued_too_slowly_is_timed_again(stand_in, monkeypatch):
    schedule, inputs = prepared_product()
    module = kf.build(schedule, OLDEST)
    module(*inputs)
    invocation, late = module._loaded._residence.invocation, iter([True, True, False])
    monkeypatch.setattr(open_gpu(0), "has_passed", lambda mark: next(late))
    with open_gpu(0).current():
        invocation.time(1)
    assert double().log.count("pause") == 3


def test_the_agent_does_not_start_without_a_driver(stand_in):
    environment = os.environ | stand_in | {"CUDA_STAND_IN": "no-driver"}
    done = kernelfarm(*["device", "--tracker", "127.0.0.1:1", "--key", "gpu", "--cuda", "0"], env=environment)
    assert (
        done.returncode == 1 and "Install NVIDIA's driver" in done.stderr and "Traceback" not in done.stderr
    )


def handwritten(body):
    """A kernel from %in to %out, each of them one int32."""
    ptx = f"""
.version 6.3
.target sm_75
.address_size 64
.visible .entry k(.param .u64 source, .param .u64 result)
{{
    .reg .u64 %in, %out;
    .reg .u32 %value;
    ld.param.u64 %in, [source];
    ld.param.u64 %out, [result];
    ld.global.u32 %value, [%in];
    {body}
    ret;
}}
"""
    parameter = Parameter("value", (1,), DType.INT32)
    launch = Launch("k", (1, 1, 1), (1, 1, 1), 0, ((0, 0), (1, 0)))
    kernel = Kernel("k", "k", (parameter,), (parameter,), launches=(launch,))
    return Module(kf.Target.parse(OLDEST), (kernel,), ptx.encode(), "")


def test_a_lab_survives_bad_kernels_and_tunes_on_its_gpu(gpu, tmp_path):
    copy = "st.global.u32 [%out], %value;"
    with Lab(tmp_path) as lab:
        lab.start_device("gpu", "--cuda", "0", **gpu)
        with lab.client.lease("gpu") as device:
            assert device.target == open_gpu(0).target
            seven = np.array([7], np.int32)
            bench = device.bench([Case([seven], [seven], [Tolerance()])], threads=None)
            for body, cause in (
                (f"mov.u64 %out, 16; {copy}", "crash"),
                (f"again: {copy} bra again;", "time_limit"),
                ("", "wrong_output"),
                (f"{copy} add.s64 %out, %out, -4; {copy}", "wrong_output"),
                (f"{copy} add.s64 %out, %out, 4096; {copy}", "wrong_output"),
                (f"{copy} st.global.u32 [%in], 8;", None),
            ):
                failure = bench.measure(handwritten(body), time_limit=1, once=True).failure
                assert (failure and failure.cause) == cause, failure
                assert bench.measure(handwritten(copy), once=True).failure is None
            with pytest.raises(kf.TargetError, match="not for a GPU"):
                device.load(kf.build(kf.ops.matmul(2, 2, 2)))
            schedule = tiled_matmul(5, 6, 7)
            a, b = exact_inputs(schedule.workload)
            remote = device.load(kf.build(schedule, device.target))
            np.testing.assert_array_equal(remote(device.upload(a), b), a @ b)

        workload = kf.ops.softmax(4, 40)
        result = kf.tune(workload, trials=4, tracker=lab.address, key="gpu", db=tmp_path / "gpu.db")
    assert (result.trials, dict(result.failures)) == (4, {})
    assert (
        kf.Database(tmp_path / "gpu.db").best(workload, result.module.target.identity).trace
        == result.schedule.trace
    )
    np.testing.assert_allclose(result.module(np.ones((4, 40), np.float32)), 1 / 40, rtol=1e-6)


def test_the_tuner_passes_over_a_candidate_that_ptxas_says_spills():
    s = kf.Schedule(kf.ops.matmul(32, 32 * 96, 8))
    i, j, k = s.loops("C")
    columns, cells = s.split(j, 96)
    s.reorder(k, cells)
    s.bind(i, "threadIdx.y")
    s.bind(columns, "threadIdx.x")
    s.unroll(cells)
    spilling, lean = kf.build(s, OLDEST), kf.build(s.workload, OLDEST)
    task = Task(None, "gpu", 1, None, None)
    assert task.spills_needlessly(spilling) is None
    task = replace(task, leaders=(Leader(0, s, lean, 1.0),))
    assert "64 registers and spills" in task.spills_needlessly(spilling).message
    assert task.spills_needlessly(lean) is None


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
class TestOnlyOnARealGpu:
    """What would take the interpreter too long."""

    def test_every_operator(self):
        target = open_gpu(0).target
        for seed, case in enumerate(CASES):
            case.check(
                lambda workload, inputs, seed=seed: kf.build(sampled(workload, seed, target), target)(*inputs)
            )

    def test_every_element_operation(self):
        for dtype in DType:
            check_element_operations(dtype)

    def test_random_schedules(self):
        for family in FAMILIES:
            assert sum(is_accepted(family, seed, open_gpu(0).target) for seed in range(12)) >= 4

    def test_large_products(self):
        for dtype in ("float32", "float16"):
            workload = kf.ops.matmul(1000, 1032, 520, dtype=dtype)
            assert_exact(kf.build(first_ranked(workload, open_gpu(0).target), open_gpu(0).target), workload)
