"""The run itself, on simulated timings."""

import asyncio
import os
import threading
import time
from collections import Counter
from dataclasses import replace

import kernelfarm as kf
import numpy as np
import pytest
from support.tuning import (
    ScriptedBuilder,
    SimulatedRunner,
    doubling,
    exported,
    number_of,
    numbered,
    rows,
    simulate,
)


def test_a_users_own_builder_and_runner_find_a_kernel_that_works(tmp_path, monkeypatch):
    class Builder:
        def build(self, inputs):
            return [kf.BuildResult(kf.build(job.schedule, job.target, threads=job.threads)) for job in inputs]

    class Runner:
        def run(self, inputs):
            return [self.run_one(job) for job in inputs]

        def run_one(self, job):
            for case in job.problem.cases:
                if failure := case.check(job.module(*case.inputs)):
                    return kf.RunResult(failure=failure)
            return kf.RunResult(job.module.time(*job.problem.cases[0].inputs, seconds=0.005).median)

    monkeypatch.chdir(tmp_path)
    cores = os.sched_getaffinity(0)
    result = kf.tune(kf.ops.matmul(24, 40, 16), trials=4, threads=1, builder=Builder(), runner=Runner())
    a, b = np.ones((24, 16), np.float32), np.ones((16, 40), np.float32)
    np.testing.assert_array_equal(result.module(a, b), a @ b)
    assert (result.trials, result.failures, result.devices) == (4, {}, {"runner": 4})
    assert not list(tmp_path.iterdir())
    assert os.sched_getaffinity(0) == cores


def test_drift_misleads_neither_the_choice_nor_the_records(tmp_path):
    # The machine gets three times faster during the run, far more than the candidates differ.
    runner = SimulatedRunner(lambda number, _: 1 + number / 100, pace=lambda jobs: max(1, 3 - jobs / 15))
    result = simulate(40, runner=runner, db=tmp_path / "db")
    assert (number_of(result.schedule), result.best_seconds) == (0, pytest.approx(1))
    seconds = sorted(row["seconds"] for row in exported(tmp_path / "db"))
    assert seconds == pytest.approx([1 + number / 100 for number in range(40)])


@pytest.mark.parametrize(("luck", "most"), [(0.99, 1.02), (0.7, 1.4)])
def test_lucky_ratios_do_not_ratchet_the_times_down(tmp_path, luck, most):
    class Lucky:
        def run(self, inputs):
            return [kf.RunResult(1.0, ratio=luck if job.rival else None) for job in inputs]

    simulate(60, runner=Lucky(), db=tmp_path / "db")
    assert max(row["seconds"] for row in exported(tmp_path / "db")) < most


def test_a_lucky_sample_does_not_survive_the_final(tmp_path):
    def seconds(number, _):
        is_lucky = number == 7 and runner.measured.count(7) == 1 and runner.measured[-1] == 7
        return 0.95 if is_lucky else 1 + number / 100

    runner = SimulatedRunner(seconds)
    result = simulate(12, runner=runner, db=tmp_path / "db")
    assert runner.measured.count(7) == 2
    assert number_of(result.schedule) == number_of(kf.Database(tmp_path / "db").best(doubling())) == 0


@pytest.mark.parametrize("unlucky", [0, 1])
def test_a_sample_taken_at_half_speed_does_not_keep_the_best_out_of_the_final(unlucky):
    def seconds(number, _):
        if number != unlucky:
            return 1.03
        return 2.0 if len(runner.measured) <= 2 else 1.0

    runner = SimulatedRunner(seconds)
    assert number_of(simulate(2, runner=runner).schedule) == unlucky


def test_a_leader_that_fails_in_the_final_is_not_the_best(tmp_path):
    def seconds(number, _):
        return kf.Failure("wrong_output") if number == 0 and runner.measured.count(0) > 1 else 1.0 + number

    runner = SimulatedRunner(seconds)
    result = simulate(5, runner=runner, db=tmp_path / "db")
    assert number_of(result.schedule) == number_of(kf.Database(tmp_path / "db").best(doubling())) == 1
    assert result.failures == {"wrong_output": 1}


def far_apart(number, _):
    """Only the best is near enough to the best to run again in the final."""
    return 1e-3 * (1 + 10 * number)


def test_the_same_object_code_is_measured_once_even_in_a_later_run(tmp_path):
    builder, runner = ScriptedBuilder(lambda number: number % 3), SimulatedRunner(far_apart)
    result = simulate(20, builder=builder, runner=runner, db=tmp_path / "db")
    assert (result.trials, len(set(builder.built))) == (3, 20)
    assert Counter(runner.measured) == {0: 2, 1: 1, 2: 1}  # The best runs again in the final.
    assert simulate(40, builder=builder, db=tmp_path / "db").trials == 0


