"""What a machine with a GPU runs: the benchmark, and the script that prepares for it."""

import argparse
import hashlib
import importlib
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import gpu_rates
import offline_gpu
import pytest
from kernelfarm.runtime.cuda.assembling import find_ptxas

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "gpu.py"


@pytest.mark.parametrize(("capability", "depth"), [(75, 8), (90, 16)])
def test_ptxas_accepts_the_loops_that_measure_the_rates(capability, depth, tmp_path):
    fixed = [each for each in vars(gpu_rates).values() if isinstance(each, gpu_rates.Loop)]
    for loop in (*fixed, gpu_rates.tensor_products(depth), gpu_rates.sweep(1024)):
        (source := tmp_path / "loop.ptx").write_bytes(loop.ptx(capability))
        subprocess.run([find_ptxas(), f"--gpu-name=sm_{capability}", source], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_with_no_gpu_the_benchmark_fails_and_records_why(stand_in, tmp_path):
    importlib.import_module("support.pytorch")
    command = [sys.executable, BENCHMARK, "--figures", figures := tmp_path / "figures.jsonl"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | stand_in | {"CUDA_STAND_IN": "no-gpu"}
    )
    assert done.returncode == 2 and "no CUDA-capable device" in json.loads(figures.read_text())["error"]


def test_a_bundle_that_is_incomplete_or_for_another_python_is_refused(tmp_path):
    def refused(message):
        with pytest.raises(SystemExit, match=message):
            offline_gpu.run(argparse.Namespace(bundle=tmp_path, out=tmp_path / "out", seconds=1))

    refused("has no manifest.json")
    parts = {"part-1": b"one", "part-2": b"two", "part-3": b"three"}
    manifest = {"python": "2.7", "machine": os.uname().machine}
    manifest["parts"] = {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    refused("for another Python")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"python": sysconfig.get_python_version()}))
    (tmp_path / "part-1").write_bytes(b"one")
    (tmp_path / "part-2").write_bytes(b"tw")
    refused("missing or damaged: part-2, part-3")
    for name, data in parts.items():
        (tmp_path / name).write_bytes(data)
    assert offline_gpu.read_bundle(tmp_path) == b"onetwothree"


def test_a_step_fails_at_its_time_limit_and_keeps_what_it_printed(tmp_path):
    command = ["sh", "-c", "echo begun; exec sleep 60"]
    assert not offline_gpu.run_step("slow", command, 5.3, tmp_path, dict(os.environ))
    assert (tmp_path / "slow.log").read_text() == "begun\n"
    assert json.loads((tmp_path / "figures.jsonl").read_text())["outcome"] == "out of time"
