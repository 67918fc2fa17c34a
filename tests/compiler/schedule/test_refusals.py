"""Each illegal step is refused with its reason, and leaves the schedule as it was."""

import linecache
import math

import kernelfarm as kf
import pytest
from support.schedule_cases import assert_right, blur


def layers():
    data, picks = kf.placeholder((8, 6), name="data"), kf.placeholder(8, "int32", "picks")
    k = kf.reduce_axis(6)
    scaled = kf.compute((8, 6), lambda i, j: data[i, j] * 2, "scaled")
    start = kf.compute(8, lambda i: data[i, 0] + 1, "start")
    total = kf.compute(8, lambda i: kf.sum(scaled[i, k], k, init=start[i]), "total")
    table = kf.compute(8, lambda i: data[i, 1] - 1, "table")
    out = kf.compute((8, 6), lambda i, j: scaled[i, j] + total[i] + table[picks[i]], "out")
    return kf.Workload([data, picks], [out])


# Steps to prepare, then the step that is refused. i, j are the loops of "out"; t, k those of "total".
REFUSALS = [
    ("", "s.loops('outt')", "no stage called outt.*Did you mean out"),
    ("", "s.loops('data')", "data is an input"),
    ("", "s.loops(3)", "3 is not a stage"),
    ("", "s.split('i', 2)", "not a loop of this schedule"),
    ("", "s.split(i)", "called wrongly.*factor"),
    ("", "s.split(i, 0)", "factor that splits loop i of stage out must be an integer from 1"),
    ("", "s.split(i, 2.0)", "must be an integer"),
    ("", "s.split(kf.Schedule(s.workload).loops('out')[0], 2)", "another schedule"),
    ("s.split(i, 2)", "s.unroll(i)", "no longer exists.*i_outer, i_inner, j"),
    ("s.unroll(i)", "s.split(i, 2)", "cannot split loop i of stage out: it is unrolled"),
    ("s.unroll(i)", "s.parallel(i)", "already unrolled"),
    ("s.compute_at('total', i)", "s.split(i, 2)", "total is computed at loop i of stage out"),
    ("s.unroll(j)", "s.tile(i, j, 2, 2)", "cannot split loop j"),
    ("", "s.fuse(j, i)", "not directly inside"),
    ("", "s.fuse(t, k)", "only one of them is a reduction"),
    ("", "s.reorder(i, k)", "use s.compute_at"),
    ("", "s.reorder(i, i)", "twice"),
    ("", "s.vectorize(i)", "with j inside it"),
    ("s.vectorize(j)", "s.reorder(j, i)", "with i inside it"),
    ("", "s.parallel(k)", r"threads would race on total\[i\].*s.rfactor\(k\)"),
    ("", "s.tensorize(k)", "sum of products of integers"),
    ("", "s.accumulate_at(i)", "not a reduction"),
    ("s.vectorize(k)", "s.accumulate_at(k)", "also accumulate"),
    ("", "s.prefetch('data', i)", "does not use it"),
    ("", "s.annotate('out', 'key', object())", "cannot annotate"),
    ("", "s.compute_inline('out')", "it is an output"),
    ("", "s.compute_inline('total')", "it is a reduction"),
    ("", "s.compute_inline('table')", "not linear"),
    ("", "s.compute_at('data', i)", "it is an input"),
    ("", "s.compute_at('total', t)", "inside its own"),
    ("", "s.compute_at('scaled', i)", "stage total reads it outside that loop"),
    ("", "s.compute_at('total', s.loops('scaled')[0])", "stage out reads it outside"),
    ("", "s.compute_at('start', k)", "init of the reduction"),
    ("s.vectorize(j)", "s.compute_at('total', j)", "which is vectorized"),
    ("s.compute_at('total', i); s.compute_at('scaled', i)", "s.compute_root('total')", "reads it outside"),
    ("s.compute_at('total', j); s.compute_at('scaled', i)", "s.reorder(j, i)", "reads it outside"),
    ("s.compute_inline('scaled')", "s.unroll(s.loops('scaled')[0])", "is inlined"),
    ("", "s.cache_read('picks', 'total')", "does not read picks.*Its readers are: out"),
    ("", "s.cache_read('data', 'scaled', dtype='float16')", "could not hold every float32"),
    ("", "s.reindex('table', 'out')", "one linear index"),
    ("", "s.rfactor(t)", "not a reduction loop"),
    ("s.unroll(k)", "s.cache_write('total')", "because of k: it is unrolled"),
    ("", "s.set_layout('out', [1, 0])", "it is an output"),
    ("", "s.set_layout('scaled', [1, 1])", r"has dimensions \[1, 1\]"),
    ("", "s.set_layout('scaled', [(0, 2), 0, 1])", "cannot stand there"),
    ("", "s.pad_storage('scaled', 2)", "from -2 to 1"),
    ("", "s.sample_choice([])", "cannot choose from"),
    ("", "s.sample_choice(range(10**30))", "past the limit of 100000 options"),
    ("", "s.reorder([j, i])", "expected one loop.*Unpack them"),
    ("", "s.sample_choice([1, 2], decision=3)", "not among the options"),
]


