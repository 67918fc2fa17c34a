"""An admin steers a lab with TLS and tokens. Devices are simulated unless a kernel or a restart matters."""

import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import kernelfarm as kf
import pytest
from kernelfarm.rpc.transport.credentials import VARIABLE, Credentials
from kernelfarm.tracker.drains import load_drains
from kernelfarm.tracker.entities import Drain, Identity
from kernelfarm.tracker.founding import found_lab
from kernelfarm.tracker.keyring import Keyring, Role, issue, revoke
from kernelfarm.tracker.keyring import Lab as LabFile
from support.lab import Lab, eventually, kernelfarm
from support.lab_kernels import HANG, X, doubler
from support.simulated_agents import simulated_agents

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    found_lab(folder / "lab", "lab.invalid:9190")
    with Lab(folder, credentials=folder / "lab") as lab, simulated_agents(lab, {"pi": "pi", "x86": "x86"}):
        yield lab


def as_admin(lab, *arguments):
    result = kernelfarm(*arguments, "--tracker", lab.address, "--credentials", lab.credentials / "admin.json")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_release_ends_a_stuck_kernel_and_cancel_a_request_and_each_holder_is_told(lab):
    agent = lab.start_device("stuck")
    with lab.connect("client") as client, ThreadPoolExecutor(2) as threads:
        running = threads.submit(client.lease("stuck").load(doubler(HANG)), X)
        waiting = threads.submit(client.lease, "stuck")
        [waiter] = eventually(lambda: lab.client.status().queue)
        for refused in (lambda: client.release("stuck"), lambda: client.cancel(waiter.id)):
            with pytest.raises(kf.AuthError, match="needs the role admin"):
                refused()
        listed = {each["name"]: each for each in json.loads(as_admin(lab, "status", "--json"))["devices"]}
        assert listed["stuck"]["lease_age"] > 0
        assert [listed["stuck"][each] for each in ("last_seen", "version", "token")] == [
            0,
            kf.__version__,
            "device",
        ]
        with pytest.raises(kf.LeaseError, match="that lease is over"):
            lab.client.release("stuck", request=waiter.id)
        assert "Cancelled request" in as_admin(lab, "cancel", waiter.id, "--reason", "not today")
        with pytest.raises(kf.LeaseError, match=r"cancelled by admin \(.*\): not today"):
            waiting.result()
        assert "Ended the lease of client" in as_admin(lab, "release", "stuck", "--reason", "it hangs")
        with pytest.raises(kf.DeviceLostError, match=r"ended by admin \(.*\): it hangs"):
            running.result()
    with lab.client.lease("stuck") as device:
        assert (device.load(doubler())(X) == 2 * X).all()
    assert [lab.events(kind)[-1]["reason"] for kind in ("cancelled", "released")] == ["not today", "it hangs"]
    assert "released_by_admin" in [each["reason"] for each in lab.events("ended")]
    with pytest.raises(kf.LeaseError, match="is connected"):
        lab.client.forget("stuck")
    agent.terminate()
    eventually(lambda: lab.device("stuck").last_seen)
    assert "asked to exit" in lab.events("left")[-1]["reason"]
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(lab.client.lease, "stuck")
        eventually(lambda: lab.client.status().queue)
        as_admin(lab, "forget", "stuck", "--reason", "sold")
        with pytest.raises(kf.LeaseError, match=r"removed from the lab by admin \(.*\): sold"):
            waiting.result()
    assert lab.device("stuck") is None


def test_controls_say_when_there_is_nothing_to_act_on(lab):
    for attempt, message in [
        (lambda: lab.client.release("pi"), "nobody holds pi"),
        (lambda: lab.client.forget("pie"), "no device is named pie.*pi"),
        (lambda: lab.client.cancel(10**6), "no waiting request has the number"),
        (lambda: lab.client.cancel(-1), "named by the number"),
        (lambda: lab.client.drain("pi", reason=3), "must be text"),
    ]:
        with pytest.raises(kf.Error, match=message):
            attempt()


@pytest.mark.slow
def test_a_drain_is_set_offline_and_outlasts_both_the_agent_and_the_tracker(lab):
    lab.start_device("fan").send_signal(signal.SIGINT)
    assert lab.wait_for("fan", "offline").last_error == "its agent was stopped"
    as_admin(lab, "drain", "fan", "--reason", "a new [bold]fan")
    assert lab.events("drained")[-1]["reason"] == "a new [bold]fan"
    lab.restart_tracker()
    assert (lab.device("fan").drain_reason, lab.device("fan").last_seen) == ("a new [bold]fan", None)
    agent = lab.start_device("fan", wait=False)
    eventually(lambda: lab.device("fan").last_seen == 0)
    with pytest.raises(kf.LeaseError, match=r"drained: a new \[bold\]fan"):
        lab.client.lease("fan", wait=0)
    assert "): a new [bold]fan" in as_admin(lab, "status")
    lab.client.drain("fan", resume=True)
    lab.client.lease("fan").close()
    assert load_drains(lab.credentials) == {}
    agent.kill()
    assert lab.wait_for("fan", "offline").last_error == "the connection to its agent was lost"


