"""Real trackers and agents for tests, each a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from kernelfarm.rpc import connect

KERNELFARM = [sys.executable, "-m", "kernelfarm"]


def eventually(condition, seconds=30.0):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


def kernelfarm(*arguments, **options):
    command = [*KERNELFARM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Processes:
    """Programs that log to a folder, and are killed at the end of a `with` block."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.communicate()

    def spawn(self, *command, log, **environment):
        environment = (
            os.environ
            | {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": str(self.folder)}
            | environment
        )
        with (self.folder / f"{log}.log").open("a") as errors:
            process = subprocess.Popen(
                list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
            )
        self._processes.append(process)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()


class Lab(Processes):
    """A tracker on a free loopback port. With `credentials`, a folder from `kernelfarm lab`, it uses TLS."""

    def __init__(self, folder, *tracker_options, credentials=None, host="127.0.0.1"):
        super().__init__(folder)
        self.credentials = credentials
        self.address = f"{host}:0"
        self._options = [*tracker_options, *(["--lab", credentials] if credentials else [])]
        self.start_tracker()
        self.client = self.connect()

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()

    def connect(self, role="admin", **options):
        return connect(
            self.address, credentials=self.credentials and self.credentials / f"{role}.json", **options
        )

    def start_tracker(self):
        self.tracker = self.spawn(
            *KERNELFARM, "tracker", "--listen", self.address, *self._options, log="tracker"
        )
        line = self.tracker.stdout.readline()
        assert line.startswith("listening on "), self.log("tracker")
        self.address = line.split()[-1]

    def start_device(self, name, *options, key=None, wait=True, **environment):
        """An agent whose key is its name, unless another is given."""
        if self.credentials and "KERNELFARM_CREDENTIALS" not in environment:
            options = ("--credentials", self.credentials / "device.json", *options)
        arguments = ["device", "--tracker", self.address, "--name", name, "--key", key or name, *options]
        process = self.spawn(*KERNELFARM, *arguments, log="agents", **environment)
        if wait:
            self.wait_for(name, "idle")
        return process

    def device(self, name):
        return next((device for device in self.client.status().devices if device.name == name), None)

    def events(self, kind):
        """The entries of one kind in the tracker's log."""
        lines = self.log("tracker").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and f'"event": "{kind}"' in line]

    def restart_tracker(self):
        self.tracker.kill()
        self.tracker.wait()
        self.start_tracker()

    def wait_for(self, name, state, seconds=30.0):
        return eventually(lambda: (device := self.device(name)) and device.state == state and device, seconds)
