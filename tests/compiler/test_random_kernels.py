"""Every schedule that is accepted computes the right answer."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.schedule.instruction import KINDS
from support.random_kernels import Case, check_seeds, faults
from support.random_kernels.ordered import random_ordered_workload, random_sized_ordered_workload
from support.random_kernels.schedules import ORDERED_PRIMITIVES, PRIMITIVES
from support.random_kernels.sizes import random_sized_workload


@pytest.mark.parametrize("first", [0, 200])
def test_random_schedules_give_the_reference_result(first):
    report = check_seeds(range(first, first + 200))
    assert not report.failures, str(report)
    assert set(report.accepted) == PRIMITIVES
    assert report.accepted.total() > report.tried.total() / 2


@pytest.mark.parametrize(
    ("draw", "first"), [(random_ordered_workload, 0), (random_sized_ordered_workload, 30)]
)
def test_random_schedules_of_ordered_stages_give_the_reference_result(draw, first):
    report = check_seeds(range(first, first + 50), draw=draw)
    assert not report.failures, str(report)
    assert set(report.accepted) > ORDERED_PRIMITIVES


def test_random_schedules_give_the_reference_result_at_any_size():
    report = check_seeds(range(40), draw=random_sized_workload)
    assert not report.failures, str(report)


@pytest.mark.slow
def test_every_primitive_is_right_with_sizes():
    report = check_seeds(range(40, 160), draw=random_sized_workload)
    assert not report.failures, str(report)
    assert set(report.accepted) == PRIMITIVES


def test_a_read_past_a_size_is_caught():
    assert check_seeds(
        range(40), draw=random_sized_workload, setup=faults.guard_loads_by_capacity, most_failures=1
    ).failures


def test_every_built_in_primitive_is_drawn():
    built_in = {name for name, kind in KINDS.items() if kind.apply.__module__.startswith("kernelfarm.")}
    # random_gpu_schedules.py draws those that only a GPU has, and test_joining.py starts from the last two.
    # keep_for only joins whole schedules, and test_tensor_cores.py flattens random products.
    assert (
        built_in
        - {"loops", "bind", "set_scope", "cooperate", "double_buffer", "reduce_together", "block_softmax"}
        - {"keep_for", "flatten_product"}
        == PRIMITIVES | ORDERED_PRIMITIVES
    )


@pytest.mark.parametrize(
    "fault", [faults.drop_spatial_tails, faults.drop_reduction_tails, faults.drop_load_guards]
)
def test_a_missing_guard_is_caught(fault):
    # The same seeds pass without the fault, in the test above.
    assert check_seeds(range(200), setup=fault, most_failures=1).failures


def check(schedule):
    random = np.random.default_rng(0)
    inputs = [random.integers(0, 8, each.shape).astype(each.dtype.numpy) for each in schedule.workload.inputs]
    Case(schedule, inputs, threads=2).check()


def test_a_vector_loop_inside_every_reduction_and_a_serial_loop():
    """The lanes once shared one accumulator."""
    s = kf.Schedule(kf.ops.matmul(3, 5, 2))
    i, j, k = s.loops("C")
    s.reorder(k, i, j)
    s.vectorize(j)
    check(s)
