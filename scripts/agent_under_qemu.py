"""Run the real `kernelfarm device` on an emulated 64-bit Arm board, and tune a kernel on it.

usage: python scripts/agent_under_qemu.py

It needs a Debian machine. QEMU, Debian's arm64 Python and the aarch64 wheels go into build/, once.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

import kernelfarm as kf
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "arm64-board"
KERNELFARM = [sys.executable, "-m", "kernelfarm"]


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def make_board():
    """An arm64 system with kernelfarm's dependencies. Returns a program that is its Python."""
    python, system, packages = BUILD / "python", BUILD / "system", BUILD / "packages"
    if python.exists():
        return python
    unpack = ROOT / "scripts" / "unpack-debian"
    run(unpack, BUILD / "qemu", run("dpkg", "--print-architecture").strip(), "qemu-user")
    run(unpack, system, "arm64", "python3.13", "libstdc++6")
    if not (system / "lib").exists():
        (system / "lib").symlink_to("usr/lib")
    # An agent never imports Ray, which is most of the download.
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    platforms = [f"--platform=manylinux{each}_aarch64" for each in ("_2_34", "_2_28", "_2_27", "2014")]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--target",
        packages,
    ]
    run(
        *(*pip, *platforms, "--python-version=3.13", "--only-binary=:all:", "--no-compile"),
        *("--constraint", ROOT / "constraints.txt", *(each for each in wanted if not each.startswith("ray"))),
    )
    # With -0, sys.executable is this script, so the processes that the agent starts are emulated too.
    qemu = [BUILD / "qemu/usr/bin/qemu-aarch64", "-cpu", "cortex-a76", "-L", system, "-0", python]
    settings = [f"PYTHONHOME={system}/usr", f"PYTHONPATH={BUILD}/source:{packages}"]
    command = shlex.join(map(str, ["env", *settings, *qemu, system / "usr/bin/python3.13"]))
    python.write_text(f'#!/bin/sh\nunset PYTHONDONTWRITEBYTECODE\nexec {command} "$@"\n')
    python.chmod(0o755)
    return python


@contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_idle(client, agent):
    deadline = time.monotonic() + 300
    while not any(device.state == "idle" for device in client.status().devices):
        if agent.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"the agent did not come up: {client.status().devices}")
        time.sleep(0.2)


def main():
    python = make_board()
    run(sys.executable, ROOT / ".ci" / "link_tree.py", BUILD / "source")
    with running(*KERNELFARM, "tracker", "--listen", "127.0.0.1:0") as tracker:
        address = tracker.stdout.readline().split()[-1]
        lab = ["--tracker", address, "--key", "board"]
        with running(python, "-m", "kernelfarm", "device", *lab) as agent, kf.connect(address) as client:
            wait_until_idle(client, agent)
            with tempfile.TemporaryDirectory() as folder:
                workload, db = ["matmul", "m=48", "n=64", "k=32"], Path(folder) / "records.db"
                summary = json.loads(
                    run(*KERNELFARM, "tune", *workload, *lab, "--trials=8", "--db", db, "--json")
                )
                run(*KERNELFARM, "build", *workload, "--key=board", "--db", db, "-o", f"{folder}/best.kfm")
                module = kf.load(f"{folder}/best.kfm")
            assert summary["trials"] == 8 and not summary["failures"], summary
            with client.lease("board") as device:
                assert device.target.identity == kf.Target.parse("raspberry-pi-5").identity, device.target
                assert device.target.emulated
                a, b = (
                    np.random.default_rng(0).integers(-9, 9, each).astype("f")
                    for each in ((48, 32), (32, 64))
                )
                np.testing.assert_array_equal(device.load(module)(a, b, threads=2), a @ b)
                print(f"the agent on '{device.target}' checked 8 trials and ran the best one correctly")


if __name__ == "__main__":
    main()
