"""Run the GPU's tests and its benchmark on a machine with no network.

    python scripts/offline_gpu.py prepare --python 3.12      # where pip reaches an index
    python scripts/offline_gpu.py run --out results          # on the GPU's machine, in a copy of the checkout

That machine needs NVIDIA's driver, and a Python with a PyTorch for CUDA. It needs no pip, compiler or Ray.
`prepare` writes all else to a folder, in parts that are small enough to carry one at a time. `run` unpacks
them into an environment of its own, and uses the checkout's source as it is then.
"""

import argparse
import hashlib
import importlib.metadata
import io
import json
import os
import re
import signal
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
import tomllib
import venv
import zipfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEST_TOOLS = ["hypothesis", "mpmath", "pytest", "pytest-timeout", "pytest-xdist"]
MANIFEST = "manifest.json"
STAND_IN = ROOT / "tests" / "runtime" / "cuda" / "stand_in"
# The whole run, the tests' part of it, and what the benchmark is told to leave unused.
SECONDS, TEST_SHARE, SPARE_SECONDS = 470, 0.4, 30
MOST_TEST_PROCESSES = 8
# pip matches a wheel's version of glibc exactly, so each is named.
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]


def package_name(text: str) -> str:
    """Of a requirement."""
    return re.match(r"[\w.-]+", text)[0].lower().replace("_", "-")


def prepare(options: argparse.Namespace) -> int:
    left_out = {"ray", *map(package_name, options.without)}
    wanted = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["ptxas"], *TEST_TOOLS]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        command += ["--only-binary=:all:", f"--python-version={options.python}", f"--dest={folder}"]
        command += [f"--platform={each}_{options.machine}" for each in PLATFORMS]
        command += [f"--constraint={ROOT / 'constraints.txt'}"]
        subprocess.run(
            [*command, *(each for each in wanted if package_name(each) not in left_out)], check=True
        )
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as wheels:
            for wheel in sorted(Path(folder).iterdir()):
                if package_name(wheel.name.partition("-")[0]) not in left_out:
                    wheels.add(wheel, wheel.name)
    data, size, digests = archive.getvalue(), options.part_mib << 20, {}
    options.bundle.mkdir(parents=True, exist_ok=True)
    for old in options.bundle.glob("part-*"):
        old.unlink()
    for number, start in enumerate(range(0, len(data), size), 1):
        (path := options.bundle / f"part-{number}").write_bytes(part := data[start : start + size])
        digests[path.name] = hashlib.sha256(part).hexdigest()
    manifest = {"python": options.python, "machine": options.machine, "parts": digests}
    (options.bundle / MANIFEST).write_text(json.dumps(manifest, indent=1))
    print(f"Wrote {len(data) >> 20} MiB to {options.bundle}: {MANIFEST}, {', '.join(digests)}.")
    return 0


def read_bundle(bundle: Path) -> bytes:
    if not (bundle / MANIFEST).exists():
        sys.exit(
            f"{bundle} has no {MANIFEST}. Run `prepare` where there is a network, and copy its folder here."
        )
    manifest = json.loads((bundle / MANIFEST).read_text())
    python, machine = sysconfig.get_python_version(), os.uname().machine
    if (manifest["python"], manifest["machine"]) != (python, machine):
        sys.exit(f"the bundle is for another Python. Prepare it with --python {python} --machine {machine}.")
    parts = {
        name: (bundle / name).read_bytes() if (bundle / name).exists() else b"" for name in manifest["parts"]
    }
    if bad := [
        name for name, part in parts.items() if hashlib.sha256(part).hexdigest() != manifest["parts"][name]
    ]:
        sys.exit(f"these parts of {bundle} are missing or damaged: {', '.join(bad)}.")
    return b"".join(parts.values())


