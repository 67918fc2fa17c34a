"""Quotas and hybrid processors, from files written in the form that Linux gives them."""

import os
import pathlib
import sys

import kernelfarm as kf
import llvmlite.binding as llvm
import pytest
from kernelfarm.devices.agent.neighbours import divide
from kernelfarm.devices.backends.bare.connection import Greeting
from kernelfarm.devices.backends.bare.detection import cores_to_pin, detect
from kernelfarm.runtime import cores
from kernelfarm.runtime.quota import quota_in_cores
from kernelfarm.runtime.targets import host
from kernelfarm.tuner.farm.farm import Farm
from kernelfarm.tuner.farm.placement import cores_to_measure_on
from kernelfarm.tuner.settings import Settings
from support.machines import BIG_LITTLE, INTEL_HYBRID, arm_cores, each_core
from support.tuning import ScriptedBuilder, SimulatedRunner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these files")

GROUPS = "/sys/fs/cgroup"


def mount(root, point, kind, options="rw"):
    return f"30 23 0:26 {root} {point} rw,nosuid shared:4 - {kind} cgroup {options}\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


UNIFIED = {"/proc/self/mountinfo": mount("/", GROUPS, "cgroup2")}
UNIT = UNIFIED | {"/proc/self/cgroup": "0::/system.slice/lab.service\n"}
QUOTAS_OF_TWO = {
    "container": UNIFIED | {"/proc/self/cgroup": "0::/\n", f"{GROUPS}/cpu.max": "200000 100000\n"},
    "systemd unit": UNIT | {f"{GROUPS}/system.slice/lab.service/cpu.max": "150000 100000\n"},
    "slice above the unit": UNIT
    | {
        f"{GROUPS}/system.slice/lab.service/cpu.max": "800000 100000\n",
        f"{GROUPS}/system.slice/cpu.max": "20000 10000\n",
    },
    "version 1 container": version_1(f"{GROUPS}/cpu,cpuacct", 200000)
    | {
        "/proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f\n",
        "/proc/self/mountinfo": mount("/docker/1f", f"{GROUPS}/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
    },
    "both versions, nested, with escapes": version_1("/my groups/job", 200000)
    | version_1("/my groups/job/step", -1)
    | {
        "/proc/self/cgroup": "4:cpu:/a\\x2db/job/step\n0::/init.scope\n",
        "/proc/self/mountinfo": mount("/", f"{GROUPS}/unified", "cgroup2")
        + mount("/a\\134x2db", "/my\\040groups", "cgroup", "rw,cpu"),
    },
    "no list of mounts": version_1(f"{GROUPS}/cpu", 200000),
}


@pytest.fixture
def pretend(monkeypatch):
    """Makes this process see another machine's cores, and its /proc and /sys."""
    read_text = pathlib.Path.read_text

    def forget():
        for function in (cores.core_quota, host._target_of, host._processor):
            function.cache_clear()

    def pretend(available, files):
        def read(path, *arguments, **options):
            if str(path).startswith(("/proc/", "/sys/", "/my groups/")):
                return files.get(str(path), "")
            return read_text(path, *arguments, **options)

        monkeypatch.setattr(pathlib.Path, "read_text", read)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(available))
        forget()

    yield pretend
    forget()


def pretend_arm(monkeypatch, cpu, features, hwcap=0, hwcap2=0):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(host, "_hardware_capabilities", lambda: (hwcap, hwcap2))


def local_run(**options):
    """The target of a local tune, and the cores that it may build on while it measures."""
    with Farm(Settings(builder=ScriptedBuilder(), runner=SimulatedRunner(), **options)) as farm:
        return farm.find_targets()["local"], farm.quiet_cores


@pytest.mark.parametrize("name", QUOTAS_OF_TWO)
def test_a_quota_of_two_on_64_cores_gives_two_threads(pretend, name):
    pretend(range(64), QUOTAS_OF_TWO[name])
    target, quiet = local_run()
    assert cores.usable_cores() == kf.Target.parse("native").cores == target.cores == 2
    assert not quiet
    assert len(local_run(threads=1)[1]) == 1


