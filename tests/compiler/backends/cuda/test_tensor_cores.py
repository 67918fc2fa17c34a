"""Products of narrow types: what their main loops hold, and that they are right."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.language.tf32 import tf32_values
from kernelfarm.experimental import count_bank_conflicts
from kernelfarm.runtime.cuda.driver import open_gpu
from kernelfarm.tuner.search.points import Points
from kernelfarm.tuner.spaces.cuda.estimate import estimate_on_gpu
from support.gpu_schedules import (
    SM_90,
    assert_exact,
    check,
    exact_inputs,
    first_ranked,
    narrow_matmul,
    tensor_core_product,
    widened,
)
from support.main_loops import count, main_loop
from support.random_gpu_schedules import assert_right_at_sizes

SM_75 = "cuda -arch=sm_75"
# With few multiprocessors, a product that is small enough to simulate gets the tiles of a large one.
SMALL_GPU = "cuda -arch=sm_80 -num-cores=2"


def chosen(workload, target=SM_90, **decisions):
    """The built-in space's default point, but for the decisions whose names end so."""
    points = Points(workload, None, kf.Target.parse(target), 1)
    point = points.at({})
    for name, value in decisions.items():
        (key,) = (key for key in point.decisions if key.endswith(f".{name}"))
        point = points.at(point.decisions | {key: value})
        assert point.decisions[key] == value
    return points.schedule(point)


def assert_fed(schedule, target):
    module = kf.build(schedule, target)
    loop = main_loop(module.source("ptx"))
    assert count(loop, "ldmatrix") and count(loop, "cp.async.cg")
    assert not count(loop, ("ld.", "st."))
    calls = [line for line in module.source().splitlines() if "= call" in line and "nvvm.mma" in line]
    assert calls and all(line.endswith("convergent") for line in calls)
    assert loop.total() <= 4 * count(loop, "mma")
    assert all(launch.registers and not launch.spilled_bytes for launch in module.kernels[0].launches)
    return module.kernels[0].launches


def conflicts(schedule, target=SM_90):
    return count_bank_conflicts(schedule, target, *exact_inputs(schedule.workload))


@pytest.mark.parametrize(
    "workload",
    [
        kf.ops.matmul(4096, 4096, 4096, dtype="float16"),
        kf.ops.matmul(4096, 4096, 4104, dtype="float16"),
        kf.ops.conv2d(8, 64, 56, 56, 64, dtype="float16"),
        pytest.param(kf.ops.matmul(1001, 1003, 999, dtype="float16"), marks=pytest.mark.slow),
        pytest.param(kf.ops.conv2d(3, 37, 29, 31, 75, dtype="float16"), marks=pytest.mark.slow),
        pytest.param(kf.ops.conv2d(1, 3, 224, 224, 64, 7, 2, 3, dtype="float16"), marks=pytest.mark.slow),
        pytest.param(kf.ops.matmul(2048, 2048, 2048, dtype="bfloat16"), marks=pytest.mark.slow),
        pytest.param(kf.ops.matmul(2048, 2048, 2056, dtype="int8"), marks=pytest.mark.slow),
        pytest.param(narrow_matmul(2048, 2048, 2052, "float32"), marks=pytest.mark.slow),
    ],
    ids=lambda each: f"{each.name} {each.inputs[0].dtype} {each.inputs[0].shape}",
)
def test_the_first_ranked_main_loop_keeps_the_tensor_cores_fed(workload):
    launches = assert_fed(first_ranked(workload), SM_90)
    if workload.outputs[0].shape == (4096, 4096):
        assert len(launches) == 1, "nothing is packed, and the sums are rounded in the same launch"


