"""An emulator says nothing of speed, so for other processors the machine code itself is checked."""

import kernelfarm as kf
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
