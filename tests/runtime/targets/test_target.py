import dataclasses
import os
import pickle
import subprocess
import sys

import kernelfarm as kf
import pytest
from kernelfarm.runtime.targets.tags import TAGS

parse = kf.Target.parse
ARM64 = "llvm -mtriple=aarch64-linux-gnu"
RISCV = "llvm -mtriple=riscv64-linux-gnu"
X86 = "llvm -mtriple=x86_64-linux-gnu"


@pytest.mark.parametrize(
    "spelling",
    [
        " Raspberry-Pi-4\r\n",
        f"{ARM64} -mcpu=cortex-a72 -mattr=+neon",
        "LLVM --mtriple=arm64-unknown-linux-gnu -mcpu=Cortex-A72 -mattr=crypto,+crc -num-cores=2",
        "llvm -keys=arm_cpu,cpu -device=arm_cpu -model=bcm2711 -mtriple=aarch64-linux-gnu -mcpu=cortex-a72",
        {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72", "mattr": ["+neon"]},
        '{"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72", "num_cores": 4}',
        {"tag": "raspberry-pi-4"},
        "\ufeffraspberry_pi_4",
        "llvm\u00a0-mtriple aarch64-linux-gnu\r\n  -mcpu cortex-a72 -num-cores 4 -mattr=+neon, +crc",
        "raspberry-pi-4 -mattr=+dotprod -MATTR=-dotprod -mfloat-abi=HARD",
        '\ufeff{"kind": "llvm", "tag": "", "mtriple": "arm64-linux", "mcpu": "cortex-a72", "mabi": null}',
    ],
)
def test_spellings_of_one_processor_share_an_identity(spelling):
    assert parse(spelling).identity == "llvm -mtriple=aarch64-unknown-linux-gnu -mcpu=cortex-a72"


@pytest.mark.parametrize("name", [*TAGS, "native", "x86-64-avx512 -mattr=-avx2,+gfni", "armv7 -mattr=-neon"])
def test_a_target_survives_every_way_of_writing_it_down(name):
    target = parse(name)
    assert kf.Target.from_json(target.to_json()) == pickle.loads(pickle.dumps(target)) == target
    assert parse(target.identity).identity == target.identity


@pytest.mark.parametrize(
    ("name", "vector_bytes", "registers"),
    [
        ("x86-64", 16, 16),
        ("x86-64-avx2", 32, 16),
        ("x86-64-avx512", 64, 32),
        ("x86-64-avx512 -mattr=-avx512f", 32, 16),
        ("graviton3", 16, 32),
        ("armv7", 16, 16),
        ("armv7 -mattr=-neon", 0, 16),
        ("riscv64", 0, 32),
        ("riscv64-v", 16, 32),
        ("riscv64-v -mattr=+zvl256b", 32, 32),
        (f"{RISCV} -mcpu=spacemit-x60", 32, 32),
        (f"{RISCV} -mcpu=spacemit-x60 -mattr=-v", 0, 32),
    ],
)
def test_vector_units(name, vector_bytes, registers):
    assert (parse(name).vector_bytes, parse(name).vector_registers) == (vector_bytes, registers)


def test_features_follow_what_they_imply():
    assert parse("raspberry-pi-5").has("dotprod") and not parse("raspberry-pi-4").has("dotprod")
    assert parse(f"{ARM64} -mattr=+v8.4a").has("dotprod")
    assert parse("x86-64 -mattr=+avx2 -MATTR=+fma").has("avx2")
    assert parse("x86-64 -mattr=+avx2").has("sse4.1")
    assert not parse("x86-64-avx2 -mattr=-avx").has("fma")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("rasberry-pi-5", "Did you mean raspberry-pi-5"),
        (f"{X86} -mcpu=haswel", "Did you mean haswell"),
        (f"{ARM64} -mcpu=cortex-a766", "Did you mean cortex-a76"),
        (f"{X86} -mcpu=cortex-a72", "add -mtriple=aarch64"),
        (f"{X86} -mcpu=i686", "not a CPU of x86_64"),
        ("armv7 -mcpu=cortex-m4", "not a CPU of arm"),
        (f"{ARM64} -mattr=+dotprd", "Did you mean dotprod"),
        ("llvm -mtriple=arch64-linux-gnu", "Did you mean aarch64-unknown-linux-gnu"),
        ("llvm -mtriple=armv7-linux-gnueabi", "armv7-unknown-linux-gnueabihf"),
        ("llvm -mtriple=x86_64-pc-windows-msvc", "not a triple"),
        (f"{X86} -mattr=-sse2", "cannot be turned off"),
        (f"{RISCV} -mabi=lp64", "lp64d"),
        ("llvm -mcpus=haswell", "Did you mean mcpu"),
        ("llvm -mcpu", "-name=value"),
        ("llvm mcpu=haswell", "-name=value"),
        ("llvm -mcpu=haswell -MCPU=znver3", "twice"),
        ({"num_cores": 2, "num-cores": 4}, "twice"),
        (f"{ARM64} -mattr=+fp16", "Did you mean fullfp16"),
        ("cortex-a72", "write 'llvm -mtriple=aarch64-unknown-linux-gnu -mcpu=cortex-a72'"),
        ("x86_64-linux-gnu", "write 'llvm -mtriple=x86_64-unknown-linux-gnu'"),
        ("llvm -num-cores=0", "positive integer"),
        ("llvm -mcpu='haswell", "closing quotation"),
        ("{kind", "cannot read"),
        ("", "empty"),
        (None, "a string, a dict or a Target"),
    ],
)
def test_a_mistake_is_named(description, message):
    with pytest.raises(kf.TargetError, match=message):
        parse(description)


