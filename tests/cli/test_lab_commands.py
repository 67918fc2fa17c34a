"""Mistakes with the lab's commands get a cause and a remedy."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.lab import Lab, eventually, kernelfarm


def test_mistakes_are_explained(tmp_path):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as taken:
        closed.bind(("127.0.0.1", 0))
        nobody, somebody = (f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, taken))
        device = ["device", "--tracker", nobody, "--key"]
        mistakes = [
            (["status", "--tracker", nobody], 1, f"no tracker answers at {nobody}"),
            (["status", "--tracker", "http://localhost"], 1, "Write HOST:PORT"),
            (["status"], 2, "give --tracker"),
            (["status", "--credentials", tmp_path / "absent.json"], 1, "absent.json: No such file"),
            (["tracker", "--listen", somebody], 1, "the port is taken"),
            (["tracker", "--lab", tmp_path], 1, "`kernelfarm lab` makes one"),
            ([*device, "a\nb"], 1, "printable"),
            ([*device, "k", "--cores", "4000"], 1, "may run on"),
            ([*device, "k", "--cores", "1-"], 2, "such as 0,2-3"),
            ([*device, "k", "--label", "rack"], 2, "NAME=VALUE"),
        ]
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(lambda mistake: kernelfarm(*mistake[0]), mistakes))
    for (_, status, message), result in zip(mistakes, results, strict=True):
        assert message in result.stderr
        assert result.returncode == status
        assert "Traceback" not in result.stderr


def test_two_devices_on_one_host_need_no_names(tmp_path):
    with Lab(tmp_path) as lab:
        for _ in range(2):
            lab.spawn(
                sys.executable,
                "-m",
                "kernelfarm",
                "device",
                "--tracker",
                lab.address,
                "--key",
                "k",
                log="agents",
            )
        eventually(lambda: [device.state for device in lab.client.status().devices] == ["idle", "idle"])
        with lab.client.lease("k"):
            lab.tracker.terminate()
            assert lab.tracker.wait(30) == 0
        assert "Traceback" not in lab.log("tracker")
        assert '"reason": "tracker_stopped"' in lab.log("tracker")


@pytest.mark.parametrize(
    ("module", "absent"),
    [("devices.worker.forking", "grpc"), ("devices.agent.agent", "numpy"), ("tracker.server", "numpy")],
)
def test_each_process_loads_only_what_it_needs(module, absent):
    program = f"import sys, kernelfarm.{module}; sys.exit({absent!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
