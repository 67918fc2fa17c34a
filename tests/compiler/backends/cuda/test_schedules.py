"""Schedules written by hand: what they compute, what they compile to, and which are refused."""

import kernelfarm as kf
import numpy as np
import pytest
from support.gpu_schedules import SM_90, assert_exact, check, row_reduction, tensor_core_product, tiled_matmul
from support.random_gpu_schedules import FAMILIES, is_accepted


@pytest.mark.parametrize(("sizes", "buffers"), [((32, 64, 16), 1), ((37, 35, 29), 1), ((37, 36, 28), 3)])
def test_a_tiled_matmul_is_right_whether_or_not_its_tiles_divide(sizes, buffers):
    ptx = check(tiled_matmul(*sizes, buffers))
    assert ("cp.async.cg.shared.global" in ptx) == (buffers > 1)
    assert ("ld.global.nc.v4" in ptx) == (sizes == (32, 64, 16))
    assert "ld.shared.v4" in ptx and ".local" not in ptx


def test_a_gpu_without_asynchronous_copies_still_double_buffers():
    assert "cp.async" not in check(tiled_matmul(buffers=2), "nvidia/t4")


@pytest.mark.parametrize(
    ("shape", "threads", "options"),
    [
        ((16, 26), 26, {}),
        ((3, 26), 5, {"dtype": "int64", "kind": "min"}),
        ((5, 300), 70, {"rows": 2, "dtype": "float64"}),
        ((4, 90), 64, {"dtype": "float16", "kind": "max"}),
        ((4, 9), 16, {"dtype": "bool", "kind": "all"}),
    ],
)
def test_threads_combine_a_reduction_by_shuffles(shape, threads, options):
    ptx = check(row_reduction(*shape, threads, **options))
    assert "shfl.sync.bfly" in ptx and ("bar.sync" in ptx) == (threads > 32)


@pytest.mark.parametrize(
    ("workload", "target", "instructions"),
    [
        (kf.ops.matmul(32, 48, 64, dtype="float16"), SM_90, ["m16n8k16", "x4.shared", "x4.trans.shared"]),
        (kf.ops.dense(37, 35, 41, activation="relu", dtype="bfloat16"), SM_90, ["f32.bf16.bf16.f32"]),
        (kf.ops.matmul(19, 24, 9, dtype="float16"), "nvidia/t4", ["m16n8k8"]),
        (kf.ops.matmul(16, 16, 16, dtype="bfloat16"), "nvidia/t4", ["fma.rn.f32"]),
    ],
)
def test_tensorize_uses_what_tensor_cores_the_gpu_has(workload, target, instructions):
    ptx = check(tensor_core_product(workload), target)
    assert [each for each in instructions if each not in ptx] == []


def test_a_tail_of_the_reduction_feeds_the_tensor_cores_zeros():
    """What lies past the end is NaN in a simulation, and here the true operands have an infinity."""
    a, b = np.ones((16, 21), np.float16), np.ones((21, 16), np.float16)
    a[3, 20] = np.inf
    schedule = tensor_core_product(kf.ops.matmul(16, 16, 21, dtype="float16"))
    np.testing.assert_array_equal(kf.build(schedule, SM_90, simulate=True)(a, b), a @ b)


def test_stages_become_launches_that_share_a_workspace():
    stages = [kf.placeholder(1000, "float32", "data")]
    for number in range(5):
        stages.append(kf.compute(1000, lambda i: stages[-1][999 - i] + 1, f"step{number}"))
    workload = kf.Workload(stages[:1], stages[-1:])
    (kernel,) = kf.build(workload, SM_90).kernels
    assert [launch.grid for launch in kernel.launches] == [(8, 1, 1)] * 5
    assert 2 * 4000 <= kernel.common_bytes < 3 * 4000
    assert_exact(kf.build(workload, SM_90, simulate=True), workload)


def test_a_gpu_schedule_prints_and_replays():
    schedule = tiled_matmul(buffers=2)
    assert "for j_outer in blockIdx.x(3)" in str(schedule) and "shared, by all threads" in str(schedule)
    program = str(kf.lower(schedule))
    assert "with launch(grid=(3, 3, 1), block=(8, 8, 1)):" in program and program.count("barrier()") == 1
    assert str(kf.lower(kf.Trace.from_json(schedule.trace.to_json()).apply(schedule.workload))) == program
    again = kf.Schedule(schedule.workload)
    exec(str(schedule.trace), {"s": again})
    assert str(kf.lower(again)) == program


