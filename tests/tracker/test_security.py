"""A lab with TLS and tokens, set up by its own commands."""

import json
import os
import resource
import shutil
import stat
from pathlib import Path

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.rpc.transport.credentials import VARIABLE, Credentials
from kernelfarm.tracker.founding import found_lab
from kernelfarm.tracker.keyring import Keyring, Role, issue, revoke
from support.lab import Lab, eventually, kernelfarm
from support.lab_kernels import X, doubler

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    assert kernelfarm("lab", folder / "my lab", "--tracker", "lab.invalid:9190").returncode == 0
    with Lab(folder, credentials=folder / "my lab") as lab:
        secret = (lab.credentials / "device.json").read_text()
        lab.agent = lab.start_device("cpu", KERNELFARM_CREDENTIALS=secret, OTHER_SECRET="hunter2")
        yield lab


def test_each_role_can_do_only_its_own_work(lab):
    with lab.connect("client") as client:
        with client.lease("cpu") as device:
            np.testing.assert_array_equal(device.load(doubler())(X), 2 * X)
        assert device.info.holder.startswith("client (")
        with pytest.raises(kf.AuthError, match="needs the role admin"):
            client.drain("cpu")
    with lab.connect("device") as client:
        for call in client.status, client.lease:
            with pytest.raises(kf.AuthError, match="needs the role client or admin"):
                call()
    client_token = str(lab.credentials / "client.json")
    assert lab.start_device("impostor", wait=False, KERNELFARM_CREDENTIALS=client_token).wait(60) == 1
    assert "needs the role device" in lab.log("agents")


def test_the_wrong_credentials_or_none_are_refused_promptly(lab, tmp_path):
    with pytest.raises(kf.LeaseError, match="If it uses TLS, pass --credentials"):
        kf.connect(lab.address)
    agent = lab.start_device("plain", wait=False, KERNELFARM_CREDENTIALS="")
    eventually(lambda: "If it uses TLS, pass --credentials" in lab.log("agents"))
    agent.kill()
    other = found_lab(tmp_path / "other", lab.address)[Role.CLIENT]
    with pytest.raises(kf.AuthError, match="certificate"):
        kf.connect(credentials=other)
    own = Credentials.load(lab.credentials / "client.json")
    Credentials(lab.address, "made-up", own.authority, own.server_name).save(tmp_path / "forged.json")
    with pytest.raises(kf.AuthError, match="not one of this lab's"):
        kf.connect(credentials=tmp_path / "forged.json")


def test_one_line_joins_a_laptop(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    # As it might arrive through a Windows editor.
    text = (lab.credentials / "client.json").read_text().replace("\n", "\r\n")
    (tmp_path / "mail.json").write_bytes(text.encode("utf-8-sig"))
    assert kernelfarm("join", tmp_path / "mail.json", "--tracker", lab.address).returncode == 0
    (saved,) = (tmp_path / "config").rglob("*.json")
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    with kf.connect(lab.address) as client:
        assert client.status().devices


def test_revoking_a_token_ends_what_it_holds(lab, tmp_path):
    issued = kernelfarm("token", "guest", "--lab", lab.credentials, "-o", lab.credentials / "guest.json")
    assert issued.returncode == 0
    with lab.connect("guest") as client, client.lease("cpu") as device:
        assert kernelfarm("revoke", "guest", "--lab", lab.credentials).returncode == 0
        lab.wait_for("cpu", "idle")
        for call in lambda: device.upload(X), client.status:
            with pytest.raises(kf.AuthError, match="guest has been revoked"):
                call()
    entries = [json.loads(line) for line in lab.log("tracker").splitlines() if "guest (" in line]
    assert [(each["event"], each.get("reason")) for each in entries] == [
        ("granted", None),
        ("ended", "revoked"),
    ]
    assert "revoked  guest" in kernelfarm("token", "--lab", lab.credentials).stdout
    issue(lab.credentials, "stolen board", Role.DEVICE, tmp_path / "board.json")
    agent = lab.start_device("stolen", KERNELFARM_CREDENTIALS=str(tmp_path / "board.json"))
    revoke(lab.credentials, "stolen board")
    assert agent.wait(30) == 1


def test_secrets_are_in_no_log_command_line_or_worker(lab):
    tokens = [Credentials.load(lab.credentials / f"{role}.json").token for role in Role]
    with lab.connect() as client:
        public = [repr(client), repr(client._endpoint), (lab.credentials / "lab.json").read_text()]
    public += [lab.log("tracker"), lab.log("agents")]
    agent = psutil.Process(lab.agent.pid)
    public += [
        " ".join(each.cmdline()) for each in (psutil.Process(lab.tracker.pid), agent, *agent.children())
    ]
    assert not any(token in text for token in tokens for text in public)
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in lab.credentials.iterdir())
    with lab.client.lease("cpu") as device:
        assert [has_variable(device, name) for name in ("PATH", VARIABLE, "OTHER_SECRET")] == [
            True,
            False,
            False,
        ]


