"""Candidates, good and bad, on a real device."""

import os
import re

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.devices.worker.worker import MODULES_BEFORE_RETIRING
from kernelfarm.rpc import Case, Cause, Mismatch, Tolerance
from kernelfarm.runtime.module.module import Module
from support.lab import Lab, eventually
from support.lab_kernels import DOUBLING, HANG, ILLEGAL, SEGFAULT, SIZE, X, doubler, spin, store


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.agent = psutil.Process(lab.start_device("cpu").pid)
        yield lab


@pytest.fixture
def device(lab):
    with lab.client.lease("cpu") as device:
        yield device


@pytest.fixture
def bench(device):
    return device.bench([DOUBLING], threads=1)


def test_a_right_candidate_is_timed(bench):
    result = bench.measure(doubler())
    assert result.failure is None
    assert len(result.samples) >= 2
    assert min(result.samples) <= result.seconds <= max(result.samples)


def test_one_wrong_element_is_reported(bench):
    result = bench.measure(doubler(store(-1.0, 37)))
    assert result.seconds is None
    assert result.failure.cause is Cause.WRONG_OUTPUT
    assert result.failure.mismatch == Mismatch("y", (37,), 74.0, -1.0)
    assert "y[37] is -1.0, but should be 74.0" in result.failure.message


