"""Emulators and an SSH server for tests. A test skips if its tool is missing, unless CI demands it."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import kernelfarm as kf
import numpy as np
import psutil
import pytest
from kernelfarm.devices.backends.bare.backend import BareBackend

from support.lab import eventually


def require(*tools):
    """Each tool is a program or an absolute path."""
    missing = [tool for tool in tools if not (shutil.which(tool) or (tool[0] == "/" and Path(tool).exists()))]
    if missing:
        _cannot_run(f"needs {', '.join(missing)}: .ci/run lists the Debian packages")


def require_sound_vectors():
    """QEMU 7 fails an assertion of its own on RISC-V's conversions from vectors of floats to integers."""
    require("qemu-riscv64")
    version = subprocess.run(["qemu-riscv64", "--version"], capture_output=True, text=True).stdout.split()[2]
    if int(version.split(".")[0]) < 8:
        _cannot_run(f"needs QEMU 8 or later, not {version}: .ci/run shows how to get one")


def _cannot_run(reason):
    (pytest.fail if os.environ.get("KERNELFARM_REQUIRE_TOOLS") else pytest.skip)(reason)


@dataclass(frozen=True)
class Emulator:
    program: str
    cpu: str
    # GNU's name for the system, which is also its folder of libraries.
    system: str
    target: str

    @property
    def command(self):
        require(self.program, f"/usr/{self.system}/lib/libc.so.6")
        return f"{self.program} -cpu {self.cpu} -L /usr/{self.system}"

    @property
    def options(self):
        return "--emulator", self.command, "--target", self.target


EMULATORS = {
    "aarch64": Emulator("qemu-aarch64", "cortex-a72", "aarch64-linux-gnu", "raspberry-pi-4"),
    "dotprod": Emulator("qemu-aarch64", "cortex-a76", "aarch64-linux-gnu", "raspberry-pi-5"),
    "sve": Emulator("qemu-aarch64", "max,sve256=on", "aarch64-linux-gnu", "graviton3"),
    "armv7": Emulator("qemu-arm", "cortex-a9", "arm-linux-gnueabihf", "armv7"),
    "riscv64": Emulator("qemu-riscv64", "rv64", "riscv64-linux-gnu", "riscv64"),
    "rvv": Emulator("qemu-riscv64", "rv64,v=true,vlen=256,vext_spec=v1.0", "riscv64-linux-gnu", "riscv64-v"),
}


class Board:
    """An executor under an emulator, driven with no lab in between."""

    def __init__(self, command, target):
        self.backend = BareBackend(emulator=command, target=target)
        self.target = self.backend.target

    def run(self, schedule, inputs, threads=2):
        return self.call(kf.build(schedule, self.target), inputs, threads)

    def call(self, module, inputs, threads=2, sizes=()):
        fixed = module._at(sizes)
        (kernel,) = fixed.kernels
        sources = [self._buffer(np.asarray(array).tobytes()) for array in inputs]
        results = [self._buffer(b"\xff" * parameter.bytes) for parameter in kernel.outputs]
        self.backend.launch(fixed, sources, results, threads).time(1)
        return [
            np.frombuffer(buffer.read(), parameter.dtype.numpy).reshape(parameter.shape)
            for parameter, buffer in zip(kernel.outputs, results, strict=True)
        ]

    def _buffer(self, content):
        buffer = self.backend.allocate(len(content))
        buffer.write(0, memoryview(content))
        return buffer


class SshServer:
    """OpenSSH on a free loopback port, with keys of its own. Its login prints a greeting, as many do."""

    def __init__(self, folder):
        require("/usr/sbin/sshd", "ssh", "ssh-keygen")
        self.folder = folder
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        (folder / "scratch").mkdir()
        (folder / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/user.pub
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            StrictModes no
            PidFile none
            SetEnv TMPDIR={folder}/scratch HOME={folder}
            ForceCommand printf 'Welcome to the board'; eval "$SSH_ORIGINAL_COMMAND"
        """)
        if os.getuid() == 0:  # Debian's service would make this folder, which sshd needs when it is root.
            Path("/run/sshd").mkdir(exist_ok=True)
        options = ["-F", "none", "-p", str(self.port), "-i", f"{folder}/user", "-o", "IdentitiesOnly=yes"]
        options += ["-o", f"UserKnownHostsFile={folder}/known_hosts", "-o", "KexAlgorithms=curve25519-sha256"]
        self.host = shlex.join([*options, f"{getpass.getuser()}@127.0.0.1"])

    def start(self):
        log = self.folder / "sshd.log"
        log.write_text("")
        self.process = psutil.Popen(["/usr/sbin/sshd", "-D", "-f", self.folder / "sshd_config", "-E", log])
        eventually(lambda: "Server listening" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def executors(self):
        def is_executor(process):
            with suppress(psutil.Error):
                return process.name().startswith("kernelfarm.")

        return list(filter(is_executor, self.process.children(recursive=True)))

    def stop(self):
        """End it and all that it has started, as a power cut would."""
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@contextmanager
def ssh_server(folder):
    server = SshServer(folder)
    server.start()
    try:
        yield server
    finally:
        server.stop()
