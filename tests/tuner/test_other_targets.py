"""Tuning for another target than the device's own."""

import json

import kernelfarm as kf
import pytest
from support.lab import kernelfarm
from support.tuning import SMALL_MATMUL, SimulatedRunner, simulate

parse = kf.Target.parse
BASELINE = f"llvm -mtriple={parse('native').triple}"


def test_a_portable_build_finds_what_was_tuned_for_it_here(tmp_path):
    tuned = kernelfarm("tune", *SMALL_MATMUL, "--target", BASELINE, "--trials", 2, "--json", cwd=tmp_path)
    assert tuned.returncode == 0, tuned.stderr
    [result] = json.loads(tuned.stdout)["results"]
    assert result["threads"] == parse("native").cores
    built = kernelfarm("build", *SMALL_MATMUL, "--target", BASELINE, "-o", "m.kfm", "--json", cwd=tmp_path)
    assert json.loads(built.stdout)["record"] == result["record"]
    assert kf.load(tmp_path / "m.kfm").target.identity == parse(BASELINE).identity


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("riscv64", "cannot tune for .*riscv64"),
        ("x86-64-avx", "Did you mean"),
    ],
)
def test_a_target_that_this_machine_cannot_run_is_refused(target, message):
    with pytest.raises(kf.TargetError, match=message):
        kf.tune(kf.ops.matmul(4, 4, 4), target=target)


def test_a_runner_is_held_to_its_own_target_only_if_it_has_one():
    assert simulate(2, target="riscv64").target == parse("riscv64")
    runner = SimulatedRunner()
    runner.target = "raspberry-pi-4"
    with pytest.raises(kf.TargetError, match="lacks dotprod"):
        simulate(2, target="raspberry-pi-5", runner=runner)


@pytest.mark.parametrize(
    ("target", "device", "kibibytes"), [("nvidia/a100", "nvidia/a10", 99), ("nvidia/t4", "nvidia/h100", 64)]
)
def test_shared_memory_must_fit_both_gpus(target, device, kibibytes):
    assert parse(target).measured_on(parse(device)).shared_bytes == kibibytes << 10
