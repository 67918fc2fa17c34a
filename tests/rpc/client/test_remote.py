"""Modules and tensors on a leased device, as a user's program sees them."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.rpc.transport import limits
from kernelfarm.runtime.dtypes import DType
from support.foreign_tensors import TorchLike
from support.lab import Lab
from support.lab_kernels import HANG, SEGFAULT, SIZE, X, doubler


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.start_device("cpu", "--memory", 512)
        yield lab


@pytest.fixture
def device(lab):
    with lab.client.lease("cpu") as device:
        yield device


def test_views_that_hide_their_values_are_treated_as_they_are_locally(device):
    remote, negated = device.load(doubler(target=device.target)), TorchLike(-X, negative=True)
    np.testing.assert_array_equal(remote(negated), 2 * X)
    np.testing.assert_array_equal(remote(device.upload(negated)), 2 * X)
    with pytest.raises(kf.ArgumentError, match="resolve_neg"):
        remote(X, out=negated)
    with pytest.raises(kf.ArgumentError, match="elements that share memory"):
        remote(X, out=TorchLike(np.lib.stride_tricks.as_strided(X.copy(), X.shape, [0])))


def test_a_remote_module_is_called_and_timed_like_a_local_one(lab):
    with kf.connect(lab.address).lease("cpu", wait=30, hold=600) as device:
        remote = device.load(doubler(target=device.target))
        np.testing.assert_array_equal(remote(X), 2 * X)
        np.testing.assert_array_equal(remote["double"](x=X), 2 * X)
        timing = remote.time(X, seconds=0.01)
        assert timing.median > 0
        assert len(timing.samples) >= 3


def test_any_layout_gives_the_same_result(device):
    remote = device.load(doubler())
    np.testing.assert_array_equal(remote(X[::-1]), 2 * X[::-1])
    np.testing.assert_array_equal(remote(X.astype(">f4")), 2 * X)
    whole = np.zeros(2 * SIZE, np.float32)
    remote(X, out=whole[::2])
    np.testing.assert_array_equal(whole, np.stack([2 * X, 0 * X], axis=1).ravel())


def test_tensors_stay_on_the_device_between_calls(device):
    remote = device.load(doubler())
    first, second = device.upload(X), device.zeros(SIZE, "float32")
    assert remote(first, out=second) is second
    remote(x=second, out=first)
    np.testing.assert_array_equal(first.download(), 4 * X)
    np.testing.assert_array_equal(remote(first), 8 * X)
    assert remote.time(first, seconds=0).median > 0


@pytest.mark.parametrize("dtype", DType)
def test_every_dtype_and_shape_comes_back_as_it_went(device, dtype):
    for shape in (), (0, 3), (5, 7):
        array = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype.numpy).T
        back = device.upload(array).download()
        assert (back.dtype, back.shape) == (array.dtype, array.shape)
        assert back.tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "size", [limits.CHUNK_BYTES - 1, limits.CHUNK_BYTES, limits.CHUNK_BYTES + 1, 20_000_003]
)
def test_a_tensor_crosses_chunk_boundaries_whole(device, size):
    array = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    assert np.array_equal(device.upload(array).download(), array)


def test_wrong_arguments_are_named_and_the_lease_goes_on(device):
    remote, tensor = device.load(doubler()), device.upload(X)
    for call, message in [
        (lambda: remote(X[:3]), "shape"),
        (lambda: remote(X.astype(int)), "dtype"),
        (lambda: remote(), "missing input x"),
        (lambda: remote(tensor, X), "takes"),
        (lambda: remote(tensor, x=tensor), "already"),
        (lambda: remote(z=tensor), "no input 'z'"),
        (lambda: remote(device.upload(X[:3])), r"must be float32\[64\]"),
        (lambda: remote(tensor, out=tensor), "cannot also be an input"),
        (lambda: remote(X, threads=0), "threads"),
        (lambda: remote(X, time_limit=-1), "time_limit"),
        (lambda: remote["halve"], "no kernel"),
        (lambda: device.load("double.kfm"), "not a str"),
        (lambda: device.upload(np.zeros(3, complex)), "complex"),
        (lambda: device.zeros((2, -1), "int8"), "shape"),
        (lambda: device.zeros(5 << 30, "int8"), "limit is 4,096 MiB"),
        (lambda: device.upload(np.zeros(1 << 30, np.int8)), "may use 512 MiB"),
    ]:
        with pytest.raises(kf.ArgumentError, match=message):
            call()
    np.testing.assert_array_equal(remote(tensor), 2 * X)


def test_tensors_that_nothing_refers_to_are_freed(device):
    for _ in range(20):
        assert device.zeros(100 << 20, "int8").shape == (100 << 20,)


def test_a_crash_costs_the_tensors_but_not_the_lease_or_its_modules(device):
    remote, tensor = device.load(doubler()), device.upload(X)
    with pytest.raises(kf.KernelError, match="SIGSEGV"):
        device.load(doubler(SEGFAULT))(X)
    with pytest.raises(kf.KernelError, match=r"time limit of 0\.1 s"):
        device.load(doubler(HANG))(X, time_limit=0.1)
    with pytest.raises(kf.ArgumentError, match="lost"):
        tensor.download()
    np.testing.assert_array_equal(remote(X), 2 * X)


def test_a_tensor_belongs_to_its_lease(lab):
    with lab.client.lease("cpu") as earlier:
        tensor = earlier.upload(X)
    with pytest.raises(kf.DeviceLostError, match="closed"):
        tensor.download()
    with lab.client.lease("cpu") as later, pytest.raises(kf.ArgumentError, match="another lease"):
        later.load(doubler())(tensor)


def test_closing_interrupts_a_call_and_frees_the_device(lab, device):
    remote = device.load(doubler(HANG))
    threading.Timer(0.2, device.close).start()
    with pytest.raises(kf.DeviceLostError, match="closed"):
        remote(X, time_limit=1000)
    with lab.client.lease("cpu", wait=20) as again:
        np.testing.assert_array_equal(again.load(doubler())(X), 2 * X)


def test_threads_can_share_a_device(device):
    remote = device.load(doubler())
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda offset: remote(X + offset), range(40)))
    np.testing.assert_array_equal(results, [2 * (X + offset) for offset in range(40)])


def test_a_pickled_client_is_the_same_holder(lab):
    with lab.client.lease("cpu") as device:
        holder = device.info.holder
    with pickle.loads(pickle.dumps(lab.client)) as copy, copy.lease("cpu") as device:
        assert device.info.holder == holder


def test_a_forgotten_lease_ends_when_nothing_refers_to_it(lab):
    lab.client.lease("cpu")
    lab.client.lease("cpu", wait=20).close()