def has_variable(device, name):
    declare = f'declare ptr @getenv(ptr)\n@name = private constant [{len(name) + 1} x i8] c"{name}\\00"'
    body = "%value = call ptr @getenv(ptr @name)\n%found = icmp ne ptr %value, null"
    return answer(device, body, declare, "getenv")


def answer(device, body, declare, function):
    """What a kernel on the device finds for the condition %found."""
    body += "\n%number = uitofp i1 %found to float\nstore float %number, ptr %y"
    return bool(device.load(doubler(body, declare=declare, imports=(function,)))(X)[0])


def test_a_kernel_cannot_open_the_labs_files(lab, tmp_path):
    def can_open(path, flags):
        declare = "declare i32 @open(ptr, i32, ...)\n"
        declare += f'@path = private constant [{len(str(path)) + 1} x i8] c"{path}\\00"'
        body = f"%file = call i32 (ptr, i32, ...) @open(ptr @path, i32 {flags}, i32 384)\n"
        body += "%found = icmp sge i32 %file, 0"
        return answer(device, body, declare, "open")

    if "no Landlock" in lab.log("agents"):
        pytest.skip("this system has no Landlock")
    with lab.client.lease("cpu") as device:
        assert can_open(np.__file__, os.O_RDONLY)
        assert not can_open(lab.credentials / "device.json", os.O_RDONLY)
        assert not can_open(tmp_path / "note for the next client", os.O_WRONLY | os.O_CREAT)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("chmod", "ptr @path, i32 420"),
        ("fchmodat", "i32 -100, ptr @path, i32 420, i32 0"),
        ("chown", "ptr @path, i32 -1, i32 -1"),
        ("lchown", "ptr @path, i32 -1, i32 -1"),
        ("utimes", "ptr @path, ptr null"),
        ("truncate", "ptr @path, i64 0"),
        ("setxattr", "ptr @path, ptr @name, ptr @name, i64 1, i32 0"),
        ("unlink", "ptr @path"),
    ],
)
def test_a_kernel_cannot_change_a_file_that_it_cannot_open(lab, tmp_path, function, arguments):
    if "no Landlock" in lab.log("agents"):
        pytest.skip("this system has no Landlock")
    path = Path(shutil.copy(lab.credentials / "device.json", tmp_path))
    before = path.stat()
    declare = f"declare i32 @{function}({', '.join(each.split()[0] for each in arguments.split(','))})\n"
    declare += f'@path = private constant [{len(str(path)) + 1} x i8] c"{path}\\00"\n'
    declare += '@name = private constant [7 x i8] c"user.a\\00"'
    body = f"%status = call i32 @{function}({arguments})\n%found = icmp eq i32 %status, 0"
    with lab.client.lease("cpu") as device:
        assert not answer(device, body, declare, function)
    assert (path.stat(), path.stat().st_ctime_ns) == (before, before.st_ctime_ns)


