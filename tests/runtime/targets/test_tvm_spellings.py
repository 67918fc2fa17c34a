"""Targets as TVM's users write them, and as TVM prints them."""

import json

import kernelfarm as kf
import pytest
from kernelfarm.runtime.targets.tvm import TVM_TAGS

parse = kf.Target.parse
PI = {"kind": "llvm", "keys": ["arm_cpu", "cpu"], "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}
A100 = {"kind": "cuda", "tag": "", "arch": "sm_80", "l2_cache_size_bytes": 7 << 20, "max_num_threads": 1024}


@pytest.mark.parametrize(
    ("spelling", "ours"),
    [
        ("nvidia/nvidia-a100", "nvidia/a100"),
        ("NVIDIA/GeForce-RTX-4090", "nvidia/rtx-4090"),
        ("nvidia/geforce-rtx-2080-ti", "cuda -arch=sm_75"),
        ("nvidia/jetson-orin-nano", "cuda -arch=sm_87"),
        ("nvptx -mtriple=nvptx64-nvidia-cuda -mcpu=sm_86", "cuda -arch=sm_86"),
        (json.dumps(A100), "nvidia/a100"),
        (A100 | {"tag": "my-lab/gpu"}, "nvidia/a100"),
        ("raspberry-pi/4b-aarch64", "raspberry-pi-4"),
        ("arm/rasp3b -mattr=+vfp4", "armv7 -mattr=+vfp4"),
        ("aws/cpu/c5.12xlarge", "x86-64 -mcpu=cascadelake"),
        ("llvm -device=arm_cpu -model=ultra96 -target=aarch64-linux-gnu", "aarch64"),
        ("llvm -device=arm_cpu -model=pynq -mtriple=armv7a-linux-eabi -mattr=+neon", "armv7"),
        (json.dumps(PI | {"feature.has_sve": False, "feature.is_aarch64": True}), "raspberry-pi-4"),
        (PI | {"tag": "raspberry-pi/4b-aarch64", "mattr": ("+neon",)}, "raspberry-pi-4"),
        ("llvm -keys=cpu -model=unknown", "native"),
    ],
)
def test_a_spelling_is_read_in_silence(spelling, ours, caplog):
    assert parse(spelling).identity == parse(ours).identity
    assert not caplog.records


@pytest.mark.parametrize(
    ("spelling", "ours", "note"),
    [
        ("llvm -keys=cpu -link-params=0", "native", "-link-params"),
        ("llvm -libs mkl,cblas -opt-level=3", "native", "-libs, -opt-level"),
        ("aarch64 --system-lib -mattr -sve --runtime=c++", "aarch64", "-system-lib, -runtime"),
        ("llvm -fast-math", "native", "-fast-math"),
        (json.dumps(A100 | {"host": PI, "libs": ["cudnn"]}), "nvidia/a100", "-host, -libs"),
        ("llvm -mtriple=arm64-apple-darwin22.1.0 -mcpu=apple-latest", "apple-m1", "apple-m1 in place of"),
        ("riscv/spacemit-k3", "riscv/licheepi3a", "spacemit-x60 in place of"),
    ],
)
def test_what_has_no_meaning_here_gets_one_note(spelling, ours, note, caplog):
    assert parse(spelling).identity == parse(ours).identity
    [message] = caplog.messages
    assert note in message


def test_every_tag_is_a_target_and_hints_are_kept():
    assert {parse(tag).architecture for tag in TVM_TAGS} == {"x86_64", "aarch64", "arm", "riscv64", "nvptx64"}
    assert parse(A100).l2_bytes == parse(A100 | {"tag": "nvidia/nvidia-a100"}).l2_bytes == 7 << 20


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("llvm -device=arm_cpu -model=ultra96", "Add its triple.*the tag arm/ultra96"),
        ("llvm -device=arm_cpu -model=bcm2837 -mattr=+neon", "Add its triple"),
        ("llvm -model=rk3399", "Add its triple"),
        ("llvm -device=mali", "Add its triple"),
        ({"kind": "llvm", "keys": ["riscv_cpu", "cpu"]}, "Add its triple"),
        ("llvm -target=aarch64-linux-gnu -mtriple=riscv64-linux-gnu", "twice"),
        ("nvidia/geforce-gtx-1080-ti", r"sm_75 \(Turing\) or later"),
        ("nvidia/nvidia-v100", r"sm_75 \(Turing\) or later"),
        ("opencl -device=mali", "only for CPUs"),
        ("qcom/hexagon-v68", "only for CPUs"),
        ("arm/rasp4", "Did you mean arm/rasp4b"),
    ],
)
def test_other_hardware_is_never_taken_for_this_machine_or_a_similar_name(spelling, message):
    with pytest.raises(kf.TargetError, match=message):
        parse(spelling)
