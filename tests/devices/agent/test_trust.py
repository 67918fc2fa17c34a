"""The agent holds the credentials, so its process never loads the code that runs uploaded kernels."""

import signal
import sys
from pathlib import Path

import pytest
from support.emulators import EMULATORS
from support.lab import Lab
from support.lab_kernels import X, doubler

STAND_IN = Path(__file__).parents[2] / "runtime" / "cuda" / "stand_in"
# The real command, which lists its modules as it exits.
AGENT = """
import atexit, sys
from kernelfarm.cli.main import main
atexit.register(lambda: print(*sys.modules))
main()
"""
UNTRUSTED = ("kernelfarm.devices.worker", "kernelfarm.devices.backends", "llvmlite", "libcuda.driver")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.mark.parametrize("kind", ["cpu", "emulator", "gpu"])
def test_a_running_agent_has_loaded_no_worker_and_no_backend(lab, kind):
    options = EMULATORS["aarch64"].options if kind == "emulator" else ("--cuda", "0") if kind == "gpu" else ()
    command = ["device", "--tracker", lab.address, "--key", kind, "--name", kind, *options]
    agent = lab.spawn(sys.executable, "-c", AGENT, *command, log="agents", PYTHONPATH=str(STAND_IN))
    lab.wait_for(kind, "idle", seconds=120)  # So it has run its self-test.
    if kind != "gpu":
        with lab.client.lease(kind) as device:
            assert (device.load(doubler(target=device.target))(X) == 2 * X).all()
    agent.send_signal(signal.SIGINT)
    loaded = agent.stdout.read().split()
    assert "kernelfarm.devices.agent.lease" in loaded
    assert [name for name in loaded if name.startswith(UNTRUSTED)] == []