@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(kf.ops.matmul(64, 64, 512, dtype="float16"), marks=pytest.mark.slow),
        kf.ops.matmul(61, 67, 515, dtype="float16"),
        pytest.param(kf.ops.conv2d(1, 64, 8, 8, 64, dtype="float16"), marks=pytest.mark.slow),
        kf.ops.conv2d(1, 53, 7, 9, 59, dtype="float16"),
    ],
    ids=lambda each: f"{each.name} {each.inputs[0].shape}",
)
def test_the_first_ranked_product_is_right_and_its_tiles_have_no_bank_conflicts(workload):
    schedule = first_ranked(workload, SMALL_GPU)
    assert_fed(schedule, SMALL_GPU)
    assert_exact(kf.build(schedule, SMALL_GPU, simulate=True), workload)
    lost = conflicts(schedule, SMALL_GPU)
    assert [turns for name, turns in lost.items() if name.endswith("_matrix")] == [0, 0]


def test_an_operand_that_is_computed_is_stored_first_so_that_the_loop_only_copies():
    x, w = kf.placeholder((32, 512), name="x"), kf.placeholder((512, 32), "float16", "w")
    rounded = kf.compute(x.shape, lambda i, k: kf.cast(x[i, k], "float16"), name="rounded")
    workload = kf.Workload([x, w], [kf.nn.matmul(rounded, w)])
    assert len(assert_fed(chosen(workload, parts=1), SM_90)) == 2


def test_a_small_product_fills_the_gpu_with_small_tiles_and_not_with_a_second_launch():
    module = kf.build(first_ranked(kf.ops.dense(128, 384, 384, dtype="float16")), SM_90)
    assert len(module.kernels[0].launches) == 1


@pytest.mark.parametrize(("columns", "decisions"), [(24, {"depth": 16}), (72, {"column_warps": 4})])
def test_tiles_of_any_width_have_no_bank_conflicts(columns, decisions):
    schedule = chosen(kf.ops.matmul(16, columns, 64, dtype="float16"), **decisions)
    assert set(conflicts(schedule).values()) == {0}


@pytest.mark.parametrize(("pad", "lost"), [(0, 32 * 31), (1, 0), (2, 32)])
def test_the_simulator_counts_the_turns_that_reading_columns_loses(pad, lost):
    s = kf.Schedule(kf.ops.transpose((32, 32)))
    i, j = s.loops("output")
    block, i = s.split(i, 32)
    s.bind(block, "blockIdx.x")
    s.bind(j, "threadIdx.x")
    tile = s.cache_read("data", "output", scope="shared")
    s.compute_at(tile, block)
    s.cooperate(tile, vector=1)
    s.pad_storage(tile, -1, extra=pad)
    assert conflicts(s) == {"data_cache": lost}


def test_a_cpu_has_no_bank_conflicts_to_count():
    with pytest.raises(kf.ArgumentError, match="only a GPU has banks"):
        conflicts(kf.Schedule(kf.ops.transpose((4, 4))), "x86-64-avx2")


def test_the_estimate_sees_narrow_loads_and_bank_conflicts():
    def cycles(pad):
        schedule = tensor_core_product(kf.ops.matmul(1024, 1024, 1024, dtype="float16"), buffers=1, pad=pad)
        assert ("ldmatrix" in kf.build(schedule, SM_90).source("ptx")) == (pad % 8 == 0)
        return estimate_on_gpu(schedule, kf.Target.parse(SM_90)).cycles

    assert cycles(8) < min(cycles(48), cycles(2))


@pytest.mark.parametrize(
    ("target", "dtypes", "mma", "instruction"),
    [
        (SM_90, ("int8", "int8"), True, "m16n8k32.row.col.s32.s8.s8.s32"),
        (SM_75, ("uint8", "int8"), True, "m8n8k16.row.col.s32.u8.s8.s32"),
        (SM_75, ("int8", "uint8"), False, "dp4a.s32.u32"),
        (SM_75, ("float16",), True, "m16n8k8.row.col.f32.f16.f16.f32"),
        (SM_90, ("bfloat16",), True, "m16n8k16.row.col.f32.bf16.bf16.f32"),
        (SM_90, ("float32",), True, "m16n8k8.row.col.f32.tf32.tf32.f32"),
    ],
)
def test_each_dtype_gets_its_architectures_instruction(target, dtypes, mma, instruction):
    assert instruction in check(chosen(narrow_matmul(17, 12, 45, *dtypes), target, mma=mma), target)


