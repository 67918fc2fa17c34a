"""A device behind SSH or an emulator behaves as any other."""

import json
import socket

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.devices.backends.bare.backend import BareBackend
from kernelfarm.rpc import Cause
from support.emulators import EMULATORS, ssh_server
from support.handwritten import census, mirror, mirrored
from support.lab import Lab, eventually, is_gone, kernelfarm
from support.lab_kernels import DOUBLING, HANG, SEGFAULT, X, doubler, store


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ssh_server(tmp_path_factory.mktemp("ssh")) as server:
        yield server


@pytest.fixture(scope="module")
def lab(tmp_path_factory, server):
    devices = {"board": ("--ssh", server.host), "pi": EMULATORS["dotprod"].options}
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.agents = {name: lab.start_device(name, *options, wait=False) for name, options in devices.items()}
        for name in devices:
            lab.wait_for(name, "idle", seconds=120)
        yield lab


@pytest.fixture(params=["board", "pi"])
def device(lab, request):
    with lab.client.lease(request.param) as device:
        yield device


def test_kernels_are_called_and_timed_and_an_emulator_says_so(device):
    a = np.arange(12, dtype="float32").reshape(3, 4)
    remote = device.load(mirror(target=device.target))
    np.testing.assert_array_equal(remote(a, a + 1), mirrored(a, a + 1))
    for flush in (False, True):
        timing = remote.time(a, a, flush=flush, seconds=0.01)
        assert timing.median > 0
        assert timing.emulated == device.target.emulated == (device.name == "pi")


@pytest.mark.parametrize("flush", [False, True])
def test_a_board_counts_what_its_machine_does_and_an_emulator_nothing(device, flush):
    nap = {"declare": "declare i32 @usleep(i32)", "imports": ("usleep",)}
    here, there = (
        doubler("call i32 @usleep(i32 500)", target=each, **nap) for each in ("native", device.target)
    )
    counted = device.load(there).time(X, threads=1, flush=flush, seconds=0.02, counters=True).counters
    if device.target.emulated:
        assert (len(counted), "emulator" in counted.missing["cycles"]) == (0, True)
    else:
        assert counted.missing == here.time(X, seconds=0, counters=True).counters.missing
        assert 0.5 < counted.get("context_switches", 1) < 2.5


def test_threads(device):
    remote = device.load(census(16, device.target))
    assert any(set(remote(np.full(16, 300_000), threads=2)[1]) == {0, 1} for _ in range(50))


def test_large_tensors_pass_both_ways(device):
    a = np.random.default_rng(0).random((1000, 1000), "float32")
    np.testing.assert_array_equal(device.load(mirror(a.shape, device.target))(a, a), mirrored(a, a))


@pytest.mark.parametrize(
    ("fault", "cause", "signal"),
    [
        (store(-1.0, 37), Cause.WRONG_OUTPUT, None),
        (SEGFAULT, Cause.CRASH, "SIGSEGV"),
        (store(1.0, 0, into="x"), Cause.CRASH, "SIGSEGV"),
        (store(1.0, -1), Cause.CRASH, "SIGSEGV"),
        (store(1.0, 64), Cause.WRONG_OUTPUT, None),
        (store(1.0, 10_000), Cause.CRASH, "SIGSEGV"),
        (HANG, Cause.TIME_LIMIT, None),
    ],
    ids=["wrong", "segfault", "writes its input", "writes before", "writes after", "writes far", "hangs"],
)
def test_a_bad_candidate_costs_only_itself(device, fault, cause, signal):
    bench = device.bench([DOUBLING], threads=1)
    limit = 0.5 if fault == HANG else 10
    failure = bench.measure(doubler(fault, target=device.target), time_limit=limit).failure
    assert (failure.cause, failure.signal) == (cause, signal)
    assert bench.measure(doubler(target=device.target)).seconds > 0


def test_a_kernel_that_hangs_does_not_stay_on_the_board(lab, server):
    with lab.client.lease("board") as device:
        device.load(doubler(target=device.target))(X)
        hung = device.bench([DOUBLING]).measure(doubler(HANG, target=device.target), time_limit=1)
        assert hung.failure.cause is Cause.TIME_LIMIT
    eventually(lambda: all(each.status() != psutil.STATUS_RUNNING for each in server.executors()))
    eventually(lambda: not any((server.folder / "scratch").iterdir()))


