"""Calls on tensors that are on a GPU, through DLPack. support/gpus.py says what stands for the GPU."""

import ctypes

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.cuda.driver import open_gpu
from kernelfarm.runtime.cuda.running import bytes_of
from support.gpus import double

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Foreign:
    """Another library's tensor. NumPy writes its capsule, and only the address and the device are changed."""

    def __init__(self, array, *, stream=None, offset=0, number=0):
        self.template, self.shape, self.gpu, self.asked_for = array, array.shape, open_gpu(number), []
        with self.gpu.current():
            self.memory = self.gpu.allocate(4096)
            self.address = int(self.memory) + offset
            self.gpu.upload(self.address, bytes_of(np.ascontiguousarray(array)))
        if stream is not None:
            self.__cuda_array_interface__ = {"stream": int(stream)}

    def __dlpack_device__(self):
        return 2, self.gpu.number

    def __dlpack__(self, *, stream, max_version=None):
        self.asked_for.append(stream)
        capsule = self.template.__dlpack__(max_version=max_version)
        start = (
            _contents(capsule, b"dltensor_versioned") + 32 if max_version else _contents(capsule, b"dltensor")
        )
        ctypes.c_uint64.from_address(start).value = self.address
        ctypes.c_int32.from_address(start + 8).value = 2
        return capsule

    def read(self, stream=0):
        with self.gpu.current(int(stream)):
            self.gpu.download(bytes_of(array := np.empty(self.shape, self.template.dtype)), self.address)
        return array


class Older(Foreign):
    def __dlpack__(self, *, stream):
        return super().__dlpack__(stream=stream)


X = np.arange(12, dtype=np.float32).reshape(3, 4)


def mirrored_sum(rows=3):
    x, w = kf.placeholder((rows, 4), name="x"), kf.placeholder((4,), name="w")
    return kf.build(
        kf.Workload([x, w], [kf.compute((rows, 4), lambda i, j: x[i, 3 - j] + w[j], name="y")]), "cuda"
    )


def new_stream():
    with open_gpu(0).current():
        return open_gpu(0).new_stream()


@pytest.mark.parametrize("kind", [Foreign, Older])
def test_a_call_runs_on_the_caller_s_stream(kind, gpu):
    module, stream = mirrored_sum(kf.size("n", most=8)), new_stream()
    for rows in (3, 1, 0):
        x, w, y = (kind(each, stream=stream) for each in (X[:rows], X[0], 0 * X[:rows]))
        assert module(x, w, out=y) is y
        np.testing.assert_array_equal(y.read(stream), X[:rows, ::-1] + X[0])
        assert x.asked_for == y.asked_for == [int(stream)]


def test_a_call_neither_copies_nor_waits(stand_in):
    module, stream = mirrored_sum(), new_stream()
    x, w, y = (Foreign(each, stream=stream) for each in (X, X[0], 0 * X))
    module(x, w, out=y)
    double().log.clear()
    module(x, w, out=y)
    assert double().log == [module.kernels[0].launches[0].symbol, "cuEventRecord"]
    assert not y.read().any(), "the double runs a stream only when that stream is waited for"
    assert y.read(stream).any()


def test_a_call_waits_for_a_library_that_does_not_tell_its_stream(gpu):
    x, w, y = map(Foreign, (X, X[0], 0 * X))
    mirrored_sum()(x, w, out=y)
    np.testing.assert_array_equal(y.read(new_stream()), X[:, ::-1] + X[0])
    assert x.asked_for == [1]


def test_what_a_kernel_cannot_use_in_place_gets_a_temporary(gpu):
    module, expected = mirrored_sum(), X[:, ::-1] + X[0]
    np.testing.assert_array_equal(module(Foreign(X), X[0]), expected)
    np.testing.assert_array_equal(module(Foreign(X), X[0], out=np.empty((4, 3), "f").T), expected)
    np.testing.assert_array_equal(module(X, X[0], out=Foreign(0 * X)).read(), expected)
    np.testing.assert_array_equal(
        module(Foreign(X, offset=4), X[0], out=Foreign(X, offset=8)).read(), expected
    )
    np.testing.assert_array_equal(module(x := Foreign(X), X[0], out=x).read(), expected)


def test_tensors_on_the_gpu_can_be_bound_and_timed(gpu):
    module = mirrored_sum().bind(w=Foreign(X[1]))
    np.testing.assert_array_equal(module(Foreign(X), out=Foreign(X)).read(), X[:, ::-1] + X[1])
    assert module.time(Foreign(X), seconds=0).median > 0


def test_a_call_runs_on_the_gpu_that_holds_its_tensors(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_GPUS", "2")
    module = mirrored_sum(kf.size("n", most=8))
    for number in (1, 0, 1):
        y = module(Foreign(X, number=number), X[0], out=Foreign(X, number=number))
        np.testing.assert_array_equal(y.read(), X[:, ::-1] + X[0])
    assert len({each.context for kind, each in double().objects.values() if kind == "module"}) == 2
    with pytest.raises(kf.ArgumentError, match=r"must be on one GPU, but these are on \[0, 1\]"):
        module(Foreign(X), Foreign(X[0], number=1))


def test_a_bad_tensor_is_refused(gpu):
    module = mirrored_sum()
    for x, out, message in (
        (X[:2], X, r"input x of .* must have shape \(3, 4\), not \(2, 4\)"),
        (X.astype("int32"), X, "must have dtype float32, not int32"),
        (X.astype("complex64"), X, "cannot be read through DLPack: its type"),
        (np.asfortranarray(X), X, "must be dense"),
        (X, np.broadcast_to(X, X.shape), "output y of .* is read-only"),
    ):
        with pytest.raises(kf.ArgumentError, match=message):
            module(Foreign(x), X[0], out=Foreign(out))
    with pytest.raises(kf.ArgumentError, match="needs one array for each output"):
        module(Foreign(X), X[0], out=(Foreign(X), Foreign(X)))
    with pytest.raises(kf.ArgumentError, match="cannot be read through DLPack"):
        kf.build(kf.ops.softmax(3, 4))(Foreign(X))


def test_outputs_must_not_overlap(gpu):
    x = kf.placeholder((3, 4), name="x")
    outputs = [kf.compute((3, 4), lambda i, j, n=n: x[i, j] + n, name=f"y{n}") for n in (1, 2)]
    with pytest.raises(kf.ArgumentError, match="overlaps another output"):
        kf.build(kf.Workload([x], outputs), "cuda")(X, out=(y := Foreign(X), y))


@pytest.mark.parametrize("heads", [1, 2])
def test_an_output_that_updates_an_input_begins_with_its_content(heads, gpu):
    n = kf.size("n", least=0, most=7)
    cache, new = kf.placeholder((heads, n, 2), name="cache"), kf.placeholder((heads, 1, 2), name="new")
    longer = kf.nn.concat([cache, new], axis=1)
    module = kf.build(kf.Workload([cache, new], [longer], updates={longer: cache}), "cuda")
    before, row = X.reshape(2, 3, 2)[:heads], -np.ones((heads, 1, 2), "f")
    expected = np.concatenate([before, row], axis=1)
    np.testing.assert_array_equal(module(Foreign(before), row, out=Foreign(0 * expected)).read(), expected)
    given, out = Foreign(before), Foreign(expected)
    out.address = given.address
    np.testing.assert_array_equal(module(given, row, out=out).read(), expected)
