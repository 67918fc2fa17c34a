"""Compiled models against the reference, and their memory plans. KERNELFARM_GRAPHS sets how many."""

import itertools
import os
import random
import re

import kernelfarm as kf
import pytest
from kernelfarm.compiler.backends.cpu.models import CpuModelEmitter
from kernelfarm.compiler.graph.linking import memory
from kernelfarm.compiler.graph.linking.memory import Lifetime, live_bytes, plan_memory
from kernelfarm.runtime.module.manifest import StepAddress, StepCall
from support.random_graphs import RandomGraph

POISON = """define internal i32 @poison{0}(ptr %arguments, ptr %shapes, ptr %context) {{
  %buffer = load ptr, ptr %arguments
  call void @llvm.memset.p0.i64(ptr %buffer, i8 -1, i64 {0}, i1 false)
  ret i32 0
}}"""


@pytest.fixture
def poisoning(monkeypatch):
    """After each step, further steps fill with NaN the buffers that the plan frees there."""
    finish = CpuModelEmitter.finish

    def with_poison(emitter, model, calls):
        first_pool = len(model.inputs) + len(model.outputs) + 1
        bases = {pool.name: base for base, pool in enumerate(model.plan.pools, first_pool)}
        steps = [[call] for call in calls]
        for buffer in model.plan.buffers:
            symbol, place = f"poison{buffer.bytes}", StepAddress(bases[buffer.pool], buffer.offset)
            emitter.module_writer.symbols[symbol] = POISON.format(buffer.bytes)
            steps[buffer.last].append(StepCall(symbol, (place,), place))
        return finish(emitter, model, [call for step in steps for call in step])

    monkeypatch.setattr(CpuModelEmitter, "finish", with_poison)


def check(seed):
    graph, pools = RandomGraph(seed), {"fast": 2048, "main": None} if seed % 3 == 0 else None
    module = kf.compile(graph.model, threads=1 + seed % 2, pools=pools)
    graph.assert_right(module(*graph.inputs))
    graph.assert_right(module(*graph.inputs, threads=3))
    return module.plan


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELFARM_GRAPHS", 30))))
def test_random_graphs_equal_the_reference(poisoning, seed):
    plan = check(seed)
    assert plan.pools[0].bytes <= (plan.pools[0].limit or 1.1 * plan.peak_bytes)


def test_a_planted_overlap_is_caught(poisoning, monkeypatch):
    first_fit = memory._first_fit

    def overlapping(*arguments):
        """The lowest buffers above offset 0 start one cache line early."""
        return {
            buffer: max(offset - 64, 0) if offset == lowest(arguments) else offset
            for buffer, offset in first_fit(*arguments).items()
        }

    def lowest(arguments):
        return min(filter(None, first_fit(*arguments).values()), default=0)

    monkeypatch.setattr(memory, "_first_fit", overlapping)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        for seed in range(10):
            check(seed)


@pytest.mark.parametrize("seed", range(20))
def test_plans_are_tight_and_live_buffers_never_overlap(seed):
    draw = random.Random(seed)
    buffers = [
        Lifetime(64 * draw.randint(1, 100), step, step + draw.choice([0, 1, 1, 1, 2, 5]), 1)
        for step in range(60)
    ]
    plan = plan_memory(buffers, {"main": None})
    assert plan.pools[0].bytes <= 1.1 * max(live_bytes(buffers, 70))
    for step in range(70):
        spans = sorted(
            (plan.places[each][1], each.bytes) for each in buffers if each.first <= step <= each.last
        )
        assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def test_the_most_used_buffer_gets_the_best_pool():
    cold, hot = Lifetime(128, 0, 1, traffic=256), Lifetime(128, 1, 2, traffic=4096)
    assert plan_memory([cold, hot], {"fast": 128, "main": None}).places == {hot: (0, 0), cold: (1, 0)}


def test_a_plan_that_cannot_fit_gives_the_bytes_that_are_needed():
    model = RandomGraph(3).model
    with pytest.raises(kf.ArgumentError, match="'main' needs") as refusal:
        kf.compile(model, pools={"fast": 64, "main": 0})
    needed = int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])
    assert kf.compile(model, pools={"fast": 64, "main": needed}).plan.pools[1].bytes == needed
