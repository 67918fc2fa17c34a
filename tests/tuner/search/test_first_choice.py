import subprocess
import sys

import kernelfarm as kf
import pytest
from kernelfarm.tuner.search import Search, first_choice
from kernelfarm.tuner.spaces.plan import word_of
from support.schedule_cases import assert_right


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


def chosen(workload, target, threads=1):
    """Decisions follow the registers and caches, so they are for a named processor."""
    assert_right(first_choice(workload, kf.Target.parse("native"), threads))
    schedule = first_choice(workload, kf.Target.parse(target), threads)
    return {word_of(name): option for name, option in schedule.trace.decisions.items()}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_vector_times_a_large_matrix_reads_a_few_long_rows_at_a_time(threads):
    decisions = chosen(kf.ops.matmul(1, 2048, 1030), "x86-64-avx2", threads)
    assert decisions["depth"] <= 12 and 1024 <= decisions["columns"] <= 2048 // threads


@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (2, "float32"), (1, "int8")])
def test_weights_that_are_used_once_are_read_in_several_streams(rows, dtype):
    decisions = chosen(kf.ops.dense(rows, 1000, 1100, dtype=dtype), "x86-64-avx512")
    (height, vectors), lanes = decisions["tile"], 16
    streams = vectors * lanes // decisions["panel"] if "panel" in decisions else height
    assert streams >= 4 and decisions["lookahead"]


@pytest.mark.parametrize("filters", [4, 24])
def test_no_tile_of_a_grouped_convolution_reaches_into_two_groups(filters):
    decisions = chosen(kf.ops.conv2d(1, 12, 18, 18, 3 * filters, groups=3), "x86-64-avx512")
    block, height = decisions.get("rows", filters), decisions["tile"][0]
    assert decisions["axes"][1] == (1,) and (block == filters or filters % height == 0 == block % filters)
    assert filters > 4 or decisions["tile"][0] == 4
