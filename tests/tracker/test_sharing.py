"""Several clients and devices around one real tracker."""

import json
import re
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import kernelfarm as kf
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from kernelfarm.rpc import Case, WaitExpiredError
from kernelfarm.runtime.cores import available_cores
from prometheus_client.parser import text_string_to_metric_families
from support.lab import KERNELFARM, Lab, eventually, is_gone, kernelfarm
from support.lab_kernels import HANG, X, doubler

ODD = '[bold]"é\\{x}'


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with Lab(folder, "--max-queue", 3, "--metrics", "127.0.0.1:0", "--log", folder / "leases.log") as lab:
        lab.start_device("a", "--label", "rack=1", "--cache", 8, key="cpu", wait=False)
        lab.start_device(ODD, "--label", "rack=2", "--label", "fan=on")
        lab.wait_for("a", "idle")
        yield lab


def queue(lab):
    return lab.client.status().queue


def metric(lab, name, **labels):
    address = re.search(r"metrics on (\S+)", lab.log("tracker"))[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    families = text_string_to_metric_families(direct.open(f"http://{address}/metrics").read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)


def test_devices_are_chosen_by_key_name_or_labels(lab):
    for selector, name in [
        ({"key": "cpu"}, "a"),
        ({"name": ODD}, ODD),
        ({"labels": {"rack": "1"}}, "a"),
        ({"labels": {"rack": "2", "fan": "on"}}, ODD),
    ]:
        with lab.client.lease(**selector) as device:
            assert device.name == name
    with pytest.raises(kf.LeaseError, match="no device has key cpu, rack=2"):
        lab.client.lease("cpu", labels={"rack": "2"}, wait=0)


def test_bad_options_are_refused(lab):
    for options in (
        {"wait": -1},
        {"wait": "1"},
        {"hold": 0},
        {"priority": 11},
        {"key": ""},
        {"name": "a\x1b[2J"},
    ):
        with pytest.raises(kf.ArgumentError):
            lab.client.lease(**options)


def test_a_wait_that_runs_out_names_the_holder(lab):
    with (
        lab.client.lease("cpu") as device,
        pytest.raises(WaitExpiredError, match=re.escape(device.info.holder)),
    ):
        lab.client.lease("cpu", wait=0.1)


def test_the_queue_is_served_by_priority_and_is_bounded(lab):
    served = []

    def take_turn(priority):
        with lab.connect() as client, client.lease("cpu", priority=priority):
            served.append(priority)

    with ThreadPoolExecutor() as threads, lab.client.lease("cpu") as device:
        assert not device.others_waiting()
        turns = [threads.submit(take_turn, priority) for priority in (-10, 10, 0)]
        eventually(lambda: len(queue(lab)) == 3)
        assert [(waiter.priority, waiter.wants) for waiter in queue(lab)] == [
            (p, "key cpu") for p in (10, 0, -10)
        ]
        assert device.others_waiting()
        with pytest.raises(kf.LeaseError, match="queue is full"):
            lab.client.lease("cpu")
    assert [turn.exception() for turn in turns] == [None] * 3
    assert served == [10, 0, -10]


def test_closing_a_client_ends_its_wait(lab):
    with ThreadPoolExecutor() as threads, lab.connect() as client, client.lease("cpu") as device:
        waiting = threads.submit(client.lease, "cpu", wait=None)
        eventually(lambda: queue(lab))
        assert not device.others_waiting(), "a client does not compete with itself"
        client.close()
        with pytest.raises(kf.LeaseError, match="closed"):
            waiting.result()
    eventually(lambda: not queue(lab))


def test_a_lease_ends_at_its_time_limit_even_in_a_kernel(lab):
    with (
        lab.client.lease("cpu", hold=0.5) as device,
        pytest.raises(kf.DeviceLostError, match=r"limit of 0\.5 s"),
    ):
        device.load(doubler(HANG))(X)
    assert device.seconds_left < 0.5
    lab.wait_for("a", "idle")


def test_a_drained_device_finishes_its_lease_and_takes_no_more_until_it_is_returned(lab):
    with lab.client.lease("cpu") as device:
        assert kernelfarm("drain", "a", "--tracker", lab.address).returncode == 0
        eventually(device.others_waiting)
        np.testing.assert_array_equal(device.load(doubler())(X), 2 * X)
    assert lab.wait_for("a", "offline").draining
    with pytest.raises(WaitExpiredError):
        lab.client.lease("cpu", wait=0.1)
    lab.client.drain("a", resume=True)
    lab.client.lease("cpu").close()
    with pytest.raises(kf.LeaseError, match="no device is named b"):
        lab.client.drain("b")


def test_sigterm_lets_the_lease_finish(lab):
    agent = lab.start_device("leaving")
    children = psutil.Process(agent.pid).children(recursive=True)
    with lab.client.lease("leaving") as device:
        agent.send_signal(signal.SIGTERM)
        eventually(device.others_waiting)
        np.testing.assert_array_equal(device.load(doubler())(X), 2 * X)
    assert agent.wait(30) == 0
    eventually(lambda: all(map(is_gone, children)))


@pytest.mark.skipif(len(available_cores()) < 2, reason="there is only one core")
def test_agents_on_one_host_take_separate_cores(lab):
    def apart():
        first, second = lab.device("a"), lab.device(ODD)
        return sorted(first.cores + second.cores) == sorted(available_cores()) and first.target.cores <= len(
            first.cores
        )

    eventually(apart)


def test_blobs_are_sent_once_for_each_client_and_again_once_evicted(lab):
    def bytes_to_send(client, seed):
        ballast = np.full(3 << 20, seed, np.uint8)
        before = metric(lab, "kernelfarm_relayed_bytes_total")
        with client.lease("cpu") as device:
            bench = device.bench([Case([ballast], [X])])
            assert "takes tensors of" in bench.measure(doubler()).failure.message
        return round((metric(lab, "kernelfarm_relayed_bytes_total") - before) / ballast.size)

    assert [bytes_to_send(lab.client, seed) for seed in (1, 1, 2, 1, 3, 2)] == [1, 0, 1, 0, 1, 1]
    with lab.connect() as stranger:
        assert bytes_to_send(stranger, 2) == 1
    with lab.client.lease("cpu") as device:
        failure = device.bench([Case([np.zeros(9 << 20, np.uint8)], [X])]).measure(doubler()).failure
    assert "cache holds 8 MiB" in failure.message


def test_names_stay_text_in_status_metrics_and_the_log(lab):
    with lab.client.lease(ODD) as device:
        table = kernelfarm("status", "--tracker", lab.address).stdout
        listing = json.loads(kernelfarm("status", "--tracker", lab.address, "--json").stdout)
        assert metric(lab, "kernelfarm_devices", key=ODD, state="leased") == 1
    (row,) = [line for line in table.splitlines() if line.startswith(ODD)]
    assert all(part in row for part in ("fan=on rack=2", "leased", str(device.target), device.info.holder))
    expected = {
        "name": ODD,
        "key": ODD,
        "state": "leased",
        "target": str(device.target),
        "holder": device.info.holder,
    }
    assert any(expected.items() <= each.items() for each in listing["devices"])
    assert listing["queue"] == []
    lab.wait_for(ODD, "idle")
    granted, ended = map(json.loads, lab.log("leases").splitlines()[-2:])
    assert (granted["event"], granted["device"], granted["holder"]) == ("granted", ODD, device.info.holder)
    assert (ended["event"], ended["reason"]) == ("ended", "released")


def test_status_can_be_watched(lab):
    watcher = lab.spawn(*KERNELFARM, "status", "--tracker", lab.address, "--watch", log="watch")
    assert any(re.match("a .* idle", line) for line in watcher.stdout)
    with lab.client.lease("cpu"):
        assert any(re.match("a .* leased", line) for line in watcher.stdout)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 130


def test_standard_tools_see_health_and_reflection(lab):
    with grpc.insecure_channel(lab.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for service in "", "kernelfarm.v1.Tracker":
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "kernelfarm.v1.Tracker" in database.get_services()
        assert database.FindFileContainingSymbol("kernelfarm.v1.Tracker").service[0].method


# Last, because a tracker waits for unknown keys in its first seconds.
def test_a_misspelt_key_lists_the_known_ones_even_with_no_limit_on_the_wait(lab):
    with pytest.raises(kf.LeaseError, match=r"no device has key cpv\. Known keys: .*cpu"):
        lab.client.lease("cpv", wait=None)
