"""The commands inside deploy/ make a working lab, with their paths and ports moved to the test's own."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
import yaml
from kernelfarm.tracker.founding import found_lab
from support.lab import KERNELFARM, Processes, eventually
from support.lab_kernels import X, doubler

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"


def systemd():
    units = (DEPLOY / "systemd" / f"kernelfarm-{name}.service" for name in ("tracker", "device@"))
    lines = (re.search(r"^ExecStart=\S+ (.*)", unit.read_text(), re.MULTILINE)[1] for unit in units)
    return [shlex.split(line.replace("$OPTIONS", "")) for line in lines]


def compose():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    return [services[name]["command"] for name in ("tracker", "device-0", "credentials")]


def kubernetes():
    files = (DEPLOY / "kubernetes" / f"{name}.yaml" for name in ("tracker", "devices"))
    workloads = (next(yaml.safe_load_all(file.read_text())) for file in files)
    return [workload["spec"]["template"]["spec"]["containers"][0]["args"] for workload in workloads]


@pytest.mark.parametrize("deployment", [systemd, compose, kubernetes])
def test_the_commands_make_a_lab(deployment, tmp_path):
    folder, credentials = tmp_path / "lab", tmp_path / "credentials"
    credentials.mkdir()
    moves = {
        "/var/lib/kernelfarm": folder,
        "/lab": folder,
        "/var/log/kernelfarm": tmp_path,
        "%d": credentials,
    }
    moves |= {"/credentials": credentials, "0.0.0.0:9190": "127.0.0.1:0", "0.0.0.0:9191": "127.0.0.1:0"}
    pattern = rf"(?<!\S)({'|'.join(map(re.escape, moves))})"
    tracker, device, *setup = (
        [re.sub(pattern, lambda found: str(moves[found[0]]), word).replace("%i", "cpu") for word in command]
        for command in deployment()
    )
    for script in setup * 2:  # It runs at every start.
        path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
        subprocess.run(["sh", "-ec", *script], check=True, env=os.environ | {"PATH": path})
    if not setup:
        found_lab(folder, "tracker:9190")
        shutil.copy(folder / "device.json", credentials)
    with Processes(tmp_path) as processes:
        address = processes.spawn(*KERNELFARM, *tracker, log="tracker").stdout.readline().split()[-1]
        processes.spawn(*KERNELFARM, *device, "--tracker", address, log="agents")
        with kf.connect(address, credentials=folder / "client.json") as client:
            eventually(lambda: client.status().devices)
            np.testing.assert_array_equal(client.lease("cpu").load(doubler())(X), 2 * X)


def test_the_image_gets_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    kept = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert {f"!{folder}" for folder in packages.values()} <= set(kept)


def test_kuberay_is_told_the_version_that_is_installed():
    cluster = yaml.safe_load((DEPLOY / "kubernetes/ray.yaml").read_text())
    assert f"ray=={cluster['spec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
