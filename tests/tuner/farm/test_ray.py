"""Builders and runners as Ray actors. .ci/run runs these where only loopback exists."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.tuner.farm.child import private_folder
from kernelfarm.tuner.farm.ray.actors import private_environment
from support.lab import Lab, eventually, is_gone, kernelfarm
from support.tuning import EXAMPLES, SMALL_MATMUL, Tuning, stored

TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
cluster.add_node(**node)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        for name in ("one", "two"):
            lab.start_device(name, key="cpu", wait=False)
        for name in ("one", "two"):
            lab.wait_for(name, "idle")
        yield lab


@pytest.fixture
def cluster():
    home = private_folder()
    environment = os.environ | private_environment(home)
    command = [sys.executable, "-c", TWO_NODES]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as head:
        address = next(line.split()[1] for line in head.stdout if line.startswith("address"))
        yield address, environment, psutil.Process(head.pid)
    shutil.rmtree(home)


def actors(root):
    found = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if " ".join(process.cmdline()).startswith("ray::Host") else []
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


def test_two_nodes_share_the_work_and_lost_workers_lose_no_trial(lab, cluster):
    address, environment, head = cluster
    where = ("--tracker", lab.address, "--key", "cpu", "--ray", address)
    with Tuning(
        lab.folder / "db", *SMALL_MATMUL, "--threads", 1, "--trials", 50, *where, env=environment
    ) as tuning:
        tuning.wait_for(4)
        workers = actors(head)
        assert len({worker.ppid() for worker in workers}) == 2
        for worker in workers:
            worker.kill()
        assert stored(tuning.db) < 50
        summary = tuning.finish()
    assert (summary["trials"], summary["failures"], stored(tuning.db)) == (50, {}, 50)
    eventually(lambda: not actors(head))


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
