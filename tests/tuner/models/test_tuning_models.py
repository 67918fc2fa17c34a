"""kf.tune of a model. A runner in this process checks for real, and makes up the times."""

import asyncio
import html
import io
import json
import sqlite3

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import rpc
from kernelfarm.tuner.models import kernels, run
from kernelfarm.tuner.records.records import StoredTask
from kernelfarm.tuner.records.report import render

NODE = "<b>big</b>"
WEIGHTS = [
    np.random.default_rng(seed).normal(0, 0.2, shape).astype(np.float32)
    for seed, shape in enumerate([(64, 64), (64, 64), (48, 64), (2, 48)])
]
X = np.random.default_rng(9).normal(size=(24, 64)).astype(np.float32)


def network():
    """Three distinct kernels: a large one that is used twice, a middling one and a tiny one."""
    x = y = kf.placeholder(X.shape, name="x")
    weights = {kf.placeholder(each.shape, name=f"w{number}"): each for number, each in enumerate(WEIGHTS)}
    for weight, name in zip(weights, [NODE, "again", "middle", "tiny"], strict=True):
        y = kf.nn.dense(y, weight, name=name)
    return kf.Model([x], [y], weights=weights, name="net")


class Runner:
    """Each kernel is faster than the last. A whole model other than the first takes `tuned_seconds`."""

    target = "native"

    def __init__(self, tuned_seconds=1e-3):
        self.tuned_seconds, self.untuned = tuned_seconds, None
        self.seconds, self.weights = {}, []

    def run(self, inputs):
        return [self.run_one(job) for job in inputs]

    def run_one(self, job):
        for case in job.problem.cases:
            if failure := case.check(job.module(*case.inputs)):
                return kf.RunResult(failure=failure)
        if job.module.kernels[0].name == "net":
            self.untuned = self.untuned or job.module.code
            return kf.RunResult(2e-3 if job.module.code == self.untuned else self.tuned_seconds)
        self.weights += job.problem.cases[0].inputs
        return kf.RunResult(self.seconds.setdefault(job.module.code, 1e-3 * 0.95 ** len(self.seconds)))


def assert_right(module):
    expected = X @ WEIGHTS[0].T @ WEIGHTS[1].T @ WEIGHTS[2].T @ WEIGHTS[3].T
    np.testing.assert_allclose(module(X), expected, atol=1e-3)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    db, runner = tmp_path_factory.mktemp("records") / "db", Runner()
    return kf.tune(network(), trials=12, threads=1, runner=runner, db=db, inputs=[X]), runner, db


def test_trials_go_where_the_time_is_with_the_real_weights(tuned):
    result, runner, _ = tuned
    big, middle, tiny = result.kernels
    assert big.trials > middle.trials >= tiny.trials == 0 and result.trials == 12
    assert result.unmeasured == 1 + (middle.trials == 0)
    assert (result.best_seconds, result.untuned_seconds, result.failures) == (1e-3, 2e-3, {})
    assert any(np.array_equal(np.sort(each, None), np.sort(WEIGHTS[0], None)) for each in runner.weights)
    assert isinstance(tiny, kf.TuneResult) and tiny.best_seconds > 0
    assert_right(result.module)


def test_compiling_from_the_records_gives_the_tuned_model(tuned):
    result, runner, db = tuned
    assert kf.compile(network(), db=db).code == result.module.code != runner.untuned


def test_the_report_opens_with_the_model_and_names_stay_text(tuned, tmp_path, caplog):
    page = render(tuned[2])
    assert page.index("Whole model") < page.index('id="task-')
    assert html.escape(NODE) in page and NODE not in page
    assert page.count("<rect") == 4 and "2.00x" in page and "none passed" not in page
    damaged = tmp_path / "db"
    damaged.write_bytes(tuned[2].read_bytes())
    with sqlite3.connect(damaged) as connection:
        connection.execute(
            "UPDATE documents SET content = json_set(content, '$.steps[0].live_bytes', 'many')"
        )
    connection.close()
    assert "Whole model" not in render(damaged) and "is damaged" in caplog.text