def test_an_old_gpu_multiplies_tf32_in_plain_arithmetic():
    assert "mma" not in check(chosen(narrow_matmul(17, 12, 45, "float32"), SM_75), SM_75)


@pytest.mark.parametrize(
    ("dtypes", "mma"), [(("int8", "uint8"), True), (("uint8", "int8"), False), (("float32",), True)]
)
def test_the_ptx_itself_is_right(dtypes, mma, gpu):
    target, workload = open_gpu(0).target, narrow_matmul(17, 12, 80, *dtypes)
    if target.capability < 80 and dtypes == ("float32",):
        schedule = chosen(workload, target)
    else:
        schedule = chosen(workload, target, mma=mma, depth=32)
    assert_exact(kf.build(schedule, target), workload)


def test_tf32_operands_are_rounded_and_not_cut():
    a = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
    module = kf.build(chosen(narrow_matmul(16, 16, 16, "float32"), mma=True), SM_90, simulate=True)
    np.testing.assert_array_equal(module(a, np.eye(16, dtype=np.float32)), tf32_values(a))


def test_a_tail_of_zeros_makes_no_nan_from_an_infinity():
    a, b = np.ones((16, 24), np.float16), np.ones((24, 16), np.float16)
    a[1, 0] = b[0, 1] = np.inf
    module = kf.build(chosen(narrow_matmul(16, 16, 24, "float16"), depth=32), SM_90, simulate=True)
    np.testing.assert_array_equal(module(a, b), (a[:, :, None] * b).sum(1))


def test_a_window_over_a_run_time_number_of_channels_uses_the_tensor_cores():
    channels = kf.size("channels", most=12)
    x, w = kf.placeholder((channels, 18), "int8", "x"), kf.placeholder((8, channels, 3), "int8", "w")
    c, r = kf.reduce_axis(channels, "c"), kf.reduce_axis(3, "r")
    y = kf.compute((8, 16), lambda f, i: kf.sum(widened(x[c, i + r]) * widened(w[f, c, r]), (c, r)), "y")
    schedule = chosen(kf.Workload([x, w], [y]), mma=True)
    assert_right_at_sizes(kf.build(schedule, SM_90, simulate=True), schedule, random.Random(0), guarded=False)


@pytest.mark.parametrize("filters", [16, 18])
def test_groups_use_the_tensor_cores_whether_or_not_the_tiles_divide_them(filters):
    assert "mma" in check(chosen(kf.ops.conv2d(1, 4, 3, 4, filters, groups=2, dtype="float16"), mma=True))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_90"])
def test_the_search_starts_from_tiles_that_fit_in_shared_memory(architecture):
    target = kf.Target.parse(f"cuda -arch={architecture}")
    assert Points(kf.ops.matmul(4096, 4096, 4096, dtype="float16"), None, target, 1).at({})


def test_a_flattened_convolution_is_right_on_any_target():
    workload = kf.ops.conv2d(2, 6, 5, 4, 4, stride=2, groups=2, dtype="int8")
    s = kf.Schedule(workload)
    channel = next(loop for stage in s.stages for loop in stage.loops if loop.is_reduction)
    product, left, right, *_ = s.flatten_product(channel, (4, 8, 32))
    assert [each.shape for each in (product, left, right)] == [(2, 4, 16), (2, 4, 160), (2, 16, 160)]
    assert_exact(kf.build(s), workload)


@pytest.mark.parametrize(
    ("dtype", "position", "tile", "message"),
    [
        ("float32", 2, (1, 1, 1), "no matrix product"),
        ("int8", 0, (1, 1, 1), "reduction's own loops"),
        ("int8", 2, (8, 8), "not a tile"),
        ("int8", 2, (8, 0, 8), "each side of a tile"),
    ],
)
def test_what_cannot_be_flattened_is_refused(dtype, position, tile, message):
    s = kf.Schedule(kf.ops.matmul(8, 8, 8, dtype=dtype))
    with pytest.raises(kf.ScheduleError, match=message):
        s.flatten_product(s.loops("C")[position], tile)
