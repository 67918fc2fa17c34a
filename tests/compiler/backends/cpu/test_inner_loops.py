"""An emulator says nothing of speed, so for other processors the machine code itself is checked."""

import re

import kernelfarm as kf
import numpy as np
import pytest
from inner_loops import first_ranked_matmul, inner_loop

TARGETS = [
    "raspberry-pi-5",
    "graviton3",
    "x86-64-avx2",
    "x86-64-avx512",
    "riscv64-v",
    "riscv64-v -mattr=+zvl256b",
]


@pytest.mark.parametrize("target", TARGETS)
def test_the_first_ranked_matmul_is_vector_fmas_with_no_spills(target):
    loop = inner_loop(first_ranked_matmul(target))
    assert len(loop.vector_fmas) >= max(8, 0.4 * len(loop.instructions))
    assert not loop.other_arithmetic
    assert not loop.stack_accesses


@pytest.mark.parametrize("target", ["raspberry-pi-5", "x86-64-avx2", "riscv64-v"])
def test_a_tile_too_large_for_the_registers_is_seen_to_spill(target):
    schedule = kf.Schedule(kf.ops.matmul(12, kf.Target.parse(target).vector_bytes * 2, 64))
    i, j, k = schedule.loops("C")
    outer, inner = schedule.split(j, kf.Target.parse(target).vector_bytes)
    schedule.reorder(outer, k, i, inner)
    schedule.accumulate_at(outer)
    schedule.unroll(i)
    schedule.vectorize(inner)
    assert inner_loop(kf.build(schedule, target)).stack_accesses


@pytest.mark.parametrize("target", ["raspberry-pi-5", "x86-64-avx2"])
def test_a_tile_stays_in_registers_when_its_last_unrolled_step_is_partial(target):
    data, k = kf.placeholder((64, 50), "float32", "data"), kf.reduce_axis(50)
    schedule = kf.Schedule(kf.Workload([data], [kf.compute(64, lambda i: kf.sum(data[i, k], k), "total")]))
    steps, lanes = schedule.split(schedule.loops("total")[1], 16)
    schedule.unroll(steps)
    schedule.vectorize(lanes)
    assert not re.search(r"\b(rsp|sp)\b", kf.build(schedule, target).source("asm"))


@pytest.mark.parametrize(("rows", "tail_steps"), [(4 * 8 + 3, 8), (4 * 64 + 3, 1)])
def test_only_a_rare_tail_keeps_its_steps_in_a_loop(rows, tail_steps):
    schedule = kf.Schedule(kf.ops.matmul(rows, 8, 8))
    i, j, k = schedule.loops("C")
    _, inner = schedule.split(i, 4)
    schedule.reorder(k, inner, j)
    schedule.unroll(k), schedule.unroll(inner), schedule.vectorize(j)
    text = kf.build(schedule, "x86-64-avx2").source("ll")
    assert text.count("= call <8 x float> @llvm.fmuladd") == 4 * 8 + 3 * tail_steps
    a, b = (np.arange(size * 8, dtype=np.float32).reshape(size, 8) % 7 for size in (rows, 8))
    np.testing.assert_array_equal(kf.build(schedule)(a, b), a @ b)
