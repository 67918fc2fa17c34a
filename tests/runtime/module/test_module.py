import pickle
from concurrent.futures import ThreadPoolExecutor

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.cpu.running import CpuInvocation
from kernelfarm.runtime.dtypes import DType
from kernelfarm.runtime.module import arguments
from kernelfarm.runtime.module.arguments import address
from kernelfarm.runtime.module.manifest import Kernel, Parameter
from numpy.testing import assert_array_equal
from support.foreign_tensors import TorchLike
from support.handwritten import assemble, census, mirror, mirror_parts, mirrored

A = np.arange(12, dtype="float32").reshape(3, 4)
W = A * A
C = mirrored(A, W)


@pytest.fixture(params=["first call", "later call"])
def module(request, built):
    """Later calls are checked in native code, and must do what a first one does."""
    module = kf.Module(built.target, built.kernels, built.code, built.source())
    if request.param == "later call":
        module(W, A)
    return module


@pytest.fixture(scope="module")
def built():
    return mirror()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, "uint8"), 1)
    moved[...] = array
    return moved


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


LAYOUTS = {
    "dense": np.copy,
    "column-major": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "misaligned": misaligned,
}


@pytest.mark.parametrize(
    "arrange", [*LAYOUTS.values(), read_only, OnlyDLPack], ids=[*LAYOUTS, "read-only", "dlpack"]
)
def test_inputs_may_have_any_layout(module, arrange):
    assert_array_equal(module(arrange(A), arrange(W)), C)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_out_may_have_any_layout(module, arrange):
    out = arrange(np.zeros_like(C))
    assert module(A, W, out=out) is out
    assert_array_equal(out, C)


def test_a_negated_view_is_read_by_its_values_and_is_not_written(module):
    assert_array_equal(module(TorchLike(-A, negative=True), W), C)
    assert_array_equal(module.bind(W=TorchLike(-W, negative=True))(A), C)
    with pytest.raises(kf.ArgumentError, match="resolve_neg"):
        module(A, W, out=TorchLike(np.zeros_like(C), negative=True))


@pytest.mark.parametrize("wrap", [np.asarray, TorchLike])
def test_out_must_not_overlap_itself(module, wrap):
    def view(*steps):
        return np.lib.stride_tricks.as_strided(
            np.zeros(999, C.dtype), C.shape, np.multiply(steps, C.itemsize)
        )

    for steps in ((0, 1), (1, 0), (1, 1), (2, 1)):
        with pytest.raises(kf.ArgumentError, match="elements that share memory"):
            module(A, W, out=wrap(view(*steps)))
    interleaved = view(13, 11)
    module(A, W, out=wrap(interleaved))
    assert_array_equal(interleaved, C)


def test_out_may_come_through_dlpack(module):
    out = np.zeros_like(C)
    module(A, W, out=OnlyDLPack(out))
    assert_array_equal(out, C)


@pytest.mark.parametrize("shift", [0, 1, 5, 11])
def test_out_may_overlap_an_input(module, shift):
    memory = np.zeros(24, "float32")
    memory[:12] = A.ravel()
    out = memory[shift : shift + 12].reshape(3, 4)
    assert_array_equal(module(memory[:12].reshape(3, 4), W, out=out), C)


def test_the_usual_call_converts_nothing(built, monkeypatch):
    bound, (a, out) = built.bind(W=W), np.stack([A, A])  # The two touch, and do not overlap.
    built(W, A, threads=2), bound(W)
    monkeypatch.delattr(arguments, "check_inputs")
    assert built(a, pickle.loads(pickle.dumps(W)), out=out, threads=2) is out
    assert_array_equal(out, C)
    assert_array_equal(built(read_only(A), W + 1, threads=2), C + 2)
    assert_array_equal(built(W=W, A=A, threads=2), C)
    assert_array_equal(bound(A), C)


def test_inputs_go_by_position_or_name(module):
    assert_array_equal(module(A, W=W), C)
    assert_array_equal(module(W=W, A=A), C)


def test_results_are_new_and_start_on_a_cache_line(module):
    results = [module(A, W) for _ in range(8)]
    assert len({result.ctypes.data for result in results}) == 8
    assert all(address(result) == result.ctypes.data and address(result) % 64 == 0 for result in results)


