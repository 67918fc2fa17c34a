"""kf.ops.layer_norm was corrected after its release, and what was stored for it still serves it."""

import json
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.ops.corrections import _unshifted_layer_norm, former_hashes
from support.tuning import exported


def test_layer_norm_is_accurate_on_rows_with_a_large_mean_under_any_schedule():
    workload = kf.ops.layer_norm(3, 768)
    noisy = np.random.default_rng(0).uniform(999.9, 1000.1, 768)
    data = np.array([np.full(768, 100.1), np.full(768, 12345.678), noisy], np.float32)
    exact = data[2].astype(np.float64)
    expected = (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5)
    for module in (kf.build(workload), kf.compile(workload), kf.tune(workload, trials=4, threads=1).module):
        output = module(data, np.ones(768, np.float32), np.zeros(768, np.float32))
        np.testing.assert_array_equal(output[:2], 0)
        np.testing.assert_allclose(output[2], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("m", "n", "epsilon"), [(1, 1, 1e-5), (4, 8, 0.0), (4, 8, 8.0), (3, 37, 1e-12)])
def test_every_layer_norm_is_recognised_and_nothing_else(m, n, epsilon, dtype):
    workload = kf.ops.layer_norm(m, n, epsilon=epsilon, dtype=dtype)
    former = _unshifted_layer_norm(workload, epsilon)
    assert former_hashes(kf.Workload.from_json(workload.to_json())) == [former.structural_hash]
    assert former_hashes(former) == former_hashes(kf.ops.rms_norm(m, n, dtype=dtype)) == []


@pytest.mark.parametrize("target", ["native", "nvidia/h100"])
def test_traces_of_the_release_still_serve_it(target):
    workload = kf.ops.layer_norm(24, 768)
    saved = json.loads((Path(__file__).parents[1] / "fixtures" / "layer-norm-traces-0.1.json").read_text())
    data = np.random.default_rng(0).normal(1000, 0.1, (24, 768)).astype(np.float32)
    centred = data - data.mean(1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    for trace in saved[target]:
        schedule = kf.Trace.from_json(json.dumps(trace)).apply(workload)
        module = kf.build(schedule, target, simulate=target != "native")
        output = module(data, np.ones(768, np.float32), np.zeros(768, np.float32))
        np.testing.assert_allclose(output, expected, atol=1e-4)


def test_a_gpu_still_keeps_each_row_in_registers():
    module = kf.compile(kf.ops.layer_norm(4096, 768), "nvidia/h100")
    assert 'cache_read("data"' in str(kf.Trace.from_json(module.kernels[0].trace))


def test_records_of_the_former_definition_are_served_and_resumed_from(tmp_path):
    workload, db = kf.ops.layer_norm(8, 64), kf.Database(tmp_path / "db")

    def space(s):
        s.split(s.loops("mean")[0], 4)

    former = _unshifted_layer_norm(workload, 1e-5)
    trace = kf.tune(former, trials=1, threads=1, space=space, db=db).schedule.trace
    before = exported(db)
    assert (db.best(workload).workload, db.best(workload).trace) == (workload, trace)
    assert kf.Trace.from_json(kf.compile(workload, db=db).kernels[0].trace) == trace
    assert db.best(kf.ops.layer_norm(8, 64, epsilon=1e-3)) is None
    result = kf.tune(workload, trials=1, threads=1, space=space, db=db)
    assert (result.trials, result.workload) == (0, workload) and exported(db)[: len(before)] == before
