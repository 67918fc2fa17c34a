import subprocess
import sys

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.reference import evaluate


def trace_of(module):
    return kf.Trace.from_json(module.kernels[0].trace)


def assert_right(module, workload):
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(each.shape, np.float32) for each in workload.inputs]
    np.testing.assert_allclose(module(*inputs), evaluate(workload, inputs)[0], atol=1e-4)


def test_with_no_records_it_builds_the_first_candidate_of_a_tune():
    workload = kf.ops.dense(12, 40, 24, activation="relu")
    module = kf.compile(workload, threads=1)
    assert trace_of(module) == kf.tune(workload, trials=1, threads=1).schedule.trace
    assert trace_of(module) != trace_of(kf.build(workload))
    assert_right(module, workload)


def test_it_takes_the_best_record_and_the_threads_that_it_was_tuned_for(tmp_path):
    workload, db = kf.ops.matmul(16, 32, 8), tmp_path / "my records.db"

    def space(s):
        s.split(s.loops("C")[1], s.sample_choice([4, 8]))

    tuned = kf.tune(workload, trials=2, threads=1, db=db, space=space).schedule.trace
    for given in (db, str(db), kf.Database(db)):
        module = kf.compile(workload, db=given)
        assert (trace_of(module), module.kernels[0].threads) == (tuned, 1)
    assert_right(module, workload)
    # A record serves its own workload, target and threads alone.
    for other in (
        kf.compile(workload, threads=3, db=db),
        kf.compile(workload, "llvm -mtriple=riscv64-linux-gnu", db=db),
        kf.compile(kf.ops.matmul(16, 32, 16), db=db),
    ):
        assert trace_of(other) != tuned


def test_it_compiles_for_a_gpu():
    workload = kf.ops.matmul(16, 32, 8)
    assert ".entry" in kf.compile(workload, "cuda -arch=sm_80").source("ptx")
    assert_right(kf.compile(workload, "cuda -arch=sm_80", simulate=True), workload)


@pytest.mark.parametrize("target", ["native", "cuda -arch=sm_80"])
@pytest.mark.parametrize(("shape", "pairs"), [((6, 10), 60), ((4, 6, 10), 6)])
def test_inlining_stops_before_a_chain_of_views_outgrows_an_index(shape, pairs, target):
    x = y = kf.placeholder(shape)
    data = expected = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for _ in range(pairs):
        y, expected = kf.nn.reshape(kf.nn.transpose(y), shape), expected.T.reshape(shape)
    module = kf.compile(kf.Workload([x], [y]), target, simulate=target != "native")
    np.testing.assert_array_equal(module(data), expected)


def test_it_loads_nothing_of_the_lab():
    script = "import sys, kernelfarm as kf; kf.compile(kf.ops.softmax(8, 8)); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"grpc", "ray", "kernelfarm.devices"} & set(loaded)


def test_bad_arguments_are_named():
    workload = kf.ops.softmax(8, 8)
    with pytest.raises(kf.ArgumentError, match=r"use kf\.build"):
        kf.compile(kf.Schedule(workload))
    with pytest.raises(kf.ArgumentError, match="threads must be"):
        kf.compile(workload, threads=0)
    with pytest.raises(kf.ArgumentError, match=r"kf\.Workload\(inputs, outputs\)"):
        kf.compile(workload.outputs[0])
    with pytest.raises(kf.ArgumentError, match="db must be a path"):
        kf.compile(workload, db=True)
