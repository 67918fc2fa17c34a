"""A board's target, from what real emulators report and from files written in the form that Linux gives."""

import kernelfarm as kf
import pytest
from kernelfarm.devices.backends.bare.backend import BareBackend
from kernelfarm.devices.backends.bare.connection import Connection, Greeting
from kernelfarm.devices.backends.bare.detection import detect
from kernelfarm.runtime.cores import available_cores
from support.emulators import EMULATORS
from support.machines import each_core


def arm_cores(*parts, implementer="0x41"):
    return "".join(f"CPU implementer\t: {implementer}\nCPU part\t: {part}\n\n" for part in parts)


def detected(name, cpuinfo="", files=()):
    emulator = EMULATORS[name]
    connection = Connection.emulated(emulator.command.split(), kf.Target.parse(emulator.target).architecture)
    connection.close()
    return detect(connection.greeting, lambda path: {"/proc/cpuinfo": cpuinfo, **dict(files)}.get(path, ""))


@pytest.mark.parametrize(
    ("name", "cpuinfo", "expected"),
    [
        ("aarch64", arm_cores("0xd08"), "raspberry-pi-4"),
        ("aarch64", arm_cores("0xd03", "0xd08"), "raspberry-pi-4"),
        ("aarch64", arm_cores("0xd08", implementer="0x51"), "aarch64"),
        ("dotprod", arm_cores("0xd0b"), "raspberry-pi-5"),
        ("dotprod", arm_cores("0xd42"), "jetson-orin"),
        ("aarch64", arm_cores("0xd0b"), "raspberry-pi-5 -mattr=-dotprod,-fullfp16,-lse"),
        ("armv7", arm_cores("0xc09"), "armv7 -mcpu=cortex-a9"),
        ("riscv64", "", "riscv64"),
        (
            "riscv64",
            "isa\t: rv64imafdc_zba_zbb\nuarch\t: sifive,u74-mc\n",
            "riscv64 -mcpu=sifive-u74 -mattr=+zba,+zbb",
        ),
        ("riscv64", "isa\t: rv64imafdcv_zba\nisa\t: rv64imafdcv\n", "riscv64"),
        ("rvv", "", "riscv64-v -mattr=+zvl256b"),
    ],
)
def test_the_processor_is_recognised(name, cpuinfo, expected):
    assert detected(name, cpuinfo).identity == kf.Target.parse(expected).identity


def test_an_x86_board_gets_the_highest_level_that_it_has():
    flags = "flags\t: sse sse2 pni ssse3 sse4_1 sse4_2 popcnt abm bmi1 bmi2 movbe f16c fma avx avx2"
    for text, expected in [(flags, "x86-64-v3"), (flags.removesuffix(" avx2"), "x86-64-v2")]:
        target = detect(
            Greeting("x86_64", 2, 0, 0, 0), lambda path, text=text: text * (path == "/proc/cpuinfo")
        )
        assert target.cpu == expected and target.has("fma")


@pytest.mark.parametrize(
    ("name", "kernel", "emulated"),
    [
        ("aarch64", "x86_64", True),
        ("aarch64", "aarch64", False),
        ("armv7", "aarch64", False),
        ("armv7", "", False),
    ],
)
def test_a_board_on_a_foreign_kernel_is_an_emulator(name, kernel, emulated):
    assert detected(name, files={"/proc/sys/kernel/arch": kernel}).emulated == emulated


def test_caches_are_read_and_the_last_stands_in_for_l3():
    caches = [("1", "Data", "64K"), ("1", "Instruction", "48K"), ("2", "Unified", "1024K")]
    files = {
        f"/sys/devices/system/cpu/cpu0/cache/index{index}/{name}": f"{value}\n"
        for index, cache in enumerate(caches)
        for name, value in zip(("level", "type", "size"), cache, strict=True)
    }
    target = detected("aarch64", files=files)
    assert (target.l1_bytes, target.l2_bytes, target.l3_bytes) == (64 << 10, 1 << 20, 1 << 20)


@pytest.mark.parametrize(
    ("name", "claim", "lacking"),
    [
        ("aarch64", "raspberry-pi-5", "dotprod"),
        ("riscv64", "riscv64-v", "v"),
        ("rvv", "riscv64-v -mattr=+zvl512b", "zvl512b"),
        ("armv7", "armv7 -mcpu=cortex-a7", "hwdiv-arm"),
    ],
)
def test_a_target_that_the_emulator_cannot_live_up_to_is_refused(name, claim, lacking):
    with pytest.raises(kf.TargetError, match=f"lacks {lacking}"):
        BareBackend(emulator=EMULATORS[name].command, target=claim)


def test_a_cache_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(kf.BuildError, match="Set XDG_CACHE_HOME"):
        BareBackend(emulator="env", target="x86-64")


@pytest.mark.skipif(len(available_cores()) < 2, reason="there is only one core")
@pytest.mark.parametrize("name", ["aarch64", "armv7"])
def test_a_board_with_two_kinds_of_core_runs_kernels_on_the_fast_one(name, monkeypatch):
    fast, read_file = max(available_cores()), Connection.read_file
    files = each_core("cpu_capacity", [400] * fast + [1024]) | {"/sys/devices/cpu_core/cpus": f"0-{fast}"}
    monkeypatch.setattr(Connection, "read_file", lambda self, path: files.get(path) or read_file(self, path))
    backend = BareBackend(emulator=EMULATORS[name].command, target=EMULATORS[name].target)
    status = backend._connection.read_file("/proc/self/status")
    backend.close()
    assert backend.target.cores == 1 and f"Cpus_allowed_list:\t{fast}\n" in status
