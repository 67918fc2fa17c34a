"""Counters, as far as this machine has them. Linux's own two need no hardware, so most tests use those."""

import json
import threading
import time

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime import counters
from kernelfarm.tuner.records.database import reading
from kernelfarm.tuner.records.report.page import render
from support.lab import Lab, kernelfarm
from support.lab_kernels import X, doubler, spin
from support.small_models import X as ROWS
from support.small_models import two_layers

with counters.Meter([threading.get_native_id()]) as meter:
    MISSING = meter.missing


def needs(name):
    return pytest.mark.skipif(name in MISSING, reason=f"{name}: {MISSING.get(name)}")


def sleeper():
    return doubler("call i32 @usleep(i32 500)", declare="declare i32 @usleep(i32)", imports=("usleep",))


def sleeping_threads():
    """A parallel loop of two iterations, each of which sleeps until another thread takes one."""
    declare = """declare i32 @usleep(i32)
        define internal void @nap(ptr %closure, i64 %begin, i64 %end, i64 %thread) {
          call i32 @usleep(i32 10000)
          call i32 @usleep(i32 10000)
          call i32 @usleep(i32 10000)
          call i32 @usleep(i32 10000)
          call i32 @usleep(i32 10000)
          ret void
        }"""
    loop = "%for = load ptr, ptr %context\ncall void %for(ptr %context, ptr @nap, ptr null, i64 2)"
    return doubler(loop, declare=declare, imports=("usleep",))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.start_device("cpu")
        yield lab


@pytest.fixture(params=["here", "on a device"])
def load(request):
    if request.param == "here":
        yield lambda module: module
    else:
        with request.getfixturevalue("lab").client.lease("cpu") as device:
            yield device.load


def test_each_counter_is_either_read_or_explained(load):
    module = load(doubler())
    assert module.time(X, seconds=0).counters is None
    counted = module.time(X, seconds=0, counters=True).counters
    assert counted.missing == MISSING
    assert sorted([*counted, *counted.missing]) == sorted(counters.EVENTS)
    for name, reason in MISSING.items():
        assert reason in repr(counted)
        with pytest.raises(KeyError, match="could not be counted"):
            counted[name]


@needs("context_switches")
@pytest.mark.parametrize("flush", [False, True])
def test_a_kernel_that_sleeps_is_switched_out_once_a_call(load, flush):
    counted = load(sleeper()).time(X, threads=1, seconds=0.02, flush=flush, counters=True).counters
    assert 0.5 < counted["context_switches"] < 2.5


@needs("context_switches")
def test_the_pools_threads_are_counted_and_no_others(load):
    done = threading.Event()

    def doze():
        while not done.is_set():
            time.sleep(0.0005)

    threading.Thread(target=doze).start()
    try:
        module = load(sleeping_threads())
        counts = [module.time(X, threads=2, seconds=0, counters=True).counters for _ in range(2)]
    finally:
        done.set()
    assert any(8 < each["context_switches"] < 40 for each in counts)


@needs("instructions")
def test_instructions_grow_with_the_work(load):
    few, many = (load(doubler(spin(steps))).time(X, seconds=0.02, counters=True) for steps in (10**4, 10**5))
    assert many.counters["instructions"] == pytest.approx(10 * few.counters["instructions"], rel=0.3)


@needs("cpu_seconds")
def test_a_profile_counts_each_step_apart(load):
    x, w = kf.placeholder((512, 512), name="x"), kf.placeholder((512, 512), name="w")
    y = kf.placeholder((4, 4), name="y")
    model = kf.compile(kf.Model([x, w, y], [kf.nn.dense(x, w), kf.nn.relu(y)]), threads=1)
    arrays = [np.ones(each.shape, "float32") for each in (x, w, y)]
    profile = load(model).profile(*arrays, seconds=0.1, counters=True)
    light, heavy = (
        step.counters["cpu_seconds"] for step in sorted(profile.steps, key=lambda step: step.operations)
    )
    assert heavy > 5 * light
    assert heavy == pytest.approx(profile.counters["cpu_seconds"], rel=0.7)
    assert "CPU ms" in repr(profile)


def test_an_input_may_still_be_named_counters(load):
    x = kf.placeholder((4,), name="counters")
    module = load(kf.build(kf.Schedule(kf.Workload([x], [kf.nn.relu(x)]))))
    assert module.time(counters=X[:4], seconds=0).counters is None
    assert module.profile(X[:4], seconds=0, counters=True).steps[0].counters is not None
    with pytest.raises(kf.ArgumentError, match="True or False"):
        load(doubler()).time(X, counters="cycles")


def test_counters_that_took_turns_are_scaled_and_one_that_never_ran_is_missing():
    readings = {"cycles": [(100, 40, 10), (50, 10, 10), (0, 0, 0)], "instructions": [(7, 9, 9), (0, 9, 0)]}
    counted = counters.summarise(readings, {}, calls=2)
    assert (dict(counted), list(counted.missing)) == ({"cycles": 225}, ["instructions"])


@pytest.mark.slow
def test_run_prints_them(tmp_path):
    two_layers().save(tmp_path / "model.kfm")
    np.save(tmp_path / "x.npy", ROWS)
    options = ("--inputs", tmp_path / "x.npy", "--counters", "--profile", "--json")
    result = json.loads(kernelfarm("run", tmp_path / "model.kfm", *options).stdout)
    assert result["counters"]["missing"] == MISSING
    if len(MISSING) < len(counters.EVENTS):
        assert all(step["counters"].keys() == result["counters"].keys() for step in result["profile"])


def test_a_tune_stores_its_finalists_counters_and_the_report_shows_them(lab, tmp_path):
    kf.tune(
        kf.ops.matmul(16, 16, 16), trials=3, threads=1, tracker=lab.address, key="cpu", db=tmp_path / "db"
    )
    with reading(tmp_path / "db") as records:
        stored, best = records.counters(1), next(records.ranked(1))
    assert (next(iter(stored)), stored[best.id].missing) == (best.id, MISSING)
    page = render(tmp_path / "db")
    assert all(
        text in page for text in ["Finalists", *map(counters.label, counters.EVENTS), *MISSING.values()]
    )
