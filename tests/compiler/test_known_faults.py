"""Schedules that have made other compilers give wrong answers, and the shapes that strain lowering."""

import sys

import kernelfarm as kf
import numpy as np
import pytest
from support.schedule_cases import assert_right, blur


def test_a_write_cache_after_a_split_that_does_not_divide():
    s = kf.Schedule(kf.Workload([], [kf.compute(28, lambda i: 1, "ones")]))
    outer, _ = s.split(s.loops("ones")[0], 16)
    s.compute_at(s.cache_write("ones"), outer)
    memory = np.zeros(40, np.int32)
    kf.build(s)(out=memory[:28])
    assert memory.tolist() == [1] * 28 + [0] * 12


def test_rfactor_twice_over_a_tail():
    k = kf.reduce_axis(129)
    s = kf.Schedule(kf.Workload([], [kf.compute((), lambda: kf.sum(k, k), "total")]))
    partial = s.rfactor(s.split(s.loops("total")[0], 8)[1])
    s.rfactor(s.split(s.loops(partial)[1], 2)[1])
    s.rfactor(s.split(s.loops("total")[0], 2)[1])
    assert kf.build(s)() == 8256


@pytest.mark.parametrize(("c_depth", "d_depth"), [(c, d) for d in range(3) for c in range(d + 1)])
def test_stages_attached_at_each_loop_of_a_nested_split(c_depth, d_depth):
    a, b = kf.placeholder(1024, name="A"), kf.placeholder(1024, name="B")
    c = kf.compute(1024, lambda i: a[i] + b[i], "C")
    d = kf.compute(1024, lambda i: c[i] + c[i], "D")
    s = kf.Schedule(kf.Workload([a, b], [kf.compute(1024, lambda i: d[i] + a[i], "E")]))
    outer, inner = s.split(s.loops("E")[0], 32)
    loops = [outer, *s.split(inner, 5)]
    s.compute_at(d, loops[d_depth])
    s.compute_at(c, loops[c_depth])
    assert_right(s)


@pytest.mark.parametrize("depth", range(4))
def test_a_tile_larger_than_its_stage(depth):
    s = kf.Schedule(blur(1, 2))
    s.compute_at("across", s.tile(*s.loops("blurred"), 16, 16)[depth])
    assert_right(s)


def test_a_blur_split_by_more_than_its_extent():
    s = kf.Schedule(blur())
    outer, inner = s.split(s.loops("blurred")[1], 4)
    middle, lanes = s.split(inner, 2)
    s.vectorize(lanes)
    s.split(middle, 7)
    with pytest.raises(kf.ScheduleError, match="cannot split loop x_inner_inner of stage blurred"):
        s.split(lanes, 7)
    s.compute_at("across", outer)
    assert_right(s)


@pytest.mark.parametrize("kind", ["sum", "max", "min"])
@pytest.mark.parametrize("lanes", [2, 7, 16, 29, 64])
def test_a_vectorized_reduction_loop(kind, lanes):
    data, k = kf.placeholder((3, 61), name="data"), kf.reduce_axis(61)
    s = kf.Schedule(
        kf.Workload([data], [kf.compute(3, lambda i: getattr(kf, kind)(data[i, k] - 9, k), "out")])
    )
    s.vectorize(s.split(s.loops("out")[1], lanes)[1])
    assert_right(s)


def test_a_reduction_range_that_runs_backwards():
    with pytest.raises(kf.DefinitionError, match="reduction axis tap runs from 5 to 0"):
        kf.reduce_axis((5, 0), "tap")


def test_a_tail_leaves_no_test_in_the_steady_state():
    s = kf.Schedule(kf.ops.matmul(1000, 1001, 999))
    i, j, k = s.loops("C")
    jo, io, ji, ii = s.tile(j, i, 16, 6)
    s.reorder(jo, io, k, ii, ji)
    s.unroll(ii)
    s.vectorize(ji)
    assert " if " in str(kf.lower(s, simple=True))
    assert " if " not in str(kf.lower(s))


@pytest.mark.parametrize(("rows", "lanes"), [(4, 8), (8, 16), (5, 6), (7, 3), (16, 13)])
def test_a_transpose_in_registers(rows, lanes):
    data = kf.placeholder((37, 29), name="data")
    s = kf.Schedule(kf.Workload([data], [kf.compute((29, 37), lambda i, j: data[j, i], "out")]))
    *_, ii, ji = s.tile(*s.loops("out"), rows, lanes)
    s.unroll(ii)
    s.vectorize(ji)
    assert_right(s)


def chain(length, size=4096):
    tensor = data = kf.placeholder(size, name="data")
    for _ in range(length):
        tensor = kf.compute(size, lambda i, last=tensor: (last[i] + last[i]) * 0.5 + 1)
    return kf.Schedule(kf.Workload([data], [tensor]))


def inlined(s):
    for stage in s.stages[1:-1]:
        s.compute_inline(stage)
    return s


def attached(s):
    outer, _ = s.split(s.loops(s.stages[-1])[0], 64)
    for stage in reversed(s.stages[1:-1]):
        s.compute_at(stage, outer)
    return s


def calls_made(function, *arguments):
    """Work counted in calls, which unlike time does not depend on what else the machine is doing."""
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("arrange", [lambda s: s, inlined, attached], ids=["root", "inlined", "attached"])
def test_lowering_a_chain_takes_work_in_proportion_to_its_length(arrange):
    short, long = arrange(chain(50)), arrange(chain(200))
    assert calls_made(kf.lower, long) < 4.5 * calls_made(kf.lower, short)
    assert_right(long)


def test_intermediates_whose_uses_do_not_overlap_share_memory():
    assert kf.build(chain(30)).kernels[0].common_bytes == 2 * 4096 * 4


def test_inlining_past_the_limit_on_depth_is_refused():
    with pytest.raises(kf.ScheduleError, match=r"(?s)grows too large.*Inline fewer stages"):
        kf.lower(inlined(chain(700, size=4)))


def test_several_kernels_in_one_module():
    module = kf.build([kf.ops.matmul(2, 3, 4), kf.Schedule(blur(2, 2))])
    assert module["matmul"](np.ones((2, 4), "float32"), np.ones((4, 3), "float32")).tolist() == [[4] * 3] * 2
    assert module["blur"](np.ones((4, 4), "float32")).tolist() == [[9] * 2] * 2
    with pytest.raises(kf.ArgumentError, match="different names"):
        kf.build([blur(), blur()])