@pytest.mark.slow
def test_a_token_for_some_keys_neither_sees_nor_gets_the_others(lab, tmp_path):
    options = ("--lab", lab.credentials, "--role", "admin", "--key", "pi", "--expires", "2d")
    assert "(for pi; until" in kernelfarm("token", "guest", *options, "-o", tmp_path / "guest").stdout
    with kf.connect(lab.address, credentials=tmp_path / "guest") as guest:
        assert [device.name for device in guest.status().devices] == ["pi"]
        for _ in range(3):
            with guest.lease() as device:
                assert device.name == "pi"
        for attempt in (
            lambda: guest.lease("x86"),
            lambda: guest.lease(name="x86"),
            lambda: guest.drain("x86"),
        ):
            with pytest.raises(kf.AuthError, match="guest is limited to pi"):
                attempt()
    assert lab.events("refused")[-1]["token"] == "guest"
    issue(lab.credentials, "board", Role.DEVICE, tmp_path / "board", keys=["pi"])
    assert lab.start_device("other", wait=False, **{VARIABLE: str(tmp_path / "board")}).wait(60) == 1
    assert "board is limited to pi" in lab.log("agents")


def test_a_token_that_expires_loses_its_lease_and_its_name_is_free_again(lab, tmp_path):
    issue(lab.credentials, "brief", Role.CLIENT, tmp_path / "brief", expires=time.time() + 3)
    with kf.connect(lab.address, credentials=tmp_path / "brief") as client:
        device = client.lease("pi")
        lab.wait_for("pi", "idle")
        for attempt in (lambda: device.zeros(1, "int32"), client.status):
            with pytest.raises(kf.AuthError, match="brief expired at"):
                attempt()
    assert lab.events("ended")[-1]["reason"] == "expired"
    issue(lab.credentials, "brief", Role.CLIENT, tmp_path / "again")


def test_a_lab_is_in_the_first_format_whenever_no_token_has_a_limit(tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "lab-v1", tmp_path / "lab"))
    before = json.loads((folder / "lab.json").read_text())
    issue(folder, "guest", Role.CLIENT, tmp_path / "guest", keys=["pi"])
    assert json.loads((folder / "lab.json").read_text())["version"] == 2
    revoke(folder, "guest")
    after = json.loads((folder / "lab.json").read_text())
    assert after["tokens"].pop().keys() == before["tokens"][0].keys()
    assert after == before


def test_a_lab_of_the_second_format_and_its_drains_open():
    folder = FIXTURES / "lab-v2"
    token = Keyring(folder).find(Credentials.load(folder / "guest.json").token)
    assert (token.keys, token.expiry) == (("pi5",), "2100-01-01 00:00:00 UTC")
    assert len(LabFile.load(folder).tokens) == 4
    assert load_drains(folder) == {"pi5-3": (Identity("pi5-3", "pi5"), Drain("admin", "a new fan"))}


def test_a_tracker_does_not_start_without_drains_that_it_cannot_read(tmp_path):
    found_lab(tmp_path / "lab", "lab.invalid:9190")
    (tmp_path / "lab" / "drains.json").write_text('{"version": 1, "drains": [{}]}')
    result = kernelfarm("tracker", "--listen", "127.0.0.1:0", "--lab", tmp_path / "lab")
    assert (result.returncode, "Mend it" in result.stderr) == (1, True)


@pytest.mark.slow
def test_after_join_the_lab_is_the_default_however_loopback_is_spelt(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    credentials = Credentials.load(lab.credentials / "client.json")
    replace(credentials, tracker=lab.address).save(tmp_path / "client.json")
    assert kernelfarm("join", tmp_path / "client.json").returncode == 0
    assert "x86" in kernelfarm("status").stdout
    port = lab.address.rpartition(":")[2]
    for address in (None, f"localhost:{port}", f"LOCALHOST:{port}", f"[::ffff:127.0.0.1]:{port}"):
        with kf.connect(address) as client:
            assert client.status().devices
    grants = len(lab.events("granted"))
    tuned = kernelfarm("tune", "matmul", "m=8", "n=8", "k=8", "--trials", 1, "--db", tmp_path / "db")
    assert (tuned.returncode, len(lab.events("granted"))) == (0, grants)
    assert "Known keys" in kernelfarm("tune", "matmul", "--key", "none", "--db", tmp_path / "db").stderr