def test_a_run_resumes_where_the_last_one_stopped(tmp_path):
    first, second = SimulatedRunner(far_apart), SimulatedRunner(far_apart, pace=lambda _: 2.0)
    simulate(40, trials=30, runner=first, db=tmp_path / "db")
    result = simulate(40, runner=second, db=kf.Database(tmp_path / "db"))
    assert result.trials == 10
    assert set(first.measured) & set(second.measured) == {0}
    times = sorted(row["seconds"] for row in exported(tmp_path / "db"))
    assert times == pytest.approx(2 * far_apart(np.arange(40), None))


def test_a_broken_builder_costs_no_stored_record(tmp_path):
    simulate(10, db=tmp_path / "db")
    with pytest.raises(kf.KernelError, match="no compiler"):
        simulate(
            10, builder=ScriptedBuilder(lambda _: kf.Failure("build", "no compiler")), db=tmp_path / "db"
        )
    assert [row["cause"] for row in rows(tmp_path / "db")] == [None] * 10


@pytest.mark.parametrize("cause", ["build", "time_limit", "invalid"])
def test_what_may_have_been_a_machines_fault_is_tried_again_in_the_next_run(tmp_path, cause):
    outage = (
        {"builder": ScriptedBuilder(lambda _: kf.Failure(cause))}
        if cause == "build"
        else {"runner": SimulatedRunner(lambda *_: kf.Failure(cause))}
    )
    with pytest.raises(kf.KernelError):
        simulate(5, db=tmp_path / "db", **outage)
    assert simulate(5, db=tmp_path / "db").trials == 5
    lines = exported(tmp_path / "db")
    assert [(line["history"][0]["failure"]["cause"], line["failure"]) for line in lines] == [
        (cause, None)
    ] * 5


def test_wrong_code_is_not_run_again_until_the_compiler_gives_other_code(tmp_path):
    with pytest.raises(kf.KernelError):
        simulate(5, runner=SimulatedRunner(lambda *_: kf.Failure("wrong_output")), db=tmp_path / "db")
    with pytest.raises(kf.Error, match="failed in an earlier run"):
        simulate(5, db=tmp_path / "db")
    assert simulate(5, builder=ScriptedBuilder(lambda number: number + 100), db=tmp_path / "db").trials == 5


def test_runs_that_share_a_database_search_in_different_orders(tmp_path):
    def order(**options):
        builder = ScriptedBuilder(lambda _: kf.Failure("build"))
        with pytest.raises(kf.KernelError):
            simulate(400, trials=12, builder=builder, **options)
        return set(builder.built[:6])

    assert order(db=tmp_path / "db") != order(db=tmp_path / "db")


def test_a_new_shape_starts_from_the_best_of_a_similar_one(tmp_path):
    runner = SimulatedRunner(lambda number, _: 1.0 + abs(number - 23))
    simulate(40, runner=runner, db=tmp_path / "db")
    assert (
        number_of(simulate(40, trials=3, runner=runner, workload=doubling(128), db=tmp_path / "db").schedule)
        == 23
    )


def test_modes_and_thread_counts_are_never_ranked_together(tmp_path):
    db = kf.Database(tmp_path / "db")
    emulated = SimulatedRunner(lambda number, _: 1e-6 * (1 + abs(number - 4)))
    for best, options in ((1, {}), (2, {"flush": True}), (3, {"threads": 2})):
        simulate(
            6, runner=SimulatedRunner(lambda n, _, best=best: best + abs(n - best) * 1.0), db=db, **options
        )
    emulated.target = replace(kf.Target.parse("native"), emulated=True)
    assert simulate(6, runner=emulated, db=db).mode == "emulated"
    assert number_of(db.best(doubling(), threads=1)) == 1
    assert number_of(db.best(doubling(), flush=True)) == 2
    assert number_of(db.best(doubling())) == 3
    assert number_of(db.best(doubling(), emulated.target)) == 4
    assert db.best(doubling(), "raspberry-pi-5") is None


def test_a_job_that_keeps_losing_its_device_is_given_up(tmp_path):
    runner = SimulatedRunner(lambda number, _: kf.Failure("lost") if number == 2 else 1.0 + number)
    result = simulate(5, runner=runner)
    assert (result.trials, result.failures, runner.measured.count(2)) == (5, {"lost": 1}, 3)


