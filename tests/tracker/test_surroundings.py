"""A lab among slow links, proxies, local names and folders that vanish."""

import json
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.rpc.transport.proxies import proxy_advice
from support.lab import Lab, eventually, kernelfarm
from support.lab_kernels import X, doubler
from support.slow_link import SlowLink

DIRECT = {name: value for name, value in os.environ.items() if not name.endswith("_proxy")}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "logs").mkdir()
    with Lab(folder, "--log", folder / "logs" / "leases.jsonl") as lab:
        lab.start_device("cpu")
        yield lab


def unusual_name(lab):
    """Loopback, as only getaddrinfo spells it. Like lab.local, it is in neither DNS nor /etc/hosts."""
    return lab.address.replace("127.0.0.1", "127.1")


def test_leases_go_on_without_their_log(lab):
    shutil.rmtree(lab.folder / "logs")
    for _ in range(2):
        with lab.client.lease("cpu") as device:
            np.testing.assert_array_equal(device.load(doubler())(X), 2 * X)
    eventually(lambda: lab.log("tracker").count('"ended"') == 2)
    assert lab.log("tracker").count("cannot write the log") == 1
    (lab.folder / "logs").mkdir()
    with lab.client.lease("cpu"):
        first = (lab.folder / "logs" / "leases.jsonl").read_text().splitlines()[0]
    assert json.loads(first)["event"] == "granted"


def test_names_are_found_by_the_systems_resolver(lab):
    assert "cpu" in kernelfarm("status", "--tracker", unusual_name(lab), env=DIRECT).stdout


def test_a_proxy_in_the_way_is_named(lab):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxied = DIRECT | {"http_proxy": f"http://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}"}
        error = kernelfarm("status", "--tracker", unusual_name(lab), env=proxied).stderr
        assert "add 127.1 to no_proxy" in error and "TLS" not in error and "hunter2" not in error
        assert (
            "cpu"
            in kernelfarm(
                "status", "--tracker", unusual_name(lab), env=proxied | {"no_proxy": "127.1"}
            ).stdout
        )


def test_a_proxy_that_is_not_in_the_way_is_not_blamed(monkeypatch):
    monkeypatch.setattr(os, "environ", {"https_proxy": "http://proxy", "no_proxy": "a.invalid, 10.0.0.0/8"})
    hosts = ("a.invalid", "lab.a.invalid", "10.1.2.3", "localhost", "b.invalid", "192.0.2.1")
    assert [host for host in hosts if proxy_advice(f"{host}:1")] == ["b.invalid", "192.0.2.1"]


def test_a_slow_link_carries_tensors_and_a_cut_one_is_noticed(lab):
    """Each transfer lasts longer than a silent peer is given."""
    data = np.random.default_rng(0).integers(0, 256, 1_700_000, np.uint8)

    def up(link, device):
        return device.upload(data).shape == data.shape

    def down(link, device):
        return not device.zeros(data.shape, data.dtype).download().any()

    def cut(link, device):
        link.cut()
        started = time.monotonic()
        with pytest.raises(kf.DeviceLostError):
            device.upload(data)
        return time.monotonic() - started < 25

    def attempt(action):
        lab.start_device(action.__name__)
        with SlowLink(lab.address, 1e6) as link, kf.connect(link.address) as client:
            return action(link, client.lease(action.__name__))

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(attempt, (up, down, cut))) == [True] * 3