def test_scalars():
    scalar = mirror(())
    for value in (np.array(3, "float32"), np.float32(3), 3.0, 3):
        result = scalar(value, value)
        assert (result.shape, result) == ((), 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(A.T, W), r"input A of mirror must have shape \(3, 4\), not \(4, 3\)"),
        (lambda m: m(A, W.astype("float64")), "input W of mirror must have dtype float32, not float64"),
        (lambda m: m(A, W.view("int32")), "input W of mirror must have dtype float32, not int32"),
        (lambda m: m(A[..., None], W), r"must have shape \(3, 4\), not \(3, 4, 1\)"),
        (lambda m: m(A, np.zeros((3, 5), "f")), r"must have shape \(3, 4\), not \(3, 5\)"),
        (lambda m: m(A, out=(W, C)), "missing input W"),
        (lambda m: m(A, None), "got NoneType"),
        (lambda m: m(A.tolist(), W), "NumPy array or support DLPack; got list"),
        (lambda m: m(np.ma.array(A), W), "masked"),
        (lambda m: m(A), "missing input W"),
        (lambda m: m(A, W, C), "takes 2 inputs.*out="),
        (lambda m: m(A, W, A=A), "already given"),
        (lambda m: m(A, A=W), "already given"),
        (lambda m: m(A, weights=W), "no input 'weights'"),
        (lambda m: m(A, W, out=read_only(C)), "read-only"),
        (lambda m: m(A, W, out=C[:2]), "output C of mirror must have shape"),
        (lambda m: m(A, W, out=(C, C)), "one array for each output"),
        (lambda m: m(A, W, threads=0), "threads must be"),
        (lambda m: m(A, W, threads=1.5), "threads must be"),
        (lambda m: m(A, W, threads=10**6), "threads must be"),
        (lambda m: m.time(A, W, seconds=float("nan")), "seconds must be"),
        (lambda m: m.bind(X=W), "no unbound input 'X'"),
        (lambda m: m.bind(W=W)(A, W=W), "already bound"),
        (lambda m: m.bind(W=W).to_bytes(), "would lose the bound W"),
        (lambda m: m["miror"], "Did you mean mirror"),
        (lambda m: m.source("ptx"), "'ll' and 'asm'"),
    ],
)
def test_a_bad_call_is_named(module, call, message):
    with pytest.raises(kf.ArgumentError, match=message):
        call(module)


def test_outputs_may_not_overlap_each_other():
    module, (effort, first, second) = census(4), np.zeros((3, 4), "int64")
    module(effort, out=(first, second))
    with pytest.raises(kf.ArgumentError, match="overlaps another output"):
        module(effort, out=(first, first))


def test_an_unbound_constant_is_packed_at_each_call(module):
    weight = W.copy()
    module(A, weight)
    weight += 1
    assert_array_equal(module(A, weight), C + 2)


def test_binding_copies(module):
    data, weight = A.copy(), W.copy()
    with_weight, with_data = module.bind(W=weight), module.bind(A=data)
    data[...] = weight[...] = 0
    for result in (with_weight(A), with_weight(A, threads=3), with_data(W), with_weight.bind(A=A)()):
        assert_array_equal(result, C)


def probe():
    """Reports its workspace's address, its threads and how often it has been prepared."""
    ir = """
@preparations = internal global i64 0
define i32 @prepare(ptr %arguments, ptr %shapes, ptr %context) nounwind {
  atomicrmw add ptr @preparations, i64 1 monotonic
  ret i32 0
}
define i32 @probe(ptr %arguments, ptr %shapes, ptr %context) nounwind {
  %out.at = getelementptr ptr, ptr %arguments, i64 1
  %out = load ptr, ptr %out.at
  %fields.at = getelementptr ptr, ptr %context, i64 1
  %fields = load [2 x i64], ptr %fields.at
  store [2 x i64] %fields, ptr %out
  %count = load i64, ptr @preparations
  %count.at = getelementptr i64, ptr %out, i64 2
  store i64 %count, ptr %count.at
  ret i32 0
}"""
    tensors = (
        (Parameter("W", (3, 4), DType.FLOAT32, constant=True),),
        (Parameter("facts", (3,), DType.INT64),),
    )
    return assemble([Kernel("probe", "probe", *tensors, 100, 64, "prepare", 8, threads=5)], ir)


def test_the_workspace_is_aligned_and_reused():
    module = probe()
    (first, threads, _), (second, _, _) = module(W), module(W)
    assert first == second and first % 64 == 0
    assert (threads, module(W, threads=2)[1]) == (5, 2)


def test_a_bound_constant_is_packed_once():
    bound = probe().bind(W=W)
    assert [bound(threads=threads)[2] for threads in (1, 2, 1, 1)] == [1, 1, 1, 1]


def test_several_kernels():
    (small, small_ir), (large, large_ir) = mirror_parts((2,), "small"), mirror_parts((3, 4), "large")
    both = assemble([small, large], small_ir + large_ir)
    assert_array_equal(both["large"](A, W), C)
    assert_array_equal(both["small"](A[0, :2], W[0, :2]), [1, 2])
    with pytest.raises(kf.ArgumentError, match="several kernels"):
        both(A, W)


def test_python_threads_may_share_a_module():
    module = mirror((100, 100))

    def work(seed):
        a, w = np.random.default_rng(seed).random((2, 100, 100), "float32")
        return all((module(a, w, threads=2) == mirrored(a, w)).all() for _ in range(100))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


def test_a_module_pickles_with_what_is_bound(module):
    assert_array_equal(pickle.loads(pickle.dumps(module.bind(W=W)))(A), C)


def test_a_module_for_another_machine_can_be_read_but_not_called():
    foreign = mirror(target="riscv64")
    assert "fadd.s" in foreign.source("asm") and "define i32 @mirror" in foreign.source("ll")
    with pytest.raises(kf.TargetError, match=r"riscv64.*cannot run on"):
        foreign(A, W)


@pytest.mark.parametrize("flush", [False, True])
def test_timing(module, flush):
    timing = module.time(A, W, flush=flush, seconds=0.01)
    assert len(timing.samples) >= 3
    assert 0 <= min(timing.samples) <= timing.median <= max(timing.samples) > 0


@pytest.mark.parametrize("flush", [False, True])
def test_the_timing_loop_makes_exactly_the_calls_asked_for(flush):
    effort, visits, threads = np.zeros((3, 50), "int64")
    CpuInvocation(census(50), [effort], [visits, threads], threads=2).time(7, flush)
    assert (visits == 7).all()
