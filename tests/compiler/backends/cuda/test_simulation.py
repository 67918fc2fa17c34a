"""The simulator finds the faults that a GPU would suffer from. Each is put into a correct program here."""

from dataclasses import replace

import kernelfarm as kf
import pytest
from kernelfarm.compiler.backends.cuda.backend import BACKEND
from kernelfarm.compiler.backends.cuda.codegen.memory import GpuIndices
from kernelfarm.compiler.backends.cuda.lowering.statements import Barrier, WaitForCopies
from kernelfarm.compiler.loops.program import For, If, transform, walk
from support.gpu_schedules import SM_90, assert_exact, exact_inputs, row_reduction, tiled_matmul


def run_changed(schedule, change):
    program = kf.lower(schedule).map(lambda body: transform(body, change))
    emitter = BACKEND.new_module(kf.Target.parse(SM_90), threads=None, simulate=True)
    assert_exact(emitter.finish([emitter.add_kernel(schedule, program)]), schedule.workload)


def rows_in_turn():
    """One block reduces row after row, so its scratch space for the warps' results is used again."""
    s = kf.Schedule(kf.ops.reduce((3, 64)))
    s.bind(s.loops("output")[1], "threadIdx.x")
    return s


def pipelines_in_turn():
    s = kf.Schedule(kf.ops.matmul(2, 32, 12))
    _, j, k = s.loops("C")
    s.bind(s.split(j, 16)[1], "threadIdx.x")
    s.compute_at(tile := s.cache_read("B", "C"), s.split(k, 4)[0])
    s.cooperate(tile, vector=2)
    s.double_buffer(tile)
    return s


@pytest.mark.parametrize(
    ("schedule", "count"),
    [
        (tiled_matmul(16, 32, 16), 2),
        (tiled_matmul(16, 32, 32, buffers=3), 1),
        (row_reduction(2, 64, 64), 1),
        (rows_in_turn(), 2),
        (pipelines_in_turn(), 2),
    ],
    ids=["tiles", "pipeline", "reduction", "reductions", "pipelines"],
)
def test_every_barrier_is_needed(schedule, count):
    run_changed(schedule, lambda statement: (statement,))
    assert sum(isinstance(each, Barrier) for each in walk(kf.lower(schedule).body)) == count
    for dropped in range(count):
        numbers = iter(range(count))

        def drop(statement, numbers=numbers, dropped=dropped):
            return () if isinstance(statement, Barrier) and next(numbers) == dropped else (statement,)

        with pytest.raises(kf.KernelError, match=r"race|asynchronous copy"):
            run_changed(schedule, drop)


def test_a_thread_keeps_what_it_stored_before_a_barrier_of_the_same_loop():
    s = kf.Schedule(kf.ops.matmul(8, 5, 16))
    i, _, _ = s.loops("C")
    s.bind(i, "threadIdx.x")
    s.compute_at(row := s.cache_read("A", "C"), i)
    s.compute_at(column := s.cache_read("A", row), s.loops(row)[1])
    s.double_buffer(column)
    run_changed(s, lambda statement: (statement,))


def test_a_copy_must_be_waited_for():
    def impatient(each):
        return (replace(each, pending=each.pending + 1) if isinstance(each, WaitForCopies) else each,)

    with pytest.raises(kf.KernelError, match="asynchronous copy"):
        run_changed(tiled_matmul(16, 32, 32, buffers=3), impatient)


def test_a_dropped_guard_is_caught_before_it_does_harm():
    with pytest.raises(kf.KernelError, match="outside its buffer"):
        run_changed(tiled_matmul(17, 32, 8), lambda each: each.body if isinstance(each, If) else (each,))


def test_a_barrier_that_some_threads_skip_is_caught():
    def add(each):
        if isinstance(each, For) and each.mark == "threadIdx.x":
            return (replace(each, body=(If(each.variable.form - 1, (Barrier(),)), *each.body)),)
        return (each,)

    with pytest.raises(kf.KernelError, match="wait in different places"):
        run_changed(tiled_matmul(16, 32, 8), add)


def test_a_vector_that_is_not_aligned_is_caught(monkeypatch):
    monkeypatch.setattr(GpuIndices, "alignment", lambda *_: 16)
    with pytest.raises(kf.KernelError, match="not aligned"):
        run_changed(tiled_matmul(16, 33, 8), lambda each: (each,))


def test_a_simulation_cannot_pass_for_a_gpu(tmp_path):
    schedule = tiled_matmul(16, 32, 8)
    kf.build(schedule, SM_90, simulate=True).save(tmp_path / "simulated.kfm")
    module = kf.load(tmp_path / "simulated.kfm")
    assert_exact(module, schedule.workload)
    assert module.target.kind == "llvm" and module.time(*exact_inputs(schedule.workload), seconds=0).emulated
    with pytest.raises(kf.TargetError, match="not for a GPU"):
        kf.Target.parse(SM_90).check_runs(module.target)
