"""What a user sees on a host that lacks something, and which release they have."""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import kernelfarm as kf
import pytest
from packaging.requirements import Requirement
from support.lab import kernelfarm


def on_windows(program):
    program = f"import runpy, sys\nsys.platform = 'win32'\n{program}"
    return subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)


@pytest.mark.parametrize(
    "program",
    ["import kernelfarm", "from kernelfarm.cli.main import main; main()", "runpy.run_module('kernelfarm')"],
)
def test_windows_gets_one_line_that_points_to_wsl(program):
    done = on_windows(program)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL" in line


def test_a_program_on_windows_can_do_without_kernelfarm_and_keeps_its_own_tracebacks():
    done = on_windows("try: import kernelfarm\nexcept ImportError: pass\n1 / 0")
    assert "Traceback" in done.stderr and "ZeroDivisionError" in done.stderr and "WSL" not in done.stderr


@pytest.mark.parametrize(
    ("python", "system", "machine", "has_wheel"),
    [
        ("3.11", "linux", "x86_64", True),
        ("3.14", "linux", "aarch64", True),
        ("3.13", "darwin", "arm64", True),
        ("3.15", "linux", "x86_64", False),
        ("3.13", "darwin", "x86_64", False),
        ("3.13", "linux", "riscv64", False),
    ],
)
def test_ray_is_required_wherever_it_has_a_wheel(python, system, machine, has_wheel):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [ray] = [each for each in map(Requirement, project["dependencies"]) if each.name == "ray"]
    host = {"python_version": python, "sys_platform": system, "platform_machine": machine}
    assert ray.marker.evaluate(host) == has_wheel


def test_asking_for_ray_without_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(kf.ArgumentError, match=r"pip install 'kernelfarm\[ray\]'"):
        kf.tune(kf.ops.matmul(4, 4, 4), ray="local")


def test_the_library_and_the_command_give_the_installed_version():
    assert kf.__version__ == importlib.metadata.version("kernelfarm")
    assert kernelfarm("--version").stdout == f"kernelfarm {kf.__version__}\n"