def test_a_module_for_another_processor_is_refused(lab):
    with lab.client.lease("pi") as device:
        for target, reason in [("graviton3", "lacks"), ("riscv64", "architecture")]:
            with pytest.raises(kf.TargetError, match=f"cortex-a76.*{reason}"):
                device.load(doubler(target=target))(X)


def test_a_board_reports_its_own_target(lab):
    host, board = kf.Target.parse("native"), lab.device("board").target
    host.check_runs(board)
    assert (board.vector_bytes, board.l1_bytes, board.l2_bytes) == (
        host.vector_bytes,
        host.l1_bytes,
        host.l2_bytes,
    )


def test_status_marks_an_emulator(lab):
    lines = kernelfarm("status", "--tracker", lab.address, "--json").stdout
    targets = {each["name"]: json.dumps(each["target"]) for each in json.loads(lines)["devices"]}
    assert "emulated" in targets["pi"] and "emulated" in kernelfarm("status", "--tracker", lab.address).stdout


def test_a_board_that_loses_power_is_quarantined_and_returns_unaided(lab, server):
    with lab.client.lease("board") as device:
        remote = device.load(doubler(target=device.target))
        remote(X)
        server.stop()
        with pytest.raises(kf.DeviceLostError):
            remote(X)
    assert "the board at" in lab.wait_for("board", "quarantined").last_error
    server.start()
    lab.wait_for("board", "idle", seconds=90)
    with lab.client.lease("board") as device:
        np.testing.assert_array_equal(device.load(doubler(target=device.target))(X), 2 * X)


def test_a_killed_agent_leaves_no_emulator(lab):
    agent = lab.start_device("doomed", *EMULATORS["dotprod"].options)
    family = eventually(
        lambda: (
            (found := psutil.Process(agent.pid).children(recursive=True))
            and any("qemu" in each.name() for each in found if not is_gone(each))
            and found
        )
    )
    agent.kill()
    eventually(lambda: all(map(is_gone, family)))


def test_libraries_and_buffers_are_released(server):
    before = set(server.executors())
    backend = BareBackend(ssh=server.host)
    base = doubler(target=backend.target)
    executors = set(server.executors()) - before
    for number in range(40):
        module = kf.Module(base.target, base.kernels, base.code + bytes(number), "")
        backend.launch(module, [backend.allocate(8 << 20)], [backend.allocate(X.nbytes)], 1).time(1)
    assert max(each.num_fds() for each in executors) < 25
    assert max(each.memory_info().rss for each in executors) < 40 << 20
    with pytest.raises(MemoryError):
        backend.allocate(1 << 60)
    backend.close()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--emulator", "qemu-aarch64"], 2, "needs --target"),
        (["--target", "armv7"], 2, "goes with --ssh or --emulator"),
        (["--ssh", "127.0.0.1", "--emulator", "env"], 2, "not both"),
        (["--emulator", "env", "--target", "armv7", "--cores", "0"], 2, "--cores"),
        (["--emulator", "qemu-nothing", "--target", "armv7"], 1, "cannot run qemu-nothing"),
        (["--emulator", "false", "--target", "armv7"], 1, "the emulator false stopped with status 1"),
        (["--emulator", "env", "--target", "apple-m1"], 1, "Linux only"),
        (["--emulator", "env", "--target", "armv77"], 1, "Did you mean armv7"),
    ],
)
def test_a_mistake_stops_the_agent_at_once(lab, options, status, message):
    result = kernelfarm("device", "--tracker", lab.address, "--key", "mistake", *options)
    assert result.returncode == status and message in result.stderr and "Traceback" not in result.stderr


def test_a_board_of_another_architecture_than_claimed_is_refused(server):
    with pytest.raises(kf.TargetError, match=r"--target says .*riscv64.*but the board is"):
        BareBackend(ssh=server.host, target="riscv64")


def test_a_board_that_is_not_there_is_named(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(kf.DeviceLostError, match="Connection refused"):
            BareBackend(ssh=f"-F none -p {closed.getsockname()[1]} 127.0.0.1")
