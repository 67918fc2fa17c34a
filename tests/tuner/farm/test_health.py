"""Telling a faulty device from a faulty candidate: on scripted devices, and in a real lab."""

import itertools
from collections import Counter
from types import SimpleNamespace

import kernelfarm as kf
import pytest
from kernelfarm.rpc.client.client import TrackerTooOldError
from kernelfarm.tuner.farm import health
from kernelfarm.tuner.farm.device_pool import DevicePool, Request
from kernelfarm.tuner.farm.runners import UserRunner
from kernelfarm.tuner.jobs import Problem, RunInput
from support.lab import Lab, eventually, kernelfarm
from support.lab_kernels import SEGFAULT, doubler, spin
from support.tuning import ScriptedBuilder, doubling, numbered, rows

CAUSES = ["invalid", "wrong_output", "crash", "time_limit", "refused_target"]
PROBLEM, TARGET = Problem((), 1, False), kf.Target.parse("native")


def healthy(number):
    return None


class Farm:
    """A pool whose devices are functions from a candidate's number to a cause of failure, a time, or None."""

    def __init__(self, wait=30, busy=(), **devices):
        self.aside, self.runs = {}, Counter()
        self._devices, self._busy, self._pool = devices, busy, DevicePool(wait)
        self._pool.follow(self, "key", TARGET, self._add)
        eventually(lambda: self._pool.size == len(devices) - len(busy) and self._pool._held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.close()

    def _receive(self, _):
        raise TrackerTooOldError

    def status(self):
        common = {"key": "key", "state": "idle", "draining": False, "target": TARGET}
        common |= {"holder": None, "last_error": None}
        return SimpleNamespace(devices=[SimpleNamespace(name=name, **common) for name in self._devices])

    def set_aside(self, name, cause):
        self.aside[name] = cause

    def ask(self, *numbers, **options):
        inputs = [RunInput(number, PROBLEM, None, 1.0) for number in numbers]
        return self._pool.submit(Request(inputs.copy, **options)).result(30)

    def causes(self, numbers):
        results = [self.ask(number).results[0] for number in numbers]
        return [result.failure and result.failure.cause for result in results]

    def _add(self, device):
        def measure(job):
            self.runs[device.name] += 1
            outcome = self._devices[device.name](job.module)
            if isinstance(outcome, str):
                return kf.RunResult(failure=kf.Failure(outcome, "it broke"))
            return kf.RunResult(outcome or 1e-3)

        if device.name not in self._busy:
            runner = SimpleNamespace(run=lambda inputs: [measure(job) for job in inputs])
            self._pool.add(device.name, UserRunner(runner))


@pytest.mark.parametrize("cause", [*CAUSES, "lost"])
@pytest.mark.parametrize("share", [1, 3], ids=["always", "some"])
def test_a_device_that_fails_what_another_passes_is_set_aside(cause, share):
    def sick(number):
        return cause if cause == "lost" or number % share == 0 else None

    with Farm(well=healthy, sick=sick) as farm:
        numbers = itertools.count()
        eventually(lambda: any(farm.causes(itertools.islice(numbers, 7))) or farm.aside)
        assert list(farm.aside) == ["sick"] and f"{cause}: it broke" in farm.aside["sick"]
        assert {farm.ask(next(numbers)).device for _ in range(10)} == {"well"}


def test_one_healthy_device_overrules_four_sick_ones():
    with Farm(**{f"sick{index}": lambda _: "crash" for index in range(4)}, well=healthy) as farm:
        assert not any(farm.causes(range(30)))
        assert farm.aside and "well" not in farm.aside


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("devices", [1, 2, 6])
def test_a_candidate_that_fails_everywhere_is_at_fault(cause, devices):
    with Farm(**dict.fromkeys("abcdef"[:devices], lambda number: None if number % 2 else cause)) as farm:
        assert farm.causes(range(8)) == [cause, None] * 4
        farm.runs.clear()
        assert farm.causes([8]) == [cause]
        assert len(farm.runs) == min(devices, 3) and not farm.aside


def test_a_candidate_that_is_wrong_only_at_times_does_not_pass_on_a_second_try():
    outcomes = itertools.cycle(["wrong_output", None, None])
    with Farm(**dict.fromkeys("abc", lambda _: next(outcomes))) as farm:
        assert farm.causes([0]) == ["wrong_output"] and not farm.aside


def test_a_time_limit_that_is_narrowly_passed_or_expected_blames_no_device():
    outcomes = iter(["time_limit", 0.9, "time_limit"])
    with Farm(**dict.fromkeys("ab", lambda _: next(outcomes))) as farm:
        assert farm.ask(0).results[0].seconds == 0.9
        assert farm.ask(1, may_time_out=True).results[0].failure.cause == "time_limit"
        assert not farm.aside


def test_a_race_that_a_sick_device_fails_is_held_on_another():
    with Farm(
        well=lambda number: "crash" if number == 0 else None,
        sick=lambda number: "crash" if number < 2 else None,
    ) as farm:
        while not farm.aside:
            answer = farm.ask(0, 1, 2, race_seconds=0.1)
            failed = [bool(result.failure) for result in answer.results]
            assert failed == [True, False, False]
        assert list(farm.aside) == ["sick"]


def test_a_failure_does_not_wait_for_ever_for_a_device_that_someone_else_holds(monkeypatch):
    monkeypatch.setattr(health, "_LONG_PATIENCE_SECONDS", 0.1)
    with Farm(busy=["theirs"], ours=lambda _: "crash", theirs=healthy) as farm:
        assert farm.causes([0]) == ["crash"] and not farm.aside


def test_a_lone_device_that_fails_what_it_passed_is_suspected(caplog):
    outcomes = itertools.chain([None, None], itertools.repeat("wrong_output"))
    with Farm(wait=0.4, only=lambda _: next(outcomes)) as farm:
        assert farm.causes(range(2)) == [None, None]
        with pytest.raises(
            kf.LeaseError, match="only is set aside, because it fails code that passed before"
        ):
            farm.ask(2)
    assert "device only is set aside" in caplog.text


def test_a_device_that_recovers_returns_to_service(monkeypatch, caplog):
    monkeypatch.setattr(health, "_FIRST_PAUSE_SECONDS", 0.01)
    outcomes = itertools.chain([None], ["crash"] * 4, itertools.repeat(None))
    with Farm(only=lambda _: next(outcomes)) as farm:
        assert farm.causes(range(3)) == [None] * 3
        assert farm.aside == {"only": None} and "device only is back in service" in caplog.text


def test_a_device_whose_cache_is_too_small_is_set_aside_and_one_that_meets_a_crash_is_not(tmp_path):
    with Lab(tmp_path) as lab:
        lab.start_device("small", "--cache", 2, key="cpu", wait=False)
        lab.start_device("well", key="cpu")
        lab.wait_for("small", "idle")
        where = {"tracker": lab.address, "key": "cpu", "threads": 1}

        builder = ScriptedBuilder(lambda number: doubler(SEGFAULT if number == 2 else spin(100 + number)))
        result = kf.tune(doubling(), trials=4, space=numbered(4), builder=builder, **where)
        assert result.failures == {"crash": 1}
        assert not any(device.set_aside for device in lab.client.status().devices)

        result = kf.tune(kf.ops.matmul(16, 768, 768), trials=12, db=tmp_path / "db", **where)
        assert (result.trials, result.failures, result.devices) == (12, {}, {"well": 12})
        assert len(rows(tmp_path / "db")) == 12
        lines = kernelfarm("status", "--tracker", lab.address).stdout.splitlines()
        [line] = [line for line in lines if "(set aside)" in line]
        assert line.startswith("small") and "a larger --cache" in line

        with lab.client.lease("cpu") as first, lab.client.lease("cpu") as second:
            assert (first.name, second.name) == ("well", "small")
