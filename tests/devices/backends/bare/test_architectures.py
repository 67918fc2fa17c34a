"""Compiled kernels give the right results on other processors."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.dtypes import DType
from kernelfarm.tuner.search import Search
from support.element_cases import ElementCase
from support.emulators import EMULATORS, Board, require_sound_vectors
from support.handwritten import census
from support.operator_cases import CASES
from support.random_kernels.cases import random_case
from support.random_kernels.sizes import random_sized_workload

# A machine with AVX-512 runs narrower x86 code nowhere else. These run on it for real.
NARROWER = {"avx2": "x86-64-avx2", "sse2": "x86-64"}
PROCESSORS = [*EMULATORS, *NARROWER]


@pytest.fixture
def board(name):
    if name == "rvv":
        require_sound_vectors()
    if name in EMULATORS:
        board = Board(EMULATORS[name].command, EMULATORS[name].target)
    elif kf.Target.parse("native").has(name):
        board = Board("env", NARROWER[name])
    else:
        pytest.skip(f"this processor lacks {name}")
    yield board
    board.backend.close()


def on(*names):
    return pytest.mark.parametrize("name", names or PROCESSORS)


@on("aarch64", "armv7", "rvv")
def test_every_operator_with_its_plain_schedule(board):
    for case in CASES:
        case.check(lambda workload, inputs: board.run(workload, inputs)[0])


@on()
def test_first_ranked_schedules(board, name):
    """The processors share the operators out, except integer products, where they differ most."""

    def run(workload, inputs):
        return board.run(Search(workload, board.target, threads=2).propose(1)[0], inputs)[0]

    cases = {case.operator: case for case in reversed(CASES)}
    for case in [
        cases.pop("quantized_matmul"),
        *list(cases.values())[PROCESSORS.index(name) :: len(PROCESSORS)],
    ]:
        case.check(run)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize(
    ("name", "lanes"),
    [("aarch64", 4), ("sve", 8), ("armv7", 1), ("armv7", 4), ("riscv64", 1), ("rvv", 4), ("avx2", 8)],
)
def test_every_operation_on_every_dtype(board, name, lanes, dtype):
    ElementCase(dtype, lanes, subnormals=(name, lanes) != ("armv7", 4)).check(board.run)


@on()
def test_random_schedules(board, name):
    first = 1000 * (1 + PROCESSORS.index(name))
    for seed in range(first, first + 20):
        case = random_case(seed)
        case.assert_right(board.run(case.schedule, case.inputs, case.threads))


@pytest.mark.slow
@on()
def test_random_schedules_with_sizes(board, name):
    first = 10_000 + 100 * PROCESSORS.index(name)
    for case in (random_case(seed, random_sized_workload) for seed in range(first, first + 10)):
        if not case.schedule.workload.updates:
            module = kf.build(case.schedule, board.target)
            for call in case.calls:
                call.assert_right(board.call(module, call.inputs, case.threads, list(call.sizes.values())))


@on("aarch64", "armv7", "riscv64")
def test_the_pool_runs_each_iteration_once_on_several_threads(board):
    backend, count = board.backend, 64
    effort, visits, threads = (backend.allocate(8 * count) for _ in range(3))
    effort.write(0, memoryview(np.full(count, 100_000).tobytes()))
    launch = backend.launch(census(count, board.target), [effort], [visits, threads], 3)
    seen = set()
    for rounds in range(1, 200):
        assert launch.time(2, flush=rounds == 1) > 0
        assert (np.frombuffer(visits.read(), "int64") == 2 * rounds).all()
        if len(seen := seen | set(np.frombuffer(threads.read(), "int64"))) == 3:
            break
    assert seen == {0, 1, 2}


@on("armv7")
def test_long_division_on_a_32_bit_processor(board):
    """Operands of every length, where the edge values of the test above have only a few."""
    random = np.random.default_rng(0)
    a, b = random.integers(-(2**63), 2**63, (2, 4000)) >> random.integers(0, 63, (2, 4000))
    b[b == 0] = 1
    x, y = (kf.placeholder(a.shape, "int64", name) for name in "xy")
    formulas = [lambda i: x[i] // y[i], lambda i: x[i] % y[i], lambda i: kf.cast(x[i], "float32")]
    workload = kf.Workload([x, y], [kf.compute(a.shape, each, f"z{n}") for n, each in enumerate(formulas)])
    for actual, expected in zip(
        board.run(workload, [a, b]), [a // b, a % b, a.astype("float32")], strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