@pytest.mark.parametrize(
    "text", ["", "[]", "3", '{"triple": 1, "cpu": 2}', '{"cpu": "generic"}', "[" * 10**5]
)
def test_bad_json_is_a_target_error(text):
    with pytest.raises(kf.TargetError):
        kf.Target.from_json(text)


def test_a_device_runs_only_what_it_has_the_features_for():
    parse("raspberry-pi-5").check_runs(parse("raspberry-pi-4"))
    with pytest.raises(kf.TargetError, match=r"cortex-a76.*cortex-a72.*lacks dotprod"):
        parse("raspberry-pi-4").check_runs(parse("raspberry-pi-5"))
    with pytest.raises(kf.TargetError, match="operating system"):
        parse("apple-m1").check_runs(parse("aarch64"))
    with pytest.raises(kf.TargetError, match="zvl256b"):
        parse("riscv64-v").check_runs(parse("riscv64-v -mattr=+zvl256b"))


def test_hints_are_no_part_of_the_identity():
    target = parse("raspberry-pi-5")
    assert dataclasses.replace(target, cores=1, l2_bytes=1 << 20).identity == target.identity


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes to cores")
def test_the_host_reports_the_cores_that_the_process_may_use():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert parse("native").cores == 1
    finally:
        os.sched_setaffinity(0, before)


def test_llvm_accepts_every_cpu_and_every_change_of_one_feature():
    script = """
from kernelfarm.runtime.targets.architectures import ARCHITECTURES
from kernelfarm.runtime.llvm import compile_object
from kernelfarm.runtime.targets.target import Target

ir = "define <4 x float> @f(<4 x float> %x) nounwind { %y = fmul <4 x float> %x, %x ret <4 x float> %y }"
for each in ARCHITECTURES.values():
    richest = max(each.cpus, key=lambda cpu: len(each.cpus[cpu]))
    optional = set(each.significant.split()) - each.enabled(each.default_cpu, ())
    options = [(cpu, ()) for cpu in each.cpus]
    options += [(each.default_cpu, (f"+{name}",)) for name in optional]
    options += [(richest, (f"-{name}",)) for name in optional]
    for cpu, features in options:
        print(each.name, cpu, features, flush=True)
        compile_object(ir, Target(triple=each.triples["linux"], cpu=cpu, features=features))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout[-100:]
