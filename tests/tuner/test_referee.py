"""The plain schedule's place in a run, and measurements that other work disturbed."""

import time

import kernelfarm as kf
import pytest
from kernelfarm.cli.summary import describe, task_json, task_lines
from kernelfarm.runtime.module.manifest import Kernel
from kernelfarm.tuner.farm.farm import Farm
from kernelfarm.tuner.records.report import render
from kernelfarm.tuner.run.run import Entry, Run
from kernelfarm.tuner.settings import Settings
from support.tuning import ScriptedBuilder, SimulatedRunner, doubling, exported, numbered, simulate

PLAIN = -1


class BuilderOfPlainToo(ScriptedBuilder):
    def _build(self, job):
        if job.schedule.trace.decisions:
            return super()._build(job)
        return kf.BuildResult(kf.Module(job.target, (Kernel("plain", "f", (), ()),), b"%d" % PLAIN, ""))


def with_plain(seconds, others=lambda number: 1.0 + number):
    return SimulatedRunner(lambda number, _: seconds if number == PLAIN else others(number))


def summary_of(outcome):
    return describe(outcome, "db", task_lines(*outcome.tasks))


def as_the_command_does(runner):
    settings = Settings(trials=3, threads=1, space=numbered(3), builder=BuilderOfPlainToo(), runner=runner)
    with Farm(settings) as farm:
        return Run(farm, [Entry(doubling())], time.monotonic(), with_baseline=True).execute()


@pytest.mark.parametrize("others", [lambda number: 1.0 + number, lambda _: kf.Failure("time_limit")])
def test_a_plain_schedule_that_is_faster_wins_and_is_stored(tmp_path, others):
    db = kf.Database(tmp_path / "db")
    result = simulate(5, builder=BuilderOfPlainToo(), runner=with_plain(0.01, others), db=db)
    assert (result.trials, result.best_seconds, int(result.module.code)) == (5, 0.01, PLAIN)
    assert db.best(doubling()).trace == result.schedule.trace and len(exported(db)) == 6


@pytest.mark.parametrize("plain", [50.0, kf.Failure("time_limit"), kf.Failure("wrong_output")])
def test_a_plain_schedule_that_loses_is_run_once_after_the_trials(tmp_path, plain):
    result = simulate(
        5, builder=BuilderOfPlainToo(), runner=(runner := with_plain(plain)), db=tmp_path / "db"
    )
    assert (result.best_seconds, result.failures, len(exported(tmp_path / "db"))) == (1.0, {}, 5)
    assert runner.measured.index(PLAIN) == 5 and runner.measured.count(PLAIN) == 1


def test_each_workload_is_compared_with_its_plain_schedule_when_time_runs_out():
    runner = with_plain(0.01, lambda number: time.sleep(0.005) or 1.0 + number)
    options = {"space": numbered(400), "builder": BuilderOfPlainToo(), "runner": runner, "threads": 1}
    results = kf.tune_all([doubling(8), doubling(16)], time_limit=2, **options)
    assert [int(result.module.code) for result in results] == [PLAIN, PLAIN]


def test_a_real_schedule_that_recomputes_loses_to_the_plain_one():
    x = kf.placeholder((256,), "float32", "x")
    waves = kf.compute((256,), lambda i: kf.exp(kf.tanh(kf.exp(x[i]))), "waves")
    table = kf.compute((64, 256), lambda i, j: waves[j] + 1, "table")

    def space(s):
        s.compute_at("waves", s.loops("table")[1])

    result = kf.tune(kf.Workload([x], [table]), trials=1, threads=1, space=space)
    assert "compute_at" not in str(result.schedule.trace)


class Noisy:
    """Its first `noisy` jobs have a spread of 930%."""

    def __init__(self, noisy):
        self.noisy, self.jobs = noisy, 0

    def run(self, inputs):
        self.jobs += 1
        samples = (1.0, 1.0, 19.6) if self.jobs <= self.noisy else (0.5, 0.5, 0.5)
        return [kf.RunResult(samples[1], samples=samples) for _ in inputs]


def test_a_disturbed_final_is_repeated_and_flagged_if_that_does_not_help(tmp_path, caplog):
    result = simulate(1, runner=Noisy(2))
    assert (result.best_seconds, result.spread, caplog.text) == (0.5, 0, "")
    result = simulate(1, runner=(runner := Noisy(99)), db=tmp_path / "db")
    assert result.spread == pytest.approx(9.3) and runner.jobs == 4
    assert "disturbed" in caplog.text and "disturbed" in render(tmp_path / "db")


@pytest.mark.parametrize(("stalls", "speed_up"), [(0, 1000), (1, 1000), (9, 4)])
def test_a_speed_up_whose_rival_was_held_up_is_repeated_or_flagged(stalls, speed_up):
    class Stalling(SimulatedRunner):
        def _run(self, job, pace):
            result = super()._run(job, pace)
            is_held_up = int(job.module.code) == PLAIN and self.measured.count(PLAIN) <= stalls
            return kf.RunResult(result.seconds, ratio=4.0) if is_held_up else result

    outcome = as_the_command_does(Stalling(lambda number, _: 1000.0 if number == PLAIN else 1.0 + number))
    [result] = map(task_json, outcome.tasks)
    assert (result["speedup"], result["disturbed"]) == (speed_up, speed_up == 4)
    assert ("disturbed" in summary_of(outcome)) == result["disturbed"]


def test_the_summary_names_the_device_of_each_kind_of_failure():
    failures = {1: kf.Failure("crash", "SIGSEGV"), 2: kf.Failure("time_limit", "too slow " * 99)}
    summary = summary_of(as_the_command_does(with_plain(9.0, lambda number: failures.get(number, 1.0))))
    assert "crash: SIGSEGV (on runner)" in summary and "too slow (on runner)" in summary


@pytest.mark.parametrize("pace", [0.7, 0.9, 1.0, 1.1, 1.3, 1.7])
def test_the_finals_winner_is_the_stored_best_though_others_had_tied_with_it(tmp_path, pace):
    def seconds(number, _):
        in_final = len(runner.measured) > 12
        return pace * (1 + 0.01 * (20 - len(runner.measured))) if in_final else 0.3

    runner = SimulatedRunner(seconds)
    result = simulate(12, runner=runner, db=tmp_path / "db")
    assert kf.Database(tmp_path / "db").best(doubling(), result.target).trace == result.schedule.trace