def test_when_every_candidate_fails_the_error_counts_the_causes():
    builder = ScriptedBuilder(lambda number: kf.Failure("build", "too big") if number < 2 else number)
    with pytest.raises(kf.KernelError) as raised:
        simulate(6, builder=builder, runner=SimulatedRunner(lambda *_: kf.Failure("crash", "SIGSEGV")))
    assert "2 build, such as: too big" in str(raised.value)
    assert "4 crash, such as: SIGSEGV" in str(raised.value)


def test_a_time_limit_alone_ends_the_run():
    runner = SimulatedRunner(lambda number, _: time.sleep(0.02) or 1.0 + number)
    assert 0 < simulate(400, trials=None, time_limit=3, runner=runner).trials < 200


@pytest.mark.parametrize("all_cores", [True, False])
def test_building_overlaps_measuring_unless_every_core_is_measured(all_cores):
    if not all_cores and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    building, overlaps = threading.Event(), []

    def build(number):
        building.set()
        time.sleep(0.01)
        building.clear()
        return number

    runner = SimulatedRunner(lambda number, _: overlaps.append(building.wait(0.005)) or 1.0 + number)
    simulate(40, builder=ScriptedBuilder(build), runner=runner, threads=None if all_cores else 1)
    assert any(overlaps) != all_cores


def test_tune_all_spends_its_budget_where_it_saves_most():
    heavy, light, frequent = doubling(64, "heavy"), doubling(8, "light"), doubling(16, "frequent")
    runner = SimulatedRunner(lambda number, name: (1.0 if name == "heavy" else 1e-4) * (1 + number / 500))
    workloads = [heavy, light, frequent]
    options = {"space": numbered(200), "builder": ScriptedBuilder(), "runner": runner, "threads": 1}
    results = kf.tune_all(workloads, weights=[1, 1, 1e4], trials=120, **options)
    assert [result.workload.name for result in results] == ["heavy", "light", "frequent"]
    trials = [result.trials for result in results]
    assert sum(trials) == 120 and 8 <= trials[1] < 16 and min(trials[0], trials[2]) > 30


def test_tune_all_tunes_a_repeated_workload_once():
    options = {"space": numbered(20), "builder": ScriptedBuilder(), "runner": SimulatedRunner()}
    first, second = kf.tune_all([doubling(name="first"), doubling(name="second")], trials=6, **options)
    assert (first.trials, second.schedule.workload.name, second.module.kernels[0].name) == (
        6,
        "second",
        "second",
    )


def test_inputs_count_on_any_use_of_a_repeated_workload_and_must_agree():
    class Watching(SimulatedRunner):
        def run(self, inputs):
            self.seen = inputs[0].problem.cases[0].inputs[0]
            return super().run(inputs)

    twice, runner, sevens = [doubling(8), doubling(8)], Watching(), np.full(8, 7, "float32")
    options = {"space": numbered(20), "builder": ScriptedBuilder(), "runner": runner, "trials": 2}
    kf.tune_all(twice, inputs=[None, [sevens]], **options)
    np.testing.assert_array_equal(runner.seen, sevens)
    with pytest.raises(kf.ArgumentError, match="twice with different arrays for x"):
        kf.tune_all(twice, inputs=[[sevens + 1], [sevens]], **options)


def test_it_can_be_called_inside_an_event_loop_as_in_a_notebook():
    async def cell():
        return simulate(3)

    assert asyncio.run(cell()).trials == 3


@pytest.mark.parametrize("time_limit", [None, 60])
@pytest.mark.parametrize("kind", [ZeroDivisionError, TimeoutError])
@pytest.mark.parametrize(("part", "make"), [("runner", SimulatedRunner), ("builder", ScriptedBuilder)])
def test_an_exception_in_a_users_runner_or_builder_reaches_the_caller(part, make, kind, time_limit):
    def script(number, *_):
        if number == 7:
            raise kind("mine")
        return number + 1

    with pytest.raises(kind, match="mine"):
        simulate(time_limit=time_limit, **{part: make(script)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"time_limit": float("nan")}, "time_limit must be"),
        ({"seed": "x"}, "seed must be"),
        ({"db": 3}, "not a path"),
        ({"db": "/nowhere/at/all.db"}, "cannot use /nowhere/at/all.db"),
        ({"runner": object()}, "must have a run"),
        ({"runner": SimulatedRunner(lambda *_: -1.0)}, "seconds above 0"),
        ({"builder": type("Mute", (), {"build": lambda *_: []})()}, "one for each input"),
        ({"tracker": "127.0.0.1:1"}, "one or the other"),
        ({"workload": doubling(1 << 30)}, "too large to tune"),
        ({"workload": "matmul"}, "expected a Workload"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(kf.ArgumentError, match=message):
        simulate(**options)