def test_each_lease_gets_a_process_that_has_served_nobody(lab):
    declare = "@called = internal global i1 false"
    body = "%before = load i1, ptr @called\nstore i1 true, ptr @called\n%number = uitofp i1 %before to float"
    remembers = doubler(f"{body}\nstore float %number, ptr %y", declare=declare)
    for _ in range(2):
        with lab.client.lease("cpu") as device:
            remote = device.load(remembers)
            assert [remote(X)[0], remote(X)[0]] == [0, 1]


def test_a_tracker_off_loopback_needs_credentials_or_consent():
    refused = kernelfarm("tracker", "--listen", "0.0.0.0:0")
    assert refused.returncode == 1
    assert "--lab" in refused.stderr
    assert "--insecure" in refused.stderr


def test_a_lab_or_a_token_is_never_overwritten(lab, tmp_path):
    with pytest.raises(kf.ArgumentError, match="not empty"):
        found_lab(lab.credentials, "localhost:1")
    with pytest.raises(kf.ArgumentError, match="already has a token named admin"):
        issue(lab.credentials, "admin", Role.CLIENT, tmp_path / "new.json")
    with pytest.raises(kf.ArgumentError, match="already exists"):
        issue(lab.credentials, "new", Role.CLIENT, lab.credentials / "admin.json")


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-20], lambda text: f"[{text}]", lambda text: f"'{text}'"]
)
def test_damaged_credentials_are_named_but_not_shown(lab, monkeypatch, damage):
    text = (lab.credentials / "client.json").read_text()
    monkeypatch.setenv(VARIABLE, damage(text))
    with pytest.raises(kf.AuthError, match=VARIABLE) as raised:
        kf.connect(lab.address)
    assert json.loads(text)["token"] not in str(raised.getrepr(style="native"))


def test_the_variable_may_start_with_a_byte_order_mark(lab, monkeypatch):
    file = lab.credentials / "client.json"
    for value in (file.read_text().replace("\n", "\r\n"), file):
        monkeypatch.setenv(VARIABLE, f"\ufeff{value}")
        with kf.connect(lab.address) as client:
            assert client.status().devices


def test_a_full_disk_is_named_and_changes_nothing(tmp_path):
    def fill_disk():
        # A credentials file still fits, but the lab's own, which is longer, does not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    folder = tmp_path / "lab"
    room = found_lab(folder, "localhost:1")[Role.CLIENT].stat().st_size + 50
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for arguments, outcome in (
        (("revoke", "client", "--lab", folder), "client is not revoked"),
        (("token", "ada", "--lab", folder, "-o", tmp_path / "ada.json"), "No token was issued"),
        (("lab", tmp_path / "second", "--tracker", "localhost:1"), "second"),
    ):
        result = kernelfarm(
            *arguments, preexec_fn=fill_disk, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        )
        assert result.returncode == 1 and "lab.json: File too large" in result.stderr
        assert outcome in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_files_of_the_first_format_still_open(tmp_path):
    folder = shutil.copytree(FIXTURES / "lab-v1", tmp_path / "lab")
    keyring, credentials = Keyring(folder), Credentials.load(folder / "client.json")
    assert credentials.tracker == "lab.invalid:9190"
    assert keyring.find(credentials.token).role is Role.CLIENT
    revoke(folder, "client")
    assert keyring.refresh()
    (folder / "lab.json").write_text("{")
    assert keyring.refresh()
    assert keyring.find(credentials.token).revoked, "a damaged file must not undo a revocation"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can edit another user's lab")
def test_root_leaves_a_labs_file_to_the_trackers_user(tmp_path):
    found_lab(tmp_path, "localhost:1")
    try:
        os.chown(tmp_path / "lab.json", 12345, -1)
    except OSError:
        pytest.skip("this user namespace has only one user")
    revoke(tmp_path, "client")
    assert (tmp_path / "lab.json").stat().st_uid == 12345