@pytest.mark.parametrize("text", ["max 100000\n", "", "200000 0\n", "nonsense"])
def test_a_group_without_a_quota_sets_no_limit(text):
    files = UNIT | {f"{GROUPS}/system.slice/lab.service/cpu.max": text, f"{GROUPS}/user.slice/cpu.max": "1 1"}
    assert quota_in_cores(lambda path: files.get(path, "")) is None


CLOCK = "cpufreq/cpuinfo_max_freq"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (each_core("cpu_capacity", [1002, 1024, 414, 414]), {0, 1}),
        (each_core("cpu_capacity", [1024] * 4) | each_core(CLOCK, [33, 51, 33, 51]), {1, 3}),
        (each_core(CLOCK, [48, 50, 48, 48]), {0, 1, 2, 3}),
        (each_core(CLOCK, [50, 20]), {0, 1, 2, 3}),
        (arm_cores("0xd08", "0xd08", "0xd03", "0xd03") | each_core(CLOCK, [15, 15, 18, 18]), {0, 1}),
        (
            arm_cores("0xd05", "0xd41", "0xd41", "0xd44") | each_core("cpu_capacity", [325, 870, 870, 1024]),
            {3},
        ),
    ],
    ids=["capacity", "dense cores", "favoured core", "partly known", "slower clock", "three kinds"],
)
def test_the_fastest_kind_of_core(files, expected):
    assert cores.fastest_cores(range(4), lambda path: files.get(path, "")) == expected


def test_an_intel_hybrid_measures_on_its_performance_cores_with_their_caches(pretend):
    pretend(range(8), INTEL_HYBRID)
    target, quiet = local_run()
    assert (target.cores, target.l1_bytes, quiet) == (4, 48 << 10, {4, 5, 6, 7})
    everything = frozenset(range(8))
    assert [cores_to_measure_on(everything, threads) for threads in (2, 5)] == [{1, 3}, {0, 1, 2, 3, 7}]
    assert divide(range(8), {1: None, 2: None}) == {1: (0, 1), 2: (2, 3)}
    assert divide(range(8), {1: (0, 1, 2, 3), 2: None})[2] == (4, 5, 6, 7)
    pretend(range(4, 8), INTEL_HYBRID)
    assert kf.Target.parse("native").l1_bytes == 32 << 10


@pytest.mark.parametrize(
    ("available", "expected"),
    [(range(6), ("cortex-a76", 2, 512 << 10)), (range(4), ("cortex-a55", 4, 128 << 10))],
)
def test_big_and_little_cores_are_each_described_as_themselves(pretend, monkeypatch, available, expected):
    pretend_arm(monkeypatch, "cortex-a76", ["neon"])
    files = BIG_LITTLE | {"/proc/self/status": f"Cpus_allowed_list:\t0-{max(available)}\n"}
    pretend(available, files)
    board = detect(Greeting("aarch64", len(available), 0, 0, 0), lambda path: files.get(path, ""))
    for target in (kf.Target.parse("native"), board):
        assert (target.cpu, target.cores, target.l2_bytes) == expected
    assert cores_to_pin(lambda path: files.get(path, "")) == set(available) - {0, 1, 2, 3}


def test_a_virtual_machine_on_apple_silicon_has_the_features_in_its_hwcap(pretend, monkeypatch):
    atomics, half_precision, dot_product, int8_matrices = 1 << 8, 1 << 10, 1 << 20, 1 << 13
    pretend_arm(
        monkeypatch, "generic", ["neon", "lse"], atomics | half_precision | dot_product, int8_matrices
    )
    pretend(range(2), arm_cores("0x000", "0x000", implementer="0x61"))
    assert kf.Target.parse("native").features == ("+dotprod", "+fullfp16", "+i8mm", "+lse")


def test_hwcap_is_what_the_kernel_gave_the_process():
    words = memoryview(pathlib.Path("/proc/self/auxv").read_bytes()).cast("L")
    given = dict(zip(words[::2], words[1::2], strict=True))
    # On x86, glibc puts its own value in the place of the first word.
    assert host._hardware_capabilities()[1] == given.get(26, 0)
