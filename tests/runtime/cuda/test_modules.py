"""Targets and modules for a GPU, on a machine that need not have one."""

import pickle
from pathlib import Path

import kernelfarm as kf
import pytest
from kernelfarm.runtime.cuda import assembling
from kernelfarm.runtime.cuda.target import newest_architecture
from support.gpu_schedules import SM_90, assert_exact, row_reduction, tiled_matmul
from support.lab import kernelfarm

parse = kf.Target.parse


@pytest.mark.parametrize(
    "spelling",
    ["nvidia/h100", "NVIDIA/H100", "cuda -arch=SM_90a", "cuda -arch=9.0", {"kind": "cuda", "arch": 90}],
)
def test_a_gpu_has_many_spellings(spelling):
    assert parse(spelling) == parse(SM_90) and parse(spelling).identity == SM_90


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("cuda", "needs its architecture"),
        ("cuda -arch=sm_70", "Known: sm_75"),
        ("cuda -arch=sm_90 -mcpu=znver3", "not an option of a cuda target"),
        ("cuda -arch=sm_90 -num-cores=many", "positive integer"),
    ],
)
def test_a_bad_gpu_target_is_explained(spelling, message, stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN", "no-driver")
    with pytest.raises(kf.TargetError, match=message):
        parse(spelling)


def test_a_module_runs_on_its_own_architecture_and_later_ones():
    parse(SM_90).check_runs(parse("nvidia/t4"))
    for device, module in (("nvidia/t4", SM_90), ("native", SM_90), (SM_90, "native")):
        with pytest.raises(kf.TargetError, match="cannot run on"):
            parse(device).check_runs(parse(module))
    assert (newest_architecture(86), newest_architecture(130)) == ("sm_86", "sm_121")
    with pytest.raises(kf.TargetError, match="sm_75 or later"):
        newest_architecture(70)


@pytest.mark.parametrize("number", [75, 86, 87, 89, 100, 103, 110, 120, 121])
def test_every_architecture_compiles(number):
    module = kf.build(row_reduction(4, 64, 64), f"cuda -arch=sm_{number}")
    assert f".target sm_{number}" in module.source("ptx")
    # The pinned ptxas is older than sm_110, whose PTX is then left to the driver.
    assert bool(assembling.unpack(module.code)[1]) == (number != 110)


def test_without_ptxas_a_module_holds_ptx_alone(monkeypatch, stand_in):
    monkeypatch.setattr(assembling, "find_ptxas", lambda: None)
    schedule = row_reduction(4, 64, 64)
    module = kf.build(schedule, SM_90)
    assert module.kernels[0].launches[0].registers is None and not assembling.unpack(module.code)[1]
    assert_exact(module, schedule.workload)


def test_ptxas_is_found_beside_another_folder_of_nvidia_s_wheels(monkeypatch, tmp_path):
    """An offline bundle lies so beside a machine's own PyTorch."""
    expected = assembling.find_ptxas()
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", "")
    assert expected and assembling.find_ptxas.__wrapped__() == expected


def test_a_call_that_no_gpu_has_is_refused_at_build_time():
    ir = "define ptx_kernel void @k() { call void @misspelt() ret void } declare void @misspelt()"
    with pytest.raises(kf.BuildError, match="misspelt"):
        assembling.compile_code(ir, parse(SM_90))


def test_a_module_keeps_its_launches_in_a_file(tmp_path):
    module = kf.build([tiled_matmul(), kf.ops.softmax(4, 8)], SM_90)
    module.save(tmp_path / "two.kfm")
    for copy in (kf.load(tmp_path / "two.kfm"), pickle.loads(pickle.dumps(module))):
        assert (copy.target, copy.kernels, copy.code) == (module.target, module.kernels, module.code)
    with pytest.raises(kf.ArgumentError, match="only modules for a CPU"):
        module.save(tmp_path / "two.so")


def test_a_stored_module_of_the_first_format_still_runs(gpu):
    module = kf.load(Path(__file__).parents[2] / "fixtures" / "gpu-module-v1.kfm")
    assert_exact(module, kf.Trace.from_json(module.kernels[0].trace).apply(kf.ops.matmul(9, 7, 5)).workload)


def test_the_command_line_shows_ptx_with_no_gpu_and_no_records(tmp_path):
    arguments = "show softmax m=64 n=64 --target nvidia/a100 --untuned --as ptx"
    done = kernelfarm(*arguments.split(), cwd=tmp_path)
    assert ".target sm_80" in done.stdout and "shfl.sync" in done.stdout, done.stderr
