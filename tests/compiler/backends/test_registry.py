"""Each kind of target has its own passes, and is loaded only when it is used."""

import subprocess
import sys

import kernelfarm as kf
from kernelfarm import experimental

GPU_PASSES = ["place_barriers", "limit_loops", "lift_guards", "check_unrolled_size"]


def pass_names(**options):
    return [step.name for step in experimental.lowering_steps(kf.ops.matmul(4, 4, 4), **options)]


def test_a_gpu_runs_none_of_the_passes_for_processors():
    assert pass_names(gpu=True) == ["build_loops", "remove_unit_loops", *GPU_PASSES]


def test_added_passes_keep_their_order_on_a_gpu_and_run_before_its_barriers(forget_extensions):
    experimental.add_pass(lambda program: program, name="late", after="check_unrolled_size")
    experimental.add_pass(lambda program: program, name="early", after="build_loops")
    experimental.remove_pass("remove_unit_loops")
    assert pass_names(gpu=True) == ["build_loops", "remove_unit_loops", "early", "late", *GPU_PASSES]
    on_cpu = pass_names()
    assert (on_cpu[1], on_cpu[-1]) == ("early", "late") and "remove_unit_loops" not in on_cpu


def test_a_build_for_a_processor_does_not_load_the_cuda_back_end():
    program = "import sys, kernelfarm as kf; kf.build(kf.ops.matmul(2, 2, 2)); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "compiler.backends.cpu" in loaded and "compiler.backends.cuda" not in loaded
