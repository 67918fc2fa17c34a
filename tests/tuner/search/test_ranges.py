"""The search with run-time sizes, and schedules for ranges of them."""

import pickle

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.schedule.internals import ranges_of, trace_at
from kernelfarm.tuner.search import Search, first_choice
from kernelfarm.tuner.search.ranges import packing_of, size_ranges
from kernelfarm.tuner.spaces import search_backend
from support.sized_workloads import SIZED, assert_right_at, dense

NATIVE, SM_90 = kf.Target.parse("native"), kf.Target.parse("cuda -arch=sm_90")


def ranges(**sizes):
    shape = [kf.size(name, most=most, usual=usual) for name, (usual, most) in sizes.items()]
    x = kf.placeholder(shape)
    found = size_ranges(kf.Workload([x], [kf.compute(shape, lambda *index: x[index] + 1.0)]))
    return [(tuple(each.workload.usual_sizes.values()), each.bounds) for each in found]


def test_ranges_spread_out_from_the_usual_size():
    assert ranges(n=(128, 8192)) == [
        ((16,), ((0, 45),)),
        ((1024,), ((363, 8192),)),
        ((1,), ((0, 1),)),
        ((8192,), ((2897, 8192),)),
    ]
    assert ranges(n=(1, 100)) == [((8,), ((2, 100),)), ((64,), ((23, 100),))]
    assert ranges(n=(2, 4)) == []
    assert [values for values, _ in ranges(batch=(1, 16), n=(128, 256))] == [(1, 1), (16, 128), (16, 1)]


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_the_first_choice_is_right_at_every_kind_of_size(name, threads):
    workload = SIZED[name]()
    assert_right_at(kf.compile(workload, threads=threads), workload)


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZED)
def test_so_is_the_first_choice_for_a_gpu(name):
    workload = SIZED[name]()
    assert_right_at(kf.compile(workload, SM_90, simulate=True), workload)


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("target", [NATIVE, SM_90], ids=["cpu", "gpu"])
def test_random_points_are_right_at_every_kind_of_size(name, target):
    search = Search(workload := SIZED[name](), target, threads=2 if target is NATIVE else 1)
    for point in filter(None, (search._points.at_random(search._random) for _ in range(3))):
        assert_right_at(kf.build(search._points.schedule(point), target, simulate=target is SM_90), workload)


@pytest.mark.parametrize("target", [NATIVE, SM_90], ids=["cpu", "gpu"])
def test_the_estimate_follows_the_usual_size_and_not_the_capacity(target):
    [schedule] = Search(workload := dense(48, 4096), target, threads=1).propose(1)
    sized, fixed = (
        search_backend(target).estimate(each, 1) for each in (schedule, schedule.trace.apply(workload.at({})))
    )
    assert sized.parts == pytest.approx(fixed.parts, rel=0.1, abs=0.02 * fixed.cycles)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_kernel_for_one_row_keeps_a_schedule_for_many_over_the_same_weights(dtype):
    workload = dense(1, 200, 640, 512, dtype)
    schedule = first_choice(workload, NATIVE, 1)
    one, many = (trace_at(schedule, {"rows": rows}) for rows in (1, 100))
    assert one.decisions["3.tile"][0] == 1 < many.decisions["3.tile"][0]
    module, general = kf.build(schedule), kf.build(one.apply(workload))
    assert module.kernels[0].prepared_bytes == general.kernels[0].prepared_bytes > 0
    assert_right_at(module, workload, *({"rows": rows} for rows in (2, 22, 23)))


@pytest.mark.parametrize("cpu", ["znver3", "sapphirerapids"])
def test_weights_are_packed_in_whole_vectors_even_if_the_usual_rows_would_fill_them(cpu):
    target = kf.Target.parse(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    [layout] = packing_of(*Search(dense(128, 8192, 384, 384), target, threads=1).propose(1)).layouts.values()
    assert layout.axes[-1][1] % (target.vector_bytes // 4) == 0


def test_a_kernel_that_gains_nothing_keeps_one_schedule():
    x = kf.placeholder((n := kf.size("n", most=4096, usual=128), 64))
    doubling = kf.Workload([x], [kf.compute((n, 64), lambda i, j: x[i, j] * 2)])
    assert not ranges_of(first_choice(doubling, NATIVE, 1))


def test_a_search_that_is_held_to_a_packing_proposes_no_other():
    packing = packing_of(*Search(dense(64, 200, 128, 64), NATIVE, threads=1).propose(1))
    proposed = Search(workload := dense(4, 200, 128, 64), NATIVE, threads=1, packing=packing).propose(6)
    assert len(proposed) == 6 and all(packing.serves(packing_of(each)) for each in proposed)
    assert packing.layouts and not packing.serves(packing_of(packed_by_hand(kf.Schedule(workload), 3)))


def packed_by_hand(s, width):
    s.set_layout(s.reindex("weight", "product"), [1, 0, (1, width)])
    return s


def test_each_call_runs_the_first_schedule_that_fits_it():
    """The schedules differ in the order of a sum, and so in how it rounds."""
    x, k = kf.placeholder((n := kf.size("n", most=9), 4)), kf.reduce_axis(4)
    s = kf.Schedule(kf.Workload([x], [kf.compute(n, lambda i: kf.sum(x[i, k], k), name="y")]))
    s.reorder(*reversed(s.split(s.loops("y")[1], 2)))
    s.keep_for([2, 3])
    s.keep_for([0, 6])
    s.reorder(*reversed(s.split(s.loops("y")[1], 2)))
    typed = kf.Schedule(s.workload)
    exec(str(s.trace), {"s": typed})
    row = np.float32([2**25, 1, -(2**25), 1])
    for again in (s, typed, pickle.loads(pickle.dumps(s))):
        module = kf.build(again)
        assert [module(np.tile(row, (rows, 1)))[0] for rows in range(1, 10)] == [1, 2, 2, 1, 1, 1, 2, 2, 2]
    assert str(s).startswith("if 2 <= n <= 3:\n    input") and "\nelif 0 <= n <= 6:\n" in str(s)


def test_ranges_that_cannot_work_are_refused():
    s = kf.Schedule(dense(4, 200))
    for given, cause in [
        ((), "one range for each"),
        ([5], "least, most"),
        ([[5, 4]], "end"),
        ([[201, 300]], "start"),
    ]:
        with pytest.raises(kf.ScheduleError, match=cause):
            s.keep_for(*given)
    packed_by_hand(s, 8).keep_for([0, 4])
    with pytest.raises(kf.ScheduleError, match="weight_reindexed"):
        kf.build(packed_by_hand(s, 16))
    with pytest.raises(kf.ScheduleError, match="GPU"):
        kf.build(s, SM_90)
