"""Builders and runners as Ray actors. .ci/run runs these where only loopback exists."""

import contextlib
import os
import signal
import subprocess
import sys

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.tuner.farm.ray import builders as ray_builders
from kernelfarm.tuner.farm.ray.census import Census
from support.lab import Lab, eventually, is_gone, kernelfarm
from support.ray_cluster import Laptop, RayNodes, actors, kill_tree
from support.tuning import EXAMPLES, SMALL_MATMUL, Tuning, doubling, stored

# Takes every CPU of a cluster, as another user's job would, and holds them until its input ends.
NEIGHBOUR = """
import sys, ray
ray.init(sys.argv[1], log_to_driver=False)
Holder = ray.remote(num_cpus=1)(type("Holder", (), {"ready": lambda self: True}))
holders = [Holder.remote() for _ in range(int(ray.cluster_resources()["CPU"]))]
ray.get([holder.ready.remote() for holder in holders])
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        for name in ("one", "two"):
            lab.start_device(name, key="cpu", wait=False)
        for name in ("one", "two"):
            lab.wait_for(name, "idle")
        yield lab


@pytest.fixture(scope="module")
def cluster():
    with RayNodes() as nodes:
        yield nodes


def tune_on(lab, cluster, *arguments, db="db", address=None, **options):
    where = ("--tracker", lab.address, "--key", "cpu", "--ray", address or cluster.address)
    arguments = (*SMALL_MATMUL, "--threads", 1, *where, *arguments)
    return Tuning(lab.folder / db, *arguments, env=cluster.environment, **options)


def builders(lab, root):
    """The actors that are not runners, which are connected to the tracker."""
    port, found = int(lab.address.rpartition(":")[2]), []
    for actor in actors(root):
        with contextlib.suppress(psutil.Error):
            if not any(link.raddr and link.raddr.port == port for link in actor.net_connections()):
                found.append(actor)
    return found


def test_a_new_workload_is_tuned_on_two_devices_then_built_and_called(lab):
    workload = (f"{EXAMPLES / 'my_ops.py'}:distances", "points=50", "centres=70", "dimensions=33")
    where = ("--tracker", lab.address, "--key", "cpu", "--ray", "local")
    with Tuning(lab.folder / "db", *workload, "--trials", 30, *where) as tuning:
        summary = tuning.finish()
    assert set(summary["devices"]) == {"one", "two"} and summary["failures"] == {}

    lab.tracker.kill()
    built = kernelfarm(
        "build", *workload, "--key", "cpu", "--db", tuning.db, "-o", lab.folder / "distances.kfm"
    )
    assert built.returncode == 0, built.stderr
    x, c = (np.random.default_rng(rows).random((rows, 33), np.float32) for rows in (50, 70))
    expected = ((x[:, None] - c) ** 2).sum(-1)
    np.testing.assert_allclose(kf.load(lab.folder / "distances.kfm")(x, c), expected, rtol=1e-5)


def test_a_run_follows_a_node_that_joins_and_outlasts_its_workers_and_that_node(lab, cluster):
    with tune_on(lab, cluster, "--time", 600) as tuning:
        tuning.wait_for(2)
        node = cluster.add_node()
        eventually(lambda: builders(lab, node), 90)
        tuning.wait_for(4)
        for worker in actors(cluster.root):
            worker.kill()
        eventually(lambda: builders(lab, node), 90)
        tuning.wait_for(4)
        kill_tree(node)
        # More than are ever in flight, so a job that was left on the lost node would not go unnoticed.
        tuning.wait_for(20)
        tuning.process.send_signal(signal.SIGINT)
        summary = tuning.finish(130)
    assert (summary["trials"], summary["failures"]) == (stored(tuning.db), {})
    eventually(lambda: not actors(cluster.root))


def test_a_laptop_shares_a_cluster_that_another_tune_has_filled(lab, cluster):
    node = cluster.second_node()
    with tune_on(lab, cluster, "--time", 600) as first, Laptop(lab.address, cluster.client_address) as laptop:
        first.wait_for(2)
        eventually(lambda: builders(lab, node) and len(builders(lab, cluster.root)) == 2, 90)
        options = {"db": "second", "address": cluster.client_address, **laptop.options}
        with tune_on(lab, cluster, "--trials", 6, **options) as second:
            summary = second.finish()
        assert (summary["trials"], summary["failures"]) == (6, {})
        first.wait_for(2)
        first.process.send_signal(signal.SIGINT)
        assert first.finish(130)["failures"] == {}
    eventually(lambda: not actors(cluster.root))


def test_a_laptop_that_names_the_heads_own_port_is_told_what_to_use(lab, cluster):
    with Laptop(lab.address, cluster.address) as laptop, tune_on(lab, cluster, **laptop.options) as tuning:
        _, errors = tuning.process.communicate(timeout=60)
    assert tuning.process.returncode and "Traceback" not in errors
    assert "no Ray node runs here" in errors and "ray://127.0.0.1:10001" in errors


def test_a_run_says_that_it_waits_for_a_cpu_and_gives_up_in_time(lab, cluster, monkeypatch, caplog):
    monkeypatch.setattr(ray_builders, "_START_SECONDS", 0.0)
    monkeypatch.setattr(ray_builders, "_HANDOVER_SECONDS", 0.0)
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-c", NEIGHBOUR, cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as neighbour:
        assert "holding\n" in neighbour.stdout
        with pytest.raises(kf.LeaseError, match=r"no builder could be started in .* with 0 free"):
            kf.tune(doubling(), tracker=lab.address, key="cpu", ray=cluster.address, wait=4)
    assert f"waiting up to 4 s for a CPU to build on: the Ray cluster at {cluster.address}" in caplog.text


@pytest.mark.parametrize("cpus", [0, 1, 2, 7, 64])
@pytest.mark.parametrize("tunes", [1, 2, 3, 9])
def test_the_tunes_shares_are_even_and_add_up_to_the_cluster(cpus, tunes):
    shares = [Census(cpus, 0, earlier, tunes - 1 - earlier).share for earlier in range(tunes)]
    assert sum(shares) == cpus and shares == sorted(shares, reverse=True) and shares[0] - shares[-1] <= 1


def test_a_local_ray_stays_on_loopback_and_dies_with_the_tuner(tmp_path):
    with Tuning(tmp_path / "db", *SMALL_MATMUL, "--time", 150, "--ray", "local") as tuning:
        tuning.wait_for(2)
        helpers, addresses = tuning.descendants(), set()
        for helper in helpers:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {
                    end.ip for link in helper.net_connections() for end in (link.laddr, link.raddr) if end
                }
        assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        tuning.process.send_signal(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, helpers)), 60)


def test_the_callers_process_is_left_as_it_was():
    children = set(psutil.Process().children(recursive=True))
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook
    assert kf.tune(kf.ops.matmul(32, 32, 32), trials=2, ray="local").trials == 2
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook) == before
    assert "ray" not in sys.modules
    assert set(psutil.Process().children(recursive=True)) <= children


def test_a_remote_cluster_needs_a_tracker():
    with pytest.raises(kf.ArgumentError, match="Give a tracker"):
        kf.tune(kf.ops.matmul(), ray="127.0.0.1:6379")
