"""Tuning on a tracker's devices, while they and it come and go."""

import contextlib
import signal
import time

import kernelfarm as kf
import pytest
from support.lab import Lab, eventually, kernelfarm
from support.lab_kernels import doubler, spin
from support.tuning import SMALL_MATMUL, ScriptedBuilder, Tuning, doubling, numbered, stored


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


def endless(lab, *options):
    where = ("--tracker", lab.address, "--key", "cpu")
    return Tuning(lab.folder / "db", *SMALL_MATMUL, "--threads", 1, "--time", 150, *where, *options)


def test_a_run_outlasts_its_devices_and_its_tracker(lab):
    first = lab.start_device("first", key="cpu")
    with endless(lab) as tuning:
        tuning.wait_for(2, "first")
        second = lab.start_device("second", key="cpu", wait=False)
        tuning.wait_for(2, "second")
        first.kill()
        tuning.wait_for(4, "second")
        second.kill()
        lab.start_device("first", key="cpu", wait=False)
        tuning.wait_for(2, "first")
        lab.tracker.kill()
        time.sleep(1)
        lab.start_tracker()
        tuning.wait_for(4, "first")
        tuning.process.send_signal(signal.SIGINT)
        summary = tuning.finish(130)
    assert summary["failures"] == {}
    assert summary["trials"] == sum(summary["devices"].values()) == stored(tuning.db)


def test_when_every_device_leaves_the_run_ends_with_what_it_has(lab):
    agent = lab.start_device("only", key="cpu")
    with endless(lab, "--wait", 2) as tuning:
        tuning.wait_for(3)
        agent.kill()
        summary = tuning.finish(1)
    assert "only is offline" in tuning.errors
    assert summary["trials"] == stored(tuning.db) and summary["results"][0]["best_seconds"] > 0
    with pytest.raises(kf.LeaseError, match="time limit passed"):
        kf.tune(doubling(), tracker=lab.address, key="cpu", time_limit=0.5)


def test_a_run_queues_with_its_priority_and_hands_the_device_over(lab):
    lab.start_device("only", key="cpu")
    with lab.client.lease("cpu") as device, endless(lab, "--priority", 4) as tuning:
        assert eventually(lambda: lab.client.status().queue)[0].priority == 4
        device.close()
        tuning.wait_for(2)
        with lab.client.lease("cpu", wait=60):
            assert tuning.process.poll() is None
        tuning.wait_for(2)


def test_each_key_gets_its_own_best_with_the_labs_credentials(tmp_path):
    assert kernelfarm("lab", tmp_path / "lab", "--tracker", "127.0.0.1:9190").returncode == 0
    with Lab(tmp_path, credentials=tmp_path / "lab") as lab:
        for name in ("left", "right"):
            lab.start_device(name, wait=False)
        for name in ("left", "right"):
            lab.wait_for(name, "idle")
        options = {"tracker": lab.address, "keys": ["left", "right"], "trials": 3, "space": numbered(9)}
        options["builder"] = ScriptedBuilder(lambda number: doubler(spin(100 + number)))
        results = kf.tune_all([doubling()], credentials=tmp_path / "lab" / "client.json", **options)
        assert [(each.key, each.devices) for each in results] == [
            ("left", {"left": 3}),
            ("right", {"right": 3}),
        ]
        with pytest.raises(kf.AuthError):
            kf.tune_all([doubling()], credentials=tmp_path / "lab" / "device.json", **options)


def test_a_missing_key_or_tracker_is_named(lab):
    lab.start_device("cpu")
    lab.start_device("gpu")
    with pytest.raises(kf.ArgumentError, match="Known: cpu, gpu"):
        kf.tune(doubling(), tracker=lab.address)
    with pytest.raises(kf.LeaseError, match="cpu"):
        kf.tune(doubling(), tracker=lab.address, key="cpuu")
    with pytest.raises(kf.LeaseError, match=r"no tracker answers at 127\.0\.0\.1:1"):
        kf.tune(doubling(), tracker="127.0.0.1:1", key="cpu")


@pytest.mark.slow
def test_the_lab_sees_a_runs_best_time_and_the_run_hears_from_an_admin(lab):
    lab.start_device("only", key="cpu")
    with endless(lab) as tuning:
        [seen] = eventually(lambda: [each for each in lab.client.status().tunes if each.best_seconds], 90)
        assert (seen.name, seen.key, seen.trials > 0) == ("matmul", "cpu", True)
        lab.client.drain("only")
        lab.client.drain("only", resume=True)
        eventually(lambda: released(lab, "a test of the fan"))
        tuning.wait_for(2)
        with lab.client.lease("cpu"):
            [waiter] = eventually(lambda: lab.client.status().queue)
            lab.client.cancel(waiter.id, reason="the lab closes")
            _, errors = tuning.process.communicate(timeout=60)
    assert tuning.process.returncode == 1
    assert "a test of the fan" in errors
    assert "the lab closes" in errors
    eventually(lambda: not lab.client.status().tunes)


def released(lab, reason):
    with contextlib.suppress(kf.LeaseError):  # The run may be between two leases.
        return lab.client.release("only", reason=reason)
