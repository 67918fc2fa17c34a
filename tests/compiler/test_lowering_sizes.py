"""What lowering makes of run-time sizes: the work follows them, and tails stay fast."""

import mmap
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.loops.program import For, stores, walk
from kernelfarm.compiler.stages.stage import LoopKind
from support.gpu_schedules import SM_90
from support.random_kernels import Case
from support.random_kernels.extents import reached
from support.small_sized import appending, integers, layer, stepping


def visits(schedule, **sizes):
    """How often a call comes to a store, whether or not its guards then hold."""
    program = kf.lower(schedule)
    return sum(iterations.count for _, iterations in reached(program, kf.build(schedule), sizes))


def check(schedule, **sizes):
    inputs = [integers(*tensor.shape) for tensor in schedule.workload.at(sizes).inputs]
    Case(schedule, inputs, threads=2, sizes=sizes).check()


def row_sums(most):
    n, m = kf.size("n", most=most), kf.size("m", most=most)
    x, k = kf.placeholder((3, n, m), name="x"), kf.reduce_axis(m)
    doubled = kf.compute(x.shape, lambda b, i, j: 2 * x[b, i, j], "doubled")
    return kf.Schedule(
        kf.Workload([x], [kf.compute((3, n), lambda b, i: kf.sum(doubled[b, i, k], k, init=1.0), "y")])
    )


def fused_and_parallel(s):
    for stage in ("doubled", "y"):
        s.parallel(s.fuse(*(loop for loop in s.loops(stage) if not loop.is_reduction)))


def fused_and_then_split(s):
    s.vectorize(s.split(s.fuse(*s.loops("doubled")), 8)[1])


def whole_rows_as_vectors(s):
    s.vectorize(s.loops("doubled")[-1])


def blocked_reduction(s):
    b, i, k = s.loops("y")
    outer, inner = s.split(k, 8)
    s.reorder(outer, b, i, inner)
    s.compute_at("doubled", outer)


def factored(s):
    s.parallel(s.loops(s.rfactor(s.split(s.loops("y")[-1], 4)[0]))[2])


@pytest.mark.parametrize(
    "steps",
    [
        lambda s: None,
        fused_and_parallel,
        fused_and_then_split,
        whole_rows_as_vectors,
        blocked_reduction,
        factored,
    ],
)
def test_the_work_is_the_same_at_any_capacity(steps):
    small, large = row_sums(128), row_sums(1024)
    for s in (small, large):
        steps(s)
    assert visits(small, n=5, m=11) == visits(large, n=5, m=11) < 8 * 3 * 5 * 11
    for n, m in [(5, 0), (9, 128)]:
        check(small, n=n, m=m)


def test_each_tail_of_a_register_tile_is_unrolled_and_tests_nothing():
    program = kf.lower(layer())
    loops = [each for each in walk(program.body) if isinstance(each, For) and each.mark is LoopKind.UNROLLED]
    assert {loop.stop for loop in loops} == {1, 2, 3, 4, 5, 6}
    assert not any(store.conditions for store in stores(program.body))


def test_scratch_memory_is_touched_only_as_far_as_the_size():
    n = kf.size("n", most=1 << 20)
    x = kf.placeholder((n, 64), name="x")
    doubled = kf.compute(x.shape, lambda i, j: 2 * x[i, j], "doubled")
    module = kf.build(kf.Workload([x], [kf.compute(x.shape, lambda i, j: doubled[n - 1 - i, j], "y")]))
    assert module.kernels[0].common_bytes == 256 << 20

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    kf.build(stepping())(integers(5), integers(5, 5))
    before, rows = resident(), integers(100, 64)
    np.testing.assert_array_equal(module(rows), 2 * rows[::-1])
    module.time(rows, seconds=0)
    assert resident() - before < 32 << 20


def test_an_append_stores_only_the_new_rows():
    module, program = kf.build(appending()), kf.lower(appending())
    found = reached(program, module, {"past": 20, "count": 2})
    assert sum(each.count for store, each in found if store.buffer.name == "present") == 3 * 2 * 16


def test_an_updated_input_is_copied_only_where_the_schedule_would_read_it_too_late():
    def copies(schedule):
        check(schedule)
        return "_before" in str(kf.lower(schedule))

    plain, buffered = kf.Schedule(stepping()), kf.Schedule(stepping())
    buffered.cache_write("following")
    assert (copies(plain), copies(buffered)) == (True, False)
    buffered.compute_at("following_local", buffered.loops("following")[0])
    assert copies(buffered)

    total, a, k = kf.placeholder(6, name="total"), kf.placeholder((6, 4), name="a"), kf.reduce_axis(4)
    more = kf.compute(6, lambda i: kf.sum(a[i, k], k, init=total[i]), "more")
    accumulating = kf.Schedule(kf.Workload([total, a], [more], updates={more: total}))
    accumulating.reorder(*accumulating.loops(more)[::-1])
    assert not copies(accumulating)


def test_updates_that_cannot_share_memory_are_refused():
    n = kf.size("n", most=9)
    x, w = kf.placeholder((n, 2), name="x"), kf.placeholder((3, 2), name="w", constant=True)

    def zeros(shape, name="y", dtype="float32"):
        return kf.compute(shape, lambda i, j: kf.cast(0, dtype), name)

    for outputs, olds, message in [
        ([zeros((n, 2), dtype="int32")], [x], "same dtype and rank"),
        ([zeros((5, 2))], [x], "may be longer in one dimension"),
        ([zeros((n + 1, 3))], [x], "may be longer in one dimension"),
        ([zeros((3, 2))], [w], "a constant never changes"),
        ([zeros((n, 2)), zeros((n, 2), "z")], [x, x], "another output updates it too"),
        ([zeros((n, 2))], [zeros((n, 2))], "outputs to its inputs"),
    ]:
        with pytest.raises(kf.DefinitionError, match=message):
            kf.Workload([x, w], outputs, updates=dict(zip(outputs, olds, strict=True)))


def test_a_grid_shrinks_with_the_sizes():
    s = kf.Schedule(layer(scheduled=False))
    b, i, j, _ = s.loops("y")
    tiles, row = s.split(i, 4)
    s.bind(s.fuse(b, tiles), "blockIdx.x")
    s.bind(row, "threadIdx.y")
    s.bind(j, "threadIdx.x")
    (launch,) = kf.Module.from_bytes(kf.build(s, SM_90).to_bytes()).kernels[0].launches
    assert [launch.grid_at(sizes) for sizes in [(6, 40), (2, 9), (3, 0)]] == [
        (60, 1, 1),
        (6, 1, 1),
        (0, 1, 1),
    ]