def install(bundle: bytes, environment: Path) -> Path:
    """Returns the environment's Python. What the bundle lacks, such as PyTorch, comes from this one."""
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    subprocess.run(
        [sys.executable, ROOT / ".ci" / "link_tree.py", source := environment / "source"], check=True
    )
    outer = [*site.getsitepackages(), site.getusersitepackages()]
    (packages / "outer.pth").write_text("".join(f"{each}\n" for each in (source, *outer)))
    with tarfile.open(fileobj=io.BytesIO(bundle)) as wheels:
        for member in wheels:
            with zipfile.ZipFile(wheels.extractfile(member)) as wheel:
                for entry in wheel.infolist():
                    path = Path(wheel.extract(entry, packages))
                    if entry.external_attr >> 16 & 0o100 or path.parent.name == "bin":
                        path.chmod(0o755)
    # PyTorch finds the back end through the package's entry points.
    (metadata := source / "kernelfarm-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: kernelfarm\nVersion: 0\n")
    groups = PROJECT["entry-points"].items()
    lines = [f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()) for group, points in groups]
    (metadata / "entry_points.txt").write_text("".join(lines))
    return environment / "bin" / "python"


def run_step(name: str, command: list, seconds: float, out: Path, variables: dict[str, str]) -> bool:
    """Its output goes to a file as it comes. At its time limit it is interrupted, so that it sums up."""
    started, log = time.monotonic(), out / f"{name}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=subprocess.STDOUT, cwd=ROOT, env=variables, start_new_session=True
        )
        try:
            outcome = f"status {process.wait(max(seconds - 5, 0))}"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    print(*log.read_text(errors="replace").splitlines()[-25:], sep="\n")
    figure = {"step": name, "outcome": outcome, "seconds": round(time.monotonic() - started)}
    with (out / "figures.jsonl").open("a") as file:
        print(json.dumps(figure), file=file)
    print(figure, flush=True)
    return outcome == "status 0"


def run(options: argparse.Namespace) -> int:
    deadline, out = time.monotonic() + options.seconds, options.out.resolve()
    bundle = read_bundle(options.bundle)
    try:
        importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"{sys.executable} has no PyTorch. Run this with a Python that has a PyTorch for CUDA.")
    out.mkdir(parents=True, exist_ok=True)
    (out / "figures.jsonl").write_text("")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables |= {"KERNELFARM_REQUIRE_GPU": "1", "KERNELFARM_REQUIRE_TOOLS": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory(prefix="kernelfarm-") as folder:
        python = install(bundle, Path(folder))
        processes = min(len(os.sched_getaffinity(0)), MOST_TEST_PROCESSES)
        tests = [python, "-m", "pytest", "-v", "--tb=short", "--durations=10", f"--numprocesses={processes}"]
        benchmark, for_benchmark = (
            [python, "benchmarks/gpu.py", f"--figures={out / 'figures.jsonl'}"],
            variables,
        )
        if options.rehearse:
            tests += ["-k", "stand_in"]
            benchmark, for_benchmark = [*benchmark, "--rehearse"], variables | {"PYTHONPATH": str(STAND_IN)}
        else:
            tests += ["-m", "gpu"]
        passed = bool(options.only) or run_step("tests", tests, TEST_SHARE * options.seconds, out, variables)
        left = deadline - time.monotonic()
        benchmark.append(f"--only={options.only}")
        passed &= run_step(
            "benchmark", [*benchmark, f"--seconds={left - SPARE_SECONDS}"], left, out, for_benchmark
        )
    print(f"{'Passed' if passed else 'FAILED'}. The figures and the logs are in {out}.")
    return int(not passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    preparing, running = commands.add_parser("prepare"), commands.add_parser("run")
    for command, function in ((preparing, prepare), (running, run)):
        command.add_argument("--bundle", type=Path, default=ROOT / "build" / "offline-gpu", help="its folder")
        command.set_defaults(function=function)
    preparing.add_argument(
        "--python", default=sysconfig.get_python_version(), help="that machine's, as in 3.12"
    )
    preparing.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    preparing.add_argument("--without", nargs="+", default=[], metavar="PACKAGE", help="those that it has")
    preparing.add_argument("--part-mib", type=int, default=50, help="the size of a part")
    running.add_argument(
        "--out", type=Path, default=ROOT / "build" / "gpu-results", help="for figures and logs"
    )
    running.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    running.add_argument("--rehearse", action="store_true", help="use the test double of the driver")
    running.add_argument("--only", default="", metavar="TEXT", help="no tests, and only these benchmarks")
    options = parser.parse_args()
    return options.function(options)


if __name__ == "__main__":
    sys.exit(main())