def test_a_gpu_schedule_is_not_built_for_a_cpu():
    with pytest.raises(kf.ScheduleError, match="simulate=True"):
        kf.build(tiled_matmul(), "native")
    with pytest.raises(kf.ArgumentError, match="only a GPU can be simulated"):
        kf.build(kf.ops.matmul(4, 4, 4), "native", simulate=True)


def cached(s, at, scope="local"):
    tile = s.cache_read("B", "C", scope=scope)
    s.compute_at(tile, at)
    return tile


def bind_all(s, *pairs):
    for loop, axis in zip(pairs[::2], pairs[1::2], strict=True):
        s.bind(loop, axis)


def spread_differently(s, i, j, k):
    bind_all(s, i, "blockIdx.x", s.split(j, 32)[1], "threadIdx.x")
    s.bind(s.split(s.loops(cached(s, i))[1], 64)[0], "threadIdx.x")


def reduce_among_strangers(s, i, j, k):
    local = s.cache_write("C")
    s.bind(thread := s.split(j, 32)[1], "threadIdx.x")
    s.compute_at(local, thread)
    s.bind(s.loops(local)[2], "threadIdx.x")


def accumulate_inside_threads(s, i, j, k):
    s.reorder(k, j)
    s.bind(k, "threadIdx.x")


def fetch_ahead_of_blocks(s, i, j, k):
    s.bind(j, "blockIdx.x")
    s.double_buffer(cached(s, j))


def cooperate_on_marked_loops(s, i, j, k):
    s.cooperate(tile := cached(s, j))
    s.unroll(s.loops(tile)[0])


REFUSALS = {
    "blocks would race": lambda s, i, j, k: s.bind(k, "blockIdx.x"),
    "Did you mean threadIdx": lambda s, i, j, k: s.bind(i, "threadidx.x"),
    "which i already has": lambda s, i, j, k: bind_all(s, i, "blockIdx.x", j, "blockIdx.x"),
    "2048 along threadIdx.x, and the limit is 1024": lambda s, i, j, k: s.bind(j, "threadIdx.x"),
    "70000 along blockIdx.y, and the limit is 65535": lambda s, i, j, k: s.bind(i, "blockIdx.y"),
    "2560 threads; the limit is 1024": lambda s, i, j, k: bind_all(
        s, s.split(j, 32)[1], "threadIdx.y", s.split(i, 80)[1], "threadIdx.x"
    ),
    "needs 655,360 bytes of shared memory": lambda s, i, j, k: cached(s, i, "shared"),
    "needs 655,364 bytes for each thread": lambda s, i, j, k: cached(s, i),
    "computed at the root": lambda s, i, j, k: s.cache_read("B", "C", scope="shared"),
    "'texture' is not a scope": lambda s, i, j, k: s.cache_read("B", "C", scope="texture"),
    "for a CPU's threads": lambda s, i, j, k: s.parallel(i),
    "each block needs all of it": lambda s, i, j, k: s.bind(s.loops(cached(s, j))[0], "blockIdx.x"),
    "may read what another computed": spread_differently,
    "each of those threads needs another part": reduce_among_strangers,
    "its threads would race": accumulate_inside_threads,
    "no next iteration": fetch_ahead_of_blocks,
    "cannot be marked": cooperate_on_marked_loops,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_schedule_that_would_race_or_not_fit_is_refused(message):
    s = kf.Schedule(kf.ops.matmul(70_000, 2048, 80))
    with pytest.raises(kf.ScheduleError, match=message):
        REFUSALS[message](s, *s.loops("C"))
        kf.build(s, SM_90)


def test_the_limits_are_those_of_the_target():
    for option, message in (
        ("max-shared-memory-per-block=1000", "1,536 bytes"),
        ("max-num-threads=32", "64 threads"),
    ):
        with pytest.raises(kf.ScheduleError, match=message):
            kf.build(tiled_matmul(), f"{SM_90} -{option}", simulate=True)


def test_tensorize_is_refused_where_lanes_do_not_hold_the_right_elements():
    s = kf.Schedule(kf.ops.matmul(16, 8, 16, dtype="float16"))
    i, j, k = s.loops("C_wide")
    rows, columns, i, j = s.tile(i, j, 2, 2)
    s.reorder(k, i, j)
    bind_all(s, rows, "threadIdx.x", columns, "threadIdx.y")
    s.unroll(i)
    s.unroll(j)
    s.tensorize(k)
    with pytest.raises(kf.ScheduleError, match="must not depend on lane % 4"):
        kf.build(s, SM_90)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_schedule_is_refused_or_right(family):
    assert sum(is_accepted(family, seed) for seed in range(12)) >= 4
