"""with_state: a module that keeps some of its tensors between calls."""

import concurrent.futures
import copy
import ctypes
import pickle
import sys

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.module.arguments import address
from support.small_models import check_decoding, decoded, decoder, two_layers
from support.small_sized import appending

IDS = np.array([[1, 2]])


def test_each_state_is_its_own_and_survives_a_refused_call(tmp_path):
    decoder().save(tmp_path / "decoder.kfm")
    check_decoding(kf.load(tmp_path / "decoder.kfm"))


def test_the_cache_stays_where_it_is_and_nothing_past_its_end_matters():
    step = decoder().with_state()
    step(IDS)
    buffer = step._buffers["cache"]
    buffer[:, :, 2:] = np.nan
    assert (step(IDS) == decoded(IDS, IDS)).all()
    assert address(step._buffers["cache"]) == address(buffer) and np.isnan(buffer[:, :, 4:]).all()


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(fork):
    step = decoder().with_state()
    step(IDS)
    other = fork(step)
    step(IDS), other(IDS + 1)
    assert (step(IDS) == decoded(IDS, IDS, IDS)).all()
    assert (other(IDS) == decoded(IDS, IDS + 1, IDS)).all()


def test_without_with_state_the_state_is_passed_by_hand():
    cache, calls = np.zeros((1, 2, 0, 16), np.float32), np.zeros((), np.float32)
    for _ in range(2):
        cache, total, calls = decoder()(cache, IDS, calls)
    assert (total == decoded(IDS, IDS)).all() and cache.shape == (1, 2, 4, 16)


def test_a_workload_s_updates_are_state_too_and_threads_take_turns():
    step, new = kf.build(appending()).with_state(), np.ones((3, 1, 16), np.float32)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: step(new, out=np.empty(3, np.float32))[0], range(20))
        assert sorted(totals) == list(range(16, 336, 16))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: two_layers().with_state(), "has no state. Name it with state="),
        (lambda: decoder().with_state(cach=IDS), "has no state 'cach'.*cache"),
        (lambda: decoder().with_state(cache=np.zeros((1, 2, 7, 16), np.float32)), "which is at most"),
        (lambda: decoder().with_state(calls=np.zeros(())), "must have dtype float32"),
        (lambda: decoder().with_state()(IDS, calls=1.0), "is state. To set it, use reset"),
        (lambda: decoder().with_state()(), "missing input ids"),
        (lambda: decoder().with_state(IDS), "given by name, as in cache=.*got ndarray"),
        (lambda: decoder().with_state()(IDS, past=3), "cache, which starts empty, gives past = 0, not 3"),
        (lambda: pickle.dumps(decoder().with_state()), "Pickle the module and .state"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(kf.ArgumentError, match=message):
        misuse()


@pytest.mark.skipif(sys.platform != "linux", reason="libraries are linked only for Linux")
def test_from_c_the_caller_keeps_the_state_at_its_capacity(tmp_path):
    decoder().save(tmp_path / "libdecoder.so")
    library = ctypes.CDLL(str(tmp_path / "libdecoder.so"))
    library.kf_decoder_create.restype = ctypes.c_void_p
    instance = ctypes.c_void_p(library.kf_decoder_create(0))
    cache, calls, total = (np.zeros(shape, np.float32) for shape in ((1, 2, 10, 16), (), (1, 2, 16)))
    arrays = [each.ctypes for each in (cache, IDS, calls, cache, total, calls)]
    assert [size.name for size in decoder().kernels[0].sizes] == ["batch", "past", "length"]
    statuses = [
        library.kf_decoder_run(instance, *arrays, *map(ctypes.c_int64, (1, past, 2))) for past in (0, 2, 7)
    ]
    library.kf_decoder_destroy(instance)
    assert statuses == [0, 0, 10] and (total == decoded(IDS, IDS)).all()