@pytest.mark.parametrize(("prepare", "step", "message"), REFUSALS, ids=[case[1] for case in REFUSALS])
def test_an_illegal_step_is_refused_and_changes_nothing(prepare, step, message):
    s = kf.Schedule(layers())
    names = {"s": s, "kf": kf, **dict(zip("ijtk", s.loops("out") + s.loops("total"), strict=True))}
    exec(prepare, names)
    before = str(s), s.trace
    with pytest.raises(kf.ScheduleError, match=f"(?s){message}"):
        exec(step, names)
    assert (str(s), s.trace) == before
    assert str(s.trace.apply(s.workload)) == before[0]


def test_an_error_points_at_the_users_line():
    s = kf.Schedule(kf.ops.matmul(4, 4, 4))
    *_, k = s.loops("C")
    with pytest.raises(
        kf.ScheduleError, match=r"\n  test_refusals.py:\d+   s.parallel\(k\)\n  Use s.rfactor"
    ):
        s.parallel(k)


def test_sizes_that_only_lowering_knows_are_refused_there():
    s = kf.Schedule(kf.ops.matmul(512, 512, 512))
    for loop in s.loops("C"):
        s.unroll(loop)
    with pytest.raises(kf.ScheduleError, match=r"unrolling loop j would write out about \d+ operations"):
        kf.build(s)
    s = kf.Schedule(kf.ops.matmul(4, 4, 12_000))  # This once took two minutes to build.
    s.unroll(s.loops("C")[2])
    with pytest.raises(kf.ScheduleError, match="about 48000 operations"):
        kf.lower(s)
    s = kf.Schedule(kf.ops.matmul(4, 4, 512))
    s.vectorize(s.loops("C")[2])
    with pytest.raises(kf.ScheduleError, match="would keep 512 partial results"):
        kf.build(s)


def test_a_loop_with_too_many_tilings_is_refused_without_listing_them():
    s = kf.Schedule(kf.ops.transpose((2_095_133_040,)))
    (loop,) = s.loops("output")
    with pytest.raises(kf.ScheduleError, match="at most 100000 options"):
        s.sample_tile_sizes(loop, 6)
    assert math.prod(s.sample_tile_sizes(loop, 3)) == loop.extent


def test_an_error_does_not_quote_a_worker_as_the_user():
    worker = {"__name__": "__main__", "__package__": "kernelfarm.tuner", "s": kf.Schedule(blur())}
    with pytest.raises(kf.ScheduleError, match=r"test_refusals.py:\d+   exec"):
        exec(compile("s.loops('nothing')", "build_worker.py", "exec"), worker)


def test_a_space_that_returns_a_schedule_of_its_own_is_refused():
    """Its steps were once ignored, and the plain schedule was tuned."""
    with pytest.raises(kf.ArgumentError, match="schedule that it is given"):
        kf.tune(blur(), space=lambda s: kf.Schedule(s.workload), trials=1)


def test_an_error_quotes_a_line_typed_into_ipython(monkeypatch):
    file, line = "<ipython-input-3-5f0e>", "s.loops('nothing')"
    monkeypatch.setitem(linecache.cache, file, (len(line), None, [line], file))
    with pytest.raises(kf.ScheduleError, match=r":1   s.loops\('nothing'\)"):
        exec(compile(line, file, "exec"), {"s": kf.Schedule(blur())})


def test_loops_nested_too_deep_are_refused():
    s = kf.Schedule(blur())
    loop = s.loops("blurred")[0]
    with pytest.raises(kf.ScheduleError, match="nested more than 100 deep"):
        for _ in range(200):
            loop, _ = s.split(loop, 1)
    assert_right(s)


def test_an_index_that_grows_without_end_is_refused():
    s = kf.Schedule(blur())
    for factor in range(3, 120, 2):
        outer, inner = s.split(s.fuse(*s.loops("blurred")), factor)
        s.reorder(inner, outer)
    with pytest.raises(kf.ScheduleError, match="grows too large"):
        kf.lower(s)
