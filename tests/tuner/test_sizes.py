"""kf.tune with run-time sizes."""

import json

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.schedule.internals import ranges_of, trace_at
from kernelfarm.tuner.checking import make_cases
from kernelfarm.tuner.checking.spread import large_sizes, small_sizes
from support.sized_workloads import assert_right_at, dense, matmul, softmax


def test_cases_have_the_usual_sizes_first_and_then_the_edges():
    cases = make_cases(dense())
    assert [case.sizes["rows"] for case in cases] == [16, 16, 1, 0, 37, 70]
    assert all(case.inputs[0].shape == (case.sizes["rows"], 48) for case in cases)
    assert all(case.inputs[1] is cases[0].inputs[1] for case in cases[2:])
    assert [tuple(each.values()) for each in small_sizes(matmul().sizes, matmul().allows)] == [
        *[(1, 1, 1), (0, 5, 7), (3, 0, 7), (3, 5, 0)],
        (37, 41, 43),
    ]


def test_sizes_keep_to_what_a_workload_requires():
    n, m = kf.size("n", most=100, usual=50), kf.size("m", most=200, usual=10)
    x = kf.placeholder((n,))
    workload = kf.Workload([x], [kf.compute((m,), lambda i: x[i] + x[4])])
    listed = [dict(case.sizes) for case in make_cases(workload)]
    assert all(map(workload.allows, listed)) and {"n": 5, "m": 1} in listed and {"n": 100, "m": 100} in listed


def test_capacities_that_cost_too_much_together_are_checked_in_turn_and_what_is_left_is_said():
    workload = softmax()

    def within(most):
        return large_sizes(workload.sizes, workload.allows, lambda at: at["rows"] * at["length"] <= most)

    assert within(2700) == ([{"rows": 9, "length": 300}], None)
    assert (
        within(300)[0] == [{"rows": 9, "length": 1}, {"rows": 1, "length": 300}]
        and "at once" in within(300)[1]
    )
    assert within(200)[0][1] == {"rows": 1, "length": 150} and "length above 150" in within(200)[1]


class Runner:
    """It checks for real. Its times make a tile of three rows the best from 2 to 22 rows."""

    target = "native"

    def __init__(self, wrong_at=None):
        self.timed, self.wrong_at = set(), wrong_at

    def run(self, inputs):
        return [self.run_one(job) for job in inputs]

    def run_one(self, job):
        self.last = job.module
        for case in job.problem.cases:
            spoilt = case.sizes["rows"] == self.wrong_at
            if failure := case.check(job.module(*case.inputs) + np.float32(spoilt)):
                return kf.RunResult(failure=failure)
        self.timed.add(rows := job.problem.cases[0].sizes["rows"])
        height = kf.Trace.from_json(job.module.kernels[0].trace).decisions.get("height", 0)
        return kf.RunResult(1e-3 * (1 + abs(height - {1: 1, 8: 3}.get(rows, 1))))


def heights(s):
    i, _, _ = s.loops("product")
    s.unroll(s.split(i, s.sample_choice([1, 2, 3], name="height"))[1])
    s.annotate("y", "height", s.trace.decisions["height"])


def test_a_range_keeps_the_schedule_that_was_measured_fastest_there_and_so_do_the_records(tmp_path):
    workload, runner, db = dense(1, 20), Runner(), tmp_path / "db"
    result = kf.tune(workload, trials=12, threads=1, runner=runner, space=heights, db=db)
    assert runner.timed == {1, 8, 20} and list(result.seconds_at) == ["rows=8", "rows=20"]
    assert [trace_at(result.schedule, {"rows": rows}).decisions["height"] for rows in (1, 2, 20)] == [1, 3, 3]
    assert result.trials == 6 and result.unchecked is None
    assert kf.Database(db).best(workload).trace == result.schedule.trace
    assert kf.compile(workload, db=db).code == result.module.code
    assert_right_at(result.module, workload)


def test_a_kernel_that_is_wrong_only_at_its_capacity_is_neither_returned_nor_served(tmp_path):
    def plain(s):
        s.annotate("y", "height", s.sample_choice([1], name="height"))

    workload, db = dense(3000, 30_000), tmp_path / "db"
    with pytest.raises(kf.KernelError, match=r"failed its check at rows=30000 on local \(wrong_output"):
        kf.tune(workload, trials=1, threads=1, runner=(runner := Runner(wrong_at=30_000)), space=plain, db=db)
    wrong = trace_at(kf.Trace.from_json(runner.last.kernels[0].trace).apply(workload), {"rows": 30_000})
    served = kf.Database(db).best(workload)
    assert served is None or trace_at(served, {"rows": 30_000}) != wrong


def test_a_device_checks_and_times_at_several_sizes():
    x = np.ones((5, 512), np.float32)
    result = kf.tune(workload := dense(1, 40, 320, 512), trials=12, threads=1, inputs={"x": x})
    assert not result.failures and result.trials == 12 and ranges_of(result.schedule)
    assert list(result.seconds_at) == ["rows=8", "rows=40"] and json.dumps(result.seconds_at)
    assert_right_at(result.module, workload)


def appending_model():
    past, new = kf.size("past", most=40, usual=8), kf.size("new", most=20, usual=1, least=1)
    cache, x = kf.placeholder((past, 32), name="cache"), kf.placeholder((new, 48), name="x")
    weight = kf.placeholder((32, 48))
    longer = kf.nn.concat([cache, kf.nn.dense(x, weight)], axis=0, name="longer")
    weights = {weight: np.random.default_rng(0).standard_normal(weight.shape, np.float32)}
    return kf.Model(
        [cache, x], [longer, kf.nn.mean(longer, axis=0, name="mean")], weights=weights, state={cache: longer}
    )


@pytest.mark.slow
def test_a_model_with_state_is_tuned_and_checked_at_several_sizes(tmp_path):
    result = kf.tune(model := appending_model(), trials=36, threads=1, db=tmp_path / "db")
    assert (result.failures, result.unchecked) == ({}, None)
    assert list(result.seconds_at) == ["past=1, new=1", "past=0, new=5", "past=3, new=5", "past=40, new=20"]
    assert kf.compile(model, db=tmp_path / "db").code == result.module.code


def test_a_model_that_is_wrong_only_with_an_empty_cache_fails_its_check():
    class Spoiling:
        def run(self, inputs):
            return [self.run_one(job) for job in inputs]

        def run_one(self, job):
            for case in job.problem.cases:
                outputs = job.module(*(each.copy() for each in case.inputs), **case.sizes)
                if job.module.kernels[0].plan and case.sizes["past"] == 0:
                    outputs[1][0] += 1
                if failure := case.check(outputs):
                    return kf.RunResult(failure=failure)
            return kf.RunResult(1e-3)

    with pytest.raises(kf.KernelError, match=r"the whole of model failed its check.*mean\[0\]"):
        kf.tune(appending_model(), trials=1, threads=1, runner=Spoiling())
