import subprocess
import sys

import kernelfarm as kf
import pytest
from kernelfarm.tuner.search import Search, first_choice


@pytest.mark.parametrize("target", ["x86-64-avx2", "cuda -arch=sm_90"])
def test_the_first_choice_is_what_a_search_proposes_first_with_any_seed(target):
    workload, target = kf.ops.dense(48, 96, 64, activation="relu"), kf.Target.parse(target)
    for seed in (1, 2):
        [proposed] = Search(workload, target, threads=2, seed=seed).propose(1)
        assert first_choice(workload, target, 2).trace == proposed.trace


def test_without_a_number_of_threads_the_first_choice_uses_every_core():
    workload, target = kf.ops.reduce((1 << 20,)), kf.Target.parse("x86-64-avx2")
    traces = [first_choice(workload, target, threads).trace for threads in (None, target.cores, 1)]
    assert traces[0] == traces[1] != traces[2]


def test_the_first_choice_for_a_cpu_imports_neither_the_farm_nor_the_rules_for_gpus():
    program = """
import sys
import kernelfarm as kf
from kernelfarm.tuner.search import first_choice
first_choice(kf.ops.matmul(8, 8, 8), kf.Target.parse("native"), 1)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "kernelfarm.tuner.spaces.cpu" in loaded
    parts = ("devices", "rpc", "tuner.farm", "tuner.run", "tuner.spaces.cuda")
    assert not loaded & {"grpc", "ray", *(f"kernelfarm.{part}" for part in parts)}