@pytest.mark.parametrize("written", [0, SIZE // 2, SIZE - 1])
def test_an_earlier_candidate_does_not_fill_in_for_a_lazy_one(bench, written):
    assert bench.measure(doubler()).failure is None
    failure = bench.measure(doubler(count=written), rival=doubler()).failure
    assert failure.mismatch.index == (written,)
    assert "never written" in failure.message


def test_every_case_is_checked(device):
    right_for_x_only = doubler(store(2.0, 1))
    assert device.bench([DOUBLING]).measure(right_for_x_only, once=True).failure is None
    both = device.bench([DOUBLING, Case([X + 1], [2 * X + 2])])
    assert both.measure(right_for_x_only).failure.mismatch == Mismatch("y", (1,), 4.0, 2.0)


def test_tolerances_reach_the_device(device):
    off_by_half = doubler(store(20.5, 10))
    only_there = np.where(np.arange(SIZE) == 10, np.inf, 0).astype(np.float32)
    for tolerance, passes in [
        (Tolerance(absolute=0.5), True),
        (Tolerance(absolute=0.4), False),
        (Tolerance(relative=0.03), True),
        (Tolerance(relative=0.02), False),
        (Tolerance(absolute=only_there), True),
        (Tolerance(absolute=only_there[::-1]), False),
    ]:
        result = device.bench([Case([X], [2 * X], [tolerance])]).measure(off_by_half, once=True)
        assert (result.failure is None) == passes


def test_a_candidate_that_is_right_only_the_first_time_fails(bench):
    body = """%before = load i1, ptr @called
store i1 true, ptr @called
%first = select i1 %before, float 9.0, float 0.0
store float %first, ptr %y"""
    result = bench.measure(doubler(body, declare="@called = internal global i1 false"))
    assert result.failure.mismatch == Mismatch("y", (0,), 0.0, 9.0)


@pytest.mark.parametrize("damage", [store(5.0, 3, into="x"), store(5.0, SIZE)], ids=["input", "overrun"])
def test_a_stray_write_spoils_no_later_candidate(bench, damage):
    assert bench.measure(doubler(damage)).failure.signal == "SIGSEGV"
    assert bench.measure(doubler()).failure is None


@pytest.mark.parametrize("position", [-1, -900, -20_000, -250_000, 20_000, 250_000])
def test_a_write_outside_the_output_fails(bench, position):
    failure = bench.measure(doubler(store(0.0, position))).failure
    assert (
        failure.signal == "SIGSEGV"
        or f"before the start of y, at flat position {position} " in failure.message
    )
    assert bench.measure(doubler()).failure is None


def test_a_write_into_the_padding_after_an_output_fails(device):
    def doubling(size):
        x = kf.placeholder((size,), name="x")
        return kf.build(kf.Workload([x], [kf.compute((size,), lambda i: x[i] + x[i], name="y")]))

    right, longer = doubling(5), doubling(6)
    overrunning = Module(right.target, right.kernels, longer.code, "")
    bench = device.bench([Case([X[:5]], [2 * X[:5]])], threads=1)
    assert "past the end of y, at flat position 5 " in bench.measure(overrunning).failure.message
    assert bench.measure(right).failure is None


@pytest.mark.parametrize(
    ("misdeed", "cause", "signals"),
    [
        (SEGFAULT, Cause.CRASH, {"SIGSEGV"}),
        (ILLEGAL, Cause.CRASH, {"SIGILL", "SIGTRAP"}),
        (HANG, Cause.TIME_LIMIT, {None}),
    ],
    ids=["segfault", "illegal", "hang"],
)
def test_the_third_of_eight_costs_only_itself(lab, bench, misdeed, cause, signals):
    modules = [doubler(misdeed if number == 2 else spin(number + 1)) for number in range(8)]
    results = [bench.measure(module, rival=modules[0], time_limit=1) for module in modules]
    assert [result.failure is None for result in results] == [number != 2 for number in range(8)]
    assert results[2].failure.cause is cause
    assert results[2].failure.signal in signals
    eventually(lambda: lab.device("cpu").last_error == results[2].failure.message)
    assert lab.device("cpu").state == "leased"


@pytest.mark.parametrize(
    "target",
    [
        "llvm -mtriple=riscv64-linux-gnu",
        "llvm -mtriple=x86_64-apple-darwin",
        # No processor has both AMD's old XOP and AVX-512.
        "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64 -mattr=+xop,+avx512f",
    ],
    ids=["architecture", "abi", "feature"],
)
def test_a_module_for_another_machine_is_refused_before_it_runs(device, bench, target):
    foreign = doubler(target=target)
    failure = bench.measure(foreign).failure
    assert failure.cause is Cause.REFUSED_TARGET
    assert str(foreign.target) in failure.message
    assert str(device.target) in failure.message
    with pytest.raises(kf.TargetError, match=re.escape(str(foreign.target))):
        device.load(foreign)


def test_a_module_that_does_not_fit_the_cases_is_invalid(device):
    for case in Case([X[:8]], [X]), Case([X], [X[:8]]), Case([X, X], [X]):
        assert device.bench([case]).measure(doubler()).failure.cause is Cause.INVALID


def test_a_hopeless_candidate_runs_once_and_a_contender_beside_its_rival(bench):
    hopeless = bench.measure(doubler(spin(100_000_000)), rival=doubler())
    assert len(hopeless.samples) == 1
    assert not hopeless.rival_samples
    better = bench.measure(doubler(), rival=doubler(spin(100_000)))
    assert len(better.samples) == len(better.rival_samples) >= 2
    assert better.ratio < 1


def test_a_race_ranks_its_modules_and_survives_one_that_crashes(bench):
    slow, crashing, fast = bench.race([doubler(spin(50_000)), doubler(SEGFAULT), doubler(spin(100))])
    assert crashing.failure.signal == "SIGSEGV"
    assert fast.seconds < slow.seconds
    assert len(fast.samples) == len(slow.samples) >= 3


def test_flushed_timing_checks_and_times(device):
    bench = device.bench([DOUBLING], flush=True)
    assert bench.measure(doubler(), rival=doubler(spin(10))).seconds > 0
    assert bench.measure(doubler(count=1)).failure.cause is Cause.WRONG_OUTPUT


def test_a_worker_is_replaced_after_many_modules_unless_it_keeps_tensors(lab, device):
    def workers():
        return {child.pid for child in lab.agent.children(recursive=True)}

    kept, base = device.upload(X), doubler()
    for number in range(MODULES_BEFORE_RETIRING):
        device.load(Module(base.target, base.kernels, base.code + bytes(number), ""))
    np.testing.assert_array_equal(kept.download(), X)
    before = workers()
    del kept
    remote = device.load(base)
    np.testing.assert_array_equal(remote(X), 2 * X)
    eventually(lambda: before - workers())


def test_two_hundred_failures_leave_nothing_behind(lab):
    def footprint():
        processes = [lab.agent, *lab.agent.children(recursive=True), psutil.Process(lab.tracker.pid)]
        # The fork server hides its descriptors from everyone but root.
        counted = [processes[0], processes[-1], *(processes[1:2] if os.geteuid() == 0 else [])]
        files = sorted(path for path in lab.folder.rglob("*"))
        try:
            return len(processes), sum(process.num_fds() for process in counted), files
        except psutil.NoSuchProcess:
            return None

    lab.wait_for("cpu", "idle")
    before = eventually(lambda: (now := footprint()) and now[0] == 4 and now == footprint() and now)
    with lab.client.lease("cpu") as device:
        bench = device.bench([DOUBLING])
        for number in range(200):
            module, limit = (doubler(HANG), 0.01) if number % 2 else (doubler(SEGFAULT), 10)
            assert bench.measure(module, time_limit=limit).failure.cause in (Cause.CRASH, Cause.TIME_LIMIT)
    eventually(lambda: footprint() == before)


def test_a_racer_that_goes_wrong_after_some_calls_is_caught(bench):
    tiring = f"""%before = atomicrmw add ptr @calls, i64 1 monotonic
  %tired = icmp ugt i64 %before, 3
  %first = select i1 %tired, float 7.0, float 0.0
  {store("%first", 0)}"""
    sound, tired = bench.race(
        [doubler(), doubler(tiring, declare="@calls = internal global i64 0")], seconds=0.01
    )
    assert sound.failure is None
    assert tired.failure.cause is Cause.WRONG_OUTPUT