def test_a_tuned_model_that_is_slower_is_neither_returned_nor_compiled(tmp_path):
    runner = Runner(tuned_seconds=3e-3)
    result = kf.tune(network(), trials=4, threads=1, runner=runner, db=tmp_path / "db")
    assert result.best_seconds == result.untuned_seconds == 2e-3
    assert result.module.code == runner.untuned == kf.compile(network(), db=tmp_path / "db").code


def test_a_fault_between_the_kernels_fails_the_whole_models_check(monkeypatch):
    link = run.link_model

    def link_with_swapped_weights(partition, *arguments, **options):
        first, second = (
            next(each for each in call.inputs if each in partition.weights) for call in partition.calls[:2]
        )
        partition.weights.update({first: partition.weights[second], second: partition.weights[first]})
        return link(partition, *arguments, **options)

    monkeypatch.setattr(run, "link_model", link_with_swapped_weights)
    with pytest.raises(kf.KernelError, match=r"the whole of net failed its check on local \(wrong_output"):
        kf.tune(network(), trials=1, threads=1, runner=Runner())


def test_the_cases_of_idle_kernels_are_dropped_when_the_shelf_is_full(monkeypatch):
    partition, forgotten = network()._partition, []
    shelf = kernels.CaseShelf(asyncio.to_thread, forgotten.append)
    busy, idle, last = (
        kernels.KernelTask(
            StoredTask(1, each, None, 1, "warm"),
            "key",
            1,
            None,
            shelf=shelf,
            given={},
            flush=False,
            untuned_seconds=1,
        )
        for each in partition.workloads
    )

    async def visit():
        busy.in_flight, first, second = 1, await busy.problem, await idle.problem
        assert await idle.problem is second
        monkeypatch.setattr(kernels, "_SHELF_BYTES", 0)
        await last.problem
        assert forgotten == [second] and idle.expected_gain < last.expected_gain
        assert await busy.problem is first and await idle.problem is not second

    asyncio.run(visit())


def test_a_model_is_tuned_by_itself_and_on_inputs_that_fit():
    with pytest.raises(kf.ArgumentError, match="tuned by itself"):
        kf.tune_all([network(), kf.ops.softmax(4, 4)])
    with pytest.raises(kf.ArgumentError, match="net has no input 'y'"):
        kf.tune(network(), inputs={"y": X}, runner=Runner())


def test_kernels_are_timed_with_cold_weights_once_the_model_outgrows_the_cache(tmp_path, monkeypatch):
    rows = kf.Target.parse("native").l2_bytes // 1024 + 16
    x, ids = kf.placeholder((2, 256), name="x"), kf.placeholder((2,), "int32", name="ids")
    weight, table = kf.placeholder((rows, 256)), kf.placeholder((4 * rows, 256))
    y = kf.nn.dense(kf.compute(x.shape, lambda i, j: x[i, j] + table[ids[i], j]), weight)
    weights = {each: np.random.default_rng(0).random(each.shape, np.float32) for each in (weight, table)}
    model, asked, bench = kf.Model([x, ids], [y], weights=weights), [], rpc.Device.bench
    monkeypatch.setattr(
        rpc.Device, "bench", lambda *given, **named: asked.append(named) or bench(*given, **named)
    )
    result = kf.tune(model, trials=2, threads=1, db=tmp_path / "db")
    assert {each["streamed_bytes"] for each in asked} == {weights[weight].nbytes}
    assert (result.mode, result.kernels[-1].mode, result.failures) == ("warm", "streamed", {})
    assert kf.Database(tmp_path / "db").best(result.kernels[-1].workload) is not None

    # A schedule that was stored for the kernel by itself is then tried with cold weights too.
    kernel = kf.Workload.from_text(result.kernels[-1].workload.to_text())
    kf.tune(kernel, space=lambda s: s.annotate("output", "by_hand"), trials=1, threads=1, db=tmp_path / "db")
    kf.tune(model, trials=4, threads=1, db=tmp_path / "db")
    kf.Database(tmp_path / "db").export(exported := io.StringIO())
    by_hand = [json.loads(line) for line in exported.getvalue().splitlines() if "by_hand" in line]
    assert {each["mode"] for each in by_hand} == {"warm", "streamed"}
