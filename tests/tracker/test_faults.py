"""Real processes, killed and frozen with real signals.

Most of each case is spent waiting for a keepalive to run out, so they overlap, the longest first. The limits
here allow for a loaded machine; benchmarks/lab_faults.py measures how long each fault takes to be noticed.
"""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.rpc import Cause, TrackerAwayError, WaitExpiredError
from support.lab import Lab, eventually, is_gone
from support.lab_kernels import DOUBLING, HANG, X, doubler

CASES = {}
PROMPT = 8  # Less than any keepalive takes, so only a closed connection can have been noticed.

HOLDER = """
import sys, time, kernelfarm as kf
device = kf.connect(sys.argv[1]).lease(sys.argv[2])
print("holding", flush=True)
try:
    while True:
        device.zeros(1, "int8")
        time.sleep(0.2)
except kf.DeviceLostError:
    print("told", flush=True)
"""

DYING_AGENT = """
import os, sys, time
from kernelfarm.proto import tracker_pb2, tracker_pb2_grpc
from kernelfarm.rpc.transport.channels import Endpoint
def reports():
    yield tracker_pb2.AgentReport(name="hasty", key="hasty", instance="first")
    os.kill(os.getpid(), 9)
endpoint = Endpoint(sys.argv[1])
list(tracker_pb2_grpc.TrackerStub(endpoint.open()).Register(reports(), metadata=endpoint.metadata))
"""


def case(function):
    CASES[function.__name__] = function
    return function


def works(lab, key):
    with lab.client.lease(key) as device:
        return np.array_equal(device.load(doubler())(X), 2 * X)


def hold(lab, key):
    client = lab.spawn(sys.executable, "-c", HOLDER, lab.address, key, log="clients")
    assert client.stdout.readline() == "holding\n"
    return client


def family(agent):
    return psutil.Process(agent.pid).children(recursive=True)


def busy_worker(agent):
    """The worker that is in a kernel that never ends."""

    def busy():
        fork_servers = psutil.Process(agent.pid).children()
        return [
            each
            for fork_server in fork_servers
            for each in fork_server.children()
            if sum(each.cpu_times()[:2]) > 0.15
        ]

    return eventually(busy)[0]


def in_background(function, *arguments, **options):
    return ThreadPoolExecutor(1).submit(function, *arguments, **options)


@case
def a_frozen_tracker_is_noticed_and_carries_on_when_it_thaws(_, folder):
    with Lab(folder) as lab:
        agent = lab.start_device("cpu")
        with lab.client.lease("cpu") as device:
            call = in_background(device.load(doubler(HANG)), X, time_limit=1000)
            worker = busy_worker(agent)
            worker.nice(19)
            lab.tracker.send_signal(signal.SIGSTOP)
            with pytest.raises(kf.DeviceLostError, match="tracker"):
                call.result(25)
        eventually(lambda: is_gone(worker))
        lab.tracker.send_signal(signal.SIGCONT)
        assert works(lab, "cpu")


@case
def a_busy_worker_does_not_starve_keepalives(lab, _):
    agent = lab.start_device("busy")
    with lab.client.lease("busy") as device:
        call = in_background(device.bench([DOUBLING]).measure, doubler(HANG), time_limit=13)
        busy_worker(agent).nice(19)  # To spare the other cases.
        assert call.result().failure.cause is Cause.TIME_LIMIT


@case
def a_frozen_or_killed_client_loses_its_lease(lab, _):
    lab.start_device("held")
    hold(lab, "held").kill()
    lab.wait_for("held", "idle", PROMPT)
    client = hold(lab, "held")
    client.send_signal(signal.SIGSTOP)
    with lab.client.lease("held", wait=25):
        client.send_signal(signal.SIGCONT)
        assert client.stdout.readline() == "told\n"


@case
def a_frozen_agent_voids_its_lease_and_rejoins_when_it_thaws(lab, _):
    agent = lab.start_device("frozen")
    with lab.client.lease("frozen") as device:
        agent.send_signal(signal.SIGSTOP)
        with pytest.raises(kf.DeviceLostError, match="device frozen was lost"):
            in_background(device.load, doubler()).result(25)
    lab.wait_for("frozen", "offline")
    agent.send_signal(signal.SIGCONT)
    assert works(lab, "frozen")


@case
def agents_and_waiting_clients_outlast_a_dead_tracker(_, folder):
    with Lab(folder) as lab:
        lab.start_device("patient", wait=False)
        lab.start_device("drained")
        lab.client.drain("drained")
        lab.wait_for("drained", "offline")
        lab.wait_for("patient", "idle")
        impatient, held = lab.connect(outage=0.3), lab.client.lease("patient")
        waiting = in_background(works, lab, "patient")
        lab.tracker.kill()
        with pytest.raises(kf.DeviceLostError, match="tracker"):
            held.load(doubler())
        with pytest.raises(TrackerAwayError, match=lab.address):
            impatient.status()
        time.sleep(5)  # The agents' back-off reaches its cap.
        lab.start_tracker()
        assert waiting.result(60)
        assert lab.wait_for("drained", "offline").draining


@case
def a_name_goes_to_a_newcomer_only_if_its_holder_is_silent(lab, _):
    first = lab.start_device("twin")
    assert lab.start_device("twin", wait=False).wait(60) == 1
    assert "a live agent already has the name twin" in lab.log("agents")
    # To the tracker, this is a board that lost power: its connection is still open.
    first.send_signal(signal.SIGSTOP)
    lab.start_device("twin", key="reborn", wait=False)
    eventually(lambda: lab.device("twin").key == "reborn", 60)
    first.send_signal(signal.SIGCONT)
    assert first.wait(60) == 1
    assert works(lab, "reborn")


@case
def a_frozen_idle_agent_is_never_granted(lab, _):
    frozen = lab.start_device("asleep", key="pair")
    frozen.send_signal(signal.SIGSTOP)
    lease = in_background(lab.client.lease, "pair")
    lab.start_device("awake", key="pair", wait=False)
    with lease.result() as device:
        assert device.name == "awake"
    frozen.send_signal(signal.SIGCONT)
    lab.wait_for("asleep", "idle")


@case
def a_killed_agent_leaves_no_orphan_and_its_name_is_free(lab, _):
    agent = lab.start_device("killed")
    with lab.client.lease("killed") as device:
        call = in_background(device.load(doubler(HANG)), X, time_limit=1000)
        busy_worker(agent)
        children = family(agent)
        agent.kill()
        with pytest.raises(kf.DeviceLostError, match="device killed was lost"):
            call.result(PROMPT)
    lab.wait_for("killed", "offline", PROMPT)
    eventually(lambda: all(map(is_gone, children)))
    lab.start_device("killed")
    assert [device.name for device in lab.client.status().devices].count("killed") == 1
    assert works(lab, "killed")


@case
def busy_clients_of_a_high_priority_do_not_starve_a_low_one(lab, _):
    def crowd():
        while not served.is_set():
            with lab.client.lease("crowded", priority=1):
                served.wait(0.5)

    lab.start_device("crowded")
    served = threading.Event()
    crowds = [in_background(crowd) for _ in range(4)]
    eventually(lambda: sum(waiter.priority for waiter in lab.client.status().queue) >= 3)
    try:
        lab.client.lease("crowded", priority=0).close()
    finally:
        served.set()
    assert [each.exception() for each in crowds] == [None] * 4


@case
def an_agent_that_dies_while_registering_can_start_again(lab, _):
    dying = lab.spawn(sys.executable, "-c", DYING_AGENT, lab.address, log="agents")
    assert dying.wait(60) == -signal.SIGKILL
    lab.start_device("hasty")
    assert [device.name for device in lab.client.status().devices].count("hasty") == 1


@case
def a_killed_or_frozen_worker_or_fork_server_is_replaced(lab, _):
    agent = lab.start_device("workers")
    with lab.client.lease("workers") as device:
        bench = device.bench([DOUBLING])
        for number in signal.SIGKILL, signal.SIGSTOP:
            call = in_background(bench.measure, doubler(HANG), time_limit=1000)
            busy_worker(agent).send_signal(number)
            assert call.result(PROMPT).failure.signal == "SIGKILL"
        assert bench.measure(doubler()).failure is None
        children = family(agent)
        for child in children:
            child.kill()
        eventually(lambda: all(map(is_gone, children)))
        assert bench.measure(doubler()).failure is None
    assert works(lab, "workers")


@case
def a_device_that_cannot_run_kernels_is_quarantined_until_it_can(lab, folder):
    cable = folder / "cable"
    for name, backend in (
        ("unplugged", "support.lab_backends:Unpluggable"),
        ("driverless", "no_such_driver:Backend"),
    ):
        lab.spawn(
            sys.executable, "-m", "support.lab_backends", lab.address, name, backend, cable, log="agents"
        )
    assert "No module named 'no_such_driver'" in lab.wait_for("driverless", "quarantined", 60).last_error
    assert r"the cable is out\x1b[2J" in lab.wait_for("unplugged", "quarantined", 60).last_error
    with pytest.raises(WaitExpiredError, match=r"unplugged is quarantined .*the cable is out"):
        lab.client.lease("unplugged", wait=0)
    cable.touch()
    with lab.client.lease("unplugged") as device:
        cable.unlink()
        with pytest.raises(kf.DeviceLostError, match="device unplugged was lost"):
            device.load(doubler())(X)
    lab.wait_for("unplugged", "quarantined")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, request):
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with Lab(tmp_path_factory.mktemp("lab")) as lab, ThreadPoolExecutor(len(CASES)) as threads:
        futures = {}
        for name in chosen:
            futures[name] = threads.submit(CASES[name], lab, tmp_path_factory.mktemp("case"))
            time.sleep(0.7)  # Processes that all start at once would starve each other.
        yield futures


@pytest.mark.parametrize("name", CASES)
def test_fault(outcomes, name):
    outcomes[name].result()
